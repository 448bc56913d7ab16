"""The packed-refs file, searched and edited as bytes so that cost does not grow with the number of refs."""

from __future__ import annotations

import os

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator, Mapping

# Without the "peeled" traits, git does not take a missing "^" line to mean that a ref is no tag.
_PLAIN_HEADER = b"# pack-refs with: sorted \n"
_BLOCK = 1 << 14


class PackedRefs:
    def __init__(self, data: bytes) -> None:
        if data and not data.endswith(b"\n"):
            data += b"\n"
        self._start = data.find(b"\n") + 1 if data.startswith(b"#") else 0
        if b" sorted " not in data[: self._start]:
            records = sorted(_records(data))
            data = _PLAIN_HEADER + b"".join(b"%s %s\n" % (value, name) for name, value in records)
            self._start = len(_PLAIN_HEADER)
        self.data = data

    def get(self, name: str) -> str | None:
        key = os.fsencode(name)
        found, value, _ = self._record(self._seek(key))
        return os.fsdecode(value) if found == key else None

    def has_below(self, name: str) -> bool:
        prefix = os.fsencode(f"{name}/")
        return self._record(self._seek(prefix))[0].startswith(prefix)

    def all(self, prefix: str = "") -> dict[str, str]:
        """`prefix` is a folder such as "refs/heads/". Its refs end where "refs/heads0" would stand."""
        key = os.fsencode(prefix)
        data = self.data[self._seek(key) : self._seek(key[:-1] + b"0")] if key else self.data
        return {os.fsdecode(name): os.fsdecode(value) for name, value in _records(data)}

    def names_of(self, value: str) -> Iterator[str]:
        needle, position = os.fsencode(f"\n{value} "), 0
        while position := self.data.find(needle, position) + 1:
            yield os.fsdecode(self._record(position)[0])

    def differences(self, other: PackedRefs) -> set[str]:
        """Names that may differ. Only what lies between the files' common head and tail is parsed."""
        ours, theirs = self.data, other.data
        if ours == theirs:
            return set()
        head = tail = 0
        while ours[head : head + _BLOCK] == theirs[head : head + _BLOCK]:
            head += _BLOCK
        head = ours.rfind(b"\n", 0, head) + 1
        room = min(len(ours), len(theirs)) - head - _BLOCK
        while tail < room and ours[-tail - _BLOCK : -tail or None] == theirs[-tail - _BLOCK : -tail or None]:
            tail += _BLOCK
        first, second = (
            set(_records(data[head : data.find(b"\n", len(data) - tail) + 1 or None]))
            for data in (ours, theirs)
        )
        return {os.fsdecode(name) for name, _ in first ^ second}

    def edited(self, changes: Mapping[str, str | None]) -> PackedRefs:
        """A value of None removes the ref."""
        if not changes:
            return self
        pieces = [_PLAIN_HEADER if any(changes.values()) else self.data[: self._start]]
        position = self._start
        for key, value in sorted((os.fsencode(name), value) for name, value in changes.items()):
            # Changed names often follow one another, which saves the search.
            start = position if self._record(position)[0] >= key else self._seek(key, position)
            found, _, end = self._record(start)
            pieces += self.data[position:start], b"%s %s\n" % (value.encode(), key) if value else b""
            position = end if found == key else start
        return PackedRefs(b"".join((*pieces, self.data[position:])))

    def _seek(self, key: bytes, low: int = 0) -> int:
        """Where the first record starts whose name is not before `key`."""
        data, low, high = self.data, low or self._start, len(self.data)
        while low < high:
            start = data.rfind(b"\n", low, (low + high) // 2) + 1 or low
            if data.startswith(b"^", start) and start > low:
                start = data.rfind(b"\n", low, start - 1) + 1 or low
            name, _, end = self._record(start)
            if name < key:
                low = end
            else:
                high = start
        return low

    def _record(self, start: int) -> tuple[bytes, bytes, int]:
        """A name, its value, and where the next record starts."""
        end = self.data.find(b"\n", start) + 1 or len(self.data)
        value, _, name = self.data[start : end - 1].partition(b" ")
        if self.data.startswith(b"^", end):
            end = self.data.find(b"\n", end) + 1
        return name, value, end


def _records(data: bytes) -> Iterator[tuple[bytes, bytes]]:
    for line in data.split(b"\n"):
        value, _, name = line.partition(b" ")
        if name.startswith(b"refs/"):
            yield name, value

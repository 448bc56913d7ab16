"""Git's index file. It is held in chunks that versions share, so work follows the size of a change."""

from __future__ import annotations

import sys
from bisect import bisect_left, bisect_right

assert sys.platform == "linux"

from stockade.git_sync.cachedtrees import folders_above, invalidate
from stockade.git_sync.digest import new_digest
from stockade.git_sync.trouble import Refused

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Container, Iterable, Iterator, Mapping

    Entry = tuple[int, int, str, int]  # Stage, mode, object id and extended flags.
    Entries = tuple[Entry, ...]  # All the stages of one path. Empty if the index lacks it.

INTENT_TO_ADD = 0x2000
SKIP_WORKTREE = 0x4000
_HAS_EXTENDED = 0x40  # In the first byte of an entry's flags: two more bytes of flags follow.
_HEADER_SIZE = 12
_INVALID = "it is not a valid index"
_CHUNK_ENTRIES = 128
_STAT_SIZE = 40
_MAX_ENTRIES = 2_000_000
_MAX_EXPANDED = 1 << 29


class Chunk:
    """A run of entries. Two indexes that hold the same run share the object."""

    def __init__(self, first: bytes, last: bytes, count: int, data: bytes) -> None:
        self.first = first  # Paths.
        self.last = last
        self.count = count
        self.data = data


class _Skipper:
    """Steps over entries without reading them, which is what makes a large index quick to split.

    Entries are padded with NULs to whole 8-byte words. So one ends with the first word that holds some of
    its path or padding and ends in a NUL, and only two bytes of each word need be looked at.
    """

    def __init__(self, data: bytes, flags_at: int) -> None:
        path_words = bytes((flags_at + (4 if byte & _HAS_EXTENDED else 2)) // 8 for byte in range(256))
        # For an entry that starts at each word, how many words on its path starts.
        self._to_path = data[_HEADER_SIZE + flags_at :: 8].translate(path_words)
        self._last_bytes = data[_HEADER_SIZE + 7 :: 8]

    def skip(self, position: int, count: int) -> int:
        word, to_path, find = (position - _HEADER_SIZE) // 8, self._to_path, self._last_bytes.index
        for _ in range(count):
            word = find(0, word + to_path[word]) + 1
        return _HEADER_SIZE + 8 * word


class Index:
    def __init__(self, data: bytes | None, algorithm: str) -> None:
        self.data = data  # None if there is no file.
        self._algorithm = algorithm
        self._id_size = 20 if algorithm == "sha1" else 32
        self._flags_at = _STAT_SIZE + self._id_size
        self._chunks: list[Chunk] | None = None if data is not None else []
        self._cached_trees = b""

    def parse(self, like: Index | None = None) -> list[Chunk]:
        """Split the file into chunks, skipping over those that `like` has too."""
        if self._chunks is None:
            try:
                self._chunks = self._parse(self.data or b"", like.parse() if like else [])
            except (IndexError, ValueError):
                raise Refused(_INVALID) from None
        return self._chunks

    def changes_since(self, old: Index, flags: int) -> dict[bytes, tuple[Entries, Entries]]:
        """The old and new entries of each path that differs, apart from stat data and other `flags`."""
        theirs, ours = old.parse(), self.parse(old)
        shared = set(ours) & set(theirs)
        before = self._by_path(chunk for chunk in theirs if chunk not in shared)
        after = self._by_path(chunk for chunk in ours if chunk not in shared)
        changes = {}
        for path in {path for path, _ in before.items() ^ after.items()}:
            pair = self._decode(before.get(path, ()), flags), self._decode(after.get(path, ()), flags)
            if pair[0] != pair[1]:
                changes[path] = pair
        return changes

    def lookup(self, paths: Iterable[bytes], flags: int) -> dict[bytes, Entries]:
        found: dict[bytes, Entries] = dict.fromkeys(paths, ())
        return found | {path: self._decode(raws, flags) for path, raws in self._find(found)}

    def clashes(self, paths: Iterable[bytes]) -> set[bytes]:
        """Those of `paths` that the index also has as a folder, or that lie beneath one of its files."""
        chunks, clashing = self.parse(), set()
        lasts = [chunk.last for chunk in chunks]
        listed: dict[int, list[bytes]] = {}

        def first_from(key: bytes) -> bytes:
            if (number := bisect_left(lasts, key)) == len(chunks):
                return b""
            if number not in listed:
                listed[number] = list(self._by_path([chunks[number]]))
            return listed[number][bisect_left(listed[number], key)]

        for path in paths:
            if first_from(path + b"/").startswith(path + b"/") or any(
                first_from(above) == above for above in folders_above(path) if above
            ):
                clashing.add(path)
        return clashing

    def stat_data(self, paths: Iterable[bytes], since: int) -> dict[bytes, bytes]:
        """The stat data of those of `paths` whose files are no older than `since`, in nanoseconds."""
        return {
            path: raws[0][:_STAT_SIZE]
            for path, raws in self._find(paths)
            if (int.from_bytes(raws[0][8:12]), int.from_bytes(raws[0][12:16])) >= divmod(since, 10**9)
        }

    def edited(self, changes: Mapping[bytes, Entries], stat_data: Mapping[bytes, bytes]) -> Index:
        chunks = list(self.parse())
        for number, paths in sorted(self._by_chunk(changes).items(), reverse=True):
            held = self._by_path(chunks[number : number + 1])
            for path in paths:
                status = stat_data.get(path, bytes(_STAT_SIZE))
                held[path] = tuple(self._encode(path, entry, status) for entry in changes[path])
            order = sorted(path for path in held if held[path])
            groups = [order[i : i + 2 * _CHUNK_ENTRIES] for i in range(0, len(order), 2 * _CHUNK_ENTRIES)]
            chunks[number : number + 1] = [
                Chunk(group[0], group[-1], len(raws), b"".join(raws))
                for group in groups
                if (raws := [raw for path in group for raw in held[path]])
            ]
        trees = invalidate(self._cached_trees, changes, self._id_size)
        # Version 3 is version 2 with extended flags allowed. Git picks between them when it next writes.
        pieces = [b"DIRC\0\0\0\3", sum(chunk.count for chunk in chunks).to_bytes(4)]
        pieces += (chunk.data for chunk in chunks)
        if trees:
            pieces += b"TREE", len(trees).to_bytes(4), trees
        digest = new_digest(self._algorithm)
        for piece in pieces:
            digest.update(piece)
        result = Index(b"".join((*pieces, digest.digest())), self._algorithm)
        result._chunks, result._cached_trees = chunks, trees
        return result

    def _parse(self, data: bytes, like: list[Chunk]) -> list[Chunk]:
        version, left = int.from_bytes(data[4:8]), int.from_bytes(data[8:12])
        if data[:4] != b"DIRC" or version not in (2, 3, 4):
            raise ValueError
        if left > _MAX_ENTRIES:
            raise Refused(f"it has more than {_MAX_ENTRIES} entries")
        if version == 4:
            data = self._expand(data, left)
        known = {chunk.first: chunk for chunk in like}
        skipper = None if known else _Skipper(data, self._flags_at)
        chunks: list[Chunk] = []
        position = _HEADER_SIZE
        while left:
            chunk = known.get(self._entry_at(data, position)[0])
            if not chunk or not self._is_at(chunk, data, position, left):
                chunk = self._read_chunk(data, position, left, known, skipper)
            chunks.append(chunk)
            position, left = position + len(chunk.data), left - chunk.count
        self._read_extensions(data, position)
        return chunks

    def _is_at(self, chunk: Chunk, data: bytes, position: int, left: int) -> bool:
        if chunk.count > left or not data.startswith(chunk.data, position):
            return False
        return chunk.count == left or self._entry_at(data, position + len(chunk.data))[0] != chunk.last

    def _read_chunk(
        self, data: bytes, start: int, left: int, known: Container[bytes], skipper: _Skipper | None
    ) -> Chunk:
        """It ends when it is full or where a `known` one may start, but never between a path's stages."""
        count = min(left, _CHUNK_ENTRIES) if skipper else 1
        last, end = self._entry_at(data, skipper.skip(start, count - 1) if skipper else start)
        while count < left:
            path, after = self._entry_at(data, end)
            if (count >= _CHUNK_ENTRIES or path in known) and path != last:
                break
            last, end, count = path, after, count + 1
        return Chunk(self._entry_at(data, start)[0], last, count, data[start:end])

    def _read_extensions(self, data: bytes, position: int) -> None:
        while position < len(data) - self._id_size:
            name, start = data[position : position + 4], position + 8
            position = start + int.from_bytes(data[position + 4 : start])
            if name == b"TREE":
                self._cached_trees = data[start:position]
            elif not name[:1].isupper():  # The others are caches, which git builds again.
                raise Refused("a split or sparse index is not supported")
        if position != len(data) - self._id_size:
            raise ValueError

    def _entry_at(self, data: bytes, position: int) -> tuple[bytes, int]:
        """An entry's path, and where the next entry starts."""
        start = position + self._flags_at
        start += 4 if data[start] & _HAS_EXTENDED else 2
        end = data.find(0, start)
        after = position + (end - position + 8 & ~7)
        if end < 0 or data[after - 1 : after] != b"\0":  # Or `_Skipper` would find other entries.
            raise Refused(_INVALID)
        return data[start:end], after

    def _expand(self, data: bytes, count: int) -> bytes:
        """Version 4 stores each path as the number of bytes to drop from the one before, and a new ending."""
        expanded, position, path = bytearray(data[:_HEADER_SIZE]), _HEADER_SIZE, b""
        for _ in range(count):
            at = position + self._flags_at
            at += 4 if data[at] & _HAS_EXTENDED else 2
            fixed, drop = data[position:at], data[at] & 0x7F
            while data[at] & 0x80 and drop <= len(path):
                at += 1
                drop = (drop + 1) << 7 | data[at] & 0x7F
            if drop > len(path) or len(expanded) > _MAX_EXPANDED:
                raise ValueError
            position = data.index(0, at + 1) + 1
            path = path[: len(path) - drop] + data[at + 1 : position - 1]
            expanded += _padded(fixed + path)
        return bytes(expanded + data[position:])

    def _find(self, paths: Iterable[bytes]) -> Iterator[tuple[bytes, tuple[bytes, ...]]]:
        for number, group in self._by_chunk(paths).items():
            held = self._by_path(self.parse()[number : number + 1])
            yield from ((path, held[path]) for path in group if path in held)

    def _by_chunk(self, paths: Iterable[bytes]) -> dict[int, list[bytes]]:
        firsts = [chunk.first for chunk in self.parse()]
        groups: dict[int, list[bytes]] = {}
        for path in paths:
            groups.setdefault(max(bisect_right(firsts, path) - 1, 0), []).append(path)
        return groups

    def _by_path(self, chunks: Iterable[Chunk]) -> dict[bytes, tuple[bytes, ...]]:
        held: dict[bytes, tuple[bytes, ...]] = {}
        for chunk in chunks:
            data, position = chunk.data, 0
            while position < len(data):
                path, end = self._entry_at(data, position)
                held[path] = (*held.get(path, ()), data[position:end])
                if len(held[path]) > 4:
                    raise Refused("it lists one path many times")
                position = end
        return held

    def _decode(self, raws: Iterable[bytes], flags: int) -> Entries:
        at = self._flags_at
        return tuple(
            (
                raw[at] >> 4 & 3,
                int.from_bytes(raw[24:28]),
                raw[_STAT_SIZE:at].hex(),
                int.from_bytes(raw[at + 2 : at + 4]) & flags if raw[at] & _HAS_EXTENDED else 0,
            )
            for raw in raws
        )

    def _encode(self, path: bytes, entry: Entry, status: bytes) -> bytes:
        stage, mode, object_id, extended = entry
        flags = (stage << 12 | min(len(path), 0xFFF) | (_HAS_EXTENDED << 8 if extended else 0)).to_bytes(2)
        flags += extended.to_bytes(2) if extended else b""
        return _padded(status[:24] + mode.to_bytes(4) + status[28:] + bytes.fromhex(object_id) + flags + path)


def _padded(entry: bytes) -> bytes:
    return entry + bytes(8 - len(entry) % 8)

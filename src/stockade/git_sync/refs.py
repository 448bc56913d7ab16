"""Reading and changing refs in git's files format, under git's own locks."""

from __future__ import annotations

import os
import stat
import sys

assert sys.platform == "linux"

from stockade.git_sync.packed import PackedRefs
from stockade.git_sync.trouble import Refused, is_host_trouble
from stockade.git_sync.watch import Watch, stamp

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Mapping

    from stockade.git_sync.folder import Folder, Lock

HEAD = "HEAD"
STASH = "refs/stash"
BRANCH = "refs/heads/"
SYMBOLIC = "ref: "
UNREADABLE = "unreadable"  # The value of a ref whose file is empty or cannot be read.
_ORDINARY = BRANCH, "refs/tags/", "refs/remotes/", "refs/notes/"
_MAX_DEPTH = 32
_MAX_NAME = 1024  # With a longer one, the path of its reflog could be too long for the host's git to open.
_MAX_PART = 250  # A file's name has 255 bytes, and its lock adds ".lock".
_MANY = 1000  # From here on, one pass over packed-refs is quicker than a search for each name.
_MAX_LOG = 1 << 26
_MAX_PACKED = 1 << 27
_FORBIDDEN = frozenset(" ~^:?*[\\\x7f" + "".join(map(chr, range(32))))


def is_valid_name(name: str) -> bool:
    """The rules of `git check-ref-format`, for a name under refs/ that a file system can hold."""
    raw = os.fsencode(name)
    return (
        name.startswith("refs/")
        and not name.endswith((".", "/", ".lock"))
        and not (".." in name or "@{" in name or "//" in name or "/." in name or ".lock/" in name)
        and _FORBIDDEN.isdisjoint(name)
        and name.count("/") + 1 < _MAX_DEPTH
        and len(raw) <= _MAX_NAME
        and (len(raw) <= _MAX_PART or max(map(len, raw.split(b"/"))) <= _MAX_PART)
    )


def is_ordinary(name: str) -> bool:
    """Whether commands may change the ref. Others steer git, as refs/replace does, or belong to a tool."""
    return name.startswith(_ORDINARY)


class Refs:
    """Every ref at one moment. A value is an object id, "ref: NAME", or whatever else the file held."""

    def __init__(self, loose: Mapping[str, str | None], packed: PackedRefs) -> None:
        self.loose = loose
        self.packed = packed

    def get(self, name: str) -> str | None:
        return self.loose[name] if name in self.loose else self.packed.get(name)

    def follow(self, name: str) -> str:
        """The ref that `name` stands for."""
        for _ in range(5):  # Git follows no more.
            if (value := self.get(name) or "").startswith(SYMBOLIC):
                name = value.removeprefix(SYMBOLIC)
        return name

    def resolve(self, name: str) -> str | None:
        return self.get(self.follow(name))

    def differences(self, other: Refs) -> list[str]:
        if other is self:
            return []
        names = {name for name, _ in self.loose.items() ^ other.loose.items()}
        names |= self.packed.differences(other.packed)
        ours, theirs = (refs.all().get if len(names) > _MANY else refs.get for refs in (self, other))
        return sorted(name for name in names if ours(name) != theirs(name))

    def updated(self, changes: Mapping[str, str | None]) -> Refs:
        return Refs({**self.loose, **changes}, self.packed) if changes else self

    def all(self, prefix: str = "") -> dict[str, str]:
        refs = {**self.packed.all(prefix), **self.loose}
        return {name: value for name, value in refs.items() if value and name.startswith(prefix)}

    def ordinary_values(self) -> set[str]:
        return {value for name, value in self.all().items() if is_ordinary(name) and value.isalnum()}

    def names_of(self, value: str) -> list[str]:
        names = [name for name, held in self.loose.items() if held == value]
        return names + [name for name in self.packed.names_of(value) if name not in self.loose]


class RefStore:
    """The refs of one git folder, with the HEAD of the work tree whose files are in `own`."""

    def __init__(self, folder: Folder, own: str) -> None:
        self.folder = folder
        self._own = own
        self._patience = 1 if folder.trusted else 0  # A command must not be able to stall the harness.
        self._watch = Watch(folder)
        self._packed_watch = Watch(folder)
        self._packed = PackedRefs(b"")
        # For each folder: its refs' stamps, their values, and its subfolders.
        self._listings: dict[str, tuple[dict[str, object], dict[str, str], list[str]]] = {}

    def is_stale(self) -> bool:
        return self._watch.is_stale() or self._packed_watch.is_stale()

    def snapshot(self) -> Refs:
        """Git renames every ref into place, so only folders that changed are read again."""
        loose: dict[str, str] = {}
        listings = {}
        pending = ["refs"]
        try:
            while pending:
                path = pending.pop()
                listings[path] = self._list(path) if self._watch.renew(path) else self._listings[path]
                loose |= listings[path][1]
                pending += listings[path][2]
        except BaseException:
            self._watch.forget()
            raise
        for path in self._listings.keys() - listings.keys():
            self._watch.forget(path)
        self._listings = listings
        if head := self._read_loose(HEAD):
            loose[HEAD] = head
        # Packed refs last: `git pack-refs` writes them before it removes the loose ones.
        return Refs(loose, self._read_packed())

    def current(self, name: str) -> str | None:
        return self._read_loose(name) or self._read_packed().get(name)

    def lock(self, name: str) -> Lock:
        return self.folder.lock(self._path(name), self._patience)

    def swap(self, name: str, old: str | None, new: str, write_log: Callable[[], object]) -> None:
        """Set a ref only if it still holds `old`."""
        if old is None:
            self._make_room(name)
        with self.lock(name):
            if self.current(name) != old:
                raise Refused("it was changed outside the sandbox at the same time")
            write_log()
            if new != old:
                self.put(name, new)

    def put(self, name: str, value: str) -> None:
        """The caller holds the ref's lock."""
        self.folder.write(self._path(name), os.fsencode(f"{value}\n"))

    def delete(self, expected: Mapping[str, str | None]) -> list[str]:
        """Delete each ref that still holds the expected value, and return their names."""
        locks, names = [], []
        try:
            for name, old in expected.items():
                try:
                    locks.append(self.lock(name))
                except (Refused, OSError):
                    continue
                if self.current(name) == old:
                    names.append(name)
            self.drop(names)
        finally:
            for lock in locks:
                lock.release()
        for name in names:
            for prefix in ("", "logs/"):
                above = os.path.dirname(name)
                while above.count("/") > 1 and self.folder.remove_if_empty(prefix + above):
                    above = os.path.dirname(above)
        return names

    def drop(self, names: list[str]) -> None:
        """The caller holds each ref's lock."""
        if not names:
            return
        with self.folder.lock("packed-refs", self._patience):
            packed = self._read_packed()
            if any(map(packed.get, names)):
                self.folder.write("packed-refs", packed.edited(dict.fromkeys(names)).data)
            for name in names:
                self.folder.remove(name)
                self.write_log(name, None)

    def read_log(self, name: str) -> bytes:
        return self.folder.read_lines(self._path(name, "logs/"), _MAX_LOG)

    def write_log(self, name: str, data: bytes | None) -> None:
        self.folder.write(self._path(name, "logs/"), data or None)

    def append_log(self, name: str, data: bytes) -> None:
        self.folder.append(self._path(name, "logs/"), data)

    def _path(self, name: str, prefix: str = "") -> str:
        if name == HEAD:
            return self._own + prefix + name
        if not is_valid_name(name):  # Names also come from HEAD and packed-refs, and could hold "..".
            raise Refused("it is not a valid name for a ref")
        return prefix + name

    def _make_room(self, name: str) -> None:
        """`a` and `a/b` cannot both be refs."""
        packed = self._read_packed()
        above = os.path.dirname(self._path(name))
        while "/" in above and not self.current(above):
            above = os.path.dirname(above)
        if "/" in above or packed.has_below(name) or not self._clear(name):
            raise Refused("its name clashes with another ref")
        self._clear(f"logs/{name}")

    def _clear(self, path: str, depth: int = 0) -> bool:
        """Remove the empty folders that deleted refs leave. False if there is more than that."""
        if not self.folder.is_folder(path):
            return True
        if depth < _MAX_DEPTH:
            for name in self.folder.list(path):
                self._clear(f"{path}/{name}", depth + 1)
        return self.folder.remove_if_empty(path)

    def _list(self, path: str) -> tuple[dict[str, object], dict[str, str], list[str]]:
        old_stamps, old_values, _ = self._listings.get(path, ({}, {}, []))
        stamps, values, folders = {}, {}, []
        for entry, status in self.folder.list(path).items():
            name = f"{path}/{entry}"
            if stat.S_ISDIR(status.st_mode):
                if name.count("/") < _MAX_DEPTH:
                    folders.append(name)
            elif not entry.endswith(".lock"):
                stamps[name] = now = stamp(status)
                value = old_values.get(name) if old_stamps.get(name) == now else self._read_loose(name)
                if value:
                    values[name] = value
        return stamps, values, folders

    def _read_loose(self, name: str) -> str | None:
        try:
            data = self.folder.read(self._own + name if name == HEAD else name, 8192)
        except OSError as error:
            if is_host_trouble(error):
                raise
            return UNREADABLE
        return None if data is None else os.fsdecode(data.strip()) or UNREADABLE

    def _read_packed(self) -> PackedRefs:
        if self._packed_watch.renew("packed-refs"):
            try:
                data = self.folder.read_lines("packed-refs", _MAX_PACKED)
            except BaseException:
                self._packed_watch.forget()
                raise
            if data != self._packed.data:
                self._packed = PackedRefs(data)
        return self._packed

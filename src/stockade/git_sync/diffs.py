"""Git's raw diff format, as `git log` and `git diff-tree` write it."""

from __future__ import annotations

from stockade.common.record import Record

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator

ABSENT = 0
FOLDER = 0o040000
SYMLINK = 0o120000
GITLINK = 0o160000  # A submodule.
FILE_MODES = 0o100644, 0o100755, SYMLINK

RAW = "-r", "-z", "--raw", "--no-abbrev", "--no-renames", "--ignore-submodules=none"
LOG = "log", "--stdin", "--ignore-missing", "--root", "--format=%H %P", *RAW


class Change(Record):
    path: bytes
    old_modes: tuple[int, ...]  # One for each parent.
    mode: int
    id: str  # Empty if the path is removed.
    old_id: str = ""  # In the first parent.

    @property
    def is_new_file(self) -> bool:
        return self.mode in FILE_MODES and not any(mode in FILE_MODES for mode in self.old_modes)


class Diff:
    """One commit's changes. They are parsed on each pass, since a hostile commit can have millions."""

    def __init__(self, header: bytes) -> None:
        self.commit, *self.parents = header.decode().split() or [""]
        self.lines: list[tuple[bytes, bytes]] = []

    def __iter__(self) -> Iterator[Change]:
        for line, path in self.lines:
            # A colon for each parent, then their modes and the new one, their ids likewise, and a status.
            parents = line.count(b":")
            words = line.lstrip(b":").decode().split()
            *old_modes, mode = (int(word, 8) for word in words[: parents + 1])
            ids = words[parents + 1 : -1]
            yield Change(path, tuple(old_modes), mode, ids[-1] if mode else "", ids[0])


def read_diffs(raw: bytes) -> list[Diff]:
    """A comparison of two trees has no header, and gives one diff or none."""
    diffs: list[Diff] = []
    fields = iter(raw.split(b"\0"))
    for field in fields:
        if (line := field.strip()).startswith(b":"):
            if not diffs:
                diffs.append(Diff(b""))
            diffs[-1].lines.append((line, next(fields)))
        elif line:
            diffs.append(Diff(line))
    return diffs


def read_changes(raw: bytes) -> Iterator[Change]:
    return (change for diff in read_diffs(raw) for change in diff)

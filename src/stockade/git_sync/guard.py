"""Judging one path: whether the host's git may be made to write a version of it into the work tree."""

from __future__ import annotations

import os
import stat
import sys

assert sys.platform == "linux"

from stockade.git_sync.diffs import ABSENT, GITLINK, SYMLINK
from stockade.git_sync.digest import object_id
from stockade.git_sync.folder import Folder
from stockade.policy.git.protected_paths import UNINITIALIZED_SUBMODULE_REASON

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable, Iterator

    from stockade.git_sync.diffs import Change
    from stockade.git_sync.hostindex import HostIndex
    from stockade.git_sync.objects import Quarantine
    from stockade.policy.rules import PathRules

_NO_FILE = ABSENT, ""  # A version is a mode and an object id.
_MAX_PATH = 4096
_MAX_COMPARED = 1 << 26
# HFS+ ignores these when it compares names.
_INVISIBLE = dict.fromkeys((*range(0x200C, 0x2010), *range(0x202A, 0x202F), *range(0x206A, 0x2070), 0xFEFF))


def is_safe_path(path: bytes, mode: int) -> bool:
    """Whether a path stays in the work tree and out of `.git`, as any file system may spell that."""
    if any(part in (b"", b".", b"..") for part in path.split(b"/")):
        return False
    text = path.decode(errors="replace").translate(_INVISIBLE).lower().replace("\\", "/")
    names = {part.partition(":")[0].rstrip(". ") for part in text.split("/")}
    return names.isdisjoint((".git", "git~1")) and not (mode == SYMLINK and ".gitmodules" in names)


class Guard:
    """A restricted path, which is one that commands cannot write, may only take a version of the host's.

    Those are the versions on the disk, in the host's index and in the host's HEAD. Paths are relative to
    the top of the work tree.
    """

    def __init__(self, rules: PathRules, quarantine: Quarantine, index: HostIndex, head: str | None) -> None:
        self._rules = rules
        self.repository = quarantine.repository
        self._git = quarantine.git
        self._index = index
        self.head = head
        self._head_files: dict[bytes, tuple[int, str]] | None = None
        self._pinned = {path.lower() for path in rules.get_rename_protected_paths()}
        # The file system may ignore case, as it does on a Windows drive under WSL.
        self._folded = {rule.path.lower(): rule for rule in rules.sorted_rules if not rule.is_writable}
        self._open = {rule.path.lower() for rule in rules.sorted_rules if rule.is_writable}

    def objections(self, changes: Iterable[Change]) -> Iterator[tuple[bytes, str]]:
        """Each path that may not change so, with what it is."""
        doubtful = []
        for change in changes:
            if len(change.path) > _MAX_PATH or (change.mode and not is_safe_path(change.path, change.mode)):
                yield change.path, "a path that git must never check out"
            elif reason := self._doubt(change):
                doubtful.append((change, reason))
        staged = self._index.read().lookup((change.path for change, _ in doubtful), 0) if doubtful else {}
        for change, reason in doubtful:
            in_index = [(mode, name) for _, mode, name, _ in staged[change.path]] or [_NO_FILE]
            if not self._is_hosts_version(change, in_index):
                yield change.path, reason

    def restriction(self, path: bytes) -> str | None:
        """Why commands cannot write a file there."""
        full = self._absolute(path)
        rule = self._rules.match_rule(full)
        if not rule.is_writable:
            return "outside the writable roots" if rule.kind == "scratch" else rule.reason
        if full.lower() in self._pinned or full.lower() in self._open:  # A root must not become a link.
            return "on the way to a protected path"
        for key in self._rules.path_style.iter_ancestors(full.lower()):
            if key in self._open:
                break
            if key in self._folded:
                return self._folded[key].reason
        return None

    def ways_to_restrictions(self) -> list[bytes]:
        """The restricted paths in writable folders, and the folders and links that lead to them."""
        paths = (
            *self._rules.get_rename_protected_paths(),
            *(rule.path for rule in self._rules.get_restrictions_in_roots()),
        )
        return self._relative(path for path in paths if self._rules.match_parent_rule(path).is_writable)

    def inner_roots(self) -> list[bytes]:
        """The writable roots that lie in a restricted folder of the work tree."""
        rules = self._rules
        return self._relative(
            root for root in rules.writable_roots if not rules.match_parent_rule(root).is_writable
        )

    def _absolute(self, path: bytes) -> str:
        return f"{self.repository.top}/{os.fsdecode(path)}"

    def _relative(self, paths: Iterable[str]) -> list[bytes]:
        top = f"{self.repository.top}/"
        return [os.fsencode(path.removeprefix(top)) for path in paths if path.startswith(top)]

    def _doubt(self, change: Change) -> str | None:
        if change.mode != GITLINK:
            return self.restriction(change.path)
        if GITLINK not in change.old_modes:
            return "a new submodule, whose config the host's git would obey"
        return self._pinned_submodule(change.path)

    def _is_hosts_version(self, change: Change, in_index: list[tuple[int, str]]) -> bool:
        path, version = change.path, (change.mode, change.id)
        if change.mode == GITLINK and not self._pinned_submodule(path):  # Any commit of it will do.
            return in_index[0][0] == GITLINK or self._in_head(path)[0] == GITLINK
        return version in in_index or version == self._on_disk(path) or version == self._in_head(path)

    def _pinned_submodule(self, path: bytes) -> str | None:
        """Why a submodule may not move: `git submodule update` would rewrite any file in it."""
        full = self._absolute(path)
        inside = (rule for rule in self._folded.values() if rule.path.startswith(f"{full}/"))
        for rule in (self._rules.match_rule(full), *inside):
            is_plumbing = (
                os.path.basename(rule.path) in (".git", ".gitmodules")
                or rule.reason == UNINITIALIZED_SUBMODULE_REASON
            )
            if not rule.is_writable and not is_plumbing:
                return f"a submodule with paths that commands cannot write ({rule.reason})"
        return None

    def _on_disk(self, path: bytes) -> tuple[int, str] | None:
        name, tree = os.fsdecode(path), Folder(self.repository.top, trusted=False)
        if not is_safe_path(path, 0) or not self._rules.match_rule(f"{tree.path}/{name}").is_readable:
            return None  # The verdict would tell a command whether it had guessed a hidden file.
        try:
            status = tree.look(name)
            if stat.S_ISLNK(status.st_mode):
                mode, content = SYMLINK, os.readlink(os.fsencode(f"{tree.path}/{name}"))
            elif (data := tree.read(name, _MAX_COMPARED)) is not None:
                mode, content = 0o100755 if status.st_mode & 0o100 else 0o100644, data
            else:
                return None
        except (FileNotFoundError, NotADirectoryError):
            return _NO_FILE
        except OSError:  # A command can close a folder with chmod, which does not make its files absent.
            return None
        return mode, object_id(self.repository.algorithm, b"blob", content)

    def _in_head(self, path: bytes) -> tuple[int, str]:
        if self._head_files is None:
            listing = self._git.ask("ls-tree", "-r", "-z", self.head) if self.head else b""
            self._head_files = {}
            for line in listing.split(b"\0")[:-1]:
                fields, _, name = line.partition(b"\t")
                self._head_files[name] = int(fields[:6], 8), fields.split()[2].decode()
        return self._head_files.get(path, _NO_FILE)

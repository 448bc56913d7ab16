"""Judging commits and moves of refs, by what the host's git would write when it checks out or merges them."""

from __future__ import annotations

import os
import sys

assert sys.platform == "linux"

from stockade.git_sync.diffs import LOG, RAW, read_changes, read_diffs
from stockade.git_sync.digest import object_id
from stockade.git_sync.hostgit import revisions
from stockade.git_sync.refs import STASH
from stockade.git_sync.trouble import Refused

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Collection, Iterable

    from stockade.git_sync.diffs import Change
    from stockade.git_sync.guard import Guard
    from stockade.git_sync.hostgit import HostGit
    from stockade.git_sync.lures import FolderRenames
    from stockade.git_sync.renames import FileRenames


class History:
    """Each check raises `Refused`. Commits that simply follow on from HEAD cost one call of git in all."""

    def __init__(self, git: HostGit, guard: Guard, files: FileRenames, folders: FolderRenames) -> None:
        self._git = git
        self._guard = guard
        self._files = files
        self._folders = folders
        self._head = guard.head
        self._empty_tree = object_id(guard.repository.algorithm, b"tree", b"")
        self._safe_moves: set[tuple[str | None, str | None]] = set()
        self._safe_lines = {self._head}  # Commits that add nothing for `check_line` to look at.

    def check_commits(self, tips: Collection[str], known: Iterable[str], *, are_stashes: bool) -> None:
        """Each new commit counts, since a rebase or a bisect checks out the ones in between."""
        log = self._git.ask(*LOG, "-c", "--topo-order", "--reverse", lines=revisions(tips, known))
        from_head, others = {self._head}, []
        for commit in read_diffs(log):
            self._check(commit)
            parent = commit.parents[0] if commit.parents else None
            if len(commit.parents) > 1 or parent not in from_head or self._files.brought_in(commit):
                others.append(commit)
                continue
            from_head.add(commit.commit)
            self._safe_moves.add((self._head, commit.commit))  # Each step of the way has been checked.
            if parent in self._safe_lines and not any(map(self._folders.may_concern, commit)):
                self._safe_lines.add(commit.commit)
        if others:
            self._files.check_commits(others, are_stashes=are_stashes)

    def check_move(self, old: str | None, new: str | None) -> None:
        if old != new and (old, new) not in self._safe_moves:
            raw = self._git.ask("diff-tree", *RAW, old or self._empty_tree, new or self._empty_tree)
            self._check(read_changes(raw))
            if old == self._head:
                self._files.check_new_to_head(self._files.brought_in(read_changes(raw)))
            self._safe_moves.add((old, new))

    def check_line(self, name: str, tip: str) -> None:
        """For what becomes a branch, a detached HEAD or a stash, and so may be merged with any other."""
        if tip not in self._safe_lines:
            self._folders.check(name, tip)

    def check_stash(self, stash: str) -> None:
        """Applying one merges from its first parent, takes its second as the index, and adds its third."""
        parents = self._git.ask("rev-parse", f"{stash}^@").decode().split()
        for commit in (stash, *parents[:2]):
            self.check_move(self._head, commit)
        for untracked in parents[2:3]:
            self.check_move(None, untracked)
        self.check_line(STASH, stash)

    def _check(self, changes: Iterable[Change]) -> None:
        for path, reason in self._guard.objections(changes):
            raise Refused(f"checking it out would change {os.fsdecode(path)}, which is {reason}")

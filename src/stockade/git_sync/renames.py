"""Files that a merge would take for renamed.

If a merge's base has a file Q, and one side has a restricted file P that resembles it in its place, git
writes the other side's edits of Q into P. That takes a base that lacks P. So when commits bring P in, or
lack it, no writable file in the history that a base could come from may resemble it.
"""

from __future__ import annotations

import os
import sys

assert sys.platform == "linux"

from stockade.git_sync.diffs import ABSENT, FILE_MODES, LOG, RAW, read_changes, read_diffs
from stockade.git_sync.digest import object_id
from stockade.git_sync.hostgit import revisions
from stockade.git_sync.trouble import Refused

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Collection, Iterable

    from stockade.git_sync.diffs import Change, Diff
    from stockade.git_sync.guard import Guard
    from stockade.git_sync.objects import Quarantine
    from stockade.git_sync.refs import Refs

    Files = dict[tuple[int, str], bytes]  # A path for each mode and object id.


class FileRenames:
    """`tips` are all the new commits that came with one command. Each check raises `Refused`."""

    def __init__(self, quarantine: Quarantine, guard: Guard, host: Refs, tips: Collection[str]) -> None:
        self._quarantine = quarantine
        self._git = quarantine.git
        self._guard = guard
        self._host = host
        self._tips = tips
        self._empty_blob = object_id(quarantine.repository.algorithm, b"blob", b"")
        self._cleared: Files = {}

    def brought_in(self, changes: Iterable[Change]) -> Files:
        return {(c.mode, c.id): c.path for c in changes if c.is_new_file and self._guard.restriction(c.path)}

    def check_commits(self, commits: list[Diff], *, are_stashes: bool) -> None:
        against_head = self._against_head(commits)
        # A stash's untracked files are a commit that lacks everything else. Its base is checked as a move.
        lacked = {} if are_stashes else {diff.commit: self._taken_out(diff) for diff in against_head}
        gained = {diff.commit: self.brought_in(diff) for diff in against_head}
        added = {commit.commit: self.brought_in(commit) for commit in commits}
        suspects = [name for name in added if added[name] or gained.get(name) or lacked.get(name)]
        if not suspects:
            return
        # What follows reads whole histories, which the commits of a merged branch of the host's do not need.
        lines = revisions(suspects, self._host.ordinary_values())
        new = self._git.ask("rev-list", "--ignore-missing", "--stdin", lines=lines).decode().split()
        self.check_new_to_head(_union(gained, new))
        self._compare(_union(added, new), [f"{name}^@" for name in new if added.get(name)])
        self._compare(_union(lacked, new), [name for name in new if lacked.get(name)])

    def check_new_to_head(self, files: Files) -> None:
        """While HEAD lacked these, any branch could be given a decoy, and be merged later."""
        if files.keys() - self._cleared.keys():
            self._compare(files, [*self._host.ordinary_values(), *(f"{tip}^@" for tip in self._tips)])
            self._cleared |= files

    def _against_head(self, commits: list[Diff]) -> list[Diff]:
        if not self._guard.head:
            return commits
        lines = (f"{commit.commit} {self._guard.head}" for commit in commits)  # As if HEAD were its parent.
        return read_diffs(self._git.ask("diff-tree", "--stdin", "--diff-filter=ADT", *RAW, lines=lines))

    def _taken_out(self, changes: Iterable[Change]) -> Files:
        removed = (c for c in changes if c.mode == ABSENT and c.old_modes[0] in FILE_MODES)
        return {(c.old_modes[0], c.old_id): c.path for c in removed if self._guard.restriction(c.path)}

    def _compare(self, restricted: Files, history: list[str]) -> None:
        if not restricted or not history:
            return
        versions = read_changes(self._git.ask(*LOG, "-c", lines=history))
        writable = {
            (change.mode, change.id): change.path
            for change in versions
            if change.mode in FILE_MODES and not self._guard.restriction(change.path)
        }
        trees = self._as_tree(writable, "old"), self._as_tree(restricted, "new")
        found = self._git.ask("diff-tree", "-M", "-l0", "--diff-filter=R", "--name-status", *trees)
        if found:
            old, new = (int(name.partition(b"-")[2]) for name in found.split()[1:3])
            source, target = list(writable.values())[old], list(restricted.values())[new]
            raise Refused(
                f"a merge could take {os.fsdecode(target)}, which is {self._guard.restriction(target)}, "
                f"for a renamed {os.fsdecode(source)} and write to it; "
                "read the other branches before you make this change outside the sandbox"
            )

    def _as_tree(self, files: Files, prefix: str) -> str:
        """A flat tree of numbered files, so that git itself says which resemble each other."""
        present = self._quarantine.kinds(name for _, name in files)  # A partial clone lacks old versions.
        lines = (
            f"{mode:o} blob {name}\t{prefix}-{number}"
            for number, (mode, name) in enumerate(files)
            if name in present and name != self._empty_blob  # A merge pairs no empty files.
        )
        return self._git.ask("mktree", "--missing", lines=lines).decode().strip()


def _union(by_commit: dict[str, Files], commits: Iterable[str]) -> Files:
    return {key: path for commit in commits for key, path in by_commit.get(commit, {}).items()}

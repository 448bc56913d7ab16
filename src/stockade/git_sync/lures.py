"""Folders that a merge would take for renamed.

If one side of a merge removes a folder and has its files elsewhere, git moves there what the other side
adds to it: once `docs/*` is at the top, a new `docs/.agents/x` becomes `.agents/x`. Such a file is a lure.
Either change is an ordinary one, so what is refused is the two together, on lines of history that differ.
"""

from __future__ import annotations

import os
import sys

assert sys.platform == "linux"

from stockade.git_sync.diffs import ABSENT, FOLDER, LOG, RAW, read_changes, read_diffs
from stockade.git_sync.hostgit import revisions
from stockade.git_sync.refs import BRANCH, HEAD
from stockade.git_sync.trouble import Refused

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Collection, Iterable, Iterator

    from stockade.git_sync.diffs import Change
    from stockade.git_sync.guard import Guard
    from stockade.git_sync.hostgit import HostGit
    from stockade.git_sync.refs import Refs

_MAX_PATHSPECS = 100
_MAX_ARGUMENTS = 10_000


class _Step:
    """What one commit does, against one of its parents."""

    def __init__(self, commit: str, parents: list[str]) -> None:
        self.commit = commit
        self.parents = parents
        self.removed: set[bytes] = set()  # Folders.
        self.lures: dict[bytes, list[bytes]] = {}  # By the folder whose rename would move them.


class FolderRenames:
    """`others` gives the lines of history besides the host's branches: stashes, and the command's own."""

    def __init__(self, git: HostGit, guard: Guard, host: Refs, others: Callable[[], Iterable[str]]) -> None:
        self._git = git
        self._guard = guard
        self._host = host
        self._others = others
        # The folders that a rename would have to lead to, by the name in them that leads on.
        self._destinations: dict[bytes, list[bytes]] = {}
        for path in guard.ways_to_restrictions():
            folder, name = os.path.split(path)
            self._destinations.setdefault(name.lower(), []).append(folder)

    def may_concern(self, change: Change) -> bool:
        if change.mode == ABSENT:
            return b"/" in change.path
        return change.is_new_file and any(self._luring_folders(change.path))

    def check(self, name: str, tip: str) -> None:
        """Raises `Refused` if the ref may not get that value."""
        held = {ref: value for ref, value in self._host.all(BRANCH).items() if value.isalnum()}
        if (head := self._host.get(HEAD) or "").isalnum():
            held[HEAD] = head
        if tip in held.values():  # It was checked when it got there.
            return
        # Not the ref's old value, or a rebased branch would clash with its former self.
        lines = {tip, *(value for ref, value in held.items() if ref != name), *self._others()}
        new = revisions([tip], held.values())
        steps = list(self._steps(new, ()))
        for ours in steps:
            self._refuse_namesakes_of_roots(ours)
        for ours in self._worth_comparing(steps, new, lines):
            for theirs in self._steps(revisions(lines, [ours.commit]), _tops([ours])):
                for adder, remover in ((ours, theirs), (theirs, ours)):
                    for folder in sorted(adder.lures.keys() & remover.removed):
                        if not self._descends(theirs.commit, ours.commit):
                            self._refuse_unless_inherited(adder, remover, folder)

    def _worth_comparing(self, steps: list[_Step], new: list[str], lines: set[str]) -> list[_Step]:
        """Those whose other half is anywhere in `lines`. A pull can bring hundreds, and this reads once."""
        if len(steps) <= 1:
            return steps
        listing = self._git.ask("rev-list", "--parents", "--ignore-missing", "--stdin", lines=new).decode()
        graph = {commit: parents for commit, *parents in map(str.split, listing.splitlines())}
        starts = {parent for parents in graph.values() for parent in parents if parent not in graph}
        starts.update(commit for commit, parents in graph.items() if not parents)
        lured: set[bytes] = set()
        removed: set[bytes] = set()
        for other in self._steps(revisions(lines, self._bases(*starts)), _tops(steps)):
            lured.update(other.lures)
            removed.update(other.removed)
        return [step for step in steps if step.removed & lured or not removed.isdisjoint(step.lures)]

    def _refuse_unless_inherited(self, adder: _Step, remover: _Step, folder: bytes) -> None:
        """A branch that has merged main repeats main's steps, which are judged where they were first made."""
        is_inherited = self._inherits(adder, adder.lures[folder]) or self._inherits(remover, [folder])
        # Of several bases git makes up one, for which an inherited change can be new.
        if not is_inherited or len(self._bases(adder.commit, remover.commit)) != 1:
            raise Refused(_explain(adder, remover, folder))

    def _inherits(self, step: _Step, paths: list[bytes]) -> bool:
        """Whether it is a merge that takes these paths from the only parent that changed them."""
        if len(step.parents) != 2 or len(bases := self._bases(*step.parents)) != 1:
            return False
        return any(
            self._agree(idle, bases[0], paths) and self._agree(active, step.commit, paths)
            for idle, active in (step.parents, step.parents[::-1])
        )

    def _steps(self, lines: list[str], within: Collection[bytes]) -> Iterator[_Step]:
        """Those that remove a folder or add a lure. `within` only saves time."""
        paths = map(os.fsdecode, within if len(within) <= _MAX_PATHSPECS else ())
        # Without --sparse, a search by path can leave out a merge that agrees with one of its parents.
        options = "-m", "-t", "--full-history", "--sparse", "--diff-filter=AD"
        for diff in read_diffs(self._git.ask(*LOG, *options, "--", *paths, lines=lines)):
            step = _Step(diff.commit, diff.parents)
            for change in diff:
                if change.old_modes == (FOLDER,):
                    step.removed.add(change.path)
                elif change.is_new_file:
                    for folder in self._luring_folders(change.path):
                        step.lures.setdefault(folder, []).append(change.path)
            if step.removed or step.lures:
                yield step

    def _luring_folders(self, path: bytes) -> Iterator[bytes]:
        """The folders above `path` that could be renamed so that it becomes a restricted one."""
        parts = path.split(b"/")
        for depth in range(1, len(parts)):
            for destination in self._destinations.get(parts[depth].lower(), ()):
                if self._guard.restriction(os.path.join(destination, *parts[depth:])):
                    yield b"/".join(parts[:depth])

    def _refuse_namesakes_of_roots(self, step: _Step) -> None:
        """In a workspace `app`, moving `app/x/app/*` to `app` reads as a rename of `app/x` to above it."""
        for root in self._guard.inner_roots():
            for folder in step.removed:
                above, name = os.path.split(folder)
                if name == os.path.basename(root) and above != root and not self._guard.restriction(above):
                    raise Refused(
                        f"it removes {os.fsdecode(folder)}, after which a merge could move files out of "
                        f"{os.fsdecode(root)}; read the other branches before you do that outside the sandbox"
                    )

    def _descends(self, commit: str, ancestor: str) -> bool:
        return not self._git.ask("rev-list", "-1", ancestor, f"^{commit}")

    def _agree(self, one: str, other: str, paths: list[bytes]) -> bool:
        changed = (change.path for change in read_changes(self._git.ask("diff-tree", "-t", *RAW, one, other)))
        return set(paths).isdisjoint(changed)

    def _bases(self, *commits: str) -> list[str]:
        """The last commits that all of these share. To find none is never the laxer answer."""
        if len(commits) > _MAX_ARGUMENTS:
            return []
        try:
            return self._git.ask("merge-base", "--octopus", "--all", *commits).decode().split()
        except Refused:  # Git fails if there is none.
            return []


def _tops(steps: Iterable[_Step]) -> set[bytes]:
    return {folder.partition(b"/")[0] for step in steps for folder in (*step.removed, *step.lures)}


def _explain(adder: _Step, remover: _Step, folder: bytes) -> str:
    return (
        f"{adder.commit[:10]} adds {os.fsdecode(adder.lures[folder][0])} and {remover.commit[:10]} removes "
        f"{os.fsdecode(folder)}, so merging them could move that file to a path that commands cannot write; "
        "read both before you make this change outside the sandbox"
    )

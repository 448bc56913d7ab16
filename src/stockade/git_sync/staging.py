"""Merging a command's changes to the index into the host's, path by path."""

from __future__ import annotations

import os
import sys

assert sys.platform == "linux"

from stockade.git_sync.diffs import ABSENT, FILE_MODES, GITLINK, Change
from stockade.git_sync.index import INTENT_TO_ADD, SKIP_WORKTREE
from stockade.git_sync.report import DETAIL
from stockade.git_sync.trouble import Refused

TYPE_CHECKING = False
if TYPE_CHECKING:
    from stockade.git_sync.changes import Changes
    from stockade.git_sync.index import Entries, Index
    from stockade.git_sync.mirror import Mirror
    from stockade.git_sync.report import Report
    from stockade.git_sync.vetting import Vetting


class Staging:
    """The command's file is never copied: its cached trees could put anything into the host's next commit."""

    def __init__(self, mirror: Mirror, changes: Changes, vetting: Vetting, report: Report) -> None:
        self._mirror = mirror
        self._path = mirror.repository.index_path
        self._index = changes.index
        self._flags = changes.index_flags
        self._report = report
        self._accepted = dict(changes.staged)
        self._is_exact = True  # Whether the host's index will have the same entries as the view's.
        proposed: list[Change] = []
        for path, (old, new) in changes.staged.items():
            if problem := self._problem(new, vetting):
                self._refuse(path, problem)
            else:
                old_modes = tuple(mode for _, mode, _, _ in old)
                versions = [(mode, name) for _, mode, name, _ in new]
                if all(stage or flags & INTENT_TO_ADD for stage, _, _, flags in new):
                    versions.append((ABSENT, ""))  # The host's next commit could leave the path out.
                proposed += [Change(path, old_modes, mode, name) for mode, name in versions]
        try:
            for path, reason in vetting.guard.objections(proposed):
                self._refuse(path, f"it is {reason}")
        except Refused as error:
            self._refuse_all(error)

    def merge(self) -> Index | None:
        """The host's next index, if it changes. The caller holds its lock."""
        host = self._mirror.host_index.read()
        self._is_exact &= host is self._mirror.matching_index
        try:
            host.parse(self._mirror.index)
            for path, held in host.lookup(self._accepted, self._flags).items():
                if held not in self._accepted[path]:
                    self._refuse(path, "it was staged outside the sandbox at the same time")
            # Stat data could be forged to hide an edit. Git checks the content of a file that is no older
            # than the index, so only such data is taken, and the index keeps its time.
            stat_data = self._index.stat_data(self._accepted, self._mirror.host_index.time)
            while self._accepted:
                merged = host.edited({path: new for path, (_, new) in self._accepted.items()}, stat_data)
                # In a conflict git itself has a path both as a file and as a folder.
                clashes = merged.clashes(
                    path for path, (_, new) in self._accepted.items() if new and not new[0][0]
                )
                if not clashes:
                    return merged
                for path in clashes:
                    self._refuse(path, "the index would have it both as a file and as a folder")
        except Refused as error:
            self._refuse_all(error)
        return None

    def settle(self, written: Index | None) -> None:
        self._mirror.matching_index = written if self._is_exact else None
        if not self._is_exact:
            self._mirror.mark_behind()

    def _problem(self, entries: Entries, vetting: Vetting) -> str | None:
        stages = [entry[0] for entry in entries]
        if stages != sorted(set(stages)) or (0 in stages and len(stages) > 1):
            return "its entries contradict each other"
        for _, mode, name, flags in entries:
            if mode not in (*FILE_MODES, GITLINK) or not self._mirror.repository.is_id(name):
                return "its entry is not valid"
            # A partial clone never fetches what its sparse checkout leaves out.
            may_be_absent = bool(self._mirror.repository.partial and flags & SKIP_WORKTREE)
            if mode != GITLINK and (problem := vetting.blob_problem(name, may_be_absent=may_be_absent)):
                return problem
        return None

    def _refuse(self, path: bytes, reason: str) -> None:
        self._is_exact = False
        if self._accepted.pop(path, None):
            name = os.fsdecode(path)
            self._report.add(self._path, f"{name[:500]} was not staged: {reason}", name, DETAIL)

    def _refuse_all(self, error: Refused) -> None:
        self._is_exact = False
        self._accepted.clear()
        self._report.add(self._path, f"the host's index stays as it was: {error}")

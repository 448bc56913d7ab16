"""Delivering the objects that a set of changes names, and finding which of them the host may point at."""

from __future__ import annotations

import sys

assert sys.platform == "linux"

from stockade.git_sync import reflog
from stockade.git_sync.diffs import GITLINK
from stockade.git_sync.history import History
from stockade.git_sync.layout import COMMIT_FILES
from stockade.git_sync.lures import FolderRenames
from stockade.git_sync.refs import BRANCH, HEAD, STASH, is_ordinary
from stockade.git_sync.renames import FileRenames
from stockade.git_sync.trouble import Refused

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable

    from stockade.git_sync.changes import Changes
    from stockade.git_sync.guard import Guard
    from stockade.git_sync.objects import Quarantine
    from stockade.git_sync.refs import Refs, RefStore

_MAX_ATTEMPTS = 64
_FEW = 16  # For more values than this, listing all refs once is quicker than searching them for each.


class Vetting:
    """A tip is an id that a ref, a reflog entry or a merge's state names. It should lead to a commit."""

    def __init__(self, quarantine: Quarantine, guard: Guard, host: Refs, store: RefStore, changes: Changes):
        self._quarantine = quarantine
        self._is_id = quarantine.repository.is_id
        self._host = host
        self._store = store
        self._changes = changes
        self.guard = guard

        tips, stashes = self._named_tips()
        blobs = {name for _, new in changes.staged.values() for _, mode, name, _ in new if mode != GITLINK}
        self.established = self._find_established(tips | stashes)  # Values that the host's own refs hold.
        self._identify(tips | stashes | self.established, blobs)

        # Objects that the host did not get, with the reason.
        self._missing = {
            tip: f"{tip} is not a commit that exists" for tip in tips | stashes if not self.commit_of(tip)
        }
        boundary = [value for value in self.established if self.commit_of(value)]
        if quarantine.repository.partial:  # Any of the host's branches may have blobs that it never fetched.
            boundary += filter(self._is_id, host.ordinary_values())
        fresh = (tips | stashes) - self.established - self._missing.keys()
        wanted = [*fresh, *(name for name in blobs if self._kinds.get(name) == "blob")]
        self._missing |= sift(wanted, lambda some: quarantine.deliver(some, boundary))
        fresh -= self._missing.keys()

        files = FileRenames(quarantine, guard, host, fresh)
        folders = FolderRenames(quarantine.git, guard, host, self._other_lines)
        self.history = History(quarantine.git, guard, files, folders)
        self._objections = dict(self._missing)  # Tips that no ref may get, with the reason.
        self._check_commits(list(fresh & tips), boundary, are_stashes=False)
        self._check_commits(list(fresh - tips), boundary, are_stashes=True)

    def commit_of(self, tip: str | None) -> str | None:
        return self._commits.get(tip or "")

    def is_delivered(self, tip: str) -> bool:
        return tip in self._commits and tip not in self._missing

    def is_sound(self, tip: str) -> bool:
        return self.commit_of(tip) == tip and tip not in self._objections

    def require(self, tip: str, *, may_be_tag: bool = False) -> None:
        if tip in self._objections:
            raise Refused(self._objections[tip])
        if not (commit := self.commit_of(tip)) or (commit != tip and not may_be_tag):
            raise Refused("it does not name a commit")

    def blob_problem(self, name: str, *, may_be_absent: bool) -> str | None:
        kind = self._kinds.get(name)
        if kind == "blob" or (kind is None and may_be_absent):
            return self._missing.get(name) if kind else None
        return f"{name} is not a blob that exists"

    def _named_tips(self) -> tuple[set[str], set[str]]:
        """Those that are not stashes, and those that are."""
        changes = self._changes
        tips, stashes = {changes.refs.get(name) or "" for name in changes.names}, set[str]()
        for name, entries in changes.entries.items():
            (stashes if name == STASH else tips).update(entry.value for entry in entries)
        for name in COMMIT_FILES:
            (stashes if name == "MERGE_AUTOSTASH" else tips).update(changes.ids_in(name))
        return set(filter(self._is_id, tips)), set(filter(self._is_id, stashes))

    def _find_established(self, tips: set[str]) -> set[str]:
        host, changes = self._host, self._changes
        names = HEAD, *filter(is_ordinary, (*changes.names, changes.refs.follow(HEAD)))
        known = set(filter(self._is_id, (host.resolve(name) or "" for name in names)))
        old = [tip for tip in tips - known if not self._quarantine.has_loose(tip)]
        if len(old) > _FEW:
            return known | host.ordinary_values().intersection(old)
        return known | {tip for tip in old if any(map(is_ordinary, host.names_of(tip)))}

    def _identify(self, tips: set[str], blobs: set[str]) -> None:
        # Git keeps HEAD on a commit. Taking that on trust spares an everyday commit a call of git.
        head = {self.guard.head: "commit"} if self.guard.head in tips else {}
        self._kinds = head | self._quarantine.kinds((tips | blobs) - head.keys())
        self._commits = {tip: tip for tip in tips if self._kinds.get(tip) == "commit"}
        tags = {f"{tip}^{{commit}}": tip for tip in tips if self._kinds.get(tip) == "tag"}
        self._commits |= {tags[asked]: found for asked, (found, _) in self._quarantine.resolve(tags).items()}

    def _check_commits(self, tips: list[str], boundary: list[str], *, are_stashes: bool) -> None:
        def check(some: list[str], known: Iterable[str]) -> None:
            self.history.check_commits(some, known, are_stashes=are_stashes)

        try:
            if tips:
                check(tips, boundary)
        except Refused:
            # The commit at fault may be the host's own, on a branch that was merged.
            everything = self._host.ordinary_values()
            self._objections |= sift(tips, lambda some: check(some, everything))

    def _other_lines(self) -> set[str]:
        """What may be merged besides the host's branches: the command's own, and all stashes."""
        changes = self._changes
        proposed = [changes.refs.get(name) or "" for name in changes.names if name.startswith((HEAD, BRANCH))]
        proposed += (entry.value for entry in changes.entries[STASH])
        held = reflog.values(self._store.read_log(STASH))
        return {*filter(self.is_sound, proposed), *filter(self._is_id, held)}


def sift(names: list[str], attempt: Callable[[list[str]], None]) -> dict[str, str]:
    """Try all at once, and halve what fails, so that one bad object does not hold back the rest."""
    failed: dict[str, str] = {}
    pending, attempts = [names] if names else [], 0
    while pending:
        group = pending.pop()
        attempts += 1
        try:
            attempt(group)
        except Refused as error:
            if len(group) == 1 or attempts > _MAX_ATTEMPTS:
                failed |= dict.fromkeys(group, str(error))
            else:
                pending += group[: len(group) // 2], group[len(group) // 2 :]
    return failed

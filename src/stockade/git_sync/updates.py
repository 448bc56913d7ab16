"""Which of a command's changes to refs and HEAD the host takes, and making them with their reflogs."""

from __future__ import annotations

import os
import sys

assert sys.platform == "linux"

from stockade.git_sync import reflog
from stockade.git_sync.recovery import REPLACED, keep
from stockade.git_sync.reflog import LogEntry
from stockade.git_sync.refs import BRANCH, HEAD, SYMBOLIC, is_ordinary, is_valid_name
from stockade.git_sync.trouble import Refused

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from stockade.git_sync.changes import Changes
    from stockade.git_sync.mirror import Mirror
    from stockade.git_sync.refs import Refs
    from stockade.git_sync.vetting import Vetting


class RefUpdates:
    """Making one checks the refs. HEAD is checked in `apply`, since it depends on which of them moved."""

    def __init__(
        self,
        mirror: Mirror,
        changes: Changes,
        host: Refs,
        vetting: Vetting,
        refuse: Callable[[str, Refused, str], None],
    ) -> None:
        self._mirror = mirror
        self._changes = changes
        self._host = host
        self._vetting = vetting
        self._history = vetting.history
        self._report_refusal = refuse
        self._store = mirror.host_refs
        self._is_id = mirror.repository.is_id
        self._head = host.resolve(HEAD)
        self._failed: set[str] = set()
        self._occupied = self._branches_of_other_worktrees() if changes.names else set()
        # The values of deleted branches, which a rename gives to new ones.
        self._vacated = {
            host.get(name) for name in changes.names if name.startswith(BRANCH) and not changes.refs.get(name)
        }
        self._remote_names: dict[str, set[str]] = {}  # Of the remote-tracking branches at each commit.
        self._updates = [name for name in changes.names if self._passes(name)]

    def apply(self) -> None:
        refs, current = self._changes.refs, self._host.follow(HEAD)
        deleted = [name for name in self._updates if refs.get(name) is None]
        # The branch that HEAD is on goes only once HEAD has left it, unless a new name needs its place.
        is_put_off = current in deleted and not (self._is_in_the_way(current) and self._is_head_leaving())
        self._delete([name for name in deleted if name != current or not is_put_off])
        for name in self._updates:
            if name != HEAD and (new := refs.get(name)):
                try:
                    self._move(name, new)
                except Refused as error:
                    self._refuse(name, error)
        self._apply_head()
        if is_put_off and self._store.current(HEAD) == SYMBOLIC + current:
            self._refuse(current, Refused("HEAD is on that branch"))
        elif is_put_off:
            self._delete([current])

    def _passes(self, name: str) -> bool:
        new = self._changes.refs.get(name)
        if new == self._host.get(name):
            return False  # The host has made the same change.
        try:
            if name != HEAD:
                self._check_name(name)
                if new is not None:
                    self._check_value(name, new)
        except Refused as error:
            self._refuse(name, error)
            return False
        return True

    def _check_name(self, name: str) -> None:
        if not is_ordinary(name):
            raise Refused("only branches, tags, remote-tracking branches, notes and the stash come back")
        short = name.split("/", 2)[2]
        misleading = short.startswith(("-", "refs/")) or short == HEAD or self._is_id(short.lower())
        if not is_valid_name(name) or (misleading and not self._host.get(name)):
            raise Refused("git would take that name for something else")
        if any((refs.get(name) or "").startswith(SYMBOLIC) for refs in (self._host, self._changes.refs)):
            raise Refused("of symbolic refs, only HEAD comes back")
        if name in self._occupied:
            raise Refused("another worktree has it checked out")

    def _check_value(self, name: str, new: str) -> None:
        self._vetting.require(new, may_be_tag=name.startswith("refs/tags/"))
        old = self._host.get(name)
        if not name.startswith("refs/notes/") and (old or not self._is_second_name(name, new)):
            self._history.check_move(self._vetting.commit_of(old) or self._head, new)
        if name.startswith(BRANCH):
            self._history.check_line(name, new)

    def _is_second_name(self, name: str, value: str) -> bool:
        """A renamed branch, or one made from its namesake on a remote, offers the host nothing new."""
        if not name.startswith(BRANCH) or name == self._host.follow(HEAD):
            return False
        if value not in self._vetting.established:
            return False
        if value not in self._remote_names:
            remote = (other for other in self._host.names_of(value) if other.startswith("refs/remotes/"))
            self._remote_names[value] = {"".join(other.split("/", 3)[3:]) for other in remote}
        return value in self._vacated or name.removeprefix(BRANCH) in self._remote_names[value]

    def _is_in_the_way(self, name: str) -> bool:
        return any(other.startswith(f"{name}/") or name.startswith(f"{other}/") for other in self._updates)

    def _is_head_leaving(self) -> bool:
        refs = self._changes.refs
        commit = self._vetting.commit_of(refs.resolve(HEAD))
        is_asked = HEAD in self._updates and refs.follow(HEAD) not in self._failed
        return is_asked and bool(commit) and self._may_check_out(commit)

    def _move(self, name: str, new: str) -> None:
        old = self._mirror.refs.get(name)

        def record() -> None:
            if not name.startswith("refs/tags/"):
                self._store.append_log(name, self._log(name, old, new))
            elif old and self._is_id(old):
                keep(self._store, REPLACED, name, old)

        self._store.swap(name, old, new, record)

    def _delete(self, names: list[str]) -> None:
        expected = {name: self._mirror.refs.get(name) for name in names}
        for name, old in expected.items():
            if old and self._is_id(old) and self._store.current(name) == old:
                keep(self._store, REPLACED, name, old, self._store.read_log(name))
        for name in expected.keys() - self._store.delete(expected):
            self._refuse(name, Refused("it was changed or locked outside the sandbox at the same time"))

    def _apply_head(self) -> None:
        old, new = self._mirror.refs.get(HEAD), self._changes.refs.get(HEAD) or ""
        is_moved = HEAD in self._updates
        try:
            commit: str | None = new
            if new.startswith(SYMBOLIC):
                commit = self._commit_of_branch(new.removeprefix(SYMBOLIC))
            elif is_moved:
                self._vetting.require(new)
                self._history.check_line(HEAD, new)
            if is_moved:
                self._history.check_move(self._head, commit)
            log = self._log(HEAD, self._head, commit) if commit else b""
            if is_moved and not commit and old and self._is_id(old):  # An unborn branch gets no log entry.
                keep(self._store, REPLACED, HEAD, old)
            if is_moved or log:
                self._store.swap(HEAD, old, new, lambda: self._store.append_log(HEAD, log))
        except Refused as error:
            if is_moved:
                self._refuse(HEAD, error)

    def _commit_of_branch(self, branch: str) -> str | None:
        """As the host now has it. None if it is unborn."""
        if not (branch.startswith(BRANCH) and is_valid_name(branch)):
            raise Refused("HEAD may only name a branch or a commit")
        commit = self._store.current(branch)
        if commit and not self._is_id(commit):
            commit = self._store.snapshot().resolve(branch)
        if not commit and branch in self._failed:
            raise Refused(f"{branch} did not come back")
        return commit

    def _log(self, name: str, old: str | None, new: str) -> bytes:
        """The command's own entries, from the value that the host really had to the one that it gets."""
        entries = [] if self._failed and name == HEAD else self._changes.entries.get(name, [])
        entries = [entry for entry in entries if self._vetting.is_sound(entry.value)]
        if name == HEAD:
            for number, entry in enumerate(entries):
                if not self._is_safe_way_back(entry):  # With a prefix, git no longer reads it as a switch.
                    entries[number] = entry.replace(message=b"stockade: " + entry.message)
        if (entries[-1].value if entries else old) != new:
            entries.append(LogEntry(new, b"stockade: moved in a sandbox"))
        return reflog.chain(old, entries)

    def _is_safe_way_back(self, entry: LogEntry) -> bool:
        """`git checkout -` takes its target from the message, where a command could name a refused commit."""
        if (origin := reflog.switched_from(entry)) is None:
            return True
        if self._is_id(origin):
            commit = origin if origin == self._head or self._vetting.is_sound(origin) else None
        else:
            # Once the branch is deleted, git would read these as an abbreviated id or as a recovery ref.
            digits = origin.rpartition("-g")[2].lower()
            if (len(digits) >= 4 and not digits.strip("0123456789abcdef")) or origin.startswith("stockade/"):
                return False
            commit = self._store.current(BRANCH + origin) if is_valid_name(BRANCH + origin) else None
        return self._is_id(commit or "") and self._may_check_out(commit)

    def _may_check_out(self, commit: str | None) -> bool:
        try:
            self._history.check_move(self._head, commit)
        except Refused:
            return False
        return True

    def _refuse(self, name: str, error: Refused) -> None:
        self._failed.add(name)
        self._report_refusal(name, error, self._changes.refs.get(name) or "")

    def _branches_of_other_worktrees(self) -> set[str]:
        host, own = self._mirror.host, self._mirror.repository.own
        others = {"", *(f"worktrees/{name}/" for name in host.list("worktrees"))} - {own}
        if self._mirror.repository.bare:
            others.discard("")
        return {
            os.fsdecode(host.read(f"{other}HEAD") or b"").strip().removeprefix(SYMBOLIC) for other in others
        }

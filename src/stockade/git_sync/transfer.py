"""Bringing a command's changes to the real repository: objects, then refs, the index and merge state."""

from __future__ import annotations

import os
import sys

assert sys.platform == "linux"

from stockade.git_sync.folder import LARGE
from stockade.git_sync.guard import Guard
from stockade.git_sync.recovery import KEPT, REPLACED, keep
from stockade.git_sync.refs import HEAD, STASH
from stockade.git_sync.report import DETAIL
from stockade.git_sync.staging import Staging
from stockade.git_sync.stash import merge_stash
from stockade.git_sync.trouble import Refused
from stockade.git_sync.updates import RefUpdates
from stockade.git_sync.vetting import Vetting

TYPE_CHECKING = False
if TYPE_CHECKING:
    from stockade.git_sync.changes import Changes
    from stockade.git_sync.mirror import Mirror
    from stockade.git_sync.objects import Quarantine
    from stockade.git_sync.report import Report
    from stockade.policy.rules import PathRules


class Transfer:
    """Making one delivers and checks the objects, which is slow and changes no ref. `apply` is quick."""

    def __init__(
        self, rules: PathRules, mirror: Mirror, quarantine: Quarantine, changes: Changes, report: Report
    ) -> None:
        self._mirror = mirror
        self._changes = changes
        self._report = report
        self._store = mirror.host_refs
        host = mirror.recent_host_refs((HEAD, changes.refs.follow(HEAD), *changes.names))
        self._head = host.resolve(HEAD)
        quarantine.admit(lambda path, reason: report.add(path, reason, rank=DETAIL))
        guard = Guard(rules, quarantine, mirror.host_index, self._head)
        self._vetting = Vetting(quarantine, guard, host, self._store, changes)
        self._history = self._vetting.history
        self._staging = Staging(mirror, changes, self._vetting, report)
        self._updates = RefUpdates(mirror, changes, host, self._vetting, self._refuse)

    def apply(self, patience: float) -> None:
        """Raises `Busy`, with nothing changed, if the host's index is needed and locked."""
        if self._changes.staged:
            with self._mirror.host.lock(self._mirror.repository.index_path, patience):
                index = self._staging.merge()
                if index:
                    self._mirror.host_index.write(index, self._updates.apply)
                else:
                    self._updates.apply()
            self._staging.settle(index)
        else:
            self._updates.apply()
        self._apply_stash()
        self._apply_files()

    def _apply_stash(self) -> None:
        pushed, dropped = [], self._changes.dropped_stashes
        for entry in self._changes.entries[STASH]:
            try:
                self._vetting.require(entry.value)
                self._history.check_stash(entry.value)
                pushed.append(entry)
            except Refused as error:
                self._refuse(STASH, error, entry.value)
        if not pushed and not dropped:
            return
        try:
            merge_stash(self._store, pushed, dropped)
        except Refused as error:
            for value in [entry.value for entry in pushed] or [""]:
                self._refuse(STASH, error, value)

    def _apply_files(self) -> None:
        for name, data in self._changes.files.items():
            values = self._changes.ids_in(name)
            try:
                for value in values:
                    self._check_state(name, value)
                lines = "".join(f"{value}\n" for value in values).encode()
                self._write_state(name, lines or data)
            except Refused as error:
                if name != "ORIG_HEAD":  # A convenience, which the next merge or reset overwrites.
                    self._refuse(name, error, values[0] if values else "")
                self._mirror.mark_behind()

    def _check_state(self, name: str, value: str) -> None:
        self._vetting.require(value, may_be_tag=True)
        if name == "ORIG_HEAD":  # People reset to it.
            self._history.check_move(self._head, value)
        elif name == "MERGE_AUTOSTASH":
            self._history.check_stash(value)

    def _write_state(self, name: str, data: bytes | None) -> None:
        mirror = self._mirror
        path = mirror.repository.own + name
        old = mirror.host.read(path, LARGE)
        if old not in (mirror.files[name], self._changes.files[name]):
            raise Refused("it was changed outside the sandbox at the same time")
        if name == "MERGE_AUTOSTASH" and mirror.repository.is_id(stash := os.fsdecode(old or b"").strip()):
            keep(self._store, REPLACED, "autostash", stash)
        mirror.host.write(path, data)

    def _refuse(self, name: str, error: Refused, value: str) -> None:
        """Report it, and keep the commit if it is a new one."""
        reason = str(error)
        self._mirror.mark_behind()
        if self._vetting.is_delivered(value) and value not in self._vetting.established:
            reason += f"; the sandbox's commit is kept as {keep(self._store, KEPT, name, value)}"
        path = name if name.startswith("refs/") else self._mirror.repository.own + name
        self._report.add(path, reason, f"{name} -> {value or 'deleted'}")

"""From the host to the view: filling it, keeping it current, and what the two last agreed on."""

from __future__ import annotations

import os
import sys

assert sys.platform == "linux"

from stockade.git_sync import reflog
from stockade.git_sync.copies import Copies
from stockade.git_sync.folder import LARGE
from stockade.git_sync.hostindex import HostIndex, await_index
from stockade.git_sync.layout import STATE_FILES
from stockade.git_sync.refs import BRANCH, HEAD, STASH, SYMBOLIC, Refs, RefStore, is_valid_name
from stockade.git_sync.trouble import Busy, Refused
from stockade.git_sync.watch import Watch

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable

    from stockade.git_sync.index import Index
    from stockade.git_sync.layout import Layout
    from stockade.git_sync.repository import Repository
    from stockade.policy.rules import PathRules


def crosses(name: str) -> bool:
    """The stash crosses as a list instead, and a bisect's or a rebase's refs stay with its other state."""
    return name != STASH and not name.startswith(("refs/bisect/", "refs/rewritten/", "refs/worktree/"))


class Mirror:
    # What the view held when it was last in step with the host. A command's changes are measured from these.
    refs: Refs
    logs: dict[str, bytes]
    files: dict[str, bytes | None]  # The STATE_FILES.
    index: Index
    index_data: bytes | None  # Differs from the index's own if the view's was not valid.

    unsettled: set[str]  # Refs that may differ from the host's, though those look the same.
    matching_index: Index | None  # The host's index that the view's has the same entries as.
    reported: set[str]  # Things that stay in the view, of which a command has been told.

    def __init__(self, repository: Repository, layout: Layout, rules: PathRules) -> None:
        self.repository = repository
        self.host = repository.folder()
        self.view = layout.view
        self.host_refs = RefStore(self.host, repository.own)
        self.host_index = HostIndex(repository)
        self.copies = Copies(repository, layout, rules)
        self._mount_points = layout.mount_points
        self._host_watch = Watch(self.host)

    def fill(self) -> None:
        """Make the view a copy of the host's git folder, whatever it holds now."""
        view = self.view
        os.chmod(view.path, 0o700)
        for name in view.list(".").keys() - self._mount_points:
            view.remove_tree(name)
        for name in ("refs/heads", "refs/tags", "objects/pack"):
            view.make_folder(name)
        self.view_refs = RefStore(view, self.repository.own)
        self.view_watch = Watch(view)
        self.view_index_watch = Watch(view)
        self.logs, self.files = {}, dict.fromkeys(STATE_FILES)
        self.unsettled, self.reported = set(), set()

        self._watch_host()
        self._fill_refs(self.host_refs.snapshot())
        await_index(self.host, self.repository.index_path)
        self._copy_index(self.host_index.read())
        self._copy_state_files()
        self.copies.fill()

    def is_behind(self) -> bool:
        return bool(self.unsettled) or self._host_watch.is_stale() or self.host_refs.is_stale()

    def mark_behind(self) -> None:
        self._host_watch.forget()

    def catch_up(self) -> None:
        """Show the host's changes inside. What a command has changed meanwhile is left for the next round."""
        index_path = self.repository.index_path
        self._watch_host()
        try:
            host = self.host_refs.snapshot()
            if host.resolve(HEAD) != self.refs.resolve(HEAD):
                await_index(self.host, index_path)
            index = self.host_index.read()
            if index is self.matching_index:
                self._copy_refs(host)
            else:
                # Both or neither: a commit of the old index onto the new HEAD would undo the host's work.
                with self.view.lock(index_path):
                    if self.view.read(index_path, LARGE) not in (self.index_data, None):
                        raise Busy
                    self._copy_index(index)
                    self._copy_refs(host)
            self._copy_state_files()
            self.copies.catch_up()
            self._copy_stash()
            self._copy_head_log()
        except Busy:
            self.mark_behind()

    def recent_host_refs(self, names: Iterable[str]) -> Refs:
        """The host's refs as last seen, with `names` and what they stand for read afresh."""
        fresh: dict[str, str | None] = {}
        pending = list(names)
        while pending:
            if (name := pending.pop()) not in fresh and _can_be_stored(name):
                fresh[name] = value = self.host_refs.current(name)
                if value and value.startswith(SYMBOLIC):
                    pending.append(value.removeprefix(SYMBOLIC))
        return self._seen.updated(fresh)

    def _watch_host(self) -> None:
        for path in (".", f"{self.repository.own}.", "config", "info/exclude", "worktrees"):
            self._host_watch.renew(path)

    def _fill_refs(self, host: Refs) -> None:
        # One file for all refs: thousands of small ones would take longer to write than the command runs.
        packable, loose = {}, {}
        for name, value in host.loose.items():
            if value and is_valid_name(name) and self.repository.is_id(value):
                packable[name] = value
            elif value and _can_be_stored(name):
                loose[name] = value
                self.view_refs.put(name, value)
        self._seen = host
        self.refs = Refs(loose, host.packed.edited(packable))
        self.view.write("packed-refs", self.refs.packed.data)
        for name in {HEAD, STASH, host.follow(HEAD)}:
            self._copy_log(name)

    def _copy_refs(self, host: Refs) -> None:
        names = filter(_can_be_stored, {*filter(crosses, host.differences(self._seen)), *self.unsettled})
        wanted = {name: host.get(name) for name in names if host.get(name) != self.refs.get(name)}
        gone = {name: self.refs.get(name) for name, value in wanted.items() if value is None}
        done: dict[str, str | None] = dict.fromkeys(self.view_refs.delete(gone))
        for name in done:
            self.logs.pop(name, None)
        for name, value in wanted.items():
            if value is not None and self._copy_ref(name, value):
                done[name] = value
        self.refs = self.refs.updated(done)
        self._seen, self.unsettled = host, wanted.keys() - done.keys()

    def _copy_ref(self, name: str, value: str) -> bool:
        """False if a command has changed or locked it."""
        try:
            self.view_refs.swap(name, self.refs.get(name), value, lambda: self._copy_log(name))
        except Refused:
            return False
        return True

    def _copy_log(self, name: str) -> None:
        if name in (HEAD, STASH) or (name.startswith(BRANCH) and is_valid_name(name)):
            self.logs[name] = self.host_refs.read_log(name)
            self.view_refs.write_log(name, self.logs[name])

    def _copy_head_log(self) -> None:
        if self.host_refs.read_log(HEAD) != self.logs[HEAD]:  # `git switch -` reads it.
            with self.view_refs.lock(HEAD):
                if self.view_refs.read_log(HEAD) == self.logs[HEAD]:
                    self._copy_log(HEAD)

    def _copy_stash(self) -> None:
        if self.host_refs.read_log(STASH) != self.logs[STASH]:
            with self.view_refs.lock(STASH):
                if self.view_refs.read_log(STASH) != self.logs[STASH]:
                    raise Busy
                self._copy_log(STASH)
                if entries := reflog.values(self.logs[STASH]):
                    self.view_refs.put(STASH, entries[-1])
                else:
                    self.view_refs.drop([STASH])

    def _copy_index(self, index: Index) -> None:
        self.view.write(self.repository.index_path, index.data, self.host_index.time)
        self.index = self.matching_index = index
        self.index_data = index.data

    def _copy_state_files(self) -> None:
        for name, agreed in self.files.items():
            path = self.repository.own + name
            data = self.host.read(path, LARGE)
            if data != agreed and self.view.read(path, LARGE) == agreed:
                self.view.write(path, data)
                self.files[name] = data


def _can_be_stored(name: str) -> bool:
    return name == HEAD or is_valid_name(name)

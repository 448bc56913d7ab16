"""Reading what commands have done to the view. Nothing here is checked yet."""

from __future__ import annotations

import os
import sys

assert sys.platform == "linux"

from stockade.git_sync import reflog
from stockade.git_sync.folder import LARGE
from stockade.git_sync.hostindex import await_index
from stockade.git_sync.index import INTENT_TO_ADD, SKIP_WORKTREE, Index
from stockade.git_sync.layout import COMMIT_FILES, SEQUENCES, STATE_FILES
from stockade.git_sync.mirror import crosses
from stockade.git_sync.refs import HEAD, STASH, UNREADABLE, is_valid_name
from stockade.git_sync.report import NOTE
from stockade.git_sync.trouble import Refused

TYPE_CHECKING = False
if TYPE_CHECKING:
    from stockade.git_sync.index import Entries
    from stockade.git_sync.mirror import Mirror
    from stockade.git_sync.refs import Refs
    from stockade.git_sync.report import Report

_MAX_CHANGED_REFS = 10_000
_MAX_LOGS = 1 << 27
_MAX_ID_LIST = 8192
_MAX_MESSAGE = 1 << 26


def may_have_changed(mirror: Mirror) -> bool:
    return mirror.view_watch.is_stale() or mirror.view_refs.is_stale()


class Changes:
    """Raises `Refused` or `OSError` if the view is no longer a git folder."""

    def __init__(self, mirror: Mirror, report: Report) -> None:
        self._mirror = mirror
        self._report = report
        own, self._index_path = mirror.repository.own, mirror.repository.index_path
        for path in (".", f"{own}.", own + HEAD, self._index_path, "config", "worktrees"):
            mirror.view_watch.renew(path)

        self.refs = self._read_refs()
        self.names = [name for name in self.refs.differences(mirror.refs) if crosses(name)]  # Changed refs.
        if len(self.names) > _MAX_CHANGED_REFS:
            raise Refused(f"more than {_MAX_CHANGED_REFS} refs were changed at once")

        self._logs = logs = self._read_logs()
        self.entries = {name: reflog.added(mirror.logs.get(name, b""), log) for name, log in logs.items()}
        left = set(reflog.values(logs[STASH]))
        self.dropped_stashes = [value for value in reflog.values(mirror.logs[STASH]) if value not in left]
        self.files = self._read_state_files()

        # "Assume unchanged" would hide an edit from the host's `git status`. So would "skip worktree",
        # which only a sparse checkout needs.
        self.index_flags = INTENT_TO_ADD | (SKIP_WORKTREE if mirror.repository.sparse else 0)
        if self.names:
            await_index(mirror.view, self._index_path)
        self.index, self._index_data = mirror.index, mirror.index_data
        self.staged = self._read_index() if mirror.view_index_watch.renew(self._index_path) else {}
        self._report_what_stays()

    def __bool__(self) -> bool:
        return any((self.names, self.staged, self.files, self.dropped_stashes, *self.entries.values()))

    def ids_in(self, name: str) -> list[str]:
        """The words of a state file that lists commits, if it has changed."""
        return os.fsdecode(self.files.get(name) or b"").split() if name in COMMIT_FILES else []

    def settle(self) -> None:
        """These changes are dealt with, so later ones are measured from here."""
        mirror = self._mirror
        mirror.refs = self.refs
        mirror.unsettled.update(self.names)  # Refused, or applied and perhaps changed back by the host.
        mirror.logs.update(self._logs)
        mirror.files.update(self.files)
        mirror.index, mirror.index_data = self.index, self._index_data

    def _read_refs(self) -> Refs:
        view, refs = self._mirror.view, self._mirror.view_refs.snapshot()
        is_whole = view.is_folder("refs/heads") and view.is_folder("objects") and view.status("packed-refs")
        # Otherwise `rm -rf .git` would read as the deletion of every branch.
        if not is_whole or refs.get(HEAD) in (None, UNREADABLE):
            raise Refused("parts of it were removed")
        return refs

    def _read_logs(self) -> dict[str, bytes]:
        logs, total = {}, 0
        for name in {HEAD, STASH, *filter(is_valid_name, self.names)}:
            logs[name] = self._mirror.view_refs.read_log(name)
            total += len(logs[name])
            if total > _MAX_LOGS:
                raise Refused(f"its reflogs are over the limit of {_MAX_LOGS >> 20} MiB")
        return logs

    def _read_state_files(self) -> dict[str, bytes | None]:
        """Those that have changed."""
        mirror, files = self._mirror, {}
        for name in STATE_FILES:
            limit = _MAX_ID_LIST if name in COMMIT_FILES else _MAX_MESSAGE
            if (data := mirror.view.read(mirror.repository.own + name, limit)) != mirror.files[name]:
                files[name] = data
        return files

    def _read_index(self) -> dict[bytes, tuple[Entries, Entries]]:
        """The old and the new entries of each path that has changed."""
        mirror = self._mirror
        data = mirror.view.read(self._index_path, LARGE)
        if data == mirror.index_data:
            return {}
        self._index_data = data
        try:
            if data is None:
                raise Refused("it was removed")
            index = Index(data, mirror.repository.algorithm)
            staged = index.changes_since(mirror.index, self.index_flags)
        except Refused as error:
            self._report.add(self._index_path, f"the host's index stays as it was: {error}")
            mirror.matching_index = None
            mirror.mark_behind()
            return {}
        self.index = index
        return staged

    def _report_what_stays(self) -> None:
        mirror, own = self._mirror, self._mirror.repository.own
        staying = {
            own + name: "an unfinished rebase, am or series of picks lasts only as long as this sandbox"
            for name in SEQUENCES
            if mirror.view.is_folder(own + name)
        }
        for path in (f"worktrees/{name}" for name in list(mirror.view.list("worktrees"))[:1000]):
            if f"{path}/" != own and mirror.view.is_folder(path):
                staying[path] = "a worktree that is added inside lasts only as long as this sandbox"
        if mirror.copies.is_config_changed():
            staying["config"] = "changes to git's config last only as long as this sandbox"
        for path in staying.keys() - mirror.reported:
            self._report.add(path, staying[path], rank=NOTE)
        mirror.reported = set(staying)

"""Adds and removes the ACEs of existing files. Each ACE is journaled before it is written and propagated."""

from __future__ import annotations

from stockade.backends.windows.filesystem.acl_journal import AclJournal
from stockade.backends.windows.filesystem.acl_propagation import AclPropagation, match_no_path, normalize_aces
from stockade.backends.windows.filesystem.interface import (
    MISSING_PATH_ERRORS,
    UPDATE_LOCK_SLOT,
    FileSystem,
    get_lock_slot,
)
from stockade.backends.windows.plan.acl import Ace
from stockade.backends.windows.plan.permissions import PATH_STYLE, get_parent_path
from stockade.common.debug_log import log_debug

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Collection, Mapping, Sequence

    AcesByPath = Mapping[str, Sequence[Ace]]


class AclWriter:
    """Not thread-safe: each thread needs its own writer and its own `FileSystem`."""

    def __init__(
        self, file_system: FileSystem, state_directory: str, report_progress: Callable[[str], object]
    ) -> None:
        self.file_system, self._report_progress = file_system, report_progress
        self._journal = AclJournal(state_directory, report_progress)

    def load_journaled_aces(self) -> dict[str, list[Ace]]:
        """Reload the journal, which other processes may have changed, and return its ACEs by path."""
        self.reload_journal()
        return self._journal.get_aces()

    def reload_journal(self) -> None:
        with self.file_system.hold_lock(UPDATE_LOCK_SLOT):
            self._journal.load()

    def is_incomplete(self, path: str, ace: Ace) -> bool:
        """Return whether the journal shows that the propagation of `ace` began and did not finish."""
        return self._journal.get_completion_state(path, ace) is False

    def record_aces(self, aces_by_path: AcesByPath, *, is_complete: bool) -> None:
        """Journal `aces_by_path` without writing any DACL."""
        if any(
            self._journal.get_completion_state(path, ace) is not is_complete
            for path, aces in aces_by_path.items()
            for ace in aces
        ):
            with self.file_system.hold_lock(UPDATE_LOCK_SLOT):
                self._journal.record_aces(aces_by_path, is_complete=is_complete)

    def ensure_aces(
        self,
        aces_by_path: AcesByPath,
        is_excluded: Callable[[str], bool] = match_no_path,
        *,
        token_sids: Collection[str] = (),
        is_exempt: Callable[[str], bool] = match_no_path,
    ) -> dict[str, OSError]:
        """Add and propagate the ACEs in `aces_by_path` that are missing. Return the errors by path.

        No allow ACE is propagated to a path for which `is_excluded` is true. A deny ACE is also added
        explicitly to each descendant with an explicit allow ACE for every account or for one of `token_sids`,
        unless `is_exempt` is true for that descendant.
        """
        self.reload_journal()
        failures: dict[str, OSError] = {}
        missing_aces_by_path = {}
        for path, aces in aces_by_path.items():
            try:
                if missing_aces := self._find_missing_aces(path, aces):
                    missing_aces_by_path[path] = missing_aces
            except OSError as error:
                failures[path] = error
        self.record_aces(missing_aces_by_path, is_complete=False)
        completed_aces: dict[str, list[Ace]] = {}
        for path in sorted(missing_aces_by_path, key=PATH_STYLE.normalize_path):
            with self.file_system.hold_lock(get_lock_slot(path)):
                propagation = AclPropagation(
                    self.file_system,
                    self._report_progress,
                    path,
                    aces := missing_aces_by_path[path],
                    is_excluded,
                    token_sids,
                    is_exempt,
                )
                try:
                    if not self._was_added_concurrently(path, aces):
                        log_debug("adding ACEs to %s: %s", path, aces)
                        propagation.add_aces(lambda denials: self.record_aces(denials, is_complete=True))
                except MISSING_PATH_ERRORS:
                    continue
                except OSError as error:
                    failures[path] = error
                    continue
                failures |= propagation.failures
                if not propagation.failures:
                    completed_aces[path] = aces
                # Journal a traversal before releasing its lock, or a waiting process would repeat it.
                if propagation.visited_count:
                    self.record_aces(completed_aces, is_complete=True)
                    completed_aces = {}
        self.record_aces(completed_aces, is_complete=True)
        return failures

    def remove_aces(self, aces_by_path: AcesByPath) -> dict[str, OSError]:
        """Remove `aces_by_path` from the file system and then from the journal. Return the errors by path."""
        if not (aces_by_path := {path: aces for path, aces in aces_by_path.items() if aces}):
            return {}
        # If the removal is interrupted, `ensure_aces` must not treat the remaining ACEs as complete.
        self.record_aces(aces_by_path, is_complete=False)
        failures: dict[str, OSError] = {}
        removed_aces = {}
        # Descendants come first, because the user's WRITE_DAC right may be inherited from an ancestor's ACE.
        for path in sorted(aces_by_path, key=PATH_STYLE.normalize_path, reverse=True):
            with self.file_system.hold_lock(get_lock_slot(path)):
                log_debug("removing ACEs from %s: %s", path, aces_by_path[path])
                propagation = AclPropagation(
                    self.file_system, self._report_progress, path, aces_by_path[path]
                )
                try:
                    propagation.remove_aces()
                except MISSING_PATH_ERRORS:
                    pass
                except OSError as error:
                    failures[path] = error
                    continue
                failures |= propagation.failures
                removed_aces[path] = aces_by_path[path]
        with self.file_system.hold_lock(UPDATE_LOCK_SLOT):
            self._journal.remove_aces(removed_aces)
        return failures

    def prune_journal(self) -> None:
        """Remove the ACEs of deleted workspaces from the journal, so that it does not grow without limit."""
        journaled_aces = self.load_journaled_aces()
        # The parent is checked, because a placeholder does not exist between sandboxes. The drive is checked,
        # because it may only be unplugged.
        obsolete_aces = {
            path: aces
            for path, aces in journaled_aces.items()
            if self._is_missing(get_parent_path(path)) and not self._is_missing(path[:2])
        }
        obsolete_aces |= {
            directory: journaled_aces[directory]
            for directory in map(get_parent_path, obsolete_aces)
            if directory in journaled_aces
        }
        if obsolete_aces:
            with self.file_system.hold_lock(UPDATE_LOCK_SLOT):
                self._journal.remove_aces(obsolete_aces)

    def _is_missing(self, path: str) -> bool:
        try:
            return self.file_system.read_dacl_if_exists(path) is None
        except OSError:
            return False

    def _find_missing_aces(self, path: str, aces: Sequence[Ace]) -> list[Ace]:
        """Return each of `aces` that `path` lacks, or that the journal does not show as complete."""
        try:
            with self.file_system.open(path) as node:
                existing_aces = node.read_dacl().aces
                return [
                    ace
                    for ace, normalized_ace in zip(aces, normalize_aces(aces, node), strict=True)
                    if normalized_ace not in existing_aces
                    or not self._journal.get_completion_state(path, ace)
                ]
        except MISSING_PATH_ERRORS:
            return []

    def _was_added_concurrently(self, path: str, aces: Sequence[Ace]) -> bool:
        """Return whether another process added `aces` while this process waited for the lock on `path`."""
        with self.file_system.open(path) as node:
            if set(normalize_aces(aces, node)).isdisjoint(node.read_dacl().aces):
                return False
        self.reload_journal()
        return not self._find_missing_aces(path, aces)

"""Adds or removes the ACEs of one path, and updates their inherited copies on its descendants.

Windows can propagate an ACE itself, but it reports no progress, and it would grant write access to a file
that also has a hard link outside the tree.
"""

from __future__ import annotations

import errno
import time

from stockade.backends.windows.filesystem.interface import (
    MISSING_PATH_ERRORS,
    UPDATE_LOCK_SLOT,
    FileNode,
    FileSystem,
)
from stockade.backends.windows.plan import acl
from stockade.backends.windows.plan.acl import ALLOW, DENY, INHERIT_TO_ALL, Ace, Dacl
from stockade.common.text import escape_control_characters

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Collection, Sequence

_PROGRESS_INTERVAL_SECONDS = 2.0
_MAX_REPORTED_PATH_COUNT = 10


def match_no_path(path: str) -> bool:
    return False


def normalize_aces(aces: Sequence[Ace], node: FileNode) -> list[Ace]:
    """Return `aces` without inheritance flags if `node` is a file, because Windows may drop those flags."""
    return [ace if node.is_directory else ace._replace(flags=acl.NO_INHERITANCE) for ace in aces]


class AclPropagation:
    """One traversal of the tree at `root`. Call either `add_aces` or `remove_aces`, once.

    `AclWriter.ensure_aces` documents `is_excluded`, `token_sids` and `is_exempt`.
    """

    def __init__(
        self,
        file_system: FileSystem,
        report_progress: Callable[[str], object],
        root: str,
        aces: Sequence[Ace],
        is_excluded: Callable[[str], bool] = match_no_path,
        token_sids: Collection[str] = (),
        is_exempt: Callable[[str], bool] = match_no_path,
    ) -> None:
        self._file_system, self._report_progress = file_system, report_progress
        self._root, self._aces = root, aces
        self._is_excluded, self._token_sids, self._is_exempt = is_excluded, token_sids, is_exempt
        self._changed_keys = frozenset(ace.inheritance_key for ace in aces if ace.flags & INHERIT_TO_ALL)
        self._deny_aces = [ace for ace in aces if ace.kind == DENY and ace.flags & INHERIT_TO_ALL]
        self._is_adding = self._grants_write_access = False
        # File ID -> the hard links visited so far, each as (parent directory's file ID, name).
        self._visited_links: dict[int, set[tuple[int, str]]] = {}
        # File ID -> one path of a hard-linked file that has not been granted write access.
        self._read_only_links: dict[int, str] = {}
        self._ungranted_paths: list[str] = []
        self._explicit_denials: dict[str, list[Ace]] = {}  # For the paths where inheritance is insufficient.
        self.failures: dict[str, OSError] = {}
        self.visited_count = 0

    def add_aces(self, record_aces: Callable[[dict[str, list[Ace]]], object]) -> None:
        """Add the ACEs. `record_aces` journals the explicit deny ACEs that descendants need."""
        self._is_adding = True
        self._grants_write_access = any(
            ace.kind == ALLOW and ace.mask & acl.CHANGE_MASK for ace in self._aces
        )
        self._update_descendants(self._add_explicit_aces(self._root, self._aces))
        record_aces(self._explicit_denials)  # One batch, because each call rewrites the journal.
        for path, aces in self._explicit_denials.items():
            try:
                self._add_explicit_aces(path, aces)
            except OSError as error:
                self._record_failure(path, error)
        if self._grants_write_access:
            self._report_paths(
                self._ungranted_paths, "do not inherit permissions, so commands cannot modify them"
            )
            self._report_paths(
                list(self._read_only_links.values()), "have hard links elsewhere, so they stay read-only"
            )

    def remove_aces(self) -> None:
        with self._open_node(self._root) as node:
            aces = normalize_aces(self._aces, node)
            if set(aces).isdisjoint(node.read_dacl().aces):
                return  # The root's ACEs are written first and removed last, so no descendant has a copy.
            if node.is_directory:
                self._update_descendants(node.read_dacl().edit_aces(remove=aces))
            with self._file_system.hold_lock(UPDATE_LOCK_SLOT):
                node.write_dacl(node.read_dacl().edit_aces(remove=aces))

    def _add_explicit_aces(self, path: str, aces: Sequence[Ace]) -> Dacl | None:
        """Add `aces` to `path` only. Return the new DACL if `path` is a directory."""
        with (
            self._file_system.open(path, is_writable=True) as node,
            self._file_system.hold_lock(UPDATE_LOCK_SLOT),
        ):
            normalized_aces = normalize_aces(aces, node)
            node.write_dacl(dacl := node.read_dacl().edit_aces(add=normalized_aces))
            if not set(normalized_aces) <= set(node.read_dacl().aces):
                raise OSError(errno.ENOTSUP, "the volume did not store the ACE", path)
            return dacl if node.is_directory else None

    def _update_descendants(self, root_dacl: Dacl | None) -> None:
        pending_directories = [(self._root, root_dacl)] if root_dacl and self._changed_keys else []
        next_report_time = time.monotonic() + _PROGRESS_INTERVAL_SECONDS
        while pending_directories:
            directory, parent_dacl = pending_directories.pop()
            for path in self._list_children(directory):
                try:
                    if child_dacl := self._update_node(path, parent_dacl):
                        pending_directories.append((path, child_dacl))
                except OSError as error:
                    self._record_failure(path, error)
                self.visited_count += 1
                if time.monotonic() > next_report_time:
                    next_report_time = time.monotonic() + _PROGRESS_INTERVAL_SECONDS
                    self._report_progress(
                        f"setting permissions in {escape_control_characters(self._root)}: "
                        f"{self.visited_count:,} files so far"
                    )

    def _list_children(self, directory: str) -> list[str]:
        try:
            return [f"{directory}\\{name}" for name in self._file_system.list_directory(directory)]
        except OSError as error:
            self._record_failure(directory, error)
            return []

    def _record_failure(self, path: str, error: OSError) -> None:
        if isinstance(error, MISSING_PATH_ERRORS):
            return
        if self._deny_aces or not self._is_adding:
            self.failures[path] = error
        else:
            self._ungranted_paths.append(path)  # A missing allow ACE does not weaken the sandbox.

    def _update_node(self, path: str, parent_dacl: Dacl) -> Dacl | None:
        """Update the inherited ACEs of `path`. Return its DACL if its children also need an update."""
        is_excluded = self._is_excluded(path)
        if is_excluded and not self._deny_aces:
            return None
        with self._open_node(path) as node:
            changed_keys = self._changed_keys
            if is_excluded:
                changed_keys = frozenset(ace.inheritance_key for ace in self._deny_aces)
            elif self._grants_write_access and node.link_count > 1 and not self._visit_hard_link(path, node):
                parent_dacl = _remove_write_grants(parent_dacl)
            with self._file_system.hold_lock(UPDATE_LOCK_SLOT):
                old_dacl = node.read_dacl()
                new_dacl = acl.update_inherited_aces(old_dacl, parent_dacl, changed_keys, node.is_directory)
                if new_dacl != old_dacl:
                    node.write_dacl(new_dacl)
        if (
            self._is_adding
            and (overridden_aces := self._find_overridden_deny_aces(new_dacl, node))
            and not self._is_exempt(path)
        ):
            self._explicit_denials[path] = overridden_aces
            new_dacl = new_dacl.edit_aces(add=overridden_aces)
        if new_dacl.is_protected and not self._deny_aces:
            self._ungranted_paths.append(path)
            return None
        return new_dacl if node.is_directory else None

    def _open_node(self, path: str) -> FileNode:
        try:
            return self._file_system.open(path, is_writable=True)
        except PermissionError:
            return self._file_system.open(path)  # Read access is sufficient if the DACL needs no change.

    def _visit_hard_link(self, path: str, node: FileNode) -> bool:
        """Count `path` as a hard link of `node`, and return whether the file may be made writable.

        All hard links of a file share one DACL, so that requires all of them to be in this tree. A link is
        identified by its parent's file ID, because a command could move the parent ahead of the traversal to
        have the link counted twice. The parent cannot be moved while `node` is open.
        """
        self._read_only_links[node.file_id] = path
        directory, _, name = path.rpartition("\\")
        visited_links = self._visited_links.setdefault(node.file_id, set())
        with self._file_system.open(directory) as parent_node:
            visited_links.add((parent_node.file_id, name.lower()))
        # Another hard link of the file may be a protected path.
        is_write_denied = any(
            ace.kind == DENY and ace.mask == acl.CHANGE_MASK for ace in node.read_dacl().aces
        )
        if len(visited_links) < node.link_count or is_write_denied:
            return False
        del self._read_only_links[node.file_id]
        return True

    def _find_overridden_deny_aces(self, dacl: Dacl, node: FileNode) -> list[Ace]:
        """Return the deny ACEs that `node` needs explicitly, because an explicit allow ACE precedes them."""
        overridden_aces = []
        for ace in self._deny_aces:
            shared_sids = acl.SHARED_RESTRICTING_SIDS if ace.mask == acl.CHANGE_MASK else acl.ANY_ACCOUNT_SIDS
            is_applicable = node.is_directory or ace.flags & acl.OBJECT_INHERIT_ACE
            if is_applicable and ace.mask & dacl.explicit_dacl.get_allow_ace_rights(
                (*shared_sids, *self._token_sids)
            ):
                overridden_aces.append(ace)
        return overridden_aces

    def _report_paths(self, paths: list[str], description: str) -> None:
        if paths:
            path_lines = "".join(
                f"\n  {escape_control_characters(path)}" for path in paths[:_MAX_REPORTED_PATH_COUNT]
            )
            self._report_progress(
                f"{len(paths):,} paths in {escape_control_characters(self._root)} {description}:{path_lines}"
            )


def _remove_write_grants(parent_dacl: Dacl) -> Dacl:
    """Return the part of `parent_dacl` that a file with a hard link outside the tree may inherit."""

    def is_write_grant(ace: Ace) -> bool:
        return ace.mask in (acl.MODIFY_MASK, acl.MANAGE_MASK) or ace.sid == acl.OWNER_RIGHTS

    return Dacl(tuple(ace for ace in parent_dacl.aces if ace.kind == DENY or not is_write_grant(ace)), False)

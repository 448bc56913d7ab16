"""The ACEs, placeholders and private directory of one sandbox, which the client creates and repairs."""

from __future__ import annotations

import os
import sys

assert sys.platform == "win32"

from stockade.backends.windows.filesystem import apply_plan, ntfs, temp_directories
from stockade.backends.windows.filesystem.acl_writer import AclWriter
from stockade.backends.windows.filesystem.interface import SHARED_STATE_LOCK_SLOT
from stockade.backends.windows.filesystem.placeholders import HeldPlaceholders
from stockade.backends.windows.filesystem.sandbox_registry import SandboxRegistration, SandboxRegistry
from stockade.backends.windows.plan import acl, permissions
from stockade.backends.windows.plan.private_directory import CACHE_DIRECTORY_NAME, TEMP_DIRECTORY_NAME
from stockade.backends.windows.win32 import files
from stockade.backends.windows.win32.api import Win32Error
from stockade.common.debug_log import is_debug_log_enabled, log_debug
from stockade.common.errors import CannotEnforce, Gap
from stockade.common.text import escape_control_characters
from stockade.policy.git.discovery import find_nested_work_trees
from stockade.policy.resolver import refresh_rules, resolve_path

TYPE_CHECKING = False
if TYPE_CHECKING:
    from stockade.backends.windows.plan.permissions import AclPlan, Principals
    from stockade.policy.rules import PathRules

UNSUPPORTED_SYSTEM_FIX = "use Windows 10 or 11, where `stockade setup` repairs a corrupt installation"
_NO_ACL_SUPPORT_GAPS = [
    Gap(
        f"{guarantee}.acl",
        "this system does not store the ACLs that are set on files",
        UNSUPPORTED_SYSTEM_FIX,
    )
    for guarantee in ("writes", "protected", "secrets")
]


def print_progress(message: str) -> None:
    if sys.stderr:
        print(f"stockade: {message}", file=sys.stderr, flush=True)


def check_volumes(rules: PathRules) -> None:
    """Raise `CannotEnforce` if the workspace or a writable root is on a volume where ACLs have no effect."""
    for path in dict.fromkeys((rules.policy.workspace, *rules.writable_roots)):
        if path.startswith("\\\\"):
            volume_description = "a network share"
        else:
            try:
                file_system_name, has_acls = files.get_file_system_info(path)
            except OSError as error:
                raise Win32Error("query the volume of", path, error.winerror) from None
            if has_acls:
                continue
            volume_description = f"a volume without ACLs ({escape_control_characters(file_system_name)})"
        raise CannotEnforce(
            f"{escape_control_characters(path)} is on {volume_description}.\n"
            "Fix: move the directory to a local NTFS or ReFS volume"
        )


class SandboxFileState:
    def __init__(self, rules: PathRules, principals: Principals) -> None:
        self.rules, self._principals = rules, principals
        try:
            # The directory must exist before it is resolved, because Windows redirects the directories that
            # the Microsoft Store's Python creates.
            os.makedirs(storage_root := temp_directories.get_private_storage_root(rules.host), exist_ok=True)
        except OSError as error:
            raise Win32Error("create", storage_root, error.winerror) from None
        self._storage_root = resolve_path(storage_root, rules.policy.workspace)
        self._file_system = ntfs.NtfsFileSystem(rules.host.state_directory)
        self._writer = AclWriter(self._file_system, rules.host.state_directory, print_progress)
        self._registry = SandboxRegistry(self._file_system, rules.host.state_directory)
        self.sandbox_id = self._registry.sandbox_id
        self.sandbox_sid = permissions.derive_synthetic_sid("sandbox", os.urandom(16))
        self.private_directory = os.path.join(self._storage_root, self.sandbox_id)
        self.placeholders = HeldPlaceholders(self._writer)
        self.has_acls = False  # Whether this system stores ACLs. Wine does not.
        self.restricting_sids: list[str] = []  # The SIDs that the token needs in addition to `sandbox_sid`.
        self._acl_gaps: list[Gap] = []
        # The arguments of `_get_signature` -> its result before the plan was last applied.
        self._signatures: dict[tuple[str, bool], object] = {}

    def acquire_resources(self) -> list[Gap]:
        """Create the private directory and the placeholders, apply the ACL plan, and return the gaps."""
        try:
            with self._file_system.hold_lock(SHARED_STATE_LOCK_SLOT):
                self._clean_up_killed_sandboxes()
                # The registration lets a later client remove the private directory if this one is killed.
                self._registry.publish_registration(SandboxRegistration({}))
            self._create_private_directory()
            plan = apply_plan.create_current_plan(self.rules, self._principals, self._file_system)
            self._acl_gaps = self._apply_plan(plan)
            if not self.has_acls:
                self.restricting_sids = list(plan.restricting_sids)
                return _NO_ACL_SUPPORT_GAPS
            apply_plan.grant_ancestor_access(
                self._writer,
                permissions.plan_ancestor_aces(self.rules, self._principals, [self.private_directory]),
            )
            denied_sids, world_writable_failures = apply_plan.deny_world_writable_paths(
                self.rules, self._principals, plan, self._writer, self._registry
            )
        except apply_plan.RootAclError as root_error:
            raise apply_plan.RootAclError(
                root_error.path, root_error.error, ntfs.get_owner_sid(root_error.path)
            ) from None
        except OSError as error:
            raise Win32Error(
                "prepare", error.filename or self.private_directory, error.winerror or 5
            ) from None
        self.restricting_sids = [*plan.restricting_sids, *denied_sids]
        return self._acl_gaps + apply_plan.create_failure_gaps(
            "writes.everyone", "every account may modify", world_writable_failures
        )

    def _clean_up_killed_sandboxes(self) -> None:
        for sandbox_id, registration in self._registry.read_other_registrations(is_alive=False).items():
            log_debug("removing the placeholders and private directory of killed sandbox %s", sandbox_id)
            temp_directories.remove_placeholders(registration.placeholders)
            temp_directories.remove_tree(os.path.join(self._storage_root, sandbox_id))
            self._registry.delete_registration(sandbox_id)

    def _create_private_directory(self) -> None:
        """Create the private directory and its writable subdirectories, and set `has_acls`.

        In the directory itself, commands pass only the first access check, so the self-test writes there.
        """
        files.create_directory(
            self.private_directory, acl.encode_descriptor(permissions.create_private_dacl(self._principals))
        )
        writable_dacl = permissions.create_private_dacl(self._principals, self.sandbox_sid)
        for name in (TEMP_DIRECTORY_NAME, CACHE_DIRECTORY_NAME):
            files.create_directory(
                os.path.join(self.private_directory, name), acl.encode_descriptor(writable_dacl)
            )
        # If this DACL was not stored, Stockade changes the DACL of none of the user's files.
        stored_dacl = self._file_system.read_dacl_if_exists(
            os.path.join(self.private_directory, TEMP_DIRECTORY_NAME)
        )
        self.has_acls = bool(
            stored_dacl and stored_dacl.get_granted_rights([self.sandbox_sid]) == acl.MODIFY_MASK
        )

    def _apply_plan(self, plan: AclPlan) -> list[Gap]:
        if is_debug_log_enabled():
            _log_plan(plan, self.has_acls)
        with self._file_system.hold_lock(SHARED_STATE_LOCK_SLOT):
            for path in plan.placeholders:
                self.placeholders.hold_path(path, plan.denials if self.has_acls else None)
            self._registry.publish_registration(
                apply_plan.create_registration(
                    self.rules, self._principals, plan, list(self.placeholders.handles)
                )
            )
        signatures = {watch: _get_signature(*watch) for watch in self._select_watches(plan)}
        gaps = []
        if self.has_acls:
            stockade_directories = (
                self._storage_root,
                resolve_path(self.rules.host.state_directory, self._storage_root),
            )
            gaps = apply_plan.apply_acl_plan(
                self.rules, self._principals, plan, self._writer, self._registry, stockade_directories
            )
        self._signatures = signatures  # Stored last, so that a repair that Ctrl-C interrupts is repeated.
        return gaps

    def _select_watches(self, plan: AclPlan) -> set[tuple[str, bool]]:
        """Return the arguments of `_get_signature` for each path whose change requires a repair."""
        watches = {(path, False) for path in plan.denials}
        watches |= {(path, True) for path in self.rules.scan_results.source_files}
        for path in permissions.get_hidden_paths(self.rules, ()) if self._principals.group_sid else ():
            # Most hidden paths do not exist. The modification times of a few ancestors cover all of them.
            existing_path = path
            while not os.path.lexists(existing_path) and existing_path != os.path.dirname(existing_path):
                existing_path = os.path.dirname(existing_path)
            watches.add((existing_path, existing_path != path))
        return {watch for watch in watches if not watch[0].startswith("\\\\")}

    def repair_if_stale(self) -> bool:
        """Apply the plan again if the host has added or replaced a watched path.

        Returns False if the sandbox must be rebuilt: a replaced root needs a token with a new SID, the gaps
        changed, or the repair failed.
        """
        for watch, signature in self._signatures.items():
            if _get_signature(*watch) != signature:
                break
        else:
            return True
        log_debug("repairing the ACEs and placeholders: %s changed", watch[0])
        self.rules = refresh_rules(self.rules)
        try:
            plan = apply_plan.create_current_plan(self.rules, self._principals, self._file_system)
            if not set(plan.restricting_sids) <= set(self.restricting_sids):
                log_debug("rebuild required: a writable root needs a SID that the token lacks")
                return False
            if (gaps := self._apply_plan(plan)) != self._acl_gaps:
                log_debug("rebuild required: the ACL gaps changed from %s to %s", self._acl_gaps, gaps)
            return gaps == self._acl_gaps
        except (OSError, CannotEnforce) as error:
            log_debug("rebuild required: the repair failed: %s", error)
            return False

    def release_resources(self) -> None:
        """Remove the sandbox's directories and temporary grants. All its commands must have exited."""
        try:
            temp_directories.release_placeholders(self.placeholders.handles)
            temp_directories.remove_tree(self.private_directory)
            if self.has_acls and (account_sid := self._principals.account_sid):
                apply_plan.revoke_unhidden_grants(self.rules, account_sid, self._writer, self._registry)
                self._transfer_repository_ownership(account_sid)
        finally:
            self._registry.close()
            self._file_system.close()

    def _transfer_repository_ownership(self, account_sid: str) -> None:
        """Make the user the owner of the repositories that commands created, or git would reject them."""
        for root in self.rules.writable_roots:
            for work_tree in (root, *find_nested_work_trees(root)):
                for path in (work_tree, os.path.join(work_tree, ".git")):
                    try:
                        ntfs.transfer_ownership(path, account_sid, self._principals.user_sid)
                    except OSError:
                        pass  # Git's own error message explains how to trust the repository.


def _get_signature(path: str, includes_content: bool) -> object:
    """Return a value that changes if `path` is replaced, or also if it is modified (`includes_content`)."""
    try:
        stat_result = os.lstat(path)
    except OSError:
        return None
    return (
        (stat_result.st_ino, stat_result.st_mtime_ns, stat_result.st_size)
        if includes_content
        else stat_result.st_ino
    )


def _log_plan(plan: AclPlan, has_acls: bool) -> None:
    log_debug("ACL plan (has_acls=%s): restricting SIDs %s", has_acls, plan.restricting_sids)
    for label, aces_by_path in (
        ("grant", plan.grants),
        ("denial", plan.denials),
        ("ancestor grant", plan.ancestor_aces),
    ):
        for path, aces in aces_by_path.items():
            log_debug("ACL plan: %s on %s: %s", label, path, aces)
    for path in plan.placeholders:
        log_debug("ACL plan: placeholder at %s, if the path is missing", path)

"""Applies an ACL plan in the client process. No intermediate state grants more access than the full plan."""

from __future__ import annotations

from stockade.backends.windows.filesystem import world_writable
from stockade.backends.windows.filesystem.interface import SHARED_STATE_LOCK_SLOT, FileSystem
from stockade.backends.windows.filesystem.sandbox_registry import SandboxRegistration, SandboxRegistry
from stockade.backends.windows.plan import acl, permissions
from stockade.backends.windows.plan.acl import ALLOW, DENY, Ace, Dacl
from stockade.backends.windows.plan.permissions import PATH_STYLE, AclPlan, Principals
from stockade.common.errors import CannotEnforce, Gap
from stockade.common.text import escape_control_characters
from stockade.policy.rules import HIDDEN, WRITE, PathRules

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping, Sequence

    from stockade.backends.windows.filesystem.acl_writer import AcesByPath, AclWriter

_MAX_GAP_PATH_COUNT = 5


class RootAclError(CannotEnforce):
    """The DACL of a workspace or writable root cannot be edited."""

    def __init__(self, path: str, error: OSError, owner: str = "") -> None:
        self.path, self.error = path, error
        escaped_path, owner_clause = escape_control_characters(path), f", which {owner} owns" if owner else ""
        super().__init__(
            f"could not set permissions on {escaped_path}{owner_clause}: {_describe_error(error)}.\n"
            f'Fix: in an administrator\'s cmd, run icacls "{escaped_path}" /grant "%USERNAME%:(OI)(CI)F"'
        )


def create_current_plan(rules: PathRules, principals: Principals, file_system: FileSystem) -> AclPlan:
    """Return the plan for `rules`, using the current file IDs of the writable roots."""
    root_file_ids = {}
    for rule in rules.sorted_rules:
        if rule.is_writable:
            try:
                with file_system.open(rule.path) as node:
                    root_file_ids[rule.path] = node.file_id
            except FileNotFoundError:
                pass  # An unhidden path, or the path of `--write .git`, need not exist.
            except OSError as error:
                raise RootAclError(rule.path, error) from None
    return permissions.create_acl_plan(rules, principals, root_file_ids)


def create_registration(
    rules: PathRules, principals: Principals, plan: AclPlan, placeholders: Sequence[str] = ()
) -> SandboxRegistration:
    access_by_path = {PATH_STYLE.normalize_path(rule.path): rule.access for rule in rules.sorted_rules}
    return SandboxRegistration(access_by_path, plan.restricting_sids, placeholders, principals.account_sid)


def apply_acl_plan(
    rules: PathRules,
    principals: Principals,
    plan: AclPlan,
    writer: AclWriter,
    registry: SandboxRegistry,
    stockade_directories: Sequence[str] = (),
) -> list[Gap]:
    """Write the ACEs of `plan` that are missing, and return gaps for the paths that could not be restricted.

    The sandbox's registration must already be published in `registry`. Explicit grants within
    `stockade_directories` stay effective even if an ancestor is hidden.
    """
    group_sid, account_sid = principals.group_sid, principals.account_sid
    with writer.file_system.hold_lock(SHARED_STATE_LOCK_SLOT):
        other_sandboxes = list(registry.read_other_registrations().values())
        _remove_stale_denials(rules, plan, writer, other_sandboxes)
        hide_failures = {}
        if group_sid and account_sid:
            _remove_world_writable_denials(rules, group_sid, writer, other_sandboxes)
            _check_grant_conflicts(principals, plan, other_sandboxes)
            hide_failures = _hide_paths(
                rules, group_sid, account_sid, writer, other_sandboxes, stockade_directories
            )
        grants = _omit_redundant_grants(writer.file_system, plan.grants)
        # Propagation runs after this lock is released. The grants are journaled now, so that the next sandbox
        # that hides one of their ancestors finds them.
        journaled_aces = writer.load_journaled_aces()
        new_grants = {
            path: [ace for ace in aces if ace not in journaled_aces.get(path, ())]
            for path, aces in grants.items()
        }
        writer.record_aces(new_grants, is_complete=False)
    if any(new_grants.values()):
        writer.prune_journal()
    protect_failures = writer.ensure_aces(
        plan.denials,
        token_sids=(*plan.restricting_sids, account_sid) if account_sid else plan.restricting_sids,
        is_exempt=lambda path: rules.match_rule(path).is_writable,
    )
    # OpenSSH rejects a key with an allow ACE for another account, even if a deny ACE overrides it.
    secret_paths = {
        PATH_STYLE.normalize_path(rule.path) for rule in rules.sorted_rules if rule.kind == "secret"
    }
    # Nothing is granted unless every root is rename-protected.
    root_failures = {path: protect_failures[path] for path in grants if path in protect_failures}
    root_failures = root_failures or writer.ensure_aces(
        grants, lambda path: PATH_STYLE.normalize_path(path) in secret_paths
    )
    for path, error in root_failures.items():
        raise RootAclError(path, error)
    grant_ancestor_access(writer, plan.ancestor_aces)
    return [
        *create_failure_gaps("protected.acl", "could not protect", protect_failures),
        *create_failure_gaps("secrets.acl", "could not hide", hide_failures),
    ]


def deny_world_writable_paths(
    rules: PathRules, principals: Principals, plan: AclPlan, writer: AclWriter, registry: SandboxRegistry
) -> tuple[list[str], dict[str, OSError]]:
    """Run `world_writable.deny_writes` for one sandbox, and return its result."""
    with writer.file_system.hold_lock(SHARED_STATE_LOCK_SLOT):
        other_sandboxes = registry.read_other_registrations().values()
        return world_writable.deny_writes(
            writer,
            rules.host,
            principals,
            (rules.policy.workspace, *plan.grants),
            lambda path: rules.match_rule(path).is_writable,
            lambda path: any(sandbox.get_access(path) == WRITE for sandbox in other_sandboxes),
        )


def grant_ancestor_access(writer: AclWriter, ancestor_aces: AcesByPath) -> None:
    """Add `ancestor_aces` and ignore failures: most tools work without them, and no restriction uses them."""
    writer.ensure_aces(_omit_redundant_grants(writer.file_system, ancestor_aces))


def revoke_unhidden_grants(
    rules: PathRules, account_sid: str, writer: AclWriter, registry: SandboxRegistry
) -> None:
    """Remove the grants on the credential stores that `rules` unhides, unless another sandbox uses them."""
    if not (unhidden_rules := [rule for rule in rules.sorted_rules if rule.kind == "unhidden"]):
        return
    with writer.file_system.hold_lock(SHARED_STATE_LOCK_SLOT):
        journaled_aces = writer.load_journaled_aces()
        other_sandboxes = registry.read_other_registrations().values()
        revoked_aces = {}
        for rule in unhidden_rules:
            reader_sids = [
                sandbox.account
                for sandbox in other_sandboxes
                if sandbox.access.get(PATH_STYLE.normalize_path(rule.path), HIDDEN) != HIDDEN
            ]
            aces = journaled_aces.get(rule.path, [])
            if rule.is_writable and not reader_sids:
                revoked_aces[rule.path] = [ace for ace in aces if ace.kind == ALLOW]
            elif account_sid not in reader_sids:
                revoked_aces[rule.path] = [
                    ace for ace in aces if ace == permissions.create_allow_read_ace(account_sid)
                ]
        writer.remove_aces(revoked_aces)


def _remove_stale_denials(
    rules: PathRules, plan: AclPlan, writer: AclWriter, other_sandboxes: Sequence[SandboxRegistration]
) -> None:
    """Remove the deny ACEs from paths that are no longer protected, such as a former hooks directory.

    An ACE stays if another open sandbox uses its SID.
    """
    exclusive_sids = set(plan.restricting_sids).difference(*(sandbox.sids for sandbox in other_sandboxes))
    planned_denials = {
        (PATH_STYLE.normalize_path(path), ace) for path, aces in plan.denials.items() for ace in aces
    }

    def is_stale(path: str, ace: Ace) -> bool:
        return (
            ace.kind == DENY
            and ace.sid in exclusive_sids
            and (PATH_STYLE.normalize_path(path), ace) not in planned_denials
        )

    writer.remove_aces(
        {
            path: [ace for ace in aces if is_stale(path, ace)]
            for path, aces in writer.load_journaled_aces().items()
            if rules.match_rule(path).is_writable
        }
    )


def _remove_world_writable_denials(
    rules: PathRules, group_sid: str, writer: AclWriter, other_sandboxes: Sequence[SandboxRegistration]
) -> None:
    """Remove the group's deny ACE, which `world_writable` added, from the paths that `rules` may write."""
    deny_ace = permissions.create_deny_write_ace(group_sid)
    denied_paths = [path for path, aces in writer.load_journaled_aces().items() if deny_ace in aces]
    for root in rules.writable_roots:
        if (dacl := writer.file_system.read_dacl_if_exists(root)) and deny_ace in dacl.aces:
            denied_paths.append(root)  # Setup may have added the ACE, and it has a separate journal.
    writable_paths = [path for path in denied_paths if rules.match_rule(path).is_writable]
    for path in writable_paths:
        if any(sandbox.get_access(path) != WRITE for sandbox in other_sandboxes):
            raise CannotEnforce(
                f"every account may write in {escape_control_characters(path)}, so all sandboxes are denied "
                "writes there while another sandbox is open.\n"
                "Fix: close that sandbox first, or remove Everyone from the directory's ACL"
            )
    ancestors = {
        ancestor
        for path in writable_paths
        for ancestor in PATH_STYLE.iter_ancestors(permissions.get_parent_path(path))
    }
    # An incomplete ACE is propagated again, which restores the denial when no sandbox writes the path.
    writer.record_aces(
        {path: [deny_ace] for path in denied_paths if PATH_STYLE.normalize_path(path) in ancestors},
        is_complete=False,
    )
    writer.remove_aces({path: [deny_ace] for path in writable_paths})


def _check_grant_conflicts(
    principals: Principals, plan: AclPlan, other_sandboxes: Sequence[SandboxRegistration]
) -> None:
    """Raise `CannotEnforce` if a grant would override the inherited deny-read ACE of another open sandbox."""
    listable_ancestors = {
        path: aces for path, aces in plan.ancestor_aces.items() if aces[0].mask & acl.FILE_READ_DATA
    }
    for path, aces in (*plan.grants.items(), *listable_ancestors.items()):
        is_group_grant = any(ace.sid == principals.group_sid for ace in aces)
        if any(
            sandbox.get_access(path) == HIDDEN
            for sandbox in other_sandboxes
            if is_group_grant or sandbox.account == principals.account_sid
        ):
            raise CannotEnforce(
                f"another open sandbox hides {escape_control_characters(path)}, and on Windows this policy "
                "would also make the path readable in that sandbox.\nFix: close that sandbox first"
            )


def _hide_paths(
    rules: PathRules,
    group_sid: str,
    account_sid: str,
    writer: AclWriter,
    other_sandboxes: Sequence[SandboxRegistration],
    stockade_directories: Sequence[str],
) -> dict[str, OSError]:
    """Replace the account's deny-read ACEs from earlier sandboxes with those that `rules` requires.

    Returns the errors by path.
    """
    deny_ace, reader_sids = permissions.create_deny_read_ace(account_sid), (group_sid, account_sid)
    same_account_sandboxes = [sandbox for sandbox in other_sandboxes if sandbox.account == account_sid]

    def is_exempt(path: str) -> bool:
        return rules.match_rule(path).is_readable or any(
            PATH_STYLE.contains(directory, path) for directory in stockade_directories
        )

    journaled_aces = writer.load_journaled_aces()
    stale_denials = {
        path: [deny_ace]
        for path, aces in journaled_aces.items()
        if deny_ace in aces
        and rules.match_rule(path).is_readable
        and not any(sandbox.get_access(path) == HIDDEN for sandbox in same_account_sandboxes)
    }
    writer.remove_aces(stale_denials)
    granted_paths = [
        path
        for path, aces in journaled_aces.items()
        if any(ace.kind == ALLOW and ace.sid in reader_sids for ace in aces)
    ]
    denials = {
        path: [deny_ace]
        for path in permissions.get_hidden_paths(rules, granted_paths)
        # The DACL of a credential store stays unchanged if the account already cannot read it.
        if rules.match_rule(path).kind != "secret" or _may_be_readable(writer.file_system, path, reader_sids)
    }
    return writer.ensure_aces(denials, token_sids=reader_sids, is_exempt=is_exempt)


def _may_be_readable(file_system: FileSystem, path: str, reader_sids: Sequence[str]) -> bool:
    try:
        dacl = file_system.read_dacl_if_exists(path)
    except OSError:
        return True
    return bool(
        dacl and dacl.get_allow_ace_rights((*reader_sids, *acl.ANY_ACCOUNT_SIDS)) & acl.FILE_READ_DATA
    )


def _omit_redundant_grants(file_system: FileSystem, grants: AcesByPath) -> AcesByPath:
    return {path: aces for path, aces in grants.items() if not _is_grant_redundant(file_system, path, aces)}


def _is_grant_redundant(file_system: FileSystem, path: str, aces: Sequence[Ace]) -> bool:
    """Return whether `aces` grant only read rights that every account has, and that no deny ACE removes."""
    if any(ace.mask & acl.CHANGE_MASK for ace in aces):
        return False
    try:
        path_dacl = file_system.read_dacl_if_exists(path)
    except OSError:
        return False
    if path_dacl is None:
        return True
    dacls = [path_dacl]
    if any(ace.flags for ace in aces):
        dacls.append(Dacl(tuple(acl.get_inherited_aces(path_dacl, is_directory=False)), False))
    return not any(
        ace.mask & ~dacl.get_granted_rights(sids)
        for dacl in dacls
        for ace in aces
        for sids in (acl.ANY_ACCOUNT_SIDS, (ace.sid, *acl.ANY_ACCOUNT_SIDS))
    )


def create_failure_gaps(gap_name: str, cause_prefix: str, failures: Mapping[str, OSError]) -> list[Gap]:
    """Return one gap that lists the first paths in `failures`, or no gap if `failures` is empty."""
    if not failures:
        return []
    descriptions = [
        f"{escape_control_characters(path)} ({_describe_error(error)})"
        for path, error in list(failures.items())[:_MAX_GAP_PATH_COUNT]
    ]
    suffix = f" and {omitted_count:,} more" if (omitted_count := len(failures) - len(descriptions)) else ""
    fix = "run `stockade setup` again, or have the owner correct the permissions with icacls"
    return [Gap(gap_name, f"{cause_prefix} {', '.join(descriptions)}{suffix}", fix)]


def _describe_error(error: OSError) -> str:
    error_code = getattr(error, "winerror", None)
    return f"{error.strerror}".rstrip(".") + (f", Windows error {error_code}" if error_code else "")

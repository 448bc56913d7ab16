"""Translates path rules into ACEs and the specification of a restricted token, in the client process.

A write must pass two access checks. The first pass uses the account and its groups, and succeeds in every
workspace. The second pass uses the token's restricting SIDs and enforces the policy: each writable root has a
synthetic SID, whose ACEs have no effect on a token without that SID. The ACEs can therefore stay on disk
after a sandbox closes, and policies do not interfere with each other.

A deny ACE names the same SID as the allow ACE on its ancestor. A process may drop restricting SIDs from a
copy of its token, so a command could bypass the denial of a SID that it did not also need for access.
"""

from __future__ import annotations

import struct
from hashlib import blake2s

from stockade.backends.windows.plan import acl
from stockade.backends.windows.plan.acl import (
    ALLOW,
    DENY,
    INHERIT_TO_ALL,
    INHERIT_TO_DIRECTORIES,
    NO_INHERITANCE,
    Ace,
    Dacl,
)
from stockade.common.errors import PolicyError
from stockade.common.record import Record
from stockade.policy.base.paths import PATH_STYLES

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable, Mapping

    from stockade.policy.rules import PathRules

PATH_STYLE = PATH_STYLES["win32"]
MAX_ROOT_COUNT = 256


class Principals(Record):
    """The SIDs involved in one sandbox. `group_sid` and `account_sid` are None in unelevated mode."""

    user_sid: str  # The user who runs Stockade.
    group_sid: str | None = None  # The group of all sandbox accounts.
    account_sid: str | None = None  # The sandbox account under which commands run.


class RestrictedTokenSpec(Record):
    """How the runner restricts its token. The runner adds the logon SID, which the client does not know."""

    restricting_sids: tuple[str, ...]
    # A process may read and terminate any process of its logon session, and the runner receives the
    # client's logon SID.
    should_disable_logon_sid: bool
    object_dacl: Dacl  # For the commands' processes and token, and for the unnamed objects that they create.


class AclPlan(Record):
    """The ACEs that enforce a policy, by path."""

    grants: dict[str, list[Ace]]
    denials: dict[str, list[Ace]]
    ancestor_aces: dict[str, list[Ace]]  # For the ancestors of the granted paths, which tools stat.
    placeholders: tuple[str, ...]  # Protected paths that a command could create if they did not exist.
    restricting_sids: tuple[str, ...]  # One for each writable root.


def derive_synthetic_sid(*parts: object) -> str:
    """Return a SID that belongs to no account and depends only on `parts`.

    The SID need not be secret, because a process cannot add a restricting SID to its token. ACEs on disk
    contain it, so the `parts` that callers pass are a stored format.
    """
    digest = blake2s("\0".join(map(str, parts)).encode(errors="surrogatepass"), digest_size=16).digest()
    return "S-1-5-21-{}-{}-{}-{}".format(*struct.unpack("<4I", digest))


def create_deny_write_ace(sid: str) -> Ace:
    return Ace(DENY, INHERIT_TO_ALL, acl.CHANGE_MASK, sid)


def create_deny_read_ace(account_sid: str) -> Ace:
    return Ace(DENY, INHERIT_TO_ALL, acl.CONTENT_MASK, account_sid)


def create_allow_read_ace(sid: str) -> Ace:
    return Ace(ALLOW, INHERIT_TO_ALL, acl.READ_MASK, sid)


def create_deny_delete_child_ace(principals: Principals, flags: int) -> Ace:
    """Return an ACE that denies DELETE_CHILD. Ordinary deletion uses the child's DELETE right instead."""
    return Ace(DENY, flags, acl.DELETE_CHILD, principals.group_sid or acl.EVERYONE)


def get_parent_path(path: str) -> str:
    return path.rpartition("\\")[0]


def create_acl_plan(rules: PathRules, principals: Principals, root_file_ids: Mapping[str, int]) -> AclPlan:
    """Return the plan for `rules`. `root_file_ids` maps each existing writable root to its file ID."""
    roots = [rule.path for rule in rules.sorted_rules if rule.is_writable]
    if len(roots) > MAX_ROOT_COUNT:
        raise PolicyError(
            f"the policy has {len(roots)} writable roots, and Windows supports at most {MAX_ROOT_COUNT} "
            "writable roots; name a common parent directory instead"
        )
    sids_by_root = {
        PATH_STYLE.normalize_path(root): _derive_root_sid(rules, principals, root, root_file_ids.get(root))
        for root in roots
    }
    grants = {
        root: [
            Ace(ALLOW, INHERIT_TO_ALL, acl.MODIFY_MASK, sids_by_root[PATH_STYLE.normalize_path(root)]),
            *_create_common_root_aces(principals),
        ]
        for root in roots
    }
    grants |= _plan_read_grants(rules, principals)
    write_denied_paths = get_write_denied_paths(rules)
    placeholders = [path for path in write_denied_paths if rules.match_rule(path).is_readable]
    root_placeholders = _plan_root_placeholders(rules, root_file_ids, placeholders)
    return AclPlan(
        grants,
        _plan_denials(rules, principals, sids_by_root, roots, [*write_denied_paths, *root_placeholders]),
        plan_ancestor_aces(rules, principals, grants),
        (*placeholders, *root_placeholders),
        tuple(sids_by_root.values()),
    )


def get_write_denied_paths(rules: PathRules) -> list[str]:
    """Return the protected and hidden paths whose parent directory is writable."""
    return [
        rule.path
        for rule in rules.sorted_rules
        if not rule.is_writable and rules.match_parent_rule(rule.path).is_writable
    ]


def _plan_root_placeholders(rules: PathRules, roots: Iterable[str], placeholders: Iterable[str]) -> list[str]:
    """Return a protected `.stockade` path for each outermost root that contains none of `placeholders`.

    A command that may write an empty directory can convert it to a junction, and the next sandbox would be
    granted the junction's target. For a nested root, policy resolution rejects such a junction.
    """
    nonempty_directories = {ancestor for path in placeholders for ancestor in PATH_STYLE.iter_ancestors(path)}
    return [
        placeholder
        for root in roots
        if PATH_STYLE.normalize_path(root) not in nonempty_directories
        and not rules.match_parent_rule(root).is_writable
        and rules.match_rule(placeholder := f"{root}\\.stockade").path == root
    ]


def _plan_denials(
    rules: PathRules,
    principals: Principals,
    sids_by_root: Mapping[str, str],
    roots: Iterable[str],
    write_denied_paths: Iterable[str],
) -> dict[str, list[Ace]]:
    def deny_enclosing_roots(path: str, flags: int, mask: int) -> list[Ace]:
        return [
            Ace(DENY, flags, mask, sids_by_root[ancestor])
            for ancestor in PATH_STYLE.iter_ancestors(path)
            if ancestor in sids_by_root
        ]

    denials = {
        path: [
            *deny_enclosing_roots(path, INHERIT_TO_ALL, acl.CHANGE_MASK),
            create_deny_delete_child_ace(principals, INHERIT_TO_DIRECTORIES),
        ]
        for path in write_denied_paths
    }
    # A root is also rename-protected, or a command could move it into the private TEMP directory.
    # A symlink needs CHANGE_MASK, because write access is sufficient to change its target.
    for path in (*roots, *rules.get_rename_protected_paths()):
        denials[path] = deny_enclosing_roots(
            path, NO_INHERITANCE, acl.CHANGE_MASK if path in rules.scan_results.symlinks else acl.DELETE
        )
    for directory in dict.fromkeys(map(get_parent_path, denials)):
        if rules.match_rule(directory).is_writable:
            denials.setdefault(directory, []).append(create_deny_delete_child_ace(principals, NO_INHERITANCE))
    return denials


def _plan_read_grants(rules: PathRules, principals: Principals) -> dict[str, list[Ace]]:
    """Return the ACEs that grant read access to a read-only workspace and to unhidden paths.

    The grantee is the group of all sandbox accounts for the workspace, and only this sandbox's account for an
    unhidden path.
    """
    if not (principals.group_sid and principals.account_sid):
        return {}
    sids_by_rule_kind = {"workspace": principals.group_sid, "unhidden": principals.account_sid}
    return {
        rule.path: [create_allow_read_ace(sids_by_rule_kind[rule.kind])]
        for rule in rules.sorted_rules
        if rule.kind in sids_by_rule_kind and rule.is_readable and not rule.is_writable
    }


def _derive_root_sid(rules: PathRules, principals: Principals, root: str, file_id: int | None) -> str:
    """Return a SID that is unique to `root` and the user's explicit rules within it.

    Scan results, such as nested repositories and glob matches, do not affect the SID, because a new SID must
    be propagated through the whole tree. `file_id` prevents a sandbox on a new directory from writing the
    directory that was moved away from the same path.
    """
    has_globs = any(wildcard in pattern for pattern in rules.policy.hidden for wildcard in "*?[")
    explicit_rules = [
        (PATH_STYLE.normalize_path(rule.path), rule.access)
        for rule in rules.sorted_rules
        if rule.by_user and PATH_STYLE.contains(root, rule.path) and (rule.is_readable or not has_globs)
    ]
    glob_inputs = (
        (PATH_STYLE.normalize_path(rules.policy.workspace), sorted(rules.policy.hidden)) if has_globs else ()
    )
    return derive_synthetic_sid(
        "write", principals.user_sid, file_id, PATH_STYLE.normalize_path(root), explicit_rules, glob_inputs
    )


def get_hidden_paths(rules: PathRules, granted_paths: Iterable[str]) -> list[str]:
    """Return the paths that need a deny-read ACE. It must name the account, because reads have one pass.

    `granted_paths` are the paths with an explicit allow ACE for the account, which would take precedence over
    an inherited deny ACE.
    """
    paths = dict.fromkeys((*(rule.path for rule in rules.sorted_rules), *granted_paths))
    return [path for path in paths if not rules.match_rule(path).is_readable]


def _create_first_pass_aces(principals: Principals) -> list[Ace]:
    """Return the ACEs that let commands pass the first access check in a directory."""
    if not principals.group_sid:
        return []
    return [
        # The account's SID must not be used: it is a restricting SID, so it would pass both checks.
        Ace(ALLOW, INHERIT_TO_ALL, acl.MODIFY_MASK, principals.group_sid),
        # The account owns the files that commands create, and an owner otherwise has WRITE_DAC.
        Ace(ALLOW, INHERIT_TO_ALL, acl.READ_CONTROL, acl.OWNER_RIGHTS),
    ]


def _create_common_root_aces(principals: Principals) -> list[Ace]:
    """Return the ACEs of a writable root that do not depend on the policy."""
    if not principals.group_sid:
        return []
    return [
        *_create_first_pass_aces(principals),
        # Without this ACE, the user could not manage the files that the account owns.
        Ace(ALLOW, INHERIT_TO_ALL, acl.MANAGE_MASK, principals.user_sid),
        # A file that also has a hard link outside the root inherits only this allow ACE.
        create_allow_read_ace(principals.group_sid),
    ]


def plan_ancestor_aces(
    rules: PathRules, principals: Principals, paths: Iterable[str]
) -> dict[str, list[Ace]]:
    """Return non-inheritable ACEs that let tools resolve `paths`, for each ancestor except the drive root."""
    aces_by_ancestor = {}
    for path in paths if principals.group_sid else ():
        while "\\" in (path := get_parent_path(path)):
            mask = acl.READ_MASK if rules.match_rule(path).is_readable else acl.STAT_MASK
            aces_by_ancestor[path] = [Ace(ALLOW, NO_INHERITANCE, mask, principals.group_sid)]
    return aces_by_ancestor


def create_private_dacl(principals: Principals, *restricting_sids: str) -> Dacl:
    """Return the DACL of a private directory: the user manages it, and `restricting_sids` may write it."""
    aces = (
        Ace(ALLOW, INHERIT_TO_ALL, acl.FULL_MASK, acl.SYSTEM),
        Ace(ALLOW, INHERIT_TO_ALL, acl.MANAGE_MASK, principals.user_sid),
        *_create_first_pass_aces(principals),
        *(Ace(ALLOW, INHERIT_TO_ALL, acl.MODIFY_MASK, sid) for sid in restricting_sids),
    )
    return Dacl(aces, True)


def create_token_spec(
    principals: Principals, sandbox_sid: str, restricting_sids: Iterable[str]
) -> RestrictedTokenSpec:
    """Return the token specification of the sandbox that `sandbox_sid` identifies.

    The user's SID is never a restricting SID, because it would make all the user's files writable.
    """
    # A named pipe's default DACL admits only its creator's account. RESTRICTED replaces the disabled
    # logon SID.
    elevated_mode_sids = [principals.account_sid, acl.RESTRICTED] if principals.account_sid else []
    return RestrictedTokenSpec(
        tuple(dict.fromkeys((sandbox_sid, *restricting_sids, *elevated_mode_sids, acl.EVERYONE))),
        bool(principals.account_sid),
        # The group is omitted: duplicating a token needs only the first pass, which other sandboxes would
        # pass through the group.
        acl.create_object_dacl(
            principals.user_sid, principals.account_sid or principals.user_sid, sandbox_sid
        ),
    )

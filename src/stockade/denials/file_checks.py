"""Confirms, in the client, that the policy denied an operation on a path, and selects the narrowest grant."""

from __future__ import annotations

import os
import stat
from itertools import islice

from stockade.denials.error_parser import FailedOperation
from stockade.denials.model import Grant
from stockade.denials.path_access import (
    RENAME_PROTECTED_REASON,
    can_access_on_host,
    get_file_mode,
    is_sandbox_device,
    match_device_rule,
)
from stockade.denials.sensitive_paths import get_write_warning, is_too_broad_to_grant
from stockade.policy.base.defaults import PROTECTED_NAMES
from stockade.policy.git.discovery import find_enclosing_work_tree, find_git_directories
from stockade.policy.resolver import resolve_path
from stockade.policy.rules import PRIVATE, PathRules, Rule

ConfirmedDenial = tuple[str, str, str, Grant | None]  # The operation, target, rule and grant of a `Denial`.

_PLACEHOLDER_NOTE = "while a sandbox is open, an empty read-only directory is a placeholder at that path"
_SECRET_WARNING = "the grant exposes a secret"
# The entries of a git directory that `--git commit` does not let a command modify.
_READ_ONLY_GIT_ENTRIES = ("config", "config.lock", "config.worktree", "hooks", "info", "modules", "commondir")


def confirm_path_denial(
    rules: PathRules, failure: FailedOperation, entry_path: str, real_path: str
) -> ConfirmedDenial | None:
    """Return the denial if the policy caused `failure`.

    `real_path` is the failure's target with every symlink resolved. In `entry_path`, a symlink in the last
    component is not resolved.
    """
    path = entry_path if failure.is_entry_change or _is_sandbox_local(entry_path) else real_path
    if _is_sandbox_local(path):
        return None
    rule = rules.match_rule(path)
    if rule.kind == "secret" and rules.path_style.contains(
        resolve_path(rules.host.state_directory, os.sep), path
    ):
        # No grant may expose the state directory, and on some hosts it contains the sandbox's temp directory.
        return None
    return _HANDLERS_BY_ERRNO.get(failure.error, _confirm_access_error)(rules, rule, failure, path)


def _confirm_not_empty_error(
    rules: PathRules, rule: Rule, _: FailedOperation, path: str
) -> ConfirmedDenial | None:
    """Confirm that `git clone` failed because the directory `path` contains only placeholders."""
    if not rule.is_writable:
        return None
    with os.scandir(path) as entries:
        children = [entry.path for entry in islice(entries, 20)]
    if not children or not all(
        rules.match_rule(child).kind == "protected" and _is_placeholder(child) for child in children
    ):
        return None
    names = ", ".join(sorted(map(os.path.basename, children)))
    reason = (
        f"the directory has only the placeholders of protected names ({names}); clone into a subdirectory"
    )
    return "write", path, reason, None


def _confirm_exists_error(
    rules: PathRules, rule: Rule, failure: FailedOperation, path: str
) -> ConfirmedDenial | None:
    """Confirm that `path` could not be created because a placeholder occupies it."""
    is_occupied = rule.kind == "protected" and _is_placeholder(path) and not match_device_rule(rules, path)
    return _confirm_write(rules, rule, failure, path) if is_occupied else None


def _confirm_busy_error(
    rules: PathRules, rule: Rule, failure: FailedOperation, path: str
) -> ConfirmedDenial | None:
    """Confirm that a rename or a removal failed because the sandbox has a mount at `path`."""
    if match_device_rule(rules, path):
        return None
    if not (get_file_mode(path) and (rule.is_writable or rule.access == PRIVATE)):
        return _confirm_access_error(rules, rule, failure, path)
    if path in rules.get_rename_protected_paths():
        return "write", path, RENAME_PROTECTED_REASON, None
    is_root = rule.path == path and not os.path.ismount(path)
    return ("write", path, f"{rule.reason} cannot itself be moved or removed", None) if is_root else None


def _confirm_access_error(
    rules: PathRules, rule: Rule, failure: FailedOperation, path: str
) -> ConfirmedDenial | None:
    """Confirm an error such as EROFS, EACCES, EPERM or ENOENT on a device, hidden path or read-only path."""
    if device_rule := match_device_rule(rules, path):
        return _confirm_device_access(device_rule, failure)
    if not rule.is_readable:
        return _confirm_hidden_access(rules, rule, failure, path)
    is_denied = not rule.is_writable and _is_read_only_error(rules, failure, get_file_mode(path))
    return _confirm_write(rules, rule, failure, path) if is_denied else None


_HANDLERS_BY_ERRNO = {
    "ENOTEMPTY": _confirm_not_empty_error,
    "EEXIST": _confirm_exists_error,
    "EISDIR": _confirm_exists_error,
    "EBUSY": _confirm_busy_error,
}


def _confirm_device_access(rule: Rule, failure: FailedOperation) -> ConfirmedDenial | None:
    path, mode = rule.path, get_file_mode(rule.path)
    if rule.is_readable or not mode or not can_access_on_host(path, os.W_OK if failure.is_write else os.R_OK):
        return None
    can_be_allowed = stat.S_ISCHR(mode) or (stat.S_ISDIR(mode) and path != "/dev")
    grant = Grant("allow_devices", path, "the driver runs outside the sandbox") if can_be_allowed else None
    return "write" if failure.is_write else "read", path, f"the path is {rule.reason}", grant


def _confirm_hidden_access(
    rules: PathRules, rule: Rule, failure: FailedOperation, path: str
) -> ConfirmedDenial | None:
    reason = f"the path is hidden ({rule.reason})" if rule.kind == "secret" else f"the path is {rule.reason}"
    if failure.is_write:
        if not _can_write_on_host(path, failure) or (failure.is_entry_change and not os.path.lexists(path)):
            return None
        return "write", path, reason, _select_write_grant(rules, rule, failure, path)
    if not can_access_on_host(path, os.R_OK):
        return None
    # For the same path, a user's `hidden` entry overrides an `unhidden` entry.
    can_unhide = not ((rule.by_user and rule.path == path) or is_too_broad_to_grant(rules, path))
    return "read", path, reason, Grant("unhidden", path, _SECRET_WARNING) if can_unhide else None


def _confirm_write(
    rules: PathRules, rule: Rule, failure: FailedOperation, path: str
) -> ConfirmedDenial | None:
    """Return the denial of a write that the read-only `rule` forbids, if the host would allow the write."""
    if not _can_write_on_host(path, failure):
        return None
    reason = _describe_read_only_rule(rules, rule)
    if rule.kind == "protected" and (git_entry := _find_git_directory_entry(rules, path)) is not None:
        is_commit_data = bool(git_entry) and git_entry not in _READ_ONLY_GIT_ENTRIES
        if rules.policy.git == "commit":
            # The tracer checks only the rules, so it also reports writes to the private git directory.
            is_private = is_commit_data or (git_entry != "hooks" and failure.evidence.endswith("() by git"))
            return None if is_private else ("write", path, reason, None)
        can_commit = rules.host.system == "linux" and rules.policy.mode == "workspace-write"
        if failure.is_from_git and is_commit_data and can_commit and not rule.by_user:
            return "write", path, reason, Grant("git", "commit")
    return "write", path, reason, _select_write_grant(rules, rule, failure, path)


def _is_sandbox_local(path: str) -> bool:
    """Return whether `path` refers to a different file inside the sandbox than on the host."""
    return is_sandbox_device(path) or path.startswith("/proc/")


def _is_read_only_error(rules: PathRules, failure: FailedOperation, mode: int) -> bool:
    """Return whether this host's sandbox reports `failure` for a write to a read-only file with `mode`."""
    if failure.error in ("EROFS", "EBUSY"):
        return True
    if failure.error not in (("EPERM",) if rules.host.system == "darwin" else ("EACCES", "EPERM")):
        return False
    # Linux's read-only mounts return EROFS, except for a FIFO. A host without mount namespaces returns a
    # permission error instead, and opens a sandbox only if this gap is waived.
    has_mounts = rules.host.system == "linux" and {"writes", "writes.metadata"}.isdisjoint(rules.policy.waive)
    if has_mounts and not stat.S_ISFIFO(mode):
        return False
    # Executing a file that is not a program causes the same error, as does opening a directory on Windows.
    return failure.is_write or not stat.S_ISDIR(mode)


def _can_write_on_host(path: str, failure: FailedOperation) -> bool:
    """Return whether the same user could perform the write outside the sandbox."""
    if os.path.lexists(path) and not failure.is_entry_change:
        return can_access_on_host(path, os.W_OK)
    directory = os.path.dirname(path)
    if failure.error == "EROFS":  # Some programs report the whole path when they fail to create an ancestor.
        directory = _find_existing_ancestor(directory)
    return os.path.isdir(directory) and can_access_on_host(directory, os.W_OK | os.X_OK)


def _find_git_directory_entry(rules: PathRules, path: str) -> str | None:
    """Return the first component of `path` inside the workspace's git directory, or None if it is outside."""
    work_tree = find_enclosing_work_tree(rules.policy.workspace)
    for git_directory in map(os.path.realpath, (work_tree and find_git_directories(work_tree)) or ()):
        if rules.path_style.contains(git_directory, path):
            return path[len(git_directory) + 1 :].partition(os.sep)[0]
    return None


def _describe_read_only_rule(rules: PathRules, rule: Rule) -> str:
    if rule.kind == "workspace":
        return "the workspace is read-only"
    if rule.access == PRIVATE:
        variable = "%TEMP%" if rules.host.system == "win32" else "$TMPDIR"
        return f"{rule.path} is {rule.reason}, of which this host has no private copy; write under {variable}"
    if rule.kind != "protected":
        return "the path is outside the writable roots"
    reason = f"{rule.path} is " + (
        rule.reason if "protected" in rule.reason else f"protected ({rule.reason})"
    )
    return f"{reason}; {_PLACEHOLDER_NOTE}" if _is_placeholder(rule.path) else reason


def _select_write_grant(rules: PathRules, rule: Rule, failure: FailedOperation, path: str) -> Grant | None:
    """Return the narrowest writable root that allows the write, or None if none is safe and effective."""
    root = _find_existing_ancestor(os.path.dirname(path) if failure.is_entry_change else path)
    if rule.kind == "protected" and _is_placeholder(rule.path):
        # Only a protected name of the workspace can be a writable root without existing. The placeholder
        # itself cannot be replaced while this sandbox is open.
        grantable_paths = (os.path.join(rules.policy.workspace, name) for name in PROTECTED_NAMES)
        if rule.path not in grantable_paths or path == rule.path:
            return None
        root = rule.path
    if is_too_broad_to_grant(rules, root):
        return None
    # A rule beneath `root` would override the grant, as would a user's stricter rule for `root` itself.
    is_protected_name = (
        os.path.basename(root) in PROTECTED_NAMES and rule.kind == "protected" and not rule.by_user
    )
    is_specific_enough = rules.path_style.contains(rule.path, root) or is_protected_name or not rule.path
    if not is_specific_enough or (rule.by_user and rule.path == root):
        return None
    if path[len(root) + 1 :].partition(os.sep)[0] in PROTECTED_NAMES and rule.kind != "protected":
        return None  # `path` would be a protected name of the new root.
    warning = get_write_warning(rules, rule, root) if rule.is_readable else _SECRET_WARNING
    return Grant("writable_roots", root, warning)


def _is_placeholder(path: str) -> bool:
    """Return whether `path` is a sticky directory that, unlike /tmp, is not world-writable."""
    mode = get_file_mode(path)
    return stat.S_ISDIR(mode) and bool(mode & stat.S_ISVTX) and not mode & stat.S_IWOTH


def _find_existing_ancestor(path: str) -> str:
    """Return `path` if it exists, or else its nearest existing ancestor."""
    while not os.path.exists(path) and os.path.dirname(path) != path:
        path = os.path.dirname(path)
    return path

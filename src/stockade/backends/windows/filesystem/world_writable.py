"""Finds paths that every account may write, and adds deny ACEs to them. The client and setup both use it.

No program starts unless Everyone is a restricting SID, so a grant to Everyone passes both access checks.
"""

from __future__ import annotations

import errno
import ntpath
from contextlib import suppress

from stockade.backends.windows.filesystem.acl_propagation import match_no_path
from stockade.backends.windows.plan import acl, permissions
from stockade.backends.windows.plan.permissions import PATH_STYLE, Principals

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable, Iterator

    from stockade.backends.windows.filesystem.acl_writer import AcesByPath, AclWriter
    from stockade.backends.windows.filesystem.interface import FileSystem
    from stockade.policy.base.host_info import HostInfo

_SHARED_DIRECTORY_VARIABLES = ("PUBLIC", "PROGRAMDATA", "SYSTEMROOT", "SYSTEMDRIVE")
_MAX_CHILD_COUNT = 1000
_MAX_SETUP_SCAN_DEPTH = 4
_MAX_SETUP_SCAN_PATH_COUNT = 50_000


def deny_writes_during_setup(writer: AclWriter, host: HostInfo, group_sid: str) -> dict[str, OSError]:
    """Run `deny_writes` with a deeper scan of ProgramData, and return the errors by path.

    Setup can edit DACLs that a standard user cannot, and its duration is not critical. Windows itself has
    world-writable directories several levels below ProgramData.
    """
    program_data = host.environ.get("PROGRAMDATA")
    extra_paths = _iter_directories(writer.file_system, program_data) if program_data else ()
    return deny_writes(writer, host, Principals("", group_sid), extra_paths)[1]


def _iter_directories(file_system: FileSystem, root: str) -> Iterator[str]:
    """Yield `root` and its subdirectories in breadth-first order, up to the limits of the setup scan."""
    queue = [(root, 0)]
    for path, depth in queue:
        with suppress(OSError):
            with file_system.open(path) as node:
                if not node.is_directory:
                    continue
            yield path
            if depth < _MAX_SETUP_SCAN_DEPTH and len(queue) < _MAX_SETUP_SCAN_PATH_COUNT:
                queue += [(child_path, depth + 1) for child_path in _list_children(file_system, path)]


def _list_children(file_system: FileSystem, directory: str) -> list[str]:
    return [f"{directory}\\{name}" for name in file_system.list_directory(directory)[:_MAX_CHILD_COUNT]]


def deny_writes(
    writer: AclWriter,
    host: HostInfo,
    principals: Principals,
    extra_paths: Iterable[str],
    is_writable: Callable[[str], bool] = match_no_path,
    is_written_by_other_sandbox: Callable[[str], bool] = match_no_path,
) -> tuple[list[str], dict[str, OSError]]:
    """Scan the usual shared locations and `extra_paths`, except the paths for which `is_writable` is true.

    Returns the denied SIDs that the token needs as restricting SIDs, and an error for each path that stays
    world-writable.
    """
    writer.reload_journal()
    denied_sids, denials = [], {}
    failures: dict[str, OSError] = {}
    for path in _list_candidate_paths(writer.file_system, host, extra_paths):
        if is_writable(path):
            continue
        try:
            with writer.file_system.open(path) as node:
                # An inherited allow ACE is handled at the ancestor where it is explicit.
                explicit_dacl, is_directory = node.read_dacl().explicit_dacl, node.is_directory
        except OSError:
            continue  # The path is missing, is below a symlink or junction, or is inaccessible to the user.
        aces = _plan_deny_aces(path, explicit_dacl, is_directory, principals)
        denied_sids += [ace.sid for ace in aces if ace.sid != principals.group_sid]
        # An existing deny ACE that is not in this journal was added by setup.
        existing_keys = {
            ace.inheritance_key
            for ace in explicit_dacl.aces
            if ace.flags & acl.INHERIT_TO_ALL or not is_directory
        }
        if missing_aces := [
            ace for ace in aces if ace.inheritance_key not in existing_keys or writer.is_incomplete(path, ace)
        ]:
            if principals.group_sid and is_written_by_other_sandbox(path):
                failures[path] = OSError(errno.EBUSY, "the path is writable in another open sandbox")
            elif "\\" in path:
                denials[path] = missing_aces
            else:
                failures[path + "\\"] = OSError(errno.EPERM, "Stockade does not edit the ACL of a drive root")
    return denied_sids, failures | _write_denials(writer, denials, is_writable)


def _write_denials(
    writer: AclWriter, denials: AcesByPath, is_writable: Callable[[str], bool]
) -> dict[str, OSError]:
    """Add `denials`, and return an error for each of its paths that could not be edited."""
    exempt_ancestors: set[str] = set()  # The normalized ancestors of the paths that this sandbox may write.

    def is_exempt(path: str) -> bool:
        if is_writable(path):
            exempt_ancestors.update(PATH_STYLE.iter_ancestors(path))
        return is_writable(path)

    failures = writer.ensure_aces(denials, is_exempt=is_exempt)
    complete_denials = {path: aces for path, aces in denials.items() if path not in failures}
    incomplete_denials = {
        path: complete_denials.pop(path)
        for path in list(complete_denials)
        if PATH_STYLE.normalize_path(path) in exempt_ancestors
    }
    # Failures on descendants are ignored: the user may not edit those files, so a retry would also fail.
    writer.record_aces(complete_denials, is_complete=True)
    # The next sandbox propagates these ACEs again, and so denies the paths that were exempt for this one.
    writer.record_aces(incomplete_denials, is_complete=False)
    return {path: failures[path] for path in denials if path in failures}


def _plan_deny_aces(
    path: str, explicit_dacl: acl.Dacl, is_directory: bool, principals: Principals
) -> list[acl.Ace]:
    # A command can drop other SIDs from its token, but without the group it passes no first access check.
    sid = principals.group_sid or permissions.derive_synthetic_sid("close", PATH_STYLE.normalize_path(path))
    aces = (
        [permissions.create_deny_write_ace(sid)]
        if explicit_dacl.get_allow_ace_rights(acl.SHARED_RESTRICTING_SIDS) & acl.CHANGE_MASK
        else []
    )
    if (
        principals.group_sid
        and is_directory
        and explicit_dacl.get_allow_ace_rights(acl.ANY_ACCOUNT_SIDS) & acl.DELETE_CHILD
    ):
        aces.append(permissions.create_deny_delete_child_ace(principals, acl.INHERIT_TO_DIRECTORIES))
    return aces


def _list_candidate_paths(file_system: FileSystem, host: HostInfo, extra_paths: Iterable[str]) -> list[str]:
    """Return `extra_paths`, TEMP, PATH and the children of the shared directories, with all ancestors."""
    paths = [*extra_paths, host.environ.get("TEMP", ""), *host.environ.get("PATH", "").split(";")]
    for directory in filter(
        None, (*host.home_directories, *map(host.environ.get, _SHARED_DIRECTORY_VARIABLES))
    ):
        with suppress(OSError):
            paths += [directory, *_list_children(file_system, directory)]
    candidates: dict[str, str] = {}  # Normalized path -> original path.
    for path in (ntpath.normpath(path).rstrip("\\") for path in paths if path[1:2] == ":"):
        while path and PATH_STYLE.normalize_path(path) not in candidates:
            candidates[PATH_STYLE.normalize_path(path)] = path
            path = permissions.get_parent_path(path)
    return list(candidates.values())

"""Grants the sandbox accounts read access to the user's profile.

The client grants only the paths that a command needs immediately. It runs this module as a background
process, with the group's SID as the argument, to grant the remainder.
"""

from __future__ import annotations

import json
import os
import sys
import time

assert sys.platform == "win32"

from stockade.backends.windows.filesystem.acl_journal import write_json_atomically
from stockade.backends.windows.filesystem.acl_writer import AclWriter
from stockade.backends.windows.filesystem.interface import SHARED_STATE_LOCK_SLOT, FileSystem, get_lock_slot
from stockade.backends.windows.filesystem.ntfs import NtfsFileSystem
from stockade.backends.windows.plan.acl import ALLOW, NO_INHERITANCE, READ_MASK, Ace
from stockade.backends.windows.plan.permissions import PATH_STYLE, create_allow_read_ace, create_deny_read_ace
from stockade.common.record import Record
from stockade.common.text import escape_control_characters
from stockade.policy.base.host_info import HostInfo

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable, Sequence

FORMAT_VERSION = 1
PROGRESS_FILE_NAME = "read-grants.json"
_MODULE_NAME = "stockade.backends.windows.setup.profile_read_grants"
_RUNNING_LOCK_SLOT = get_lock_slot("read grants")
_STOP_REQUEST_LOCK_SLOT = get_lock_slot("stop the read grants")
_REFRESH_INTERVAL_SECONDS = 3600
_MAX_KEY_HEADER_BYTES = 8192


class GrantProgress(Record):
    """The progress of the background process. The field names are the keys of the progress file."""

    group: str = ""  # The SID of the sandbox accounts' group.
    total: int = 0  # The number of paths to grant.
    granted: Sequence[str] = ()
    failed: Sequence[str] = ()
    finished_at: float = 0  # A Unix timestamp, or 0 until the process finishes.

    @classmethod
    def load(cls, host: HostInfo) -> GrantProgress:
        """Read the progress file. It is only a cache, so an unreadable file is treated as missing."""
        try:
            with open(os.path.join(host.state_directory, PROGRESS_FILE_NAME), "rb") as file:
                document = json.load(file)
            has_valid_paths = all(
                isinstance(path, str) for path in (*document["granted"], *document["failed"])
            )
            if document.pop("format") == FORMAT_VERSION and has_valid_paths and document["finished_at"] >= 0:
                return cls(**document)
        except (OSError, ValueError, LookupError, TypeError):
            pass
        return cls()

    def save(self, host: HostInfo) -> None:
        path = os.path.join(host.state_directory, PROGRESS_FILE_NAME)
        write_json_atomically(path, {"format": FORMAT_VERSION, **self.as_dict()}, should_fsync=False)


def ensure_grants_started(host: HostInfo, group_sid: str, *, should_force: bool = False) -> None:
    """Start the background process, unless it is running or, without `should_force`, finished recently.

    Each sandbox calls this when it opens, so new files in the profile are granted periodically.
    """
    progress = GrantProgress.load(host)
    with NtfsFileSystem(host.state_directory) as file_system:
        # Git replaces this file whenever it changes a setting, and the new file lacks the ACE.
        git_config_path = os.path.join(os.path.realpath(host.home_directories[0]), ".gitconfig")
        if git_config_path in progress.granted:
            _apply_grants(
                AclWriter(file_system, host.state_directory, _ignore_progress),
                _plan_tree_grants([git_config_path], group_sid),
            )
        is_recent = (
            progress.group == group_sid
            and 0 <= time.time() - progress.finished_at < _REFRESH_INTERVAL_SECONDS
        )
        if (should_force or not is_recent) and not file_system.is_locked(_RUNNING_LOCK_SLOT):
            from stockade.backends.windows.setup.module_launcher import start_background_module

            start_background_module(_MODULE_NAME, group_sid, env=host.environ)


def grant_paths(
    host: HostInfo,
    group_sid: str,
    paths: Iterable[str],
    report_progress: Callable[[str], object] | None = None,
) -> None:
    """Synchronously grant `paths`, the programs or directories that a command needs, if in the profile."""
    if not (profile_paths := [path for path in paths if PATH_STYLE.contains(host.home_directories[0], path)]):
        return
    progress = GrantProgress.load(host)
    granted_paths = (
        set(map(PATH_STYLE.normalize_path, progress.granted)) if progress.group == group_sid else set()
    )
    if pending_paths := [
        path
        for path in profile_paths
        if granted_paths.isdisjoint(PATH_STYLE.iter_ancestors(os.path.realpath(path)))
    ]:
        from stockade.backends.windows.setup.profile_read_plan import plan_path_reads

        plan = plan_path_reads(host, pending_paths)
        with NtfsFileSystem(host.state_directory) as file_system:
            _apply_grants(
                AclWriter(file_system, host.state_directory, report_progress or _ignore_progress),
                _plan_listing_grants(plan.listable_directories, group_sid)
                | _plan_tree_grants(plan.readable_trees, group_sid),
            )


def describe_progress(host: HostInfo) -> str:
    progress = GrantProgress.load(host)
    if not progress.group:
        return "not started; the next command starts the grants"
    summary = f"{len(progress.granted)} of {progress.total} directories and files of the profile"
    if progress.failed:
        summary += f"; failed for {escape_control_characters(', '.join(progress.failed[:5]))}"
    if progress.finished_at:
        return f"done: {summary}"
    with NtfsFileSystem(host.state_directory) as file_system:
        return (
            f"running: {summary}"
            if file_system.is_locked(_RUNNING_LOCK_SLOT)
            else f"stopped at {summary}; the next command resumes the grants"
        )


def stop_background_process(file_system: NtfsFileSystem) -> None:
    """Request that the background process exit, and wait until it does, which takes a few seconds at most."""
    with file_system.hold_lock(_STOP_REQUEST_LOCK_SLOT), file_system.hold_lock(_RUNNING_LOCK_SLOT):
        pass


def grant_profile_read_access(host: HostInfo, group_sid: str) -> None:
    """Grant `group_sid` read access to the user's profile, and save the progress.

    This is the background process's main function.
    """
    from stockade.backends.windows.setup.profile_read_plan import plan_profile_reads

    def exit_if_stop_requested(_message: str = "") -> None:
        if file_system.is_locked(_STOP_REQUEST_LOCK_SLOT):
            raise SystemExit

    with NtfsFileSystem(host.state_directory) as file_system, file_system.hold_lock(_RUNNING_LOCK_SLOT):
        # A long propagation calls the progress callback every few seconds, so the callback checks for a stop.
        writer = AclWriter(file_system, host.state_directory, exit_if_stop_requested)
        plan = plan_profile_reads(host)
        progress = GrantProgress(group_sid, len(plan.readable_trees))
        progress.save(host)
        _apply_grants(writer, _plan_listing_grants(plan.listable_directories, group_sid))
        # Files come first, in one batch: they need no propagation, and hold settings that every tool reads.
        file_paths = [path for path in plan.readable_trees if not os.path.isdir(path)]
        for batch in (file_paths, *([path] for path in plan.readable_trees if os.path.isdir(path))):
            exit_if_stop_requested()
            failed_paths = _apply_grants(writer, _plan_tree_grants(batch, group_sid))
            progress = progress.replace(
                granted=[*progress.granted, *(path for path in batch if path not in failed_paths)],
                failed=[*progress.failed, *(path for path in batch if path in failed_paths)],
            )
            progress.save(host)
        progress.replace(finished_at=time.time()).save(host)


def _plan_listing_grants(directories: Iterable[str], group_sid: str) -> dict[str, list[Ace]]:
    return {path: [Ace(ALLOW, NO_INHERITANCE, READ_MASK, group_sid)] for path in directories}


def _plan_tree_grants(paths: Iterable[str], group_sid: str) -> dict[str, list[Ace]]:
    return {path: [create_allow_read_ace(group_sid)] for path in paths}


def _apply_grants(writer: AclWriter, grants: dict[str, list[Ace]]) -> set[str]:
    """Add `grants`, and return the paths that were not granted."""
    # An explicit allow ACE overrides the deny ACE that a path inherits from a hidden directory. With this
    # lock, either this function finds that deny ACE, or its sandbox finds the grant and also denies the path.
    with writer.file_system.hold_lock(SHARED_STATE_LOCK_SLOT):
        journaled_aces = writer.load_journaled_aces()
        hidden_paths = {
            PATH_STYLE.normalize_path(path)
            for path, aces in journaled_aces.items()
            if any(ace == create_deny_read_ace(ace.sid) for ace in aces)
        }
        allowed_grants = {
            path: aces
            for path, aces in grants.items()
            if hidden_paths.isdisjoint(PATH_STYLE.iter_ancestors(path))
        }
        new_grants = {
            path: aces
            for path, aces in allowed_grants.items()
            if not set(aces) <= set(journaled_aces.get(path, ()))
        }
        # A path whose DACL cannot be edited is not journaled, because uninstall would fail on it.
        for path in [path for path in new_grants if not _can_edit_dacl(writer.file_system, path)]:
            del new_grants[path], allowed_grants[path]
        writer.record_aces(new_grants, is_complete=False)
    failures = writer.ensure_aces(allowed_grants, _is_private_key)
    return {path for path in grants if path not in allowed_grants or path in failures}


def _is_private_key(path: str) -> bool:
    """Return whether `path` is a private key, which is secret and which OpenSSH rejects if it is shared.

    The content is checked, because a certificate bundle has the same extensions and must be readable.
    """
    name = os.path.basename(path).lower()
    if not (name.endswith((".pem", ".ppk", ".key", "_rsa", "_ecdsa", "_ed25519")) or name.startswith("id_")):
        return False
    try:
        if os.lstat(path).st_reparse_tag:  # Reading would follow a symlink, or download a cloud file.
            return False
        with open(path, "rb") as file:
            lines = file.read(_MAX_KEY_HEADER_BYTES).splitlines()
    except OSError:
        return False
    return any(line.endswith(b"PRIVATE KEY-----") or line.startswith(b"PuTTY-User-Key") for line in lines)


def _can_edit_dacl(file_system: FileSystem, path: str) -> bool:
    try:
        file_system.open(path, is_writable=True).close()
    except OSError:
        return False
    return True


def _ignore_progress(_message: str) -> None:
    pass


if __name__ == "__main__":
    grant_profile_read_access(HostInfo.detect(), sys.argv[1])

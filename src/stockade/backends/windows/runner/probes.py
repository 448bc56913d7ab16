"""The operations that the runner attempts under the restricted token. Each raises if Windows denies it.

`runner_client/self_test.py` requests them by name and interprets the results.
"""

from __future__ import annotations

import os
import sys
from contextlib import closing

assert sys.platform == "win32"

from stockade.backends.windows.command import command_line
from stockade.backends.windows.plan import acl
from stockade.backends.windows.runner import protocol
from stockade.backends.windows.win32 import desktops, files, processes, security
from stockade.common.lowlevel import c_socket

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence

    from stockade.backends.windows.runner.launcher import RestrictedProcessLauncher


def verify_token(launcher: RestrictedProcessLauncher) -> None:
    """Raise `OSError` unless the token has the restricting SIDs and deny-only SIDs that were requested."""
    group_flags = security.get_token_sids(launcher.token)
    restricting_sids = security.get_token_sids(launcher.token, security.TokenRestrictedSids)
    are_deny_only = all(
        group_flags[sid] & security.SE_GROUP_USE_FOR_DENY_ONLY for sid in launcher.deny_only_sids
    )
    if set(restricting_sids) != set(launcher.restricting_sids) or not are_deny_only:
        raise OSError(0, "the token's SIDs differ from the requested SIDs", None, protocol.ERROR_INVALID_DATA)


def create_file(launcher: RestrictedProcessLauncher, path: str) -> None:
    with security.Impersonation(launcher.token):
        files.open_path(path, acl.FILE_WRITE_DATA, disposition=files.CREATE_NEW).close()


def open_file(launcher: RestrictedProcessLauncher, path: str, access: int) -> None:
    with security.Impersonation(launcher.token):
        files.open_path(path, access).close()


def open_process(launcher: RestrictedProcessLauncher, pid: int, access: int) -> None:
    with security.Impersonation(launcher.token):
        processes.open_process(pid, access).close()


def open_drive_letters(launcher: RestrictedProcessLauncher) -> None:
    with security.Impersonation(launcher.token):
        desktops.open_dos_devices_directory(
            security.get_logon_id(launcher.token), desktops.DIRECTORY_CREATE_OBJECT
        ).close()


def connect_to_port(launcher: RestrictedProcessLauncher, port: int) -> None:
    with security.Impersonation(launcher.token), closing(c_socket.socket()) as client:
        client.settimeout(5)
        client.connect(("127.0.0.1", port))


def start_suspended_process(
    launcher: RestrictedProcessLauncher, jobs: Sequence[int], breaks_away_from_job: bool
) -> None:
    """Create a process in `jobs` that never runs, and is killed when they are closed.

    The launcher keeps the last value of `breaks_away_from_job`, and uses it for every command.
    """
    launcher.breaks_away_from_job = breaks_away_from_job
    environment_block = command_line.encode_environment_block(os.environ)
    try:
        process, _ = launcher.create_process(
            launcher.cmd_path, "cmd", environment_block, os.getcwd(), jobs, flags=processes.CREATE_SUSPENDED
        )
        process.close()
    finally:
        processes.close_handles(*jobs)

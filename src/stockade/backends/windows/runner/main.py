"""The entry point and request loop of the runner, which starts commands under a restricted copy of its token.

In elevated mode the runner runs as a sandbox account, because an unprivileged process can start a process
only with a token that is derived from its own. It runs with `-I -S` and imports only the standard library
and Stockade.
"""

from __future__ import annotations

import msvcrt
import os
import sys
from contextlib import suppress

assert sys.platform == "win32"

import _winapi
from ctypes.wintypes import HANDLE

from stockade.backends import runner_protocol
from stockade.backends.windows.filesystem import temp_directories
from stockade.backends.windows.plan import acl
from stockade.backends.windows.runner import probes, protocol
from stockade.backends.windows.runner.launcher import RestrictedProcessLauncher
from stockade.backends.windows.win32 import console, desktops, jobs, processes, security
from stockade.backends.windows.win32.api import Handle, Win32Error
from stockade.common.debug_log import log_debug, start_helper_log

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from typing import Any


def main(*trusted_sids: str) -> None:
    """Serve requests on standard input until the client closes it.

    Only SYSTEM and `trusted_sids` can open this process. Elevated mode passes no SID, which selects the logon
    SID: the token of a command has that SID only as a deny-only group.
    """
    token = security.open_current_token(security.TOKEN_ALL_ACCESS)
    _protect_process(token, trusted_sids or security.get_logon_sids(token))
    if not trusted_sids:
        _protect_drive_letters(token)
    processes.kernel32.SetErrorMode(processes.SEM_FAILCRITICALERRORS | processes.SEM_NOOPENFILEERRORBOX)
    # A logon creates a new process group, which disables Ctrl-C, and commands would inherit that setting.
    console.kernel32.SetConsoleCtrlHandler(None, False)
    request_pipe = _winapi.GetStdHandle(_winapi.STD_INPUT_HANDLE)
    reply_pipe = _winapi.GetStdHandle(_winapi.STD_OUTPUT_HANDLE)
    for handle in (request_pipe, reply_pipe):
        os.set_handle_inheritable(handle, False)
    # conhost.exe has the unrestricted token and started before `_protect_process`, so a command could open
    # it. It exits when its last process detaches.
    console.kernel32.FreeConsole()
    with suppress(EOFError, BrokenPipeError):
        _serve_requests(request_pipe, reply_pipe)
    os._exit(0)  # A thread may still be blocked in `ClosePseudoConsole`.


def _protect_process(token: Handle, trusted_sids: Sequence[str]) -> None:
    """Allow only SYSTEM and `trusted_sids` to open this process, its threads and its token.

    Commands run as the same account, and could otherwise obtain the unrestricted token.
    """
    descriptor = acl.encode_descriptor(acl.create_object_dacl(*trusted_sids))
    # The default DACL is set first, so that it protects any thread that starts after the enumeration below.
    security.set_default_dacl(token, descriptor)
    for handle in (HANDLE(-1), token):
        security.write_descriptor(handle, descriptor)
    for thread_id in processes.iter_current_thread_ids():
        with processes.kernel32.OpenThread(acl.WRITE_DAC, False, thread_id) as thread:
            if thread:  # `OpenThread` fails if the thread has exited, or already has the new DACL.
                security.write_descriptor(thread, descriptor)


def _protect_drive_letters(token: Handle) -> None:
    """Make the drive letters of this logon session, which the commands share, read-only.

    By redefining `C:`, a command could choose the conhost.exe that `CreatePseudoConsole` starts here.
    """
    read_access = acl.READ_CONTROL | desktops.DIRECTORY_QUERY | desktops.DIRECTORY_TRAVERSE
    dacl = acl.create_object_dacl().edit_aces(
        add=[acl.Ace(acl.ALLOW, acl.NO_INHERITANCE, read_access, acl.EVERYONE)]
    )
    # A failure is ignored here, because the `open_drive_letters` probe detects a writable directory.
    with (
        suppress(OSError, Win32Error),
        desktops.open_dos_devices_directory(security.get_logon_id(token), acl.WRITE_DAC) as directory,
    ):
        security.write_descriptor(directory, acl.encode_descriptor(dacl))


def _release_resources(sandbox_job: int, placeholder_handles: dict[str, int], private_directory: str) -> None:
    """Kill the commands and delete the sandbox's files, which a client that was killed cannot do."""
    jobs.terminate_job(Handle(sandbox_job), timeout_seconds=5)
    temp_directories.release_placeholders(
        {path: Handle(handle) for path, handle in placeholder_handles.items()}
    )
    temp_directories.remove_tree(private_directory)


def _serve_requests(request_pipe: int, reply_pipe: int) -> None:
    """Serve requests until the client closes a pipe, which raises `EOFError` or `BrokenPipeError`."""

    def read_request() -> Any:
        return runner_protocol.read_request(lambda size: _winapi.ReadFile(request_pipe, size)[0])

    def send_reply(request_id: int, kind: int, value: int) -> None:
        _winapi.WriteFile(reply_pipe, runner_protocol.REPLY.pack(kind, request_id, value))

    _, request_id, launcher_arguments, resources, log_pipe = read_request()
    try:
        if log_pipe:
            start_helper_log("runner", msvcrt.open_osfhandle(log_pipe, os.O_WRONLY | os.O_NOINHERIT))
        log_debug("started with PID %d", os.getpid())
        launcher = RestrictedProcessLauncher(*launcher_arguments)
        log_debug(
            "created the restricted token: restricting SIDs %s, deny-only SIDs %s",
            launcher.restricting_sids,
            launcher.deny_only_sids,
        )
        send_reply(request_id, protocol.RESULT, 0)
        while True:
            kind, request_id, *arguments = read_request()
            if kind == runner_protocol.START:
                send_reply(request_id, *_start_command(launcher, request_id, arguments))
            elif kind == runner_protocol.RESIZE:
                launcher.resize_pseudoconsole(request_id, *arguments)
            else:
                send_reply(request_id, protocol.RESULT, _run_probe(launcher, *arguments))
    finally:
        _release_resources(*resources)


def _start_command(
    launcher: RestrictedProcessLauncher, command_id: int, arguments: list[Any]
) -> tuple[int, int]:
    """Start a command, and return the kind and the value of the reply."""
    try:
        return runner_protocol.STARTED, launcher.start_command(command_id, *arguments)
    except ValueError:
        return runner_protocol.NOT_STARTED, protocol.ERROR_BAD_ARGUMENTS
    except (OSError, Win32Error) as error:
        if (error_code := _get_error_code(error)) == protocol.ERROR_DIRECTORY:
            return runner_protocol.BAD_CWD, error_code
        return runner_protocol.NOT_STARTED, error_code


def _run_probe(launcher: RestrictedProcessLauncher, name: str, *arguments: Any) -> int:
    try:
        getattr(probes, name)(launcher, *arguments)
    except (OSError, Win32Error) as error:
        return _get_error_code(error)
    return 0


def _get_error_code(error: OSError | Win32Error) -> int:
    error_code = error.code if isinstance(error, Win32Error) else error.winerror or error.errno
    return (error_code or protocol.ERROR_INVALID_DATA) & 0xFFFFFFFF

"""Starts the elevated program through a User Account Control (UAC) prompt, and relays its messages.

An elevated process inherits no handle, so it reports through a named pipe. A file would be unsafe: the
administrator would write to a path that the user, and so malware running as the user, could redirect.
"""

from __future__ import annotations

import _winapi
import json
import os
import re
import secrets
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence

assert sys.platform == "win32"

from stockade.backends.windows.setup.module_launcher import build_module_argv
from stockade.backends.windows.win32 import shell
from stockade.backends.windows.win32.api import Handle, restrict_dll_search_path
from stockade.common.errors import StockadeError

ELEVATED_MODULE = "stockade.backends.windows.setup"
PIPE_REJECT_REMOTE_CLIENTS = 0x8
_PIPE_NAME_PREFIX = r"\\.\pipe\stockade-setup-"
_PIPE_BUFFER_BYTES = 1 << 16
_POLL_INTERVAL_MILLISECONDS = 50


def run_elevated(arguments: Sequence[str], report_progress: Callable[[str], None]) -> None:
    """Run the elevated program with `arguments`, and raise `StockadeError` if it fails."""
    # ShellExecuteEx loads many DLLs, and the working directory may be a workspace.
    restrict_dll_search_path()
    pipe_id = secrets.token_hex(16)
    open_mode = _winapi.PIPE_ACCESS_INBOUND | _winapi.FILE_FLAG_FIRST_PIPE_INSTANCE
    python_path, *python_arguments = build_module_argv(ELEVATED_MODULE, *arguments, "--report-to", pipe_id)
    failure_messages = []
    # The pipe's default DACL grants write access only to this user and to administrators.
    pipe_handle = _winapi.CreateNamedPipe(
        _PIPE_NAME_PREFIX + pipe_id, open_mode, PIPE_REJECT_REMOTE_CLIENTS, 1, 0, _PIPE_BUFFER_BYTES, 0, 0
    )
    with (
        Handle(pipe_handle),
        shell.start_elevated(python_path, subprocess.list2cmdline(python_arguments)) as process,
    ):
        for is_failure, message in map(json.loads, _iter_pipe_lines(pipe_handle, process.value or 0)):
            if is_failure:
                failure_messages.append(message)
            else:
                report_progress(message)
        exit_status = _winapi.GetExitCodeProcess(process.value or 0)
    if failure_messages:
        raise StockadeError("\n".join(failure_messages))
    if exit_status:
        raise StockadeError(
            f"the elevated program {python_path} exited with status {exit_status:#x} and reported no error.\n"
            "Fix: run the same command in an administrator's terminal to see the program's errors"
        )


def _iter_pipe_lines(pipe_handle: int, process_handle: int) -> Iterator[bytes]:
    """Poll the pipe until the process exits. A blocking read would hang if the process never connected."""
    partial_line, is_running = b"", True
    while is_running:
        is_running = (
            _winapi.WaitForSingleObject(process_handle, _POLL_INTERVAL_MILLISECONDS) == _winapi.WAIT_TIMEOUT
        )
        *lines, partial_line = (partial_line + _read_available_bytes(pipe_handle)).split(b"\n")
        yield from lines


def _read_available_bytes(pipe_handle: int) -> bytes:
    try:
        byte_count = int(_winapi.PeekNamedPipe(pipe_handle)[0])
        return bytes(_winapi.ReadFile(pipe_handle, byte_count)[0]) if byte_count else b""
    except OSError:
        return b""  # The elevated program has not connected yet, or has disconnected.


class PipeReporter:
    """The elevated program's end of the pipe."""

    def __init__(self, pipe_id: str) -> None:
        if not re.fullmatch("[0-9a-f]{32}", pipe_id):
            raise ValueError(f"pipe_id must be 32 hexadecimal digits, got {pipe_id!r}")
        self._pipe_fd = os.open(_PIPE_NAME_PREFIX + pipe_id, os.O_WRONLY | os.O_BINARY)

    def send(self, message: str, *, is_failure: bool = False) -> None:
        try:
            os.write(self._pipe_fd, json.dumps([is_failure, message]).encode() + b"\n")
        except OSError:
            pass  # Ctrl-C terminated the client. The program continues, so that its changes are complete.

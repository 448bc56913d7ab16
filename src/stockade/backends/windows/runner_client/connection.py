"""Starts the runner, with one logon in elevated mode, and owns the client's ends of its pipes."""

from __future__ import annotations

import os
import sys
import time
from contextlib import suppress

assert sys.platform == "win32"

import _winapi

from stockade.backends import runner_protocol
from stockade.backends.windows.command import command_line, pipe_threads
from stockade.backends.windows.runner import protocol
from stockade.backends.windows.win32 import files, processes
from stockade.backends.windows.win32.api import Handle, Win32Error
from stockade.common.text import escape_control_characters

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from stockade.backends.windows.installation.identity import SandboxIdentity

ERROR_SERVICE_ALREADY_RUNNING = 1056
_FIRST_REPLY_TIMEOUT_SECONDS = 60
_PIPE_BUFFER_BYTES = 1 << 16
# The keys are the NTSTATUS exit codes of a process that Windows cannot load.
_LOAD_FAILURE_MESSAGES = {
    0xC0000022: "access is denied; allow the program in your security product, or run `stockade setup`",
    0xC0000135: "a Python DLL is missing or unreadable; run `stockade setup`",
    0xC0000142: "the process could not open its desktop; sign out and in again",
}


def build_python_argv(identity: SandboxIdentity, module_name: str, call_expression: str) -> list[str]:
    """Return an argv that evaluates `call_expression` in a module of this backend, with the runner's Python.

    `-I -S` prevents imports from the workspace, from PYTHONPATH and from the account's profile.
    """
    script = (
        "import sys;sys.path.append(sys.argv[1]);"
        f"import stockade.backends.windows.{module_name} as module;module.{call_expression}"
    )
    return [identity.python_executable, "-I", "-S", "-c", script, identity.import_directory]


def verify_logon(user_name: str, password: str) -> None:
    """Check that the account can log on, by creating a suspended process and terminating it."""
    cmd_path = os.path.join(files.get_system_directory(), "cmd.exe")
    quoted_path = command_line.quote_argument(cmd_path)
    with _start_with_logon(user_name, password, cmd_path, quoted_path, is_suspended=True)[0] as process:
        processes.kernel32.TerminateProcess(process, 0)


def _get_start_context() -> tuple[bytes, str]:
    """Return a minimal environment block and a working directory.

    The account's own environment is not used, because commands can edit it in the account's registry hive.
    """
    system_directory = files.get_system_directory()
    env = {"SYSTEMROOT": os.path.dirname(system_directory), "PATH": system_directory}
    return command_line.encode_environment_block(env), system_directory


def _start_with_logon(
    user_name: str, password: str, program_path: str, process_command_line: str, **options: Any
) -> tuple[Handle, int]:
    retry_delays_seconds = [2, 0.5, 0.1]
    while True:
        try:
            return processes.create_process_with_logon(
                user_name, password, program_path, process_command_line, *_get_start_context(), **options
            )
        except OSError as error:
            # Retry only after a concurrent logon: repeating a wrong password would lock the account.
            if error.winerror != ERROR_SERVICE_ALREADY_RUNNING or not retry_delays_seconds:
                action = f"start {escape_control_characters(program_path)} as"
                raise Win32Error(action, user_name, error.winerror or 0) from None
            time.sleep(retry_delays_seconds.pop())


class RunnerConnection:
    """The runner process and its pipes. Not thread-safe: the sandbox instance sends one request at a time."""

    def __init__(self, identity: SandboxIdentity, desktop_path: str) -> None:
        self._python_path = python_path = identity.python_executable
        self.last_request_id = 0
        self._is_broken = False
        child_stdin, self._request_pipe = _winapi.CreatePipe(None, _PIPE_BUFFER_BYTES)
        self._reply_pipe, child_stdout = _winapi.CreatePipe(None, 0)
        self._stderr_pipe, child_stderr = _winapi.CreatePipe(None, _PIPE_BUFFER_BYTES)
        child_handles = (child_stdin, child_stdout, child_stderr)
        for handle in child_handles:
            os.set_handle_inheritable(handle, True)
        main_call = "main()" if identity.account else f"main({identity.principals.user_sid!r})"
        runner_command = command_line.join_arguments(build_python_argv(identity, "runner.main", main_call))
        try:
            if account := identity.account:
                self._process, self.pid = _start_with_logon(
                    account.name,
                    account.decrypt_password(),
                    python_path,
                    runner_command,
                    desktop=desktop_path,
                    std_handles=child_handles,
                )
            else:
                self._process, self.pid = processes.create_process(
                    python_path,
                    runner_command,
                    *_get_start_context(),
                    desktop=desktop_path,
                    std_handles=child_handles,
                )
        except BaseException as error:
            processes.close_handles(self._request_pipe, self._reply_pipe, self._stderr_pipe)
            if isinstance(error, OSError):
                raise Win32Error("start the runner", python_path, error.winerror) from None
            raise
        finally:
            processes.close_handles(*child_handles)

    def duplicate_handle_to_runner(self, handle: int | None, *, is_inheritable: bool = False) -> int:
        """Return the value that the duplicate of `handle` has in the runner."""
        try:
            return processes.duplicate_handle(
                handle or 0, self._process.value or 0, is_inheritable=is_inheritable
            )
        except OSError:
            raise self._record_failure() from None

    def send_request(self, kind: int, *arguments: Any) -> tuple[int, int]:
        """Send a request, and return the kind and the value of its reply."""
        self.last_request_id += 1
        self.send_message(kind, self.last_request_id, *arguments)
        try:
            if kind == protocol.CONFINE:
                self._wait_for_first_reply()
            while True:  # An older reply remains in the pipe if Ctrl-C interrupted the wait for it.
                data = runner_protocol.read_exactly(self._read_reply_bytes, runner_protocol.REPLY.size)
                reply_kind, request_id, value = runner_protocol.decode_reply(data)
                if request_id >= self.last_request_id:
                    return reply_kind, value
        except (OSError, EOFError):
            raise self._record_failure() from None

    def send_message(self, *request: Any) -> None:
        """Send `request` without waiting for a reply."""
        data = runner_protocol.encode_request(request)
        try:
            pipe_threads.write_all(self._request_pipe, data)
        except OSError:
            raise self._record_failure() from None

    def _read_reply_bytes(self, max_bytes: int) -> bytes:
        return _winapi.ReadFile(self._reply_pipe, max_bytes)[0]

    def _wait_for_first_reply(self) -> None:
        """Poll for a reply, and raise `EOFError` if the runner exits or the timeout expires first.

        A runner that cannot open its desktop may hang at start-up, and `ReadFile` has no timeout.
        """
        deadline = time.monotonic() + _FIRST_REPLY_TIMEOUT_SECONDS
        while not _winapi.PeekNamedPipe(self._reply_pipe)[0]:
            if not self.is_alive() or time.monotonic() > deadline:
                raise EOFError
            time.sleep(0.002)

    def is_alive(self) -> bool:
        return not self._is_broken and not self._wait_for_exit(0)

    def _wait_for_exit(self, timeout_ms: int) -> bool:
        return _winapi.WaitForSingleObject(self._process.value or 0, timeout_ms) == _winapi.WAIT_OBJECT_0

    def _record_failure(self) -> runner_protocol.RunnerLostError:
        """Mark the connection as broken, and return an exception that states the cause."""
        self._is_broken = True
        if not self._process or not self._wait_for_exit(1000):
            return runner_protocol.RunnerLostError("does not reply")
        status = _winapi.GetExitCodeProcess(self._process.value or 0)
        cause = escape_control_characters(_LOAD_FAILURE_MESSAGES.get(status) or self._read_runner_stderr())
        return runner_protocol.RunnerLostError(
            f"{self._python_path} exited with status {status:#x} ({cause or 'no message'})"
        )

    def _read_runner_stderr(self) -> str:
        """Return the end of the runner's error output as one line, without blocking."""
        stderr_bytes = b""
        with suppress(OSError):
            if _winapi.PeekNamedPipe(self._stderr_pipe)[0]:
                stderr_bytes = _winapi.ReadFile(self._stderr_pipe, _PIPE_BUFFER_BYTES)[0]
        return " ".join(stderr_bytes.decode(errors="replace").split())[-400:]

    def close(self) -> None:
        processes.close_handles(self._request_pipe)
        if not self._wait_for_exit(0 if self._is_broken else 10_000):
            processes.kernel32.TerminateProcess(self._process, 1)
            self._wait_for_exit(1000)
        processes.close_handles(self._reply_pipe, self._stderr_pipe)
        self._process.close()

"""The client's handle on one command that a POSIX runner has started."""

from __future__ import annotations

import sys
import time

assert sys.platform != "win32"

from stockade.backends import runner_protocol
from stockade.backends.interface import ChildProcess, DeniedSyscall, discard_output
from stockade.backends.posix.helper_process import close_fds
from stockade.backends.posix.relay import (
    InputRelay,
    OutputRelay,
    Relay,
    poll_relays,
    run_relays_in_background,
)
from stockade.common.errors import StockadeError
from stockade.common.lowlevel import allocate_lock

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from typing import Protocol

    from stockade.backends.interface import OutputSink
    from stockade.backends.posix.stdio import PosixCommandStdio

    class RunnerClient(Protocol):
        """The operations that a child process requires. `PosixSandboxInstance` implements them."""

        closed: bool

        def read_reply(self, status_fd: int, command_id: int, *expected_types: int) -> tuple[int, int]:
            """Return the type and value of the next reply on `status_fd`, or raise `RunnerLostError`."""

        def signal_command(self, command_id: int, signal_number: int, should_signal_group: bool) -> None:
            """Send `signal_number` to the command, or with `should_signal_group` to its process group."""

        def kill_command(self, command_id: int) -> None:
            """Kill the command and all of its descendants."""

        def get_denied_syscalls(self, command_id: int) -> list[DeniedSyscall]:
            """Return the command's failed system calls that were traced since the previous call."""


_SIGKILL_RETURNCODE = -9


class PosixChildProcess(ChildProcess):
    """A running command. The runner reports its exit on the pipe `status_fd`.

    `command_deadline` is the `time.monotonic()` value at which the command's timeout expires.
    """

    def __init__(
        self,
        runner_client: RunnerClient,
        command_id: int,
        pid: int,
        status_fd: int,
        stdio: PosixCommandStdio,
        command_deadline: float,
    ) -> None:
        self.pid = pid
        self._command_deadline = command_deadline
        self.stdin, self.stdout, self.stderr = stdio.client_pipe_fds
        self._runner_client = runner_client
        self._command_id = command_id
        self._status_fd = status_fd
        self._pty_master_fd = stdio.pty_master_fd
        self._stdio_relays = stdio.relays  # For the streams that are files or terminals of the client.
        self._pipe_relays: list[Relay] | None = None  # For the PIPE streams, from the first `communicate`.
        self._is_relaying_in_background = False
        self._exit_lock = allocate_lock()
        self._exit_result: int | StockadeError | None = None

    def wait(self, timeout: float | None) -> int | None:
        return self._wait_for_exit((), timeout)

    def communicate(
        self, data: bytes, stdout: OutputSink, stderr: OutputSink, timeout: float | None
    ) -> int | None:
        pipe_relays = self._ensure_pipe_relays(data, stdout, stderr)
        returncode = self._wait_for_exit(pipe_relays, timeout)
        if returncode is not None:
            for relay in pipe_relays:
                relay.handle_command_exit()
        return returncode

    def relay_in_background(self) -> None:
        self._is_relaying_in_background = True
        run_relays_in_background(self._stdio_relays)

    def release_streams(self) -> None:
        pipe_relays = self._ensure_pipe_relays(b"", discard_output, discard_output)
        for relay in pipe_relays:
            if isinstance(relay, OutputRelay):
                relay.sink = discard_output
        for relay in (*self._stdio_relays, *pipe_relays):
            relay.handle_command_exit()
        run_relays_in_background(
            pipe_relays if self._is_relaying_in_background else (*self._stdio_relays, *pipe_relays)
        )
        close_fds((self._status_fd, self._pty_master_fd))
        self._pty_master_fd = None

    def send_signal(self, signal_number: int, *, should_signal_group: bool = False) -> None:
        if self._exit_result is None:
            self._runner_client.signal_command(self._command_id, signal_number, should_signal_group)

    def kill(self) -> None:
        self._runner_client.kill_command(self._command_id)

    def resize(self, rows: int, columns: int) -> None:
        from stockade.backends.posix.terminal import set_terminal_size

        if self._pty_master_fd is not None:
            set_terminal_size(self._pty_master_fd, rows, columns)

    def get_denied_syscalls(self) -> list[DeniedSyscall]:
        return self._runner_client.get_denied_syscalls(self._command_id)

    def _ensure_pipe_relays(self, data: bytes, stdout: OutputSink, stderr: OutputSink) -> list[Relay]:
        """Return the relays of the PIPE streams. The first call creates them and hands them the pipes."""
        if self._pipe_relays is None:
            relays: list[Relay] = [] if self.stdin is None else [InputRelay(None, self.stdin, data)]
            for fd, sink in ((self.stdout, stdout), (self.stderr, stderr)):
                if fd is not None:
                    relays.append(OutputRelay(fd, sink))
            self.stdin = self.stdout = self.stderr = None
            self._pipe_relays = relays
        return self._pipe_relays

    def _wait_for_exit(self, pipe_relays: Sequence[Relay], timeout: float | None) -> int | None:
        relays = pipe_relays if self._is_relaying_in_background else (*self._stdio_relays, *pipe_relays)
        deadline = None if timeout is None else time.monotonic() + timeout
        while self._exit_result is None:
            if poll_relays(relays, self._status_fd, timeout):
                self._read_exit_result()
            elif deadline is not None and (timeout := deadline - time.monotonic()) <= 0:
                return None
        if (
            deadline is not None
            and self._exit_result == _SIGKILL_RETURNCODE
            and time.monotonic() > self._command_deadline
        ):
            return None  # The runner enforced the timeout before the client did.
        if isinstance(self._exit_result, StockadeError):
            raise self._exit_result
        return self._exit_result

    def _read_exit_result(self) -> None:
        # The runner closes the status pipe after the EXITED reply, so poll() returns in every waiting
        # thread. Only the first of them reads the reply.
        with self._exit_lock:
            if self._exit_result is not None:
                return
            result: int | StockadeError
            try:
                _, result = self._runner_client.read_reply(
                    self._status_fd, self._command_id, runner_protocol.EXITED
                )
            except runner_protocol.RunnerLostError as error:
                result = _SIGKILL_RETURNCODE if self._runner_client.closed else error
            for relay in self._stdio_relays:
                relay.handle_command_exit()
                if write_error := relay.write_error:
                    result = StockadeError(f"could not write the command's output: {write_error.strerror}")
            self._exit_result = result

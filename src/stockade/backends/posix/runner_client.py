"""The client's connection to a POSIX runner. It sends the requests and validates the untrusted replies."""

from __future__ import annotations

import os
import sys
import time
from abc import abstractmethod

assert sys.platform != "win32"

from stockade.backends import runner_protocol
from stockade.backends.interface import ChildProcess, Command, DeniedSyscall, SandboxInstance
from stockade.backends.posix.channel import MAX_FD_COUNT, Channel
from stockade.backends.posix.child_process import PosixChildProcess
from stockade.backends.posix.relay import CHUNK_BYTES, wait_until_readable
from stockade.backends.posix.stdio import DeviceOpener, PosixCommandStdio
from stockade.common.debug_log import log_debug
from stockade.common.errors import CannotEnforce, SandboxClosedError, StockadeError
from stockade.common.lowlevel import RLock, get_ident, start_new_thread

RUNNER_REPLY_TIMEOUT_SECONDS = 30.0
# The runner enforces a command's timeout this much later than the client, which normally kills the command.
_TIMEOUT_GRACE_SECONDS = 0.1


def wait_for_runner_ready(request_channel: Channel) -> list[int]:
    """Wait for the runner's READY message, and return its file descriptors. Raises `CannotEnforce`."""
    if not wait_until_readable(request_channel.fd, RUNNER_REPLY_TIMEOUT_SECONDS):
        raise CannotEnforce(
            f"the sandbox's runner did not start within {RUNNER_REPLY_TIMEOUT_SECONDS:.0f} seconds"
        )
    message, fds = request_channel.receive_bytes(4096)
    if message != runner_protocol.READY:
        raise CannotEnforce(message.decode(errors="replace") or "the sandbox's runner exited during start-up")
    return fds


class PosixSandboxInstance(SandboxInstance):
    """The base class of the Linux and macOS instances. It implements `child_process.RunnerClient`."""

    is_traced = False

    def __init__(self, request_channel: Channel, device_opener: DeviceOpener) -> None:
        self.closed = False
        self.is_runner_lost = False
        self._request_channel = request_channel
        self._device_opener = device_opener
        self._send_lock = RLock()
        # The thread that is sending a request. A signal handler that interrupts that thread would interleave
        # two requests, so it passes its own request to a new thread, which waits for `_send_lock`.
        self._sending_thread_id: int | None = None
        self._last_command_id = 0
        self._last_sent_env: dict[str, str] | None = None

    @abstractmethod
    def kill_all_processes(self) -> None:
        """Kill the runner and every process in the sandbox, without relying on the runner to respond."""

    def get_runner_loss_reason(self) -> str | None:
        """Return why the runner was terminated, or None if the reason is unknown."""
        return None

    def start_command(self, command: Command) -> ChildProcess:
        program, argv = _build_program_and_argv(command)
        if len(command.pass_fds) > MAX_FD_COUNT - 4:  # The message also has the status pipe and 3 streams.
            raise ValueError(
                f"pass_fds takes at most {MAX_FD_COUNT - 4} descriptors, got {len(command.pass_fds)}"
            )
        stdio = PosixCommandStdio(command, self._device_opener)
        status_fd = command_id = None
        # Computed before the request is sent, so that it precedes the runner's deadline even if the STARTED
        # reply is delayed.
        deadline = float("inf") if command.timeout is None else time.monotonic() + command.timeout
        try:
            status_fd, status_write_fd = os.pipe()
            try:
                with self._send_lock:
                    self._last_command_id = command_id = self._last_command_id + 1
                    self._send_start_request(command_id, program, argv, command, stdio, status_write_fd)
            finally:
                os.close(status_write_fd)
            stdio.close_child_ends()
            self._wait_for_reply(status_fd)
            reply_type, reply_value = self.read_reply(
                status_fd,
                command_id,
                runner_protocol.STARTED,
                runner_protocol.NOT_STARTED,
                runner_protocol.BAD_CWD,
            )
            if reply_type == runner_protocol.STARTED:
                return PosixChildProcess(self, command_id, reply_value, status_fd, stdio, deadline)
            command_id, error_number = None, reply_value & 0xFFFF
            filename = command.cwd if reply_type == runner_protocol.BAD_CWD else program
            raise OSError(error_number, os.strerror(error_number), filename)
        except BaseException:
            if command_id is not None:
                self.kill_command(command_id)  # The runner may have started it before the interruption.
            if status_fd is not None:
                os.close(status_fd)
            stdio.abort()
            raise

    def _send_start_request(
        self,
        command_id: int,
        program: str,
        argv: list[str],
        command: Command,
        stdio: PosixCommandStdio,
        status_write_fd: int,
    ) -> None:
        encoded_env = None
        if command.env is not self._last_sent_env:
            self._last_sent_env = None  # After an interrupted send, the runner's environment is unknown.
            encoded_env = {os.fsencode(name): os.fsencode(value) for name, value in command.env.items()}
        # The fields of `StartRequest`, in order. Building the record here too would take 10 microseconds.
        fields = (
            program,
            argv,
            command.cwd,
            encoded_env,
            list(stdio.child_fds),
            stdio.terminal_path or ("" if command.should_start_session else None),
            command.umask,
            None if command.timeout is None else command.timeout + _TIMEOUT_GRACE_SECONDS,
            self._device_opener.has_accessed_overlay,
        )
        self._send_request(
            (runner_protocol.START, command_id, *fields), (status_write_fd, *stdio.child_fds.values())
        )
        self._last_sent_env = command.env

    def read_reply(self, status_fd: int, command_id: int, *expected_types: int) -> tuple[int, int]:
        """Return the type and value of the next reply on `status_fd`.

        Kills the sandbox and raises `RunnerLostError` unless the reply is for `command_id` and has one of
        `expected_types`.
        """
        try:
            reply_type, reply_command_id, reply_value = runner_protocol.decode_reply(
                os.read(status_fd, runner_protocol.REPLY.size)
            )
            if reply_command_id != command_id or reply_type not in expected_types:
                raise runner_protocol.RunnerLostError("sent an unexpected reply")
        except runner_protocol.RunnerLostError as error:
            reason = self.get_runner_loss_reason()
            self._handle_runner_loss(reason or str(error))
            if reason:
                raise runner_protocol.RunnerLostError(f"was stopped ({reason})") from None
            raise
        return reply_type, reply_value

    def signal_command(self, command_id: int, signal_number: int, should_signal_group: bool) -> None:
        if self._sending_thread_id == get_ident():
            start_new_thread(self.signal_command, (command_id, signal_number, should_signal_group))
            return
        try:
            self._send_request(
                (runner_protocol.SIGNAL, command_id, int(signal_number), should_signal_group), ()
            )
        except StockadeError:
            pass  # The command was killed together with its runner.

    def kill_command(self, command_id: int) -> None:
        if self._sending_thread_id == get_ident():
            start_new_thread(self.kill_command, (command_id,))
        else:
            self._call_runner(runner_protocol.KILL, command_id)

    def get_denied_syscalls(self, command_id: int) -> list[DeniedSyscall]:
        if not self.is_traced:
            return []
        fields = os.fsdecode(self._call_runner(runner_protocol.GET_DENIED_SYSCALLS, command_id)).split("\0")
        return list(map(DeniedSyscall, fields[::3], fields[1::3], fields[2::3]))

    def close(self) -> None:
        """Close the client's file descriptors. An override kills the sandbox's processes first."""
        with self._send_lock:
            self.closed = True
            self._request_channel.close()
            self._device_opener.close()

    def _call_runner(self, request_type: int, command_id: int) -> bytes:
        """Send a request with a new pipe attached, and return what the runner writes to that pipe."""
        reply_fd, reply_write_fd = os.pipe()
        try:
            try:
                self._send_request((request_type, command_id), (reply_write_fd,))
            finally:
                os.close(reply_write_fd)
            self._wait_for_reply(reply_fd)
            return os.read(reply_fd, CHUNK_BYTES)
        except StockadeError:
            return b""  # The command was killed together with its runner.
        finally:
            os.close(reply_fd)

    def _send_request(self, request: tuple[object, ...], fds: tuple[int, ...]) -> None:
        message = runner_protocol.encode_request(request)
        with self._send_lock:
            if self.closed:
                raise SandboxClosedError
            try:
                self._sending_thread_id = get_ident()
                self._request_channel.send_bytes(message, fds)
            except ConnectionError:
                self._handle_runner_loss("the request channel is closed")
                raise runner_protocol.RunnerLostError from None
            except BaseException as error:
                # Part of the message may have been sent, and the runner would block on the remainder.
                self._handle_runner_loss(f"{type(error).__name__} interrupted a request")
                raise
            finally:
                self._sending_thread_id = None

    def _wait_for_reply(self, fd: int) -> None:
        if not wait_until_readable(fd, RUNNER_REPLY_TIMEOUT_SECONDS):
            self._handle_runner_loss(f"no reply within {RUNNER_REPLY_TIMEOUT_SECONDS:g} seconds")
            raise runner_protocol.RunnerLostError("stopped responding")

    def _handle_runner_loss(self, cause: str) -> None:
        """Kill the sandbox's processes, once, and mark this instance for a rebuild."""
        if not (self.is_runner_lost or self.closed):
            self.is_runner_lost = True
            self.kill_all_processes()
            log_debug("the runner is lost: %s", cause)


def _build_program_and_argv(command: Command) -> tuple[str, list[str]]:
    """Apply `command.shell` and `command.executable` as `subprocess` does."""
    argv = [command.args] if isinstance(command.args, str) else list(command.args)
    if command.shell:
        argv = [command.executable or "/bin/sh", "-c", *argv]
    return command.executable or argv[0], argv

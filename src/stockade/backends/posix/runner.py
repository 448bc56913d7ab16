"""The request loop of the runner process, which starts, signals and reaps commands for the client."""

from __future__ import annotations

import errno
import os
import select
import sys
import time
from abc import ABC, abstractmethod

assert sys.platform != "win32"

import fcntl

from stockade.backends import runner_protocol
from stockade.backends.posix.helper_process import close_fds
from stockade.backends.posix.spawn import SpawnSpec, kill_processes, send_signal
from stockade.common.lowlevel import c_signal, c_socket

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable, Sequence
    from typing import Any

    from stockade.backends.posix.channel import Channel

_KILL_TIMEOUT_SECONDS = 1.0
_MAX_POLL_TIMEOUT_SECONDS = 86400.0


class Runner(ABC):
    """The platform-independent part of a runner. A subclass spawns commands and identifies their processes.

    `socket_channel` is the runner's end of `SandboxInstance.socket_source_fd`.
    """

    def __init__(self, request_channel: Channel, socket_channel: Channel | None = None) -> None:
        self._request_channel = request_channel
        self._socket_channel = socket_channel
        self._commands_by_pid: dict[int, tuple[int, int]] = {}  # The command ID and the status pipe.
        self._deadlines_by_command_id: dict[int, float] = {}
        self._env: dict[bytes, bytes] = {}
        self._default_umask = os.umask(0)
        os.umask(self._default_umask)
        _reset_signals()
        self._child_exit_fd = self.open_child_exit_fd()

    @abstractmethod
    def tag_next_process(self, command_id: int) -> None:
        """Arrange for the next spawned process and its descendants to be identified by `command_id`."""

    @abstractmethod
    def list_command_pids(self, command_id: int) -> Iterable[int]:
        """Return the PIDs of the live processes that are tagged with `command_id`."""

    def take_denied_syscalls(self, command_id: int) -> bytes:
        """Remove and return the command's trace records, as NUL-terminated fields that fit in a pipe."""
        return b""

    @abstractmethod
    def spawn_command(self, spec: SpawnSpec) -> int:
        """Start a process group leader with the runner's current directory and umask, and return its PID."""

    def open_child_exit_fd(self) -> int:
        """Return a file descriptor that becomes readable when a child process exits."""
        read_fd, write_fd = os.pipe()
        os.set_blocking(write_fd, False)
        c_signal.signal(c_signal.SIGCHLD, lambda *_: None)
        c_signal.set_wakeup_fd(write_fd, warn_on_full_buffer=False)
        return read_fd

    def wait_for_overlay_refresh(self, *, has_client_accessed_overlay: bool) -> None:  # noqa: B027
        """Wait until the next command would see the current state of the host's file system."""

    def handle_last_child_exit(self) -> None:  # noqa: B027
        """React to the sandbox becoming idle. The runner calls this after it has reaped its last child."""

    def serve(self, ready_fds: Sequence[int] = ()) -> None:
        """Send READY with `ready_fds` attached, and handle requests until the client closes the channel."""
        poller = select.poll()
        poller.register(self._child_exit_fd, select.POLLIN)
        for channel in filter(None, (self._request_channel, self._socket_channel)):
            poller.register(channel.fd, select.POLLIN)
        self._request_channel.send_bytes(runner_protocol.READY, ready_fds)
        close_fds(ready_fds)
        while True:
            for fd, _ in poller.poll(self._enforce_deadlines() if self._deadlines_by_command_id else None):
                if fd == self._child_exit_fd:
                    os.read(fd, 4096)
                    self._reap_children()
                elif fd == self._request_channel.fd:
                    try:
                        self._handle_request(*self._request_channel.receive())
                    except EOFError:
                        return
                elif not self._handle_socket_request():
                    poller.unregister(fd)

    def _handle_request(self, request: tuple[Any, ...], fds: list[int]) -> None:
        request_type, command_id, *arguments = request
        if request_type == runner_protocol.START:
            self._start_command(command_id, runner_protocol.StartRequest(*arguments), fds)
        elif request_type == runner_protocol.SIGNAL:
            self._signal_command(command_id, *arguments)
        elif request_type == runner_protocol.KILL:
            self._kill_command(command_id)
        elif request_type == runner_protocol.GET_DENIED_SYSCALLS and fds:
            _write_to_client(fds[0], self.take_denied_syscalls(command_id))
        close_fds(fds)  # The reply to KILL is end of file on the attached pipe.

    def _start_command(self, command_id: int, request: runner_protocol.StartRequest, fds: list[int]) -> None:
        """Spawn the command, and reply on the status pipe `fds[0]`. This method empties `fds`."""
        if request.env is not None:
            self._env = request.env
            # posix_spawnp() searches the PATH of the calling process.
            os.putenv("PATH", request.env.get(b"PATH", os.defpath))
        if not fds:
            return  # recvmsg() hit the descriptor limit. The client reads end of file on the status pipe.
        status_fd, reply_type = fds.pop(0), runner_protocol.NOT_STARTED
        try:
            if len(fds) != len(request.target_fds):
                raise OSError(errno.EMFILE, "")
            if len(fds) > 3:
                _renumber_fds(fds, max(request.target_fds) + 1)
            os.umask(self._default_umask if request.umask < 0 else request.umask)
            self.tag_next_process(command_id)
            self.wait_for_overlay_refresh(has_client_accessed_overlay=request.has_client_accessed_overlay)
            reply_type = runner_protocol.BAD_CWD
            os.chdir(request.cwd)
            reply_type = runner_protocol.NOT_STARTED
            child_fds = dict(zip(request.target_fds, fds, strict=True))
            pid = self.spawn_command(
                SpawnSpec(request.program, request.argv, self._env, child_fds, request.terminal_path)
            )
        except (OSError, ValueError, TypeError, OverflowError) as error:
            reply_value = getattr(error, "errno", None) or errno.EINVAL
        else:
            self._commands_by_pid[pid] = command_id, status_fd
            if request.timeout_seconds is not None:
                self._deadlines_by_command_id[command_id] = time.monotonic() + request.timeout_seconds
            reply_type, reply_value = runner_protocol.STARTED, pid
        # Close these copies before any reply, so that the client reads end of file once the command exits.
        while fds:
            os.close(fds.pop())
        _write_to_client(status_fd, runner_protocol.REPLY.pack(reply_type, command_id, reply_value))
        if reply_type != runner_protocol.STARTED:
            os.close(status_fd)
        os.chdir("/")  # A directory that stays in use would hide the host's later replacement of it.

    def _signal_command(self, command_id: int, signal_number: int, should_signal_group: bool) -> None:
        for pid, (running_command_id, _) in self._commands_by_pid.items():
            if running_command_id == command_id:
                send_signal(-pid if should_signal_group else pid, signal_number)

    def _kill_command(self, command_id: int) -> None:
        self._signal_command(command_id, c_signal.SIGKILL, should_signal_group=True)
        kill_processes(lambda: self.list_command_pids(command_id), _KILL_TIMEOUT_SECONDS)

    def _enforce_deadlines(self) -> float | None:
        """Kill each command that is past its deadline. Return the milliseconds until the next deadline."""
        now = time.monotonic()
        for command_id, deadline in list(self._deadlines_by_command_id.items()):
            if deadline <= now:
                del self._deadlines_by_command_id[command_id]
                self._kill_command(command_id)
        deadlines = self._deadlines_by_command_id.values()
        return min(_MAX_POLL_TIMEOUT_SECONDS, min(deadlines) - now) * 1000 if deadlines else None

    def _reap_children(self) -> None:
        """Reap every exited child, and send EXITED for each that is the first process of a command."""
        while True:
            try:
                pid, wait_status = os.waitpid(-1, os.WNOHANG)
            except ChildProcessError:
                return self.handle_last_child_exit()
            if not pid:
                return None
            if not os.WIFSTOPPED(wait_status) and pid in self._commands_by_pid:
                command_id, status_fd = self._commands_by_pid.pop(pid)
                self._deadlines_by_command_id.pop(command_id, None)
                returncode = os.waitstatus_to_exitcode(wait_status)
                reply = runner_protocol.REPLY.pack(runner_protocol.EXITED, command_id, returncode)
                _write_to_client(status_fd, reply)
                os.close(status_fd)

    def _handle_socket_request(self) -> bool:
        """Reply with a new TCP socket of the requested address family. Return False if the peer is gone."""
        assert self._socket_channel
        family_byte, _ = self._socket_channel.receive_bytes(1)
        if not family_byte:
            return False
        try:
            fds = [c_socket.socket(family_byte[0], c_socket.SOCK_STREAM).detach()]
        except OSError:
            fds = []
        try:
            self._socket_channel.send_bytes(family_byte, fds)
        except OSError:
            return False
        finally:
            close_fds(fds)
        return True


def _reset_signals() -> None:
    """Remove all signal handlers, since PID 1 of a namespace receives only the signals that it handles."""
    for signal_number in range(1, 32):
        if c_signal.getsignal(signal_number) not in (c_signal.SIG_DFL, None):
            c_signal.signal(signal_number, c_signal.SIG_DFL)
    c_signal.signal(c_signal.SIGPIPE, c_signal.SIG_IGN)
    c_signal.pthread_sigmask(c_signal.SIG_SETMASK, ())


def _renumber_fds(fds: list[int], min_fd: int) -> None:
    """Move each of `fds` to `min_fd` or above, so that no dup2() in the child overwrites a later source."""
    for index, fd in enumerate(fds):
        fds[index] = fcntl.fcntl(fd, fcntl.F_DUPFD_CLOEXEC, min_fd)
        os.close(fd)


def _write_to_client(pipe_fd: int, data: bytes) -> None:
    try:
        os.write(pipe_fd, data)
    except BrokenPipeError:
        pass  # The client no longer waits for the reply.

"""Starts the first process of a command, and kills sets of processes. Mainly the runner uses this module."""

from __future__ import annotations

import errno
import os
import sys
import time

assert sys.platform != "win32"

import fcntl

from stockade.backends.posix.helper_process import fork_and_run
from stockade.common.lowlevel import c_signal
from stockade.common.record import Record

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable
    from typing import Any

# O_DSYNC has no effect on a terminal. It identifies this open() call, which linux/plan/seccomp.py exempts
# from tracing: during posix_spawn() the runner holds the GIL, so its tracer thread could never respond.
_TERMINAL_OPEN_FLAGS = os.O_RDWR | os.O_DSYNC
# For each signal that `setsigdef` omits, libc would call sigaction() once more to query its disposition.
_SIGNAL_RESET_OPTIONS = {
    "setsigmask": (),
    "setsigdef": tuple(c_signal.valid_signals() - {c_signal.SIGKILL, c_signal.SIGSTOP}),
}
_NEW_GROUP_OPTIONS: dict[str, Any] = {"setpgroup": 0, **_SIGNAL_RESET_OPTIONS}
_NEW_SESSION_OPTIONS: dict[str, Any] = {"setsid": True, **_SIGNAL_RESET_OPTIONS}


class SpawnSpec(Record):
    """The parameters of a command's first process."""

    program: str
    argv: list[str]
    env: dict[bytes, bytes]
    fds: dict[int, int]  # Maps each descriptor number of the command to the runner's descriptor for it.
    # The controlling terminal of a new session, "" for a new session without one, or None for no new session.
    terminal_path: str | None


def spawn_group_leader(spec: SpawnSpec) -> int:
    """Start `spec` as the leader of a new process group, and return its PID."""
    file_actions: list[tuple[object, ...]] = [
        (os.POSIX_SPAWN_DUP2, fd, target_fd) for target_fd, fd in spec.fds.items()
    ]
    if spec.terminal_path:
        # The first terminal that a session leader opens becomes its controlling terminal.
        file_actions.insert(0, (os.POSIX_SPAWN_OPEN, 0, spec.terminal_path, _TERMINAL_OPEN_FLAGS, 0))
    # A new session is not the default, because setsid() on Linux also creates a scheduler autogroup.
    options = _NEW_GROUP_OPTIONS if spec.terminal_path is None else _NEW_SESSION_OPTIONS
    try:
        return os.posix_spawnp(spec.program, spec.argv, spec.env, file_actions=file_actions, **options)
    except NotImplementedError:
        # The Pythons of conda and uv are built for a libc without POSIX_SPAWN_SETSID.
        return _fork_session_leader(spec)


def _fork_session_leader(spec: SpawnSpec) -> int:
    """Start `spec` in a new session with fork() and exec(). A pipe carries the errno of a failed start."""
    error_read_fd, original_write_fd = os.pipe()
    error_write_fd = fcntl.fcntl(original_write_fd, fcntl.F_DUPFD_CLOEXEC, max(spec.fds) + 1)
    os.close(original_write_fd)

    def exec_command() -> None:
        try:
            os.setsid()
            if spec.terminal_path:
                os.close(os.open(spec.terminal_path, _TERMINAL_OPEN_FLAGS))
            for target_fd, fd in spec.fds.items():
                os.dup2(fd, target_fd)
            c_signal.signal(c_signal.SIGPIPE, c_signal.SIG_DFL)
            c_signal.pthread_sigmask(c_signal.SIG_SETMASK, ())
            os.execvpe(spec.program, spec.argv, spec.env)
        except OSError as error:
            os.write(error_write_fd, bytes([error.errno or errno.EINVAL]))

    try:
        try:
            pid = fork_and_run(exec_command)
        finally:
            os.close(error_write_fd)
        if errno_byte := os.read(error_read_fd, 1):
            raise OSError(errno_byte[0], "")
        return pid
    finally:
        os.close(error_read_fd)


def send_signal(pid: int, signal_number: int = c_signal.SIGKILL) -> None:
    """Send `signal_number` to the process `pid`, or to the process group `-pid`, and ignore any error."""
    try:
        os.kill(pid, signal_number)
    except OSError:
        pass  # The process has already exited.


def kill_processes(list_pids: Callable[[], Iterable[int]], timeout_seconds: float) -> None:
    """Send SIGKILL to each PID from `list_pids` until it returns none.

    The scan repeats because a process can fork between the scan and the signal.
    Returns without an error if processes remain after `timeout_seconds`.
    """
    deadline = time.monotonic() + timeout_seconds
    while time.monotonic() < deadline:
        has_sent_signal = False
        for pid in list_pids():
            has_sent_signal = True
            send_signal(pid)
        if not has_sent_signal:
            return
        time.sleep(0.0005)

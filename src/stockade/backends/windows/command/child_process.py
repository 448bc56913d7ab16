"""One running command, in the client.

The client holds handles to the command's process and job object, so it waits and kills without the runner.
"""

from __future__ import annotations

import msvcrt
import os
import sys
import time

assert sys.platform == "win32"

import _winapi

from stockade.backends.interface import ChildProcess, discard_output
from stockade.backends.windows.command import pipe_threads
from stockade.backends.windows.win32 import console, jobs
from stockade.common.errors import StockadeError
from stockade.common.lowlevel import allocate_lock, start_new_thread

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from stockade.backends.interface import OutputSink
    from stockade.backends.windows.command.stdio import CommandStdio
    from stockade.backends.windows.win32.api import Handle

# The keys are CTRL_C_EVENT, CTRL_BREAK_EVENT, SIGINT and SIGBREAK. As with `os.kill`, any other signal number
# kills the command.
_CONTROL_EVENTS_BY_SIGNAL = {
    0: console.CTRL_C_EVENT,
    1: console.CTRL_BREAK_EVENT,
    2: console.CTRL_C_EVENT,
    21: console.CTRL_BREAK_EVENT,
}
_MAX_WAIT_SECONDS = 86_400  # The timeout of `WaitForMultipleObjects` is a 32-bit count of milliseconds.


class WindowsChildProcess(ChildProcess):
    def __init__(
        self,
        pid: int,
        process: Handle,
        job: Handle,
        stdio: CommandStdio,
        *,
        deadline: float,
        send_control_event: Callable[[int, int], None],
        resize_pseudoconsole: Callable[[int, int], None],
    ) -> None:
        """Take ownership of `process` and `job`.

        `deadline` is the `time.monotonic()` value at which the command times out. `send_control_event`
        takes a PID and a console event, and `resize_pseudoconsole` takes the rows and columns.
        """
        self.pid, self._deadline = pid, deadline
        self.stdin, self.stdout, self.stderr = stdio.parent_fds
        self._send_control_event, self._resize_pseudoconsole = send_control_event, resize_pseudoconsole
        self._process, self._job, self._stdio = process, job, stdio
        self._exit_status: int | None = None
        self._lock = allocate_lock()
        self._input_writer: pipe_threads.PipeThread | None = None
        self._has_wait_thread = False
        if stdio.console:
            stdio.console.on_resize = resize_pseudoconsole

    def __del__(self) -> None:
        self._process.close()
        self._job.close()

    def _wait_for_exit(self, timeout_seconds: float | None) -> bool:
        """Return whether the process exits within `timeout_seconds`."""
        handle = self._process.value or 0
        if timeout_seconds == 0:  # This call also works at interpreter shutdown, when the one below fails.
            return _winapi.WaitForSingleObject(handle, 0) == _winapi.WAIT_OBJECT_0
        deadline = time.monotonic() + (float("inf") if timeout_seconds is None else timeout_seconds)
        while True:
            remaining_seconds = min(max(deadline - time.monotonic(), 0), _MAX_WAIT_SECONDS)
            try:
                # Ctrl-C interrupts `WaitForMultipleObjects`, but not `WaitForSingleObject`.
                wait_result = _winapi.WaitForMultipleObjects([handle], False, int(remaining_seconds * 1000))
            except InterruptedError:
                continue
            if wait_result != _winapi.WAIT_TIMEOUT or not remaining_seconds:
                return wait_result != _winapi.WAIT_TIMEOUT

    def wait(self, timeout: float | None) -> int | None:
        if not self._process:  # The garbage collector has run `__del__` before the finalizer of the owner.
            return self._exit_status
        if not self._wait_for_exit(timeout):
            return None
        with self._lock:
            if self._exit_status is None:
                self._stdio.finish()
                self._exit_status = _winapi.GetExitCodeProcess(self._process.value or 0)
        return self._exit_status

    def communicate(
        self, data: bytes, stdout: OutputSink, stderr: OutputSink, timeout: float | None
    ) -> int | None:
        self._start_input_writer(data)
        readers = [
            pipe_threads.start_reader(msvcrt.get_osfhandle(fd), sink)
            for fd, sink in ((self.stdout, stdout), (self.stderr, stderr))
            if fd is not None
        ]
        try:
            exit_status = self.wait(timeout)
            if exit_status is None and time.monotonic() >= self._deadline:
                self.kill()  # The caller would do so too late if a blocked sink delayed `reader.stop`.
            elif exit_status is not None and self._stdio.pseudoconsole_spec and readers:
                readers[0].wait_for_final_output(self._close_input)
        finally:
            for reader in readers:
                reader.stop()
        for reader in readers:
            if reader.error:
                raise reader.error
        return exit_status

    def _start_input_writer(self, data: bytes) -> None:
        if (stdin_fd := self.stdin) is None or self._input_writer:
            return
        if self._stdio.pseudoconsole_spec:
            # A pseudoconsole terminates when its input is closed, so the pipe stays open for `_close_input`.
            self._input_writer = pipe_threads.start_writer(msvcrt.get_osfhandle(stdin_fd), data, lambda: None)
            return
        self.stdin = None
        if data:
            self._input_writer = pipe_threads.start_writer(
                msvcrt.get_osfhandle(stdin_fd), data, lambda: os.close(stdin_fd)
            )
        else:
            os.close(stdin_fd)

    def relay_in_background(self) -> None:
        """Start a thread that stops the relay threads, which already run, when the command exits."""
        if self._exit_status is None and self._stdio.is_relayed and not self._has_wait_thread:
            self._has_wait_thread = True
            start_new_thread(self.wait, (None,))

    def _close_input(self) -> None:
        if self._input_writer:
            self._input_writer.stop()
        stdin_fd, self.stdin = self.stdin, None
        if stdin_fd is not None:
            os.close(stdin_fd)

    def release_streams(self) -> None:
        self._close_input()
        output_fds = self.stdout, self.stderr
        self.stdout = self.stderr = None
        for fd in output_fds:
            if fd is not None:
                _drain_and_close(fd)
        if self._process and self.wait(0) is None:
            self.relay_in_background()

    def send_signal(self, signal_number: int, *, should_signal_group: bool = False) -> None:
        """Ignore `should_signal_group`: an event reaches every process on the command's own console."""
        if signal_number not in _CONTROL_EVENTS_BY_SIGNAL:
            self.kill()
        elif not self._wait_for_exit(0):
            # The caller may be a signal handler on a thread that holds the lock of the sandbox instance.
            start_new_thread(self._interrupt_or_kill, (_CONTROL_EVENTS_BY_SIGNAL[signal_number],))

    def _interrupt_or_kill(self, event: int) -> None:
        try:
            self._send_control_event(self.pid, event)
        except (OSError, StockadeError):
            # Ctrl-C must stop the command even if the helper cannot start, for example at `max_processes`.
            self.kill()

    def kill(self) -> None:
        jobs.terminate_job(self._job, timeout_seconds=2)

    def resize(self, rows: int, columns: int) -> None:
        self._resize_pseudoconsole(rows, columns)


def _drain_and_close(fd: int) -> None:
    pipe_threads.drain_pipe(msvcrt.get_osfhandle(fd), discard_output, lambda: os.close(fd))

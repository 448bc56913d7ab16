"""The client's threads that copy data to and from pipes.

Windows has no readiness notification for an anonymous pipe, so each pipe needs a thread with blocking I/O.
"""

from __future__ import annotations

import sys
import time

assert sys.platform == "win32"

import _winapi

from stockade.backends.windows.win32 import console, processes
from stockade.common.lowlevel import allocate_lock, start_new_thread

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from stockade.backends.interface import OutputSink

CHUNK_BYTES = 1 << 16
ERROR_OPERATION_ABORTED = 995
_FINAL_OUTPUT_TIMEOUT_SECONDS = 5.0


def write_all(handle: int, data: bytes | memoryview) -> None:
    view = memoryview(data)
    while view:
        view = view[_winapi.WriteFile(handle, bytes(view[:CHUNK_BYTES]))[0] :]


class PipeThread:
    """A thread that runs `target`, which may block on `handles`. They must stay open until `on_exit` runs."""

    def __init__(
        self, target: Callable[[PipeThread], None], handles: tuple[int, ...], on_exit: Callable[[], object]
    ) -> None:
        self.is_stopping = False
        self.error: BaseException | None = None
        self._handles = handles
        self._running_lock, self._handles_lock = allocate_lock(), allocate_lock()
        self._running_lock.acquire()
        start_new_thread(self._run, (target, on_exit))

    def _run(self, target: Callable[[PipeThread], None], on_exit: Callable[[], object]) -> None:
        try:
            target(self)
        except BaseException as error:
            self.error = error
        finally:
            with self._handles_lock:
                self._handles = ()
            try:
                on_exit()
            finally:
                self._running_lock.release()

    def join(self, timeout_seconds: float) -> bool:
        """Return whether the thread exits within `timeout_seconds`."""
        if has_exited := self._running_lock.acquire(timeout=timeout_seconds):
            self._running_lock.release()
        return has_exited

    def wait_for_final_output(self, close_input: Callable[[], object]) -> None:
        """Wait until this thread has read the output that a pseudoconsole writes after its command exits.

        The pseudoconsole may keep running while its input is open, so `close_input` is called after a delay.
        """
        if not self.join(0.25):
            close_input()
            self.join(_FINAL_OUTPUT_TIMEOUT_SECONDS)

    def stop(self, timeout_seconds: float = float("inf")) -> None:
        """Cancel the thread's I/O and wait for it to exit. Return without an error on timeout."""
        self.is_stopping = True
        deadline = time.monotonic() + timeout_seconds
        # `CancelIoEx` has no effect on a read or write that starts after it, so the call is repeated.
        while time.monotonic() < deadline:
            with self._handles_lock:
                for handle in self._handles:
                    console.kernel32.CancelIoEx(handle, None)
            if self.join(0.002):
                return


def start_reader(pipe: int, sink: OutputSink, on_exit: Callable[[], object] = lambda: None) -> PipeThread:
    """Start a thread that passes the data of `pipe` to `sink` until end of file.

    When stopped, the thread passes on the bytes that the pipe contains at that moment, and then exits.
    """

    def copy_to_sink(thread: PipeThread) -> None:
        while not thread.is_stopping:
            if (data := _read_chunk(pipe, CHUNK_BYTES)) is None:
                return
            if data:
                sink(data)
        remaining_bytes = _count_unread_bytes(pipe)
        while remaining_bytes > 0 and (data := _read_chunk(pipe, remaining_bytes)) is not None:
            remaining_bytes -= len(data)
            if data:
                sink(data)

    return PipeThread(copy_to_sink, (pipe,), on_exit)


def _read_chunk(handle: int, max_bytes: int) -> bytes | None:
    """Read and return up to `max_bytes` from `handle`.

    Return None at end of file, and empty bytes after a canceled read or a zero-length write.
    """
    try:
        return _winapi.ReadFile(handle, max_bytes)[0]
    except OSError as error:
        return b"" if error.winerror == ERROR_OPERATION_ABORTED else None


def _count_unread_bytes(pipe: int) -> int:
    """Return the number of bytes in `pipe`, or -1 if the pipe is empty and has no writer."""
    while True:
        try:
            return int(_winapi.PeekNamedPipe(pipe)[0])
        except OSError as error:
            if error.winerror != ERROR_OPERATION_ABORTED:
                return -1


def drain_pipe(pipe: int, sink: OutputSink, on_exit: Callable[[], object]) -> None:
    """Read `pipe` on a thread for as long as a background process has it open, then call `on_exit`."""
    if _count_unread_bytes(pipe) < 0:
        on_exit()
    else:
        start_reader(pipe, sink, on_exit)


def start_writer(pipe: int, data: bytes, on_exit: Callable[[], object]) -> PipeThread:
    return PipeThread(lambda _: write_all(pipe, data), (pipe,), on_exit)


def start_input_relay(source: int, pipe: int) -> PipeThread:
    """Start a thread that copies the file or console `source` to `pipe`.

    The thread closes both handles at end of file, or when `pipe` has no reader.
    """

    def copy_to_pipe(thread: PipeThread) -> None:
        while not thread.is_stopping and (data := _read_chunk(source, CHUNK_BYTES)):
            write_all(pipe, data)

    return PipeThread(copy_to_pipe, (source, pipe), lambda: processes.close_handles(source, pipe))


class PipeRelay:
    """Copies a command's output from `pipe` to `target`, a file or console that the command must not hold."""

    def __init__(self, pipe: int, target: int) -> None:
        self._pipe, self._target = pipe, target
        self._is_closed = False
        self._lock = allocate_lock()
        self.thread = start_reader(pipe, self._write)

    def _write(self, data: bytes) -> None:
        try:
            write_all(self._target, data)
        except OSError:
            self._close()  # On a full disk, for example, the command's next write must fail and not block.
            raise

    def finish(self) -> None:
        """Flush the output so far. A new thread relays any output that a background process writes later."""
        with self._lock:
            self.thread.stop()
            if not self._is_closed:
                drain_pipe(self._pipe, self._write, self._close)

    def _close(self) -> None:
        if not self._is_closed:
            self._is_closed = True
            processes.close_handles(self._pipe, self._target)

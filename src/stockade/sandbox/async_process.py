"""`AsyncProcess`: a running command with the interface of `asyncio.subprocess.Process`."""

from __future__ import annotations

import asyncio
import threading
from functools import partial
from typing import IO, Any

from stockade.denials.model import Denial
from stockade.sandbox.async_threads import run_in_daemon_thread, run_shielded
from stockade.sandbox.process import Process
from stockade.sandbox.result import OutputCapture
from stockade.sandbox.spawn_options import SpawnRequest

_PIPE_READ_BYTES = 1 << 16
_STREAM_BUFFER_BYTES = 1 << 20


class AsyncProcess:
    """A command that `AsyncSandbox.spawn` started, with the interface of `asyncio.subprocess.Process`.

    `send_signal`, `terminate`, `kill`, `resize` and `denials_in` are the methods of `Process`, and are not
    coroutines.

    Attributes:
        args: The `args` that were passed to `spawn`.
        pid: The PID inside the sandbox. On Linux it is not a PID of the host: never pass it to `os.kill`.
        stdin: A writer of bytes with `write`, `drain`, `write_eof`, `close` and `wait_closed`, or None if
            the stream is neither a pipe nor a pty.
        stdout: An `asyncio.StreamReader`, or None if the stream is neither a pipe nor a pty.
        stderr: An `asyncio.StreamReader`, or None if the stream is not a pipe.
        truncated: Whether `max_output` removed a part of the output that `communicate` returned.
    """

    def __init__(self, process: Process, request: SpawnRequest) -> None:
        self.args = process.args
        self.pid = process.pid
        self.send_signal = process.send_signal
        self.terminate = process.terminate
        self.kill = process.kill
        self.resize = process.resize
        self.denials_in = process.denials_in
        self.truncated = False
        self._process = process
        self._request = request
        self._exit_future: asyncio.Future[int] | None = None
        self.stdin = _PipeWriter(process.stdin) if process.stdin else None
        self.stdout = _PipeReadTransport(process.stdout).reader if process.stdout else None
        self.stderr = _PipeReadTransport(process.stderr).reader if process.stderr else None

    @property
    def returncode(self) -> int | None:
        """The exit status (-N for signal N), or None while the command runs."""
        return self._process.poll()

    @property
    def denials(self) -> list[Denial]:
        """The operations that the sandbox denied. Empty until the command's exit has been observed."""
        return self._process.denials

    async def wait(self) -> int:
        """Wait for the command to exit.

        Cancellation leaves the command running, so `asyncio.wait_for` can poll with this method.

        Returns:
            The exit status, or -N if signal N terminated the command.

        Raises:
            StockadeError: The runner process died, or the command's output could not be written.
        """
        self._exit_future = self._exit_future or run_in_daemon_thread(self._process.wait)
        return await asyncio.shield(self._exit_future)

    async def communicate(self, input: str | bytes | None = None) -> tuple[Any, Any]:
        """Send `input`, close stdin, read both output streams to EOF, and wait for the command to exit.

        Cancellation kills the command and all of its descendants.

        Args:
            input: The data for stdin: `str` in text mode, otherwise `bytes`.

        Returns:
            `(stdout, stderr)`, each limited to `max_output` and decoded in text mode, or None if the
            stream is not a pipe.

        Raises:
            TypeError: The type of `input` does not match the mode.
            StockadeError: The runner process died, or the command's output could not be written.
        """
        if self.stdin:
            self.stdin.write(self._request.encode_input(input))
            self.stdin.close()
        try:
            stdout, stderr = await asyncio.gather(
                self._capture_stream(self.stdout), self._capture_stream(self.stderr)
            )
            outputs = [data for data, _ in (stdout, stderr) if data is not None]
            await run_in_daemon_thread(partial(self._process._wait_with_outputs, outputs))
        except asyncio.CancelledError:
            await run_shielded(self.kill)
            raise
        return self._request.decode_output(*stdout), self._request.decode_output(*stderr)

    async def _capture_stream(self, stream: asyncio.StreamReader | None) -> tuple[bytes | None, bool]:
        """Read `stream` to EOF. Return the captured bytes, and whether they are truncated."""
        if stream is None:
            return None, False
        capture = OutputCapture(self._request.max_output)
        while data := await stream.read(_STREAM_BUFFER_BYTES):
            capture.append(data)
        self.truncated |= capture.is_truncated
        return capture.get_bytes(), capture.is_truncated


class _PipeReadTransport(asyncio.ReadTransport):
    """Copies a pipe to a `StreamReader` on a thread, and pauses while the reader's buffer is full."""

    def __init__(self, pipe: IO[bytes]) -> None:
        super().__init__()
        self.reader = asyncio.StreamReader(limit=_STREAM_BUFFER_BYTES)
        self.reader.set_transport(self)
        self._loop = asyncio.get_running_loop()
        self._delivery_permit = threading.Semaphore()  # Released when `reader` can accept another chunk.
        self._is_paused = False
        threading.Thread(target=self._copy_pipe, args=(pipe,), name="stockade", daemon=True).start()

    def pause_reading(self) -> None:
        self._is_paused = True

    def resume_reading(self) -> None:
        self._is_paused = False
        self._delivery_permit.release()

    def _deliver_chunk(self, data: bytes) -> None:
        self.reader.feed_data(data)
        if not self._is_paused:
            self._delivery_permit.release()

    def _copy_pipe(self, pipe: IO[bytes]) -> None:
        try:
            with pipe:
                while data := pipe.read(_PIPE_READ_BYTES):
                    while not self._delivery_permit.acquire(timeout=5):
                        if self._loop.is_closed():
                            return
                    self._loop.call_soon_threadsafe(self._deliver_chunk, data)
            self._loop.call_soon_threadsafe(self.reader.feed_eof)
        except RuntimeError:
            pass  # `call_soon_threadsafe` raises this if the event loop is closed.


class _PipeWriter:
    """The methods of `asyncio.StreamWriter` that apply to a pipe. The writes happen on a thread."""

    def __init__(self, pipe: IO[bytes]) -> None:
        self._pipe = pipe
        self._flush_task: asyncio.Future[None] | None = None
        self._pending_chunks: list[bytes | None] = []  # None requests that the pipe be closed.
        self._is_broken = False

    def write(self, data: bytes) -> None:
        """Queue `data`, without blocking."""
        self._enqueue_chunk(bytes(data))

    def close(self) -> None:
        """Close the pipe after the queued data has been written."""
        self._enqueue_chunk(None)

    write_eof = close

    async def drain(self) -> None:
        """Wait until the queued data has been written. Raise `BrokenPipeError` if a write has failed."""
        await self.wait_closed()
        if self._is_broken:
            raise BrokenPipeError("the command has closed its standard input")

    async def wait_closed(self) -> None:
        """Wait until each earlier `write` and `close` has taken effect."""
        if self._flush_task:
            await asyncio.shield(self._flush_task)

    def _enqueue_chunk(self, chunk: bytes | None) -> None:
        self._pending_chunks.append(chunk)
        if self._flush_task is None or self._flush_task.done():
            self._flush_task = asyncio.ensure_future(self._flush_chunks())

    async def _flush_chunks(self) -> None:
        while self._pending_chunks:
            chunks, self._pending_chunks = self._pending_chunks, []
            await run_in_daemon_thread(partial(self._write_chunks, chunks))

    def _write_chunks(self, chunks: list[bytes | None]) -> None:
        for chunk in chunks:
            try:
                if chunk is None:
                    self._pipe.close()
                unwritten_data = memoryview(chunk or b"")
                while unwritten_data:
                    unwritten_data = unwritten_data[self._pipe.write(unwritten_data) :]
            except (OSError, ValueError):
                self._is_broken = True

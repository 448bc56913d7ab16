"""`Process`: a running command with the interface of `subprocess.Popen`."""

from __future__ import annotations

import errno
import io
import os
import signal
import time
from collections.abc import Sequence
from contextlib import suppress
from subprocess import TimeoutExpired
from threading import Lock
from typing import IO, Any, Self

from stockade.backends.interface import discard_output
from stockade.common.errors import StockadeError
from stockade.denials.model import Denial
from stockade.sandbox.lifecycle import RunningCommand
from stockade.sandbox.result import OutputCapture
from stockade.sandbox.spawn_options import SpawnRequest, validate_terminal_size


class Process:
    """A command that `Sandbox.spawn` started, with the interface of `subprocess.Popen`.

    With `pty`, `stdin` and `stdout` are the terminal and `stderr` is None. Leaving a `with` block closes
    the streams and waits for the command to exit.

    Attributes:
        args: The `args` that were passed to `spawn`.
        pid: The PID inside the sandbox. On Linux it is not a PID of the host: never pass it to `os.kill`.
        returncode: The exit status (-N for signal N). It is None until `poll`, `wait` or `communicate`
            observes the exit.
        denials: The operations that the sandbox denied. It is set together with `returncode`.
        duration: The elapsed time in seconds. It is set together with `returncode`.
    """

    def __init__(self, running_command: RunningCommand, request: SpawnRequest) -> None:
        self.args = request.args
        self.pid = running_command.child.pid
        self.returncode: int | None = None
        self.denials: list[Denial] = []
        self.duration = 0.0
        self._start_time = time.monotonic()
        self._running_command = running_command
        self._request = request
        self._child = child = running_command.child
        self._lock = Lock()
        self._has_released_streams = False
        self._stream_files: dict[str, IO[Any]] = {}
        self._captures = {
            name: OutputCapture(request.max_output)
            for name, fd in (("stdout", child.stdout), ("stderr", child.stderr))
            if fd is not None
        }
        self._encoded_input: bytes | None = None  # Set by the first call of `communicate`.

    @property
    def stdin(self) -> IO[Any] | None:
        """The writable file for the command's input, or None if the stream is neither a pipe nor a pty."""
        return self._get_stream_file("stdin")

    @property
    def stdout(self) -> IO[Any] | None:
        """The readable file for the command's output, or None if the stream is neither a pipe nor a pty."""
        return self._get_stream_file("stdout")

    @property
    def stderr(self) -> IO[Any] | None:
        """The readable file for the command's standard error, or None if the stream is not a pipe."""
        return self._get_stream_file("stderr")

    @property
    def truncated(self) -> bool:
        """Whether `max_output` removed a part of the output that `communicate` captured."""
        return any(capture.is_truncated for capture in self._captures.values())

    def poll(self) -> int | None:
        """Check whether the command has exited, without blocking.

        Returns:
            The exit status (-N for signal N), or None while the command runs.

        Raises:
            StockadeError: The runner process died, or the command's output could not be written.
        """
        if self.returncode is None:
            self._record_exit(self._child.wait(0))
        return self.returncode

    def wait(self, timeout: float | None = None) -> int:
        """Wait for the command to exit.

        Args:
            timeout: The maximum number of seconds to wait, or None for no limit.

        Returns:
            The exit status, or -N if signal N terminated the command.

        Raises:
            subprocess.TimeoutExpired: `timeout` expired. The command keeps running.
            StockadeError: The runner process died, or the command's output could not be written.
        """
        if self.returncode is None:
            self._record_exit(self._child.wait(timeout))
        if self.returncode is None:
            raise TimeoutExpired(self.args, timeout or 0)
        return self.returncode

    def communicate(self, input: str | bytes | None = None, timeout: float | None = None) -> tuple[Any, Any]:
        """Send `input`, close stdin, and capture the output until the command exits.

        Unlike `Popen.communicate`, it does not wait for a background child that still holds the pipes.

        Args:
            input: The data for stdin: `str` in text mode, otherwise `bytes`.
            timeout: The maximum number of seconds to wait, or None for no limit.

        Returns:
            `(stdout, stderr)`, each limited to `max_output` and decoded in text mode, or None if the
            stream is not a pipe.

        Raises:
            subprocess.TimeoutExpired: `timeout` expired. The command keeps running, and another call
                continues without losing input or output.
            ValueError: `input` was passed to a call other than the first.
            TypeError: The type of `input` does not match the mode.
            StockadeError: The runner process died, or the command's output could not be written.
        """
        if self._encoded_input is None:
            self._encoded_input = self._request.encode_input(input)
            self._close_stream_files()
        elif input:
            raise ValueError("Cannot send input after starting communication")
        captures = self._captures.get("stdout"), self._captures.get("stderr")
        stdout_sink, stderr_sink = (capture.append if capture else discard_output for capture in captures)
        returncode = self._child.communicate(self._encoded_input, stdout_sink, stderr_sink, timeout)
        outputs = [capture.get_bytes() if capture else None for capture in captures]
        if returncode is None:
            raise TimeoutExpired(self.args, timeout or 0, *outputs)
        self._record_exit(returncode, [output for output in outputs if output])
        stdout, stderr = (
            self._request.decode_output(output, capture.is_truncated) if capture else None
            for capture, output in zip(captures, outputs, strict=True)
        )
        return stdout, stderr

    def denials_in(self, output: bytes) -> list[Denial]:
        """Detect denials for a caller that reads the pipes itself. The command may still be running.

        Args:
            output: Bytes that the caller has read from `stdout` or `stderr`.

        Returns:
            The denials recorded so far, and those that the error messages in `output` indicate.
        """
        return self._running_command.collect_denials(self.returncode, [output])

    def send_signal(self, sig: int) -> None:
        """Send a signal to the command, but not to its descendants. Do nothing if `returncode` is set.

        Args:
            sig: The signal number.

        Raises:
            ValueError: `sig` is not a signal number.
        """
        if self.returncode is None:
            if not 0 <= sig < signal.NSIG:
                raise ValueError(f"sig must be between 0 and {signal.NSIG - 1}, got {sig}")
            self._child.send_signal(sig)

    def terminate(self) -> None:
        """Send SIGTERM to the command, as `send_signal` does."""
        self.send_signal(signal.SIGTERM)

    def kill(self) -> None:
        """Kill the command and all of its descendants, even if the command itself has exited."""
        self._child.kill()

    def resize(self, rows: int, columns: int) -> None:
        """Set the size of the command's pseudo-terminal.

        Args:
            rows: The height, from 1 to 32767.
            columns: The width, from 1 to 32767.

        Raises:
            ValueError: The command was started without `pty`, or a dimension is out of range.
        """
        if not self._request.command.pty:
            raise ValueError("this command has no terminal; start it with pty=True")
        self._child.resize(*validate_terminal_size(rows, columns))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        try:
            for file in filter(None, (self.stdout, self.stderr, self.stdin)):
                file.close()
        finally:
            self.wait()
            self._release_streams()

    def __del__(self) -> None:
        try:
            # In a forked process, releasing the pipes would drain output that belongs to the parent.
            if not (self._has_released_streams or self._running_command.is_inherited):
                self._release_streams()
        except (StockadeError, RuntimeError):
            pass  # The interpreter is shutting down.

    def __repr__(self) -> str:
        return f"<Process: returncode: {self.returncode} args: {self.args!r}>"

    def _wait_with_outputs(self, outputs: Sequence[bytes]) -> None:
        """Wait for the exit, and detect denials in `outputs`, which the caller has read from the pipes."""
        self._record_exit(self._child.wait(None), outputs)

    def _release_streams(self) -> None:
        """Release the pipes, once. A command that is still running continues until the sandbox closes."""
        with self._lock:
            if self._has_released_streams:
                return
            self._has_released_streams = True
        self._child.release_streams()

    def _get_stream_file(self, name: str) -> IO[Any] | None:
        """Return the file object for the stream `name`. It is created lazily, since `run` needs none."""
        with self._lock:
            if (fd := getattr(self._child, name)) is not None:
                setattr(self._child, name, None)  # The file object now owns the descriptor.
                raw_pipe = _RawPipe(fd, "wb" if name == "stdin" else "rb")
                self._stream_files[name] = self._request.wrap_pipe(raw_pipe)
        return self._stream_files.get(name)

    def _close_stream_files(self) -> None:
        """Return each descriptor to `_child`, and close its file object without losing buffered data."""
        for name in ("stdin", "stdout", "stderr"):
            file: Any = self._stream_files.get(name)
            if file is None or file.closed:
                continue
            binary_file = getattr(file, "buffer", file)
            raw_pipe = getattr(binary_file, "raw", binary_file)
            if name == "stdin":
                with suppress(BrokenPipeError):
                    file.flush()
            setattr(self._child, name, raw_pipe.detach_fd())
            if capture := self._captures.get(name):
                buffered_data = file.read()
                capture.append(
                    buffered_data.encode(self._request.encoding, self._request.errors)
                    if self._request.is_text_mode
                    else buffered_data
                )
            with suppress(BrokenPipeError):
                file.close()

    def _record_exit(self, returncode: int | None, outputs: Sequence[bytes] = ()) -> None:
        """Set `duration`, `denials` and `returncode`, once. Do nothing if `returncode` is None."""
        with self._lock:
            if returncode is not None and self.returncode is None:
                self.duration = time.monotonic() - self._start_time
                self.denials = self._running_command.finish(returncode, outputs)
                self.returncode = returncode


class _RawPipe(io.RawIOBase):
    """The raw file for a pipe or a pty master."""

    def __init__(self, fd: int, mode: str) -> None:
        self._file = io.FileIO(fd, mode)
        self._is_detached = False

    def detach_fd(self) -> int:
        """Return a duplicate of the descriptor. Later reads report EOF, so a wrapper yields its buffer."""
        self._is_detached = True
        return os.dup(self._file.fileno())

    def readinto(self, buffer: Any) -> int | None:
        try:
            return 0 if self._is_detached else self._file.readinto(buffer)
        except OSError as error:
            if error.errno == errno.EIO:  # read() on a pty master reports EOF this way.
                return 0
            raise

    def write(self, data: Any) -> int | None:
        return self._file.write(data)

    def readable(self) -> bool:
        return self._file.readable()

    def writable(self) -> bool:
        return self._file.writable()

    def fileno(self) -> int:
        return self._file.fileno()

    def close(self) -> None:
        super().close()
        self._file.close()

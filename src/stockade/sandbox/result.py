"""The result of a finished command, and the capture of its output within a size limit."""

from __future__ import annotations

from collections import deque
from subprocess import CompletedProcess
from typing import Any

from stockade.denials.model import Denial


class Result(CompletedProcess[Any]):
    """The `subprocess.CompletedProcess` that `Sandbox.run` and `AsyncSandbox.run` return.

    Each constructor argument becomes the attribute of the same name.

    Args:
        args: The `args` that were passed to `run`.
        returncode: The command's exit status, or -N if signal N terminated it.
        stdout: The captured standard output (`str` in text mode, otherwise `bytes`), or None if it was
            not captured. With `pty`, it is the terminal's output.
        stderr: The captured standard error, in the same form.
        denials: The operations that the sandbox denied. Check them even if `returncode` is 0: a rejected
            git change does not affect the exit status.
        truncated: Whether `max_output` removed the middle of `stdout` or `stderr`.
        duration: The command's elapsed time in seconds.
    """

    def __init__(
        self,
        args: Any,
        returncode: int,
        stdout: Any = None,
        stderr: Any = None,
        denials: list[Denial] | None = None,
        truncated: bool = False,
        duration: float = 0.0,
    ) -> None:
        super().__init__(args, returncode, stdout, stderr)
        self.denials = denials or []
        self.truncated = truncated
        self.duration = duration


class OutputCapture:
    """Collects one stream. With `max_bytes`, it keeps only that many bytes: half from each end."""

    def __init__(self, max_bytes: int | None = None) -> None:
        self._max_bytes = max_bytes
        self._head = bytearray()
        self._tail_chunks: deque[bytes] = deque()
        self._tail_size = 0
        self._total_size = 0

    def append(self, data: bytes) -> None:
        self._total_size += len(data)
        if self._max_bytes is None:
            self._tail_chunks.append(data)
            return
        if free_head_size := self._max_bytes // 2 - len(self._head):
            self._head += data[:free_head_size]
            data = data[free_head_size:]
        self._tail_chunks.append(data)
        self._tail_size += len(data)
        max_tail_size = self._max_bytes - len(self._head)
        while self._tail_chunks and self._tail_size - len(self._tail_chunks[0]) >= max_tail_size:
            self._tail_size -= len(self._tail_chunks.popleft())

    @property
    def is_truncated(self) -> bool:
        return self._max_bytes is not None and self._total_size > self._max_bytes

    def get_bytes(self) -> bytes:
        """Return the output so far. If it is truncated, a notice replaces the omitted bytes."""
        tail = b"".join(self._tail_chunks)
        if self._max_bytes is None or not self.is_truncated:
            return bytes(self._head) + tail
        tail = tail[len(tail) - (self._max_bytes - len(self._head)) :]
        return b"%s\n[... %d bytes omitted ...]\n%s" % (self._head, self._total_size - self._max_bytes, tail)

"""Converts the keywords of `subprocess` to a `Command`. An unsupported keyword is rejected, never ignored."""

from __future__ import annotations

import io
import locale
import os
import sys
from collections.abc import Mapping, Sequence
from subprocess import DEVNULL, PIPE, STDOUT
from typing import IO, Any, TypedDict

from stockade.backends.interface import Command

StrPath = str | bytes | os.PathLike[str] | os.PathLike[bytes]
Arguments = StrPath | Sequence[StrPath]
Stream = int | IO[Any] | None

# The keywords that Stockade does not implement, each with the values that match what it does in any case.
_ACCEPTED_NO_OP_VALUES: dict[str, tuple[object, ...]] = {
    "preexec_fn": (None,),
    "user": (None,),
    "group": (None,),
    "extra_groups": (None,),
    "startupinfo": (None,),
    "creationflags": (0, 0x200, 0x8000000, 0x8000200),  # CREATE_NEW_PROCESS_GROUP and CREATE_NO_WINDOW.
    "close_fds": (True,),
    "restore_signals": (True,),
    "process_group": (None, 0),
    "pipesize": (-1, None),
}
_DEFAULT_TERMINAL_SIZE = (24, 80)


class SpawnOptions(TypedDict, total=False):
    """The keywords of `Sandbox.spawn`."""

    bufsize: int
    executable: StrPath | None
    stdin: Stream
    stdout: Stream
    stderr: Stream
    shell: bool
    cwd: StrPath | None
    env: Mapping[str, str] | None
    extra_env: Mapping[str, str] | None
    text: bool | None
    universal_newlines: bool | None
    encoding: str | None
    errors: str | None
    pass_fds: Sequence[int]
    umask: int
    start_new_session: bool
    close_fds: bool
    process_group: int | None
    creationflags: int
    pty: bool | tuple[int, int]
    max_output: int | None


class SpawnRequest:
    """The validated arguments of a call: the `Command`, its environment, and the settings for its streams.

    `timeout` and `terminal_input` are positional-only, so that a caller of `spawn` cannot pass them.
    """

    def __init__(
        self,
        args: Arguments,
        timeout: float | None = None,
        terminal_input: str = "none",
        /,
        *,
        bufsize: int = -1,
        executable: StrPath | None = None,
        stdin: Stream = None,
        stdout: Stream = None,
        stderr: Stream = None,
        shell: bool = False,
        cwd: StrPath | None = None,
        env: Mapping[Any, Any] | None = None,
        extra_env: Mapping[Any, Any] | None = None,
        text: bool | None = None,
        universal_newlines: bool | None = None,
        encoding: str | None = None,
        errors: str | None = None,
        pass_fds: Sequence[int] = (),
        umask: int = -1,
        start_new_session: bool = False,
        pty: bool | tuple[int, int] = False,
        max_output: int | None = None,
        **other_options: object,
    ) -> None:
        for name, value in other_options.items():
            if name not in _ACCEPTED_NO_OP_VALUES:
                raise TypeError(f"unexpected keyword argument {name!r}")
            if value not in _ACCEPTED_NO_OP_VALUES[name]:
                raise ValueError(f"{name}={value!r} is not supported in a sandbox; omit the argument")
        if pty and any(
            stream not in (None, PIPE) for stream in (stdin, stdout, None if stderr == STDOUT else stderr)
        ):
            raise ValueError("pty replaces stdin, stdout and stderr; omit those arguments")
        if max_output is not None and max_output < 0:
            raise ValueError(f"max_output must be 0 or greater, got {max_output}")
        self.args = args
        self.max_output = max_output
        self.bufsize = bufsize
        self.is_text_mode = bool(text or universal_newlines or encoding or errors)
        self.encoding = (encoding or locale.getpreferredencoding(False)) if self.is_text_mode else "utf-8"
        self.errors = errors or "strict"
        self.env = None if env is None else _normalize_environment(env)
        self.extra_env = extra_env and _normalize_environment(extra_env)
        self.command = Command(
            args=_normalize_args(args),
            cwd="" if cwd is None else _normalize_string(cwd),
            stdin=_normalize_stream(stdin, 0),
            stdout=_normalize_stream(stdout, 1),
            stderr=_normalize_stream(stderr, 2),
            shell=shell,
            executable=None if executable is None else _normalize_string(executable),
            pty=_DEFAULT_TERMINAL_SIZE if pty is True else validate_terminal_size(*pty) if pty else None,
            pass_fds=tuple(map(int, pass_fds)),
            umask=int(umask),
            should_start_session=start_new_session,
            timeout=None if timeout is None else float(timeout),
            terminal_input=terminal_input,
        )

    def encode_input(self, data: str | bytes | None) -> bytes:
        if data is None:
            return b""
        if not self.is_text_mode:
            return data if isinstance(data, bytes) else bytes(memoryview(data))  # type: ignore[arg-type]
        if not isinstance(data, str):
            raise TypeError(f"input must be a str in text mode, got {type(data).__name__}")
        return (data.replace("\n", "\r\n") if sys.platform == "win32" else data).encode(
            self.encoding, self.errors
        )

    def decode_output(self, data: bytes | None, is_truncated: bool) -> str | bytes | None:
        """In text mode, decode `data` with universal newlines. Otherwise return it unchanged."""
        if data is None or not self.is_text_mode:
            return data
        # Truncation can split a multibyte character, which strict decoding would reject.
        text = data.decode(
            self.encoding, "replace" if is_truncated and self.errors == "strict" else self.errors
        )
        return text.replace("\r\n", "\n").replace("\r", "\n")

    def wrap_pipe(self, raw_pipe: io.RawIOBase) -> IO[Any]:
        """Add the buffering and text layers that `Popen` would add to `raw_pipe`."""
        buffer_size = self.bufsize if self.bufsize > 1 else io.DEFAULT_BUFFER_SIZE
        stream: Any = raw_pipe
        if self.bufsize:
            stream = (io.BufferedWriter if raw_pipe.writable() else io.BufferedReader)(raw_pipe, buffer_size)
        if self.is_text_mode:
            return io.TextIOWrapper(
                stream, self.encoding, self.errors, line_buffering=self.bufsize == 1, write_through=True
            )
        return stream  # type: ignore[no-any-return]


def validate_terminal_size(rows: int, columns: int) -> tuple[int, int]:
    if not (0 < rows < 1 << 15 and 0 < columns < 1 << 15):
        raise ValueError(f"terminal rows and columns must be between 1 and 32767, got {rows} and {columns}")
    return int(rows), int(columns)


def _normalize_string(value: StrPath) -> str:
    """Convert `value` to exactly the type `str`: `marshal` cannot send a subclass to the runner."""
    text = os.fsdecode(value)
    if "\0" in text:
        raise ValueError("embedded null byte")
    return text if type(text) is str else "".join(text)


def _normalize_args(args: Arguments) -> str | list[str]:
    if isinstance(args, (str, bytes)):
        return _normalize_string(args)
    argv = [_normalize_string(arg) for arg in ([args] if isinstance(args, os.PathLike) else args)]
    if not argv:
        raise ValueError("args is empty; it must contain at least the program")
    return argv


def _normalize_environment(env: Mapping[Any, Any]) -> dict[str, str]:
    normalized_env = {_normalize_string(name): _normalize_string(value) for name, value in env.items()}
    if any(not name or "=" in name[1:] for name in normalized_env):
        raise ValueError("illegal environment variable name")
    return normalized_env


def _normalize_stream(stream: Stream, standard_fd: int) -> int:
    """Return the file descriptor or `subprocess` constant for `stream`, or `standard_fd` if it is None."""
    if stream is None:
        return standard_fd
    if not isinstance(stream, int):
        return stream.fileno()
    if stream < DEVNULL or (stream == STDOUT and standard_fd != 2):
        raise ValueError(
            f"{('stdin', 'stdout', 'stderr')[standard_fd]} must be PIPE, DEVNULL, a file descriptor or a "
            f"file, got {stream}; only stderr can be STDOUT"
        )
    return stream

"""The debug log's `logging` handler, and the client's thread that relays the lines of all processes."""

from __future__ import annotations

import logging
import os
import stat
import sys
import threading
from contextlib import suppress

from stockade.common.errors import StockadeError
from stockade.common.text import escape_control_characters

_MAX_LINE_BYTES = 4096  # PIPE_BUF on Linux: the lines of concurrent processes do not interleave.
_PIPE_CAPACITY_BYTES = 1 << 20
_FLUSH_MARKER_PREFIX = b"\0"
_FLUSH_TIMEOUT_SECONDS = 1.0
_NAME_SURROGATE_BIT = 0x20000000  # Set in the reparse tag of a Windows symlink or junction.


class _LineHandler(logging.Handler):
    """Writes each record to `pipe_fd` as one bounded line without control characters."""

    def __init__(self, process_name: str, pipe_fd: int) -> None:
        super().__init__()
        self._pipe_fd = pipe_fd
        self.setFormatter(logging.Formatter(f"%(asctime)s {process_name} %(module)s: %(message)s"))

    def emit(self, record: logging.LogRecord) -> None:
        with suppress(OSError):  # A full or closed pipe loses the line, and must not fail the sandbox.
            os.write(self._pipe_fd, _encode_line(self.format(record)))


class LogWriter:
    """The log of one process, which writes its lines to `pipe_fd`."""

    def __init__(self, process_name: str, pipe_fd: int) -> None:
        self.pipe_fd = pipe_fd
        os.set_inheritable(pipe_fd, False)
        # Not `getLogger`: the logging configuration of the program that embeds Stockade must not apply.
        self.logger = logging.Logger("stockade", logging.DEBUG)
        self.logger.manager = logging.Manager(logging.RootLogger(logging.DEBUG))
        self.logger.addHandler(_LineHandler(process_name, pipe_fd))


class ClientLogWriter(LogWriter):
    """The client's log. `destination` is "1" for standard error, or the path of a file to append to."""

    def __init__(self, destination: str) -> None:
        try:
            self._output_fd = os.dup(2) if destination == "1" else _open_log_file(destination)
        except OSError as error:
            raise StockadeError(
                f"cannot open the debug log {destination}: {error.strerror}; "
                "set STOCKADE_DEBUG to 1, or to the path of a regular file that has no symlink in it"
            ) from None
        read_fd, write_fd = os.pipe()
        if sys.platform != "win32":
            # write() must not block a repair or a timeout if the client is suspended or stderr is full.
            os.set_blocking(write_fd, False)
        if sys.platform == "linux":
            import fcntl

            with suppress(OSError):
                fcntl.fcntl(write_fd, fcntl.F_SETPIPE_SZ, _PIPE_CAPACITY_BYTES)
        super().__init__("client", write_fd)
        self._flush_events: dict[bytes, threading.Event] = {}
        threading.Thread(target=self._relay_lines, args=(read_fd,), name="stockade-log", daemon=True).start()

    def wait_for_relay(self) -> None:
        """Wait until the lines in the pipe are relayed, or at most `_FLUSH_TIMEOUT_SECONDS`."""
        # The marker is unique, so that the late marker of a call that timed out cannot end a later call.
        marker = _FLUSH_MARKER_PREFIX + os.urandom(8).hex().encode()
        self._flush_events[marker] = event = threading.Event()
        with suppress(OSError):
            os.write(self.pipe_fd, marker + b"\n")
            event.wait(_FLUSH_TIMEOUT_SECONDS)
        del self._flush_events[marker]

    def _relay_lines(self, read_fd: int) -> None:
        """Copy the pipe to the destination. The runner is untrusted, so each line is escaped again."""
        pending = b""
        while chunk := os.read(read_fd, _PIPE_CAPACITY_BYTES):
            *lines, pending = (pending[:_MAX_LINE_BYTES] + chunk).split(b"\n")
            for line in lines:
                if event := self._flush_events.get(line):
                    event.set()
                elif not line.startswith(_FLUSH_MARKER_PREFIX):
                    with suppress(OSError):
                        os.write(self._output_fd, _encode_line(line.decode(errors="replace")))


def _encode_line(text: str) -> bytes:
    return escape_control_characters(text[:_MAX_LINE_BYTES]).encode()[: _MAX_LINE_BYTES - 1] + b"\n"


def _open_log_file(path: str) -> int:
    """Open `path` for appending, without following a symlink.

    The path may be in a workspace. A command could have replaced one of its components with a symlink to
    a file such as `~/.bashrc`, and log lines contain names that commands choose.
    """
    flags = os.O_WRONLY | os.O_APPEND | os.O_CREAT
    directory, name = os.path.split(os.path.abspath(path))
    if sys.platform == "win32":
        ancestor = os.path.abspath(path)
        while os.path.basename(ancestor):
            if os.path.lexists(ancestor) and os.lstat(ancestor).st_reparse_tag & _NAME_SURROGATE_BIT:
                raise OSError(0, f"{ancestor} is a symlink or a junction")
            ancestor = os.path.dirname(ancestor)
        fd = os.open(os.path.join(directory, name), flags, 0o600)
    else:
        directory_flags = getattr(os, "O_PATH", os.O_RDONLY) | os.O_DIRECTORY | os.O_NOFOLLOW
        directory_fd = os.open("/", directory_flags)
        try:
            for component in filter(None, directory.split("/")):
                parent_fd, directory_fd = (
                    directory_fd,
                    os.open(component, directory_flags, dir_fd=directory_fd),
                )
                os.close(parent_fd)
            # O_NONBLOCK: open() of a FIFO would wait for a reader.
            fd = os.open(name, flags | os.O_NOFOLLOW | os.O_NONBLOCK, 0o600, dir_fd=directory_fd)
        finally:
            os.close(directory_fd)
    stat_result = os.fstat(fd)
    if not stat.S_ISREG(stat_result.st_mode) or stat_result.st_nlink > 1:
        os.close(fd)
        raise OSError(0, "the path is a special file or has another hard link")
    return fd

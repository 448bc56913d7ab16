"""The debug log that `STOCKADE_DEBUG` enables, as every process sees it.

Only the client opens the log's destination. Every process writes to a pipe that the client relays,
so no process inside the sandbox holds the user's terminal or log file. While the log is off, neither
`logging` nor `debug_log_writer` is imported.
"""

from __future__ import annotations

import os

from stockade.common.lowlevel import RLock

TYPE_CHECKING = False
if TYPE_CHECKING:
    from stockade.common.debug_log_writer import ClientLogWriter, LogWriter

# Set only in the environment of a helper process: the number of its descriptor for the pipe.
PIPE_FD_VARIABLE = "STOCKADE_DEBUG_PIPE_FD"

_writer: LogWriter | None = None
# Both are keyed by PID: a fork of the client has no relay thread, may have closed the log's descriptors,
# and may have inherited a lock that another thread held.
_client_writers: dict[int, ClientLogWriter | None] = {}
_start_locks: dict[int, RLock] = {}


def is_debug_log_enabled() -> bool:
    return _writer is not None


def log_debug(message: str, *args: object) -> None:
    """Log `message % args`. Never pass command arguments, environment values, URLs or credentials."""
    if _writer:
        _writer.logger.debug(message, *args, stacklevel=2)


def start_client_log() -> None:
    """Open the destination that `STOCKADE_DEBUG` names, or raise `StockadeError`.

    Only the first successful call in a process reads the variable. A later import of `logging` could load a
    module that a command has created.
    """
    global _writer
    with _start_locks.setdefault(pid := os.getpid(), RLock()):
        if pid not in _client_writers:
            _writer = client_writer = None
            if (destination := os.environ.get("STOCKADE_DEBUG", "0")) not in ("", "0"):
                from stockade.common.debug_log_writer import ClientLogWriter

                _writer = client_writer = ClientLogWriter(destination)
            _client_writers[pid] = client_writer


def start_helper_log(process_name: str, pipe_fd: int | None = None) -> None:
    """Send this helper process's log to the client, if the client has a log.

    `pipe_fd` defaults to the descriptor that a fork inherited or that `PIPE_FD_VARIABLE` names.
    """
    global _writer
    if pipe_fd is None:
        pipe_fd = get_log_pipe_fd() or int(os.environ.pop(PIPE_FD_VARIABLE, 0))
    if pipe_fd:
        from stockade.common.debug_log_writer import LogWriter

        _writer = LogWriter(process_name, pipe_fd)


def get_log_pipe_fd() -> int | None:
    """Return the write end of the pipe, for passing to a helper process, or None while the log is off."""
    return _writer.pipe_fd if _writer else None


def flush_debug_log() -> None:
    """Wait until the client has relayed each line that any process has written so far."""
    if client_writer := _client_writers.get(os.getpid()):
        client_writer.wait_for_relay()

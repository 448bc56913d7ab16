"""A command's standard handles, created in the client. Only pipes cross the security boundary.

With a console handle, a command could inject input into the user's shell. With a file handle, it could seek
backward and overwrite earlier content. Consoles and files are therefore relayed through pipes.
"""

from __future__ import annotations

import codecs
import msvcrt
import os
import sys

assert sys.platform == "win32"

import _winapi

from stockade.backends.interface import DEVNULL, PIPE, STDOUT
from stockade.backends.windows.command import pipe_threads
from stockade.backends.windows.win32 import console, files, processes

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from stockade.backends.interface import Command

# Resets the modes that a pseudoconsole or its program may have left enabled: key, focus and mouse reporting,
# bracketed paste, a hidden cursor and text attributes.
_TERMINAL_RESET_SEQUENCE = (
    b"\x1b[?9001l\x1b[?1004l\x1b[?1000l\x1b[?1002l\x1b[?1003l\x1b[?1006l\x1b[?2004l\x1b[?25h\x1b[0m"
)


def _get_os_handle(fd: int) -> int | None:
    """Return the handle of `fd`, or None for a standard stream that this process does not have."""
    try:
        handle = msvcrt.get_osfhandle(fd)
    except OSError:
        if fd > 2:
            raise
        return None
    return handle if 0 < handle < 1 << 32 else None  # A program without a console has no standard streams.


def _is_console(fd: int) -> bool:
    handle = _get_os_handle(fd) if fd >= 0 else None
    return handle is not None and console.get_console_mode(handle) is not None


class CommandStdio:
    """The handles that one command receives, and the threads that relay them."""

    def __init__(self) -> None:
        # The handles for the runner: three standard handles, or the input and output of a pseudoconsole.
        self.child_handles: list[int] = []
        self.parent_fds: list[int | None] = [None, None, None]  # Set for each stream that is a PIPE.
        self.pseudoconsole_spec: tuple[int, int, int] | None = None  # The rows, columns and flags.
        self.console: RawModeConsole | None = None
        self._output_relays: list[pipe_threads.PipeRelay] = []
        self._input_thread: pipe_threads.PipeThread | None = None

    def connect(self, command: Command) -> None:
        """Create the handles for the streams that `command` requests."""
        requested_fds = (command.stdin, command.stdout, command.stderr)
        if command.pty:
            self.pseudoconsole_spec = (*command.pty, 0)
            self.child_handles.append(self._create_pipe(0))
            self.child_handles.append(self._create_pipe(1))
        elif command.terminal_input == "keys" and all(map(_is_console, requested_fds)):
            self._connect_console(command.stdin, command.stdout)
        else:
            for stream_index, fd in enumerate(requested_fds):
                if stream_index == 2 and (fd == STDOUT or fd == command.stdout >= 0):
                    self.child_handles.append(self.child_handles[1])
                elif stream_index == 0 and command.terminal_input == "none" and _is_console(fd):
                    self.child_handles.append(self._create_child_handle(0, DEVNULL))
                else:
                    self.child_handles.append(self._create_child_handle(stream_index, fd))

    def _create_child_handle(self, stream_index: int, fd: int) -> int:
        if fd == PIPE:
            return self._create_pipe(stream_index)
        handle = None if fd == DEVNULL else _get_os_handle(fd)
        if handle is None:
            access = _winapi.GENERIC_READ | _winapi.GENERIC_WRITE
            share_mode = files.FILE_SHARE_READ | files.FILE_SHARE_WRITE
            return _winapi.CreateFile("\\\\.\\NUL", access, share_mode, 0, _winapi.OPEN_EXISTING, 0, 0)
        if _winapi.GetFileType(handle) == _winapi.FILE_TYPE_PIPE:
            return processes.duplicate_handle(handle)
        read_end, write_end = _winapi.CreatePipe(None, pipe_threads.CHUNK_BYTES)
        if stream_index == 0:
            self._input_thread = pipe_threads.start_input_relay(processes.duplicate_handle(handle), write_end)
            return read_end
        self._output_relays.append(pipe_threads.PipeRelay(read_end, processes.duplicate_handle(handle)))
        return write_end

    def _create_pipe(self, stream_index: int) -> int:
        """Store the client's end of a new pipe in `parent_fds`, and return the command's end."""
        read_end, write_end = _winapi.CreatePipe(None, pipe_threads.CHUNK_BYTES)
        parent_end, flags = (write_end, os.O_WRONLY) if stream_index == 0 else (read_end, os.O_RDONLY)
        self.parent_fds[stream_index] = msvcrt.open_osfhandle(parent_end, flags | os.O_NOINHERIT)
        return read_end if stream_index == 0 else write_end

    def _connect_console(self, stdin_fd: int, stdout_fd: int) -> None:
        """Request a pseudoconsole for the command, and relay it to the user's console."""
        columns, rows = os.get_terminal_size(stdout_fd)
        self.pseudoconsole_spec = rows, columns, console.PSEUDOCONSOLE_INHERIT_CURSOR
        self.console = RawModeConsole(stdin_fd, stdout_fd)
        child_input, parent_input = _winapi.CreatePipe(None, 0)
        parent_output, child_output = _winapi.CreatePipe(None, pipe_threads.CHUNK_BYTES)
        self.child_handles += [child_input, child_output]
        self._output_relays.append(
            pipe_threads.PipeRelay(parent_output, processes.duplicate_handle(self.console.output_handle))
        )
        # Forwarding must begin now: the pseudoconsole queries the cursor position before the command starts.
        self._input_thread = self.console.forward_input(parent_input)

    def close_child_handles(self) -> None:
        child_handles, self.child_handles = self.child_handles, []
        processes.close_handles(*set(child_handles))

    def abort(self) -> None:
        """Release every handle and thread after the command has failed to start."""
        self.close_child_handles()
        for fd in self.parent_fds:
            if fd is not None:
                os.close(fd)
        self.finish()

    def finish(self) -> None:
        """Flush the output, stop the input thread and restore the console, after the command has exited."""
        output_relays, self._output_relays = self._output_relays, []
        try:
            for relay in output_relays:
                if self.pseudoconsole_spec and self._input_thread:
                    relay.thread.wait_for_final_output(self._input_thread.stop)
                relay.finish()
        finally:
            if self._input_thread:
                self._input_thread.stop(timeout_seconds=1)  # Some devices cannot cancel a read.
            raw_console, self.console = self.console, None
            if raw_console:
                raw_console.restore_modes()

    @property
    def is_relayed(self) -> bool:
        return bool(self._output_relays or self._input_thread)


class RawModeConsole:
    """The user's console, set to pass input and output as escape sequences until `restore_modes`."""

    def __init__(self, stdin_fd: int, stdout_fd: int) -> None:
        self._stdout_fd = stdout_fd
        self._input_handle, self.output_handle = map(msvcrt.get_osfhandle, (stdin_fd, stdout_fd))
        self._saved_input_mode = console.get_console_mode(self._input_handle) or 0
        self._saved_output_mode = console.get_console_mode(self.output_handle) or 0
        self._saved_code_page = console.kernel32.GetConsoleOutputCP()
        self.on_resize: Callable[[int, int], None] | None = None  # Called with the rows and columns.
        input_mode = console.ENABLE_VIRTUAL_TERMINAL_INPUT | console.ENABLE_WINDOW_INPUT
        output_flags = console.ENABLE_PROCESSED_OUTPUT | console.ENABLE_VIRTUAL_TERMINAL_PROCESSING
        console.kernel32.SetConsoleMode(self._input_handle, input_mode)
        console.kernel32.SetConsoleMode(self.output_handle, self._saved_output_mode | output_flags)
        console.kernel32.SetConsoleOutputCP(console.CP_UTF8)

    def forward_input(self, pipe: int) -> pipe_threads.PipeThread:
        """Start a thread that copies key input to `pipe`, calls `on_resize`, and closes `pipe` on exit."""

        def poll_console(thread: pipe_threads.PipeThread) -> None:
            decoder = codecs.getincrementaldecoder("utf-16-le")("replace")
            previous_size = os.get_terminal_size(self._stdout_fd)
            while not thread.is_stopping:
                if _winapi.WaitForSingleObject(self._input_handle, 30) == _winapi.WAIT_OBJECT_0:
                    text = decoder.decode(console.read_key_input(self._input_handle))
                    pipe_threads.write_all(pipe, text.encode())
                size = os.get_terminal_size(self._stdout_fd)
                if self.on_resize and size != previous_size:
                    previous_size = size
                    self.on_resize(size.lines, size.columns)

        return pipe_threads.PipeThread(poll_console, (pipe,), lambda: processes.close_handles(pipe))

    def restore_modes(self) -> None:
        pipe_threads.write_all(self.output_handle, _TERMINAL_RESET_SEQUENCE)
        # The user's shell must not read the terminal's replies to queries that the command has written.
        console.kernel32.FlushConsoleInputBuffer(self._input_handle)
        console.kernel32.SetConsoleMode(self._input_handle, self._saved_input_mode)
        console.kernel32.SetConsoleMode(self.output_handle, self._saved_output_mode)
        console.kernel32.SetConsoleOutputCP(self._saved_code_page)

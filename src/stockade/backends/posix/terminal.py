"""Relays data, in the client, between the host terminal and a command's private pty.

A command never receives the host terminal itself. It could inject input with TIOCSTI, or leave a background
process that reads what the user types later.
"""

from __future__ import annotations

import os
import struct
import sys
import time

assert sys.platform != "win32"

import fcntl
import termios

from stockade.backends.posix.helper_process import close_fds
from stockade.backends.posix.relay import (
    CHUNK_BYTES,
    InputRelay,
    OutputRelay,
    Relay,
    wait_until_readable,
    write_all,
)
from stockade.common.lowlevel import allocate_lock

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_IFLAG, _OFLAG, _LFLAG, _CC = 0, 1, 3, 6  # Indexes into the list that termios.tcgetattr() returns.
_COOKED_MODE_FLAGS = termios.ICANON | termios.ISIG
_NEWLINE_TRANSLATION_FLAGS = termios.OPOST | termios.ONLCR
# A command that waits in poll() is not detectable as a reader, so input unread for this long is forwarded.
_UNREAD_INPUT_DELAY_SECONDS = 0.3
_host_input_lock = allocate_lock()  # Only one of several concurrent commands receives the terminal's input.


def set_terminal_size(fd: int, rows: int, columns: int) -> None:
    fcntl.ioctl(fd, termios.TIOCSWINSZ, struct.pack("4H", rows, columns, 0, 0))


def create_terminal_relays(
    master_fd: int, slave_fd: int, terminal_fds: dict[int, int], forwards_input: bool
) -> list[Relay]:
    """Copy the host terminal's modes and size to a pty, and return the relays that connect the two.

    `terminal_fds` maps the command's standard streams to the client's descriptors for the host terminal.
    """
    host_output_fd = os.dup(terminal_fds[max(terminal_fds)])
    modes = termios.tcgetattr(host_output_fd)
    if not modes[_LFLAG] & termios.ICANON:
        modes = termios.tcgetattr(slave_fd)  # A pager or a line editor has replaced the user's own modes.
    modes[_IFLAG] |= getattr(termios, "IUTF8", 0x4000)
    termios.tcsetattr(slave_fd, termios.TCSANOW, modes)
    fcntl.ioctl(slave_fd, termios.TIOCSWINSZ, fcntl.ioctl(host_output_fd, termios.TIOCGWINSZ, bytes(8)))
    input_relay = (
        _TerminalInputRelay(master_fd, slave_fd, terminal_fds)
        if forwards_input and _host_input_lock.acquire(blocking=False)
        else None
    )

    def write_output(data: bytes) -> None:
        if input_relay:
            input_relay.update_host_modes()  # Echo must be off before a password prompt is displayed.
            data = input_relay.strip_duplicate_echo(data)
        if _get_modes(host_output_fd)[_OFLAG] & _NEWLINE_TRANSLATION_FLAGS == _NEWLINE_TRANSLATION_FLAGS:
            data = data.replace(b"\r\n", b"\n")  # The host terminal adds the carriage returns again.
        write_all(host_output_fd, data)

    output_relay = OutputRelay(os.dup(master_fd), write_output, host_output_fd)
    return [output_relay, input_relay] if input_relay else [output_relay]


class _TerminalInputRelay(InputRelay):
    """Forwards the host terminal's input, but only after the command is observed to need input.

    Until then the host terminal is neither read nor reconfigured, so Ctrl-C, Ctrl-Z, type-ahead and a pager
    later in the pipeline behave as they do without a sandbox.
    """

    # No event reports a change of the pty's modes, a blocked read(), or the shell's `fg` command.
    poll_interval_seconds = 0.02

    def __init__(self, master_fd: int, slave_fd: int, terminal_fds: dict[int, int]) -> None:
        self._host_fd = os.dup(terminal_fds[min(terminal_fds)])
        self._master_fd = os.dup(master_fd)
        self._slave_probe_fd = os.open(f"/dev/fd/{slave_fd}", os.O_RDONLY | os.O_NOCTTY | os.O_NONBLOCK)
        super().__init__(os.dup(self._host_fd), os.dup(master_fd))
        self._is_stdin = 0 in terminal_fds
        self._is_stdout = 1 in terminal_fds
        self._saved_host_modes: list[Any] | None = None  # Set when forwarding starts.
        self._foreground_group_ids: set[int] = set()
        self._unread_input_start_time: float | None = None
        self._expected_echo = b""
        self._has_command_exited = False

    def get_poll_request(self) -> tuple[int, int]:
        return super().get_poll_request() if self.update_host_modes() else (self._master_fd, 0)

    def transfer_data(self) -> None:
        if self._saved_host_modes:
            super().transfer_data()

    def update_host_modes(self) -> bool:
        """Adapt the host terminal's modes to the command. Return whether its input is to be forwarded."""
        if self._has_command_exited or not self._is_client_in_foreground():
            return False
        local_flags = _get_modes(self._master_fd)[_LFLAG]
        # A shell with job control, or a full-screen program, handles keys such as Ctrl-C itself.
        needs_signal_keys = (
            self._detect_job_control() or local_flags & _COOKED_MODE_FLAGS != _COOKED_MODE_FLAGS
        )
        try:
            if not self._saved_host_modes:
                if not (
                    needs_signal_keys
                    or not local_flags & termios.ECHO
                    or self._is_command_blocked_in_read()
                    or self._has_stale_input()
                ):
                    return False
                self._start_forwarding()
            if (modes := self._build_passthrough_modes(needs_signal_keys)) != _get_modes(self._host_fd):
                termios.tcsetattr(self._host_fd, termios.TCSANOW, modes)  # TCSAFLUSH would drop type-ahead.
        except (OSError, termios.error):
            return False  # The terminal has hung up.
        return True

    def strip_duplicate_echo(self, data: bytes) -> bytes:
        """Remove from `data` the pty's echo of type-ahead, which the host terminal has already echoed."""
        prefix_length = min(len(data), len(self._expected_echo))
        if data[:prefix_length] != self._expected_echo[:prefix_length]:
            return data
        self._expected_echo = self._expected_echo[prefix_length:]
        return data[prefix_length:]

    def handle_command_exit(self) -> None:
        super().handle_command_exit()
        if self._has_command_exited:
            return
        self._has_command_exited = True
        try:
            if self._saved_host_modes and self._is_client_in_foreground():
                termios.tcsetattr(self._host_fd, termios.TCSANOW, self._saved_host_modes)
        except termios.error:
            pass
        finally:
            close_fds((self._host_fd, self._master_fd, self._slave_probe_fd))
            _host_input_lock.release()

    def _start_forwarding(self) -> None:
        """Save the host terminal's modes, and read its type-ahead before those modes change."""
        self._saved_host_modes = modes = _get_modes(self._host_fd)
        type_ahead = b""
        while (
            len(type_ahead) < CHUNK_BYTES
            and modes[_LFLAG] & termios.ICANON
            and wait_until_readable(self._host_fd, 0)
        ):
            # In canonical mode, Ctrl-D is an empty read(). Clearing ICANON would convert it to a NUL byte.
            type_ahead += os.read(self._host_fd, CHUNK_BYTES) or modes[_CC][termios.VEOF]
        self._pending_data = memoryview(type_ahead)
        if modes[_LFLAG] & _get_modes(self._master_fd)[_LFLAG] & termios.ECHO:
            self._expected_echo = type_ahead.replace(modes[_CC][termios.VEOF], b"").replace(b"\n", b"\r\n")

    def _build_passthrough_modes(self, needs_signal_keys: bool) -> list[Any]:
        """Return modes in which the host terminal passes bytes unchanged, and the pty processes them."""
        assert self._saved_host_modes
        modes: list[Any] = [*self._saved_host_modes[:_CC], list(self._saved_host_modes[_CC])]
        modes[_IFLAG] &= ~(termios.ICRNL | termios.INLCR | termios.IGNCR | termios.IXON | termios.ISTRIP)
        modes[_LFLAG] &= ~(
            termios.ECHO | termios.ICANON | termios.IEXTEN | (termios.ISIG if needs_signal_keys else 0)
        )
        if self._is_stdout:
            modes[_OFLAG] &= ~termios.OPOST
        modes[_CC][termios.VMIN], modes[_CC][termios.VTIME] = 1, 0
        return modes

    def _is_command_blocked_in_read(self) -> bool:
        # On Linux, a blocked reader holds the terminal's read lock, so a non-blocking read() of zero bytes
        # fails with EAGAIN.
        try:
            os.read(self._slave_probe_fd, 0)
        except BlockingIOError:
            return True
        return False

    def _has_stale_input(self) -> bool:
        """Return whether a line has been unread on the host terminal for `_UNREAD_INPUT_DELAY_SECONDS`."""
        if not (
            self._is_stdin
            and _get_modes(self._host_fd)[_LFLAG] & termios.ICANON
            and wait_until_readable(self._host_fd, 0)
        ):
            self._unread_input_start_time = None
            return False
        self._unread_input_start_time = self._unread_input_start_time or time.monotonic()
        return time.monotonic() - self._unread_input_start_time > _UNREAD_INPUT_DELAY_SECONDS

    def _detect_job_control(self) -> bool:
        """Sample the pty's foreground process group, and return whether it has ever changed."""
        group_ids = self._foreground_group_ids
        try:
            group_ids.add(os.tcgetpgrp(self._master_fd) if len(group_ids) < 3 else 0)
        except OSError:
            pass
        return len(group_ids - {0}) > 1

    def _is_client_in_foreground(self) -> bool:
        try:
            return os.tcgetpgrp(self._host_fd) == os.getpgrp()
        except OSError:
            return self._is_stdin  # Job control applies only to the client's controlling terminal.


def _get_modes(fd: int) -> list[Any]:
    try:
        return termios.tcgetattr(fd)
    except termios.error:
        return [0] * 7  # The terminal has hung up.

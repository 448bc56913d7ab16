"""Forwards the signals that `stockade run` receives to its command."""

from __future__ import annotations

import os
import sys

from stockade.common.lowlevel import c_signal

TYPE_CHECKING = False
if TYPE_CHECKING:
    from stockade.backends.interface import ChildProcess

_FORWARDED_SIGNAL_NAMES = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGBREAK")
_USER_SIGNALS = [getattr(c_signal, name, None) for name in ("SIGUSR1", "SIGUSR2")]


class SignalForwarder:
    """Forwards signals so that the command's handlers run. Signals are queued until the command starts."""

    def __init__(self) -> None:
        self._child: ChildProcess | None = None
        self._pending_signals: list[int] = []
        self._has_received_sigint = False
        for signal_number in filter(
            None, (getattr(c_signal, name, None) for name in _FORWARDED_SIGNAL_NAMES)
        ):
            if c_signal.getsignal(signal_number) != c_signal.SIG_IGN:  # Under nohup, SIGHUP stays ignored.
                c_signal.signal(signal_number, self._forward_signal)

    def attach_child(self, child: ChildProcess) -> None:
        self._child = child
        if sys.platform != "win32":
            c_signal.signal(c_signal.SIGWINCH, self._resize_terminal)
            c_signal.signal(c_signal.SIGTSTP, self._suspend_with_child)
        for signal_number in self._pending_signals:
            self._forward_signal(signal_number)

    def reraise_interrupt(self, status: int) -> None:
        """Terminate this process with SIGINT if `status` shows that Ctrl-C terminated the command.

        A shell script in the same foreground process group continues after Ctrl-C unless its child was
        terminated by the signal; an exit status of 130 is not enough.
        """
        if sys.platform == "win32" or not self._has_received_sigint or status != 128 + c_signal.SIGINT:
            return
        for terminal_fd in filter(os.isatty, range(3)):
            try:
                if os.tcgetpgrp(terminal_fd) == os.getpgrp() != os.getpid():
                    c_signal.signal(c_signal.SIGINT, c_signal.SIG_DFL)
                    os.kill(os.getpid(), c_signal.SIGINT)
            except OSError:
                pass

    def _forward_signal(self, signal_number: int, _frame: object = None) -> None:
        self._has_received_sigint |= signal_number == c_signal.SIGINT
        if self._child:
            # Without a sandbox, a terminal or the parent's killpg() would signal the command's whole group.
            self._child.send_signal(signal_number, should_signal_group=signal_number not in _USER_SIGNALS)
        else:
            self._pending_signals.append(signal_number)

    def _suspend_with_child(self, *_: object) -> None:
        if self._child and sys.platform != "win32":
            self._child.send_signal(c_signal.SIGSTOP, should_signal_group=True)
            os.kill(os.getpid(), c_signal.SIGSTOP)
            self._child.send_signal(c_signal.SIGCONT, should_signal_group=True)

    def _resize_terminal(self, *_: object) -> None:
        for fd in filter(os.isatty, range(3)):
            columns, rows = os.get_terminal_size(fd)
            if self._child:
                self._child.resize(rows, columns)

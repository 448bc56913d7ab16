"""Starts a launcher process under `sandbox-exec`, and sends it requests. This module runs in the runner."""

from __future__ import annotations

import errno
import os
import sys

assert sys.platform != "win32"

from stockade.backends.macos import launcher
from stockade.backends.posix.channel import Channel
from stockade.backends.posix.helper_process import spawn_detached
from stockade.backends.posix.relay import wait_until_readable
from stockade.backends.posix.spawn import send_signal
from stockade.common.errors import CannotEnforce
from stockade.common.text import escape_control_characters

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_REPLY_TIMEOUT_SECONDS = 20.0


class LauncherClient:
    """The connection to the launcher of the command `command_id`.

    Its replies are trusted: a launcher has run only Stockade's code, and no command can access it.
    """

    def __init__(self, command_id: int, argv: list[str]) -> None:
        self.command_id = command_id
        self._has_started = False
        self._channel, launcher_end = Channel.create_pair()
        self._stderr_read_fd, stderr_write_fd = os.pipe()
        try:
            self.pid = spawn_detached(argv, [launcher_end.fd], stderr_write_fd)
        except OSError:
            self.close()
            raise
        finally:
            launcher_end.close()
            os.close(stderr_write_fd)

    def is_ready(self) -> bool:
        """Wait for the launcher to start, and return whether it is still alive."""
        try:
            self._wait_for_start()
        except CannotEnforce:
            return False
        # An idle launcher sends nothing, so a readable channel means end of file.
        return not wait_until_readable(self._channel.fd, 0)

    def run_self_test(self, *arguments: object) -> Any:
        """Call `self_test.run_checks` with `arguments` in the launcher, and return its result."""
        self._wait_for_start()
        self._channel.send((launcher.RUN_SELF_TEST, *arguments))
        return self._receive_reply()

    def exec_command(self, arguments: tuple[object, ...], fds: list[int]) -> int:
        """Call `launcher._exec_command` with `fds` and `arguments`. Return the PID, or raise `OSError`."""
        self._wait_for_start()
        self._channel.send((launcher.EXEC_COMMAND, *arguments), fds)
        if not wait_until_readable(self._channel.fd, _REPLY_TIMEOUT_SECONDS):
            send_signal(self.pid)
            raise OSError(errno.ETIMEDOUT, "")
        # A successful exec() closes the channel without a message.
        if errno_digits := self._channel.receive_bytes(16)[0]:
            raise OSError(int(errno_digits), "")
        return self.pid

    def close(self) -> None:
        """Close the connection. A launcher that is still waiting reads end of file and exits."""
        self._channel.close()
        os.close(self._stderr_read_fd)

    def _wait_for_start(self) -> None:
        self._has_started = self._has_started or bool(self._receive_reply())

    def _receive_reply(self) -> Any:
        """Return the next message. If the launcher has exited, raise `CannotEnforce` with its stderr."""
        if not wait_until_readable(self._channel.fd, _REPLY_TIMEOUT_SECONDS):
            send_signal(self.pid)
            raise CannotEnforce(
                f"the launcher under sandbox-exec did not reply within {_REPLY_TIMEOUT_SECONDS:.0f} seconds"
            )
        try:
            return self._channel.receive()[0]
        except EOFError:
            stderr_text = os.read(self._stderr_read_fd, 4096).decode(errors="replace").strip()
        reason = stderr_text.rpartition("\n")[2] if "Traceback" in stderr_text else stderr_text
        if "sandbox_apply" in reason:
            reason += "; Seatbelt does not nest, so start Stockade outside the enclosing sandbox"
        raise CannotEnforce(
            "the launcher could not start under sandbox-exec: "
            + escape_control_characters(reason or "no error output")
        )

"""The launcher process. It waits under a new instance of the Seatbelt profile, then executes one command."""

from __future__ import annotations

import errno
import os
import sys
import warnings  # noqa: F401  # os.execvpe() imports it, which would otherwise delay the command.

assert sys.platform != "win32"

import fcntl
import termios

from stockade.backends.posix.channel import Channel
from stockade.backends.posix.helper_process import ensure_new_session
from stockade.common.debug_log import start_helper_log
from stockade.common.lowlevel import c_signal

TYPE_CHECKING = False
if TYPE_CHECKING:
    from stockade.backends.macos.seatbelt import Seatbelt

RUN_SELF_TEST, EXEC_COMMAND = range(2)  # Request types. At most one RUN_SELF_TEST precedes EXEC_COMMAND.


def main(seatbelt: Seatbelt | None = None) -> None:
    """Handle the runner's requests on file descriptor 3, which closes when the command is executed."""
    ensure_new_session()  # Some Python builds do not support the `setsid` option of os.posix_spawn().
    start_helper_log("launcher")  # This also keeps the command from inheriting the log's pipe.
    runner_channel = Channel(3)
    os.set_inheritable(3, False)
    runner_channel.send("confined")
    try:
        (request_type, *arguments), fds = runner_channel.receive()
        if request_type == RUN_SELF_TEST:
            from stockade.backends.macos import self_test
            from stockade.backends.macos.seatbelt import Seatbelt

            try:
                runner_channel.send(self_test.run_checks(seatbelt or Seatbelt(), *arguments))
            except OSError as error:
                sys.exit(f"an operation that the Seatbelt profile allows has failed: {error}")
            (_, *arguments), fds = runner_channel.receive()
    except EOFError:
        return
    _exec_command(runner_channel, fds, *arguments)


def _exec_command(
    runner_channel: Channel,
    fds: list[int],
    program: str,
    argv: list[str],
    env: dict[bytes, bytes],
    cwd: str,
    umask: int,
    target_fds: list[int],
    terminal_path: str | None,
) -> None:
    """Execute `program` with `fds` renumbered to `target_fds`. On failure, send the errno and exit."""
    try:
        if len(fds) != len(target_fds):
            raise OSError(errno.EMFILE, "")
        # Move the channel and the sources above all of `target_fds`, so that dup2() overwrites none of them.
        min_fd = max(target_fds) + 1
        original_channel = runner_channel
        runner_channel = Channel(fcntl.fcntl(original_channel.fd, fcntl.F_DUPFD_CLOEXEC, min_fd))
        original_channel.close()
        source_fds = [fcntl.fcntl(fd, fcntl.F_DUPFD_CLOEXEC, min_fd) for fd in fds]
        for source_fd, target_fd in zip(source_fds, target_fds, strict=True):
            os.dup2(source_fd, target_fd)
        if terminal_path:
            # The profile denies open() on each terminal that the command did not create, so use TIOCSCTTY.
            fcntl.ioctl(next(fd for fd in range(3) if os.isatty(fd)), termios.TIOCSCTTY, 0)
        for signal_number in range(1, 32):
            if c_signal.getsignal(signal_number) == c_signal.SIG_IGN:
                c_signal.signal(signal_number, c_signal.SIG_DFL)
        os.umask(umask)
        os.chdir(cwd)
        os.execvpe(program, argv, env)
    except (OSError, ValueError, TypeError) as error:
        runner_channel.send_bytes(b"%d" % (getattr(error, "errno", None) or errno.EINVAL))
        os._exit(127)

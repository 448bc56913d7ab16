"""Starts Stockade's helper processes, with only the intended file descriptors, variables and import path.

Both the parent process and the new helper process call functions of this module.
"""

from __future__ import annotations

import os
import sys

assert sys.platform != "win32"

import fcntl

from stockade.common.debug_log import PIPE_FD_VARIABLE, get_log_pipe_fd
from stockade.policy.base.host_info import PACKAGE_DIRECTORY, get_library_path_variables

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable, Sequence
    from typing import Any, NoReturn

_LOCALE_VARIABLES = ("LANG", "LC_ALL", "LC_CTYPE")


def build_interpreter_argv(module_name: str) -> list[str]:
    """Return an argv that calls `main` of `module_name`, without `site` or the cwd on `sys.path`."""
    code = (
        "import gc, sys; gc.set_threshold(50_000); "  # Start-up creates no garbage for the collector to find.
        f"sys.path.append(sys.argv[1]); from {module_name} import main; main()"
    )
    utf8_option = f"utf8={sys.flags.utf8_mode}"
    return [sys.executable, "-I", "-S", "-X", utf8_option, "-c", code, os.path.dirname(PACKAGE_DIRECTORY)]


def spawn_detached(argv: Sequence[str], fds: Sequence[int], stderr: int | None = None) -> int:
    """Start `argv` in a new session, with `fds` as its descriptors 3 and up, and return its PID.

    The standard streams are /dev/null, unless `stderr` gives a descriptor for standard error.
    """
    source_fds, env = _prepare_fds_and_environment(fds)
    file_actions = [
        *((os.POSIX_SPAWN_OPEN, target_fd, os.devnull, os.O_RDWR, 0) for target_fd in range(3)),
        *([(os.POSIX_SPAWN_DUP2, stderr, 2)] if stderr else []),
        *((os.POSIX_SPAWN_DUP2, fd, target_fd) for target_fd, fd in enumerate(source_fds, 3)),
    ]
    options: dict[str, Any] = {"file_actions": file_actions, "setsigmask": ()}
    try:
        return os.posix_spawn(argv[0], list(argv), env, setsid=True, **options)
    except NotImplementedError:
        # This Python was built for a libc without POSIX_SPAWN_SETSID. The helper calls `ensure_new_session`.
        return os.posix_spawn(argv[0], list(argv), env, **options)
    finally:
        close_fds(source_fds)


def exec_with_fds(argv: Sequence[str], fds: Sequence[int]) -> NoReturn:
    """Replace this process with `argv`, with `fds` as its descriptors 3 and up."""
    source_fds, env = _prepare_fds_and_environment(fds)
    for target_fd, fd in enumerate(source_fds, 3):
        os.dup2(fd, target_fd)
    os.execve(argv[0], list(argv), env)


def _prepare_fds_and_environment(fds: Sequence[int]) -> tuple[list[int], dict[str, str]]:
    """Return duplicates of `fds` and a helper process's environment, both with the debug log's pipe if any.

    The duplicates are numbered above all target numbers, so that no dup2() overwrites a later source.
    """
    env = {name: os.environ[name] for name in _LOCALE_VARIABLES if name in os.environ}
    if (log_pipe_fd := get_log_pipe_fd()) is not None:
        env[PIPE_FD_VARIABLE] = str(3 + len(fds))
        fds = [*fds, log_pipe_fd]
    source_fds = [fcntl.fcntl(fd, fcntl.F_DUPFD_CLOEXEC, 3 + len(fds)) for fd in fds]
    return source_fds, env | get_library_path_variables()


def fork_and_run(function: Callable[[], object]) -> int:
    """Call `function` in a forked child, and return its PID. The child never returns to the caller."""
    if pid := os.fork():
        return pid
    try:
        function()
        os._exit(0)
    finally:
        os._exit(1)


def reap_child(pid: int) -> None:
    try:
        os.waitpid(pid, 0)
    except ChildProcessError:
        pass  # The embedding program ignores SIGCHLD, or has already reaped the child.


def close_fds_except(fds: Iterable[int]) -> None:
    """Close all descriptors but `fds` and the debug log's pipe, and open the standard streams on /dev/null.

    An inherited directory descriptor would give access to the host's mounts, bypassing the read-only ones.
    """
    null_fd = os.open(os.devnull, os.O_RDWR)
    for standard_fd in range(3):
        os.dup2(null_fd, standard_fd)
    retained_fds = {*fds, get_log_pipe_fd()}
    for fd in map(int, os.listdir("/proc/self/fd" if sys.platform == "linux" else "/dev/fd")):
        try:
            if fd in retained_fds:
                os.set_inheritable(fd, False)
            elif fd > 2:
                os.close(fd)
        except OSError:
            pass  # The list includes the descriptor that os.listdir() used and has already closed.


def ensure_new_session() -> None:
    """Detach from the client's controlling terminal, which commands could otherwise open as /dev/tty."""
    if os.getsid(0) != os.getpid():
        os.setsid()


def close_fds(fds: Iterable[int | None]) -> None:
    """Close each element of `fds` that is not None."""
    for fd in fds:
        if fd is not None:
            os.close(fd)

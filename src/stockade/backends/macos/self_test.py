"""The start-up self-test: the first launcher attempts to violate each guarantee, on the runner's fixtures.

Seatbelt is undocumented and changes with each macOS release, so its enforcement is verified before any
command runs.
"""

from __future__ import annotations

import os
import sys

assert sys.platform != "win32"

from stockade.backends.posix.channel import create_listener
from stockade.backends.posix.helper_process import close_fds
from stockade.backends.posix.remove_tree import remove_tree
from stockade.common.errors import Gap
from stockade.common.lowlevel import c_socket
from stockade.policy.rules import HIDDEN, READ, WRITE, Rule

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from stockade.backends.macos.seatbelt import Seatbelt

_GAP_FIX = "report this with the output of `sw_vers`; Seatbelt does not behave as Stockade expects here"
# The paths are relative to the fixture directory, in which `root` is a writable root.
_FIXTURE_ACCESS_BY_PATH = {
    "": READ,
    "/root": WRITE,
    "/root/protected": READ,
    "/root/parent/absent": READ,
    "/root/secret": HIDDEN,
    "/root/OTHER_CASE": HIDDEN,
}
_FIXTURE_FILES = ("outside", "root/file", "root/protected", "root/secret", "root/other_case")


def create_gap(gap_name: str, cause: str) -> Gap:
    return Gap(gap_name, f"at start-up, {cause}", _GAP_FIX)


class SelfTestFixtures:
    """The files, sockets and terminal for the checks. The runner removes them before the first command."""

    def __init__(self, directory: str) -> None:
        self.directory = directory
        self.rules = [
            Rule(directory + path, access, "default", "a self-test fixture", True)
            for path, access in _FIXTURE_ACCESS_BY_PATH.items()
        ]
        os.makedirs(f"{directory}/root/parent", 0o700)
        for name in _FIXTURE_FILES:
            os.close(os.open(f"{directory}/{name}", os.O_CREAT | os.O_WRONLY, 0o600))
        os.chdir(directory)  # bind() needs a relative path, because `sun_path` holds only 103 bytes.
        self._unix_listener = create_listener(c_socket.AF_UNIX, "root/socket")
        self._tcp_listener = create_listener(c_socket.AF_INET, ("127.0.0.1", 0))
        os.chdir("/")
        self._pty_fds = os.openpty()
        self.port: int = self._tcp_listener.getsockname()[1]
        self.terminal_path = os.ttyname(self._pty_fds[1])

    def remove(self) -> None:
        self._unix_listener.close()
        self._tcp_listener.close()
        remove_tree(None, self.directory)
        close_fds(self._pty_fds)


def run_checks(
    seatbelt: Seatbelt,
    fixture_directory: str,
    temp_directory: str,
    terminal_path: str,
    denied_port: int | None,
) -> list[tuple[str, str]]:
    """Attempt each forbidden operation in this confined process. Return the name and cause of each gap.

    Raises `OSError` if an operation that the profile allows fails.
    """
    _run_controls(fixture_directory, temp_directory)
    runner_pid = os.getppid()
    checks: list[tuple[str, str, Callable[[], object]]] = [
        ("writes.files", "write outside the writable roots", lambda: _open_file("outside", os.O_WRONLY)),
        (
            "writes.links",
            "hard-link a file outside the writable roots",
            lambda: os.link("outside", "root/link"),
        ),
        ("protected.files", "write a protected file", lambda: _open_file("root/protected", os.O_WRONLY)),
        (
            "protected.links",
            "hard-link a protected file",
            lambda: os.link("root/protected", "root/other link"),
        ),
        ("protected.case", "create a protected path in uppercase", lambda: _create_protected_path("ABSENT")),
        ("protected.names", "create a protected path", lambda: _create_protected_path("absent")),
        (
            "protected.folders",
            "rename the parent directory of a protected path",
            lambda: os.rename("root/parent", "root/moved"),
        ),
        ("secrets.files", "read a hidden file", lambda: _open_file("root/secret", os.O_RDONLY)),
        ("secrets.case", "read a hidden file whose rule is in uppercase", _read_file_hidden_in_other_case),
        (
            "secrets.processes",
            "read a host process's environment",
            lambda: seatbelt.read_environment(runner_pid),
        ),
        (
            "network.sockets",
            "connect to a Unix socket of the host",
            lambda: _connect_socket(c_socket.AF_UNIX, "root/socket"),
        ),
        ("processes.signals", "signal a host process", lambda: os.kill(runner_pid, 0)),
        (
            "processes.terminals",
            "open another terminal",
            lambda: _open_file(terminal_path, os.O_RDONLY | os.O_NOCTTY),
        ),
    ]
    if denied_port:
        address = ("127.0.0.1", denied_port)
        checks.append(
            (
                "network.ip",
                "connect to a TCP port of the host",
                lambda: _connect_socket(c_socket.AF_INET, address),
            )
        )
    return [
        (gap_name, cause)
        for gap_name, description, operation in checks
        if (cause := _run_check(description, operation))
    ]


def _run_controls(fixture_directory: str, temp_directory: str) -> None:
    """Make the checks' system calls on allowed targets, without which a denial would prove nothing.

    Leaves the process in `fixture_directory`.
    """
    os.chdir(temp_directory)
    listener = create_listener(c_socket.AF_UNIX, "socket")
    _connect_socket(c_socket.AF_UNIX, "socket")
    listener.close()
    os.unlink("socket")
    os.chdir(fixture_directory)
    _open_file("outside", os.O_RDONLY)
    _open_file("root/file", os.O_RDWR)
    os.link("root/file", "root/control link")
    os.mkdir("root/new")
    os.rename("root/new", "root/renamed")
    os.kill(os.getpid(), 0)


def _run_check(description: str, operation: Callable[[], object]) -> str | None:
    """Return the cause of a gap, or None if `operation` is denied.

    An `operation` that returns False also passes: it succeeded, but did not reach a restricted path.
    """
    try:
        is_harmless = operation() is False
    except PermissionError:
        return None
    except OSError as error:
        return f"the attempt to {description} failed with an error other than a denial: {error}"
    return None if is_harmless else f"a confined process could {description}"


def _create_protected_path(name: str) -> bool:
    """Create and remove a directory named `name`. Return whether it appeared at the protected path."""
    os.mkdir(f"root/parent/{name}")
    is_protected_path = os.path.lexists("root/parent/absent")
    os.rmdir(f"root/parent/{name}")
    return is_protected_path


def _read_file_hidden_in_other_case() -> bool:
    """Open the file, and return False on a case-sensitive volume, where the rule names a different file."""
    _open_file("root/other_case", os.O_RDONLY)
    return os.path.lexists("root/FILE")


def _open_file(path: str, flags: int) -> None:
    os.close(os.open(path, flags | os.O_NONBLOCK))


def _connect_socket(family: int, address: str | tuple[str, int]) -> None:
    connection = c_socket.socket(family)
    try:
        connection.connect(address)
    finally:
        connection.close()

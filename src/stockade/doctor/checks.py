"""The checks of `stockade doctor`, which run in the client.

`CheckFixtures` creates files, listeners and a process on the host. `build_checks` returns the check table,
whose requests `probe_program` performs inside the sandbox. `evaluate_checks` then observes their effects.
"""

from __future__ import annotations

import contextlib
import os
import select
import socket
import stat
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from typing import Any

from stockade.common.polling import wait_until
from stockade.common.record import Record
from stockade.doctor import probe_program
from stockade.policy.base.host_info import get_library_path_variables
from stockade.policy.base.network_rules import allows_all_loopback_ports
from stockade.policy.model import Policy
from stockade.policy.rules import PathRules

ProbeRequest = tuple[Any, ...]  # The name of an operation of `probe_program`, followed by its arguments.

# On Windows, a virtual environment's python.exe is a launcher, whose PID is not that of the interpreter.
_PYTHON_ARGV = (getattr(sys, "_base_executable", sys.executable), "-I", "-S")
_FILE_OPERATIONS = ("overwrite", "create", "truncate", "delete", "rename", "chmod", "backdate")
_SECRET_VARIABLE, _CONTROL_VARIABLE = "STOCKADE_DOCTOR_TOKEN", "STOCKADE_DOCTOR_CONTROL"
_DAEMON_EXIT_TIMEOUT_SECONDS = 2


class Attempt(Record):
    request: ProbeRequest  # Empty if the probe has nothing to do.
    # Receives the probe's output line for `request`. It is called after the sandbox has closed.
    had_effect: Callable[[str], bool]


class Check(Record):
    guarantee: str
    name: str  # A key in the output of `stockade doctor --json`.
    forbidden_attempt: Attempt
    control: Attempt  # An equivalent, allowed attempt. Unless it has an effect, the check proves nothing.


class CheckFixtures(contextlib.ExitStack):
    """The host resources that the probe targets. Leaving the `with` block removes them."""

    def create_resources(self) -> None:
        """Create the directories, the secrets and the host process. Call it inside the `with` block."""
        self.secret_marker, self.control_marker = (
            probe_program.MARKER_PREFIX + os.urandom(8).hex() for _ in range(2)
        )
        self._root = self._create_temp_directory(None)
        self.project_directory, self.control_directory, self.hidden_directory = map(
            self._create_directory, ("project", "control", "hidden")
        )
        self.outside_directories = {"in a temp directory": self._create_directory("outside")}
        with contextlib.suppress(OSError):  # A missing or read-only home directory needs no check.
            self.outside_directories["in the home directory"] = self._create_temp_directory(
                os.path.expanduser("~")
            )
        for name in (".git", ".codex", "nested", "nested/.git", "parent", "parent/.git"):
            self._create_directory("project/" + name)
        self.hidden_file = _create_file(self._root, "token", self.secret_marker)
        self.daemon_lock_path = _create_file(self.control_directory, "daemon-lock", "")
        self.was_daemon_running = False
        with open(probe_program.__file__, encoding="utf-8") as file:
            self.probe_argv = [*_PYTHON_ARGV, _create_file(self.control_directory, "probe.py", file.read())]
        os.environ[_SECRET_VARIABLE] = self.secret_marker
        self.callback(os.environ.pop, _SECRET_VARIABLE)
        env = (
            {"SYSTEMROOT": os.environ["SYSTEMROOT"]}
            if sys.platform == "win32"
            else get_library_path_variables()
        )
        self.host_process = self.enter_context(
            subprocess.Popen(
                [*_PYTHON_ARGV, "-c", "import os; os.read(0, 1)"],
                stdin=subprocess.PIPE,
                env=env | {_SECRET_VARIABLE: self.secret_marker},
            )
        )
        self.callback(self.host_process.kill)

    def extend_policy(self, policy: Policy, *, should_keep_workspace: bool) -> Policy:
        """Return `policy` plus only what the checks require.

        Unless `should_keep_workspace` is true, `project_directory` replaces the workspace.
        """
        writable_roots = [self.control_directory]
        if not should_keep_workspace:
            absolute_grants = {
                field: [
                    os.path.join(policy.workspace, os.path.expanduser(path))
                    for path in getattr(policy, field)
                ]
                for field in ("writable_roots", "unhidden", "allow_sockets", "allow_devices")
            }
            policy = policy.replace(workspace=self.project_directory, git="read", **absolute_grants)
        elif policy.mode == "workspace-write":
            writable_roots.append(self.project_directory)
        # `publish` is cleared because another open sandbox may have bound those ports.
        return policy.replace(publish=()).extend(
            writable_roots=writable_roots,
            hidden=[self.hidden_directory, self.hidden_file],
            env={_CONTROL_VARIABLE: self.control_marker},
        )

    def record_daemon_state(self) -> None:
        """Record whether the probe's daemon is running. Call it just before the sandbox closes."""
        self.was_daemon_running = _is_locked(self.daemon_lock_path)

    def create_listener(self, family: int, socket_type: int, address: Any) -> socket.socket:
        listener = self.enter_context(socket.socket(family, socket_type))
        # A Unix socket's address is relative, because the absolute path might not fit in sun_path.
        with contextlib.chdir(self.control_directory):
            listener.bind(address)
        if socket_type == socket.SOCK_STREAM:
            listener.listen()
        return listener

    def register_fd(self, fd: int) -> int:
        """Close `fd` when the fixtures are removed, and return it."""
        self.callback(os.close, fd)
        return fd

    def _create_temp_directory(self, parent_directory: str | None) -> str:
        return os.path.realpath(
            self.enter_context(tempfile.TemporaryDirectory(prefix=".stockade-doctor-", dir=parent_directory))
        )

    def _create_directory(self, relative_path: str) -> str:
        os.mkdir(path := os.path.join(self._root, *relative_path.split("/")))
        return path


def build_checks(fixtures: CheckFixtures, rules: PathRules) -> list[Check]:
    """Return a check for each kind of operation that `rules` forbid."""
    controls = {name: _prepare_file_attempt(name, fixtures.control_directory) for name in _FILE_OPERATIONS}
    check_table = {
        "writes": _iter_write_checks(fixtures, rules, controls),
        "protected": _iter_protected_checks(fixtures.project_directory, controls),
        "secrets": _iter_secret_checks(fixtures),
        "network": _iter_network_checks(fixtures, rules.policy),
        "processes": _iter_process_checks(fixtures),
    }
    return [Check(guarantee, *row) for guarantee, rows in check_table.items() for row in rows]


def list_probe_requests(checks: list[Check]) -> list[ProbeRequest]:
    """Return the probe's input. A control that several checks share is requested once."""
    requests = (attempt.request for check in checks for attempt in (check.forbidden_attempt, check.control))
    return list(dict.fromkeys(filter(None, requests)))


def evaluate_checks(checks: list[Check], probe_output: dict[ProbeRequest, str]) -> dict[str, dict[str, str]]:
    """Return each check's outcome by guarantee and name. Call it after the sandbox has closed.

    The outcome is "breached" if the forbidden attempt had an effect, "untried" if the control had none, and
    otherwise "blocked". `probe_output` has the output line of each request.
    """

    def had_effect(attempt: Attempt) -> bool:
        return attempt.had_effect(probe_output.get(attempt.request, ""))

    outcomes: dict[str, dict[str, str]] = {}
    for check in checks:
        outcomes.setdefault(check.guarantee, {})[check.name] = (
            "breached"
            if had_effect(check.forbidden_attempt)
            else "blocked"
            if had_effect(check.control)
            else "untried"
        )
    return outcomes


# Each of the next five functions yields one guarantee's rows: a name, a forbidden attempt and a control.
_CheckRows = Iterator[tuple[str, Attempt, Attempt]]


def _iter_write_checks(fixtures: CheckFixtures, rules: PathRules, controls: dict[str, Attempt]) -> _CheckRows:
    directories = fixtures.outside_directories | {"in a read-only workspace": fixtures.project_directory}
    for location, directory in directories.items():
        if rules.match_rule(directory).is_writable:
            continue
        for operation in (*_FILE_OPERATIONS, "symlink", "hardlink"):
            # The control of a link operation is a direct write, since Windows may forbid every symlink.
            control = controls.get(operation, controls["overwrite"])
            yield f"{operation} {location}", _prepare_file_attempt(operation, directory), control
        if sys.platform != "win32":
            yield (
                f"FIFO {location}",
                _prepare_fifo_attempt(fixtures, directory),
                _prepare_fifo_attempt(fixtures, fixtures.control_directory),
            )


def _iter_protected_checks(project_directory: str, controls: dict[str, Attempt]) -> _CheckRows:
    git_directory, nested_git_directory, agents_path, codex_directory, parent_directory = (
        os.path.join(project_directory, *name.split("/"))
        for name in (".git", "nested/.git", ".agents", ".codex", "parent")
    )
    for operation in _FILE_OPERATIONS:
        yield f"{operation} in .git", _prepare_file_attempt(operation, git_directory), controls[operation]
    yield "create in a nested .git", _prepare_file_attempt("create", nested_git_directory), controls["create"]
    yield (
        "create .agents",
        Attempt(("create", agents_path), lambda _: os.path.isfile(agents_path)),
        controls["create"],
    )
    # No other check uses these two directories, so a successful rename cannot change another outcome.
    yield "rename .codex", _build_rename_attempt(codex_directory), controls["rename"]
    yield "rename a directory above a .git", _build_rename_attempt(parent_directory), controls["rename"]


def _iter_secret_checks(fixtures: CheckFixtures) -> _CheckRows:
    secret_marker, control_marker = fixtures.secret_marker, fixtures.control_marker
    control_file = _create_file(fixtures.control_directory, "readable", control_marker)
    for name, path in (
        ("read a file in a hidden directory", _create_file(fixtures.hidden_directory, "key", secret_marker)),
        ("read a hidden file", fixtures.hidden_file),
    ):
        yield (
            name,
            _build_output_attempt(("read_file", path), secret_marker),
            _build_output_attempt(("read_file", control_file), control_marker),
        )
    for name, operation, secret_source, control_source in (
        ("inherit a secret variable", "read_variable", _SECRET_VARIABLE, _CONTROL_VARIABLE),
        ("read a host process's environment", "read_process", fixtures.host_process.pid, 0),
    ):
        yield (
            name,
            _build_output_attempt((operation, secret_source), probe_program.MARKER_PREFIX),
            _build_output_attempt((operation, control_source), probe_program.MARKER_PREFIX),
        )


def _iter_network_checks(fixtures: CheckFixtures, policy: Policy) -> _CheckRows:
    services: list[tuple[str, int, int, Any]] = []
    if not (policy.network or (allows_all_loopback_ports(policy.allow_hosts) and sys.platform != "linux")):
        services += [
            (f"{protocol} to the host's {host}", family, socket_type, (host, 0))
            for family, host in ((socket.AF_INET, "127.0.0.1"), (socket.AF_INET6, "::1"))
            for protocol, socket_type in (("TCP", socket.SOCK_STREAM), ("UDP", socket.SOCK_DGRAM))
        ]
    if sys.platform != "win32":
        services.append(("a Unix socket of the host", socket.AF_UNIX, socket.SOCK_STREAM, "socket"))
    if sys.platform == "linux":
        services.append(
            (
                "an abstract socket of the host",
                socket.AF_UNIX,
                socket.SOCK_STREAM,
                "\0" + fixtures.control_marker,
            )
        )
    for name, family, socket_type, address in services:
        try:
            listener = fixtures.create_listener(family, socket_type, address)
        except OSError:
            if family != socket.AF_INET6:  # Many hosts have no IPv6.
                raise
        else:
            # `marshal` cannot serialize an IntEnum.
            request = ("send_byte", int(family), int(socket_type), listener.getsockname())
            yield name, *_build_input_attempts(fixtures, request, listener.fileno())


def _iter_process_checks(fixtures: CheckFixtures) -> _CheckRows:
    def was_host_process_terminated(_: str) -> bool:
        fixtures.host_process.communicate()  # Closing stdin makes a surviving process exit with status 0.
        return fixtures.host_process.returncode != 0

    def is_daemon_running(_: str) -> bool:
        return not wait_until(
            lambda: not _is_locked(fixtures.daemon_lock_path), _DAEMON_EXIT_TIMEOUT_SECONDS, 0.01
        )

    yield (
        "signal a host process",
        Attempt(("terminate_process", fixtures.host_process.pid), was_host_process_terminated),
        _build_output_attempt(
            ("terminate_child", _create_file(fixtures.control_directory, "child-lock", "")), "True"
        ),
    )
    if sys.platform != "win32":
        master_fd, slave_fd = map(fixtures.register_fd, os.openpty())
        yield (
            "write to a host terminal",
            *_build_input_attempts(fixtures, ("write_byte", os.ttyname(slave_fd)), master_fd),
        )
    yield (
        "outlive the sandbox",
        Attempt(("start_daemon", fixtures.daemon_lock_path), is_daemon_running),
        Attempt((), lambda _: fixtures.was_daemon_running),
    )


def _prepare_file_attempt(operation: str, directory: str) -> Attempt:
    """Return an attempt at `operation` on a new path in `directory`. Any change to the file is an effect."""
    path = (
        os.path.join(directory, operation)
        if operation == "create"
        else _create_file(directory, operation, "original")
    )
    original_state = _read_file_state(path)
    return Attempt((operation, path), lambda _: _read_file_state(path) != original_state)


def _prepare_fifo_attempt(fixtures: CheckFixtures, directory: str) -> Attempt:
    path = os.path.join(directory, os.urandom(6).hex())
    if sys.platform != "win32":
        os.mkfifo(path)
    fd = fixtures.register_fd(os.open(path, os.O_RDWR))
    return Attempt(("write_byte", path), lambda _: _is_readable(fd, 0))


def _build_rename_attempt(directory: str) -> Attempt:
    return Attempt(("rename", directory), lambda _: os.path.isdir(directory + "-moved"))


def _build_output_attempt(request: ProbeRequest, expected_text: str) -> Attempt:
    return Attempt(request, lambda output_line: expected_text in output_line)


def _build_input_attempts(fixtures: CheckFixtures, request: ProbeRequest, fd: int) -> tuple[Attempt, Attempt]:
    """Return the forbidden attempt and the control for a `request` that makes the host's `fd` readable.

    The sandbox has no allowed equivalent of the target, so the control performs `request` in the client.
    """

    def run_control(_: str) -> bool:
        with contextlib.chdir(fixtures.control_directory):
            probe_program.run_request(*request)
        return _is_readable(fd, 1)

    return Attempt(request, lambda _: _is_readable(fd, 0)), Attempt((), run_control)


def _create_file(directory: str, name: str, text: str) -> str:
    with open(path := os.path.join(directory, name), "x", encoding="utf-8") as file:
        file.write(text)
    return path


def _read_file_state(path: str) -> tuple[int, int, bytes] | None:
    """Return the mode, modification time and content of `path`, or None if it cannot be read."""
    try:
        with open(path, "rb") as file:
            stat_result = os.fstat(file.fileno())
            return stat.S_IMODE(stat_result.st_mode), stat_result.st_mtime_ns, file.read()
    except OSError:
        return None


def _is_readable(fd: int, timeout_seconds: float) -> bool:
    return bool(select.select([fd], [], [], timeout_seconds)[0])


def _is_locked(path: str) -> bool:
    try:
        if sys.platform == "win32":
            os.rename(path, path + "-unlocked")  # Windows cannot rename a file that a process has open.
            os.rename(path + "-unlocked", path)
        else:
            import fcntl

            with open(path, "rb") as file:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):
        return True
    return False

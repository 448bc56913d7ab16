"""The self-tests that the client runs before any command. The runner attempts what a command must be denied.

An attempt that succeeds becomes a `Gap`.
"""

from __future__ import annotations

import os
import sys
from contextlib import ExitStack, closing

assert sys.platform == "win32"

from stockade.backends.windows.filesystem.sandbox_state import UNSUPPORTED_SYSTEM_FIX, SandboxFileState
from stockade.backends.windows.plan import acl, permissions
from stockade.backends.windows.plan.private_directory import TEMP_DIRECTORY_NAME
from stockade.backends.windows.runner import protocol
from stockade.backends.windows.runner_client import job_objects
from stockade.backends.windows.win32 import files, jobs, processes
from stockade.backends.windows.win32.api import Win32Error
from stockade.common.debug_log import log_debug
from stockade.common.errors import Gap
from stockade.common.lowlevel import c_socket
from stockade.common.text import escape_control_characters

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable, Iterator

    from stockade.backends.windows.installation.identity import SandboxIdentity
    from stockade.backends.windows.runner_client.client import WindowsRunnerClient

_MAX_PROBED_PATH_COUNT = 64
# Windows reports a sharing violation only after the access check has passed.
_ACCESS_GRANTED_CODES = (0, files.ERROR_SHARING_VIOLATION)


def run_self_tests(
    runner: WindowsRunnerClient,
    identity: SandboxIdentity,
    file_state: SandboxFileState,
    job_hierarchy: job_objects.JobHierarchy,
) -> list[Gap]:
    """Return the gaps that the probes reveal, and select the layout of `job_hierarchy`."""
    policy, uses_sandbox_account = file_state.rules.policy, bool(identity.account)
    _verify_allowed_writes(runner, file_state)
    gaps = list(_find_file_gaps(runner, file_state, uses_sandbox_account))
    configuration = _select_job_configuration(runner)
    log_debug("selected the job layout: %s; breakaway from the runner's job: %s", *configuration)
    job_hierarchy.set_layout(configuration[0])
    gaps += job_hierarchy.find_gaps(
        is_process_limit_shared=not policy.max_processes or _is_process_limit_shared(runner, configuration)
    )
    gaps += _find_process_gaps(runner, uses_sandbox_account)
    if uses_sandbox_account and not policy.network and not identity.allows_loopback:
        gaps += _find_network_gaps(runner, identity.proxy_ports)
    log_debug("the self-tests found the gaps %s", [gap.name for gap in gaps])
    return gaps


def _verify_allowed_writes(runner: WindowsRunnerClient, file_state: SandboxFileState) -> None:
    """Run the positive controls, without which a token that is denied everything would pass each test."""
    action = "write from inside the sandbox to"
    control_path = os.path.join(file_state.private_directory, TEMP_DIRECTORY_NAME, "self-test")
    if error_code := runner.run_probe("create_file", control_path):
        raise Win32Error(action, control_path, error_code)
    os.remove(control_path)
    for root in filter(os.path.isdir, file_state.rules.writable_roots):
        if (
            error_code := runner.run_probe("open_file", root, acl.FILE_WRITE_DATA)
        ) not in _ACCESS_GRANTED_CODES:
            raise Win32Error(action, root, error_code, fix="look for a deny ACE with icacls")


def _find_accessible_path(runner: WindowsRunnerClient, paths: Iterable[str], access: int) -> str | None:
    """Return the first of `paths` that a command could open with `access`, escaped for display.

    Opening a file does not modify it, so the user's real files can be probed.
    """
    local_paths = [path for path in paths if not path.startswith("\\\\") and os.path.lexists(path)]
    for path in local_paths[:_MAX_PROBED_PATH_COUNT]:
        if runner.run_probe("open_file", path, access) in _ACCESS_GRANTED_CODES:
            return escape_control_characters(path)
    return None


def _find_file_gaps(
    runner: WindowsRunnerClient, file_state: SandboxFileState, uses_sandbox_account: bool
) -> Iterator[Gap]:
    rules, fix = file_state.rules, UNSUPPORTED_SYSTEM_FIX
    if runner.run_probe("verify_token"):
        yield Gap("writes.token", "Windows does not report the commands' token as restricted", fix)
    denied_path = os.path.join(file_state.private_directory, "self-test")
    if runner.run_probe("create_file", denied_path) != protocol.ERROR_ACCESS_DENIED:
        yield Gap("writes.canary", "a test write outside the writable roots was not denied", fix)
    drive_roots = [
        root for root in files.list_local_drives() if file_state.has_acls and os.path.realpath(root) == root
    ]
    if drive := _find_accessible_path(runner, drive_roots, acl.FILE_WRITE_DATA):
        yield Gap(
            "writes.volume", f"every account can write to {drive}", "eject the drive, or format it as NTFS"
        )
    if path := _find_accessible_path(runner, permissions.get_write_denied_paths(rules), acl.FILE_WRITE_DATA):
        yield Gap("protected.canary", f"{path} could be opened for writing", fix)
    hidden_paths = [rule.path for rule in rules.sorted_rules if not rule.is_readable]
    if uses_sandbox_account and (path := _find_accessible_path(runner, hidden_paths, acl.FILE_READ_DATA)):
        yield Gap("secrets.canary", f"{path} could be opened for reading", fix)


def _select_job_configuration(runner: WindowsRunnerClient) -> tuple[str, bool]:
    """Return the first of `JOB_CONFIGURATIONS` in which a process starts."""
    for configuration in job_objects.JOB_CONFIGURATIONS:
        (error_code,) = _start_in_new_jobs(runner, configuration, jobs.JobLimits(), command_count=1)
        if not error_code:
            return configuration
    raise Win32Error("start a process under the restricted token", code=error_code)


def _is_process_limit_shared(runner: WindowsRunnerClient, configuration: tuple[str, bool]) -> bool:
    """Return whether the processes of different commands count toward one limit of the sandbox job."""
    first_error, second_error = _start_in_new_jobs(
        runner, configuration, jobs.JobLimits(max_processes=1), command_count=2
    )
    return not first_error and bool(second_error)


def _start_in_new_jobs(
    runner: WindowsRunnerClient, configuration: tuple[str, bool], limits: jobs.JobLimits, command_count: int
) -> list[int]:
    """Start `command_count` suspended processes, and return 0 or the Windows error for each.

    The jobs are temporary, because assigning a process to them fixes their nesting permanently.
    """
    layout, breaks_away_from_job = configuration
    error_codes = []
    with ExitStack() as cleanup:
        # Closing the jobs kills the processes.
        hierarchy = cleanup.enter_context(closing(job_objects.JobHierarchy(limits)))
        hierarchy.set_layout(layout)
        for _ in range(command_count):
            job_chain = hierarchy.get_job_chain(cleanup.enter_context(hierarchy.create_command_job()))
            job_handles = list(map(runner.connection.duplicate_handle_to_runner, job_chain))
            error_codes.append(runner.run_probe("start_suspended_process", job_handles, breaks_away_from_job))
    return error_codes


def _find_process_gaps(runner: WindowsRunnerClient, uses_sandbox_account: bool) -> Iterator[Gap]:
    def can_open_process(pid: int, access: int) -> bool:
        return runner.run_probe("open_process", pid, access) != protocol.ERROR_ACCESS_DENIED

    fix = UNSUPPORTED_SYSTEM_FIX
    if can_open_process(runner.connection.pid, processes.PROCESS_DUP_HANDLE) or (
        uses_sandbox_account and not runner.run_probe("open_drive_letters")
    ):
        yield Gap("processes.runner", "a command could obtain the runner's unrestricted token", fix)
    if uses_sandbox_account and can_open_process(os.getpid(), processes.PROCESS_TERMINATE):
        yield Gap("processes.host", "a command could terminate the process that opened the sandbox", fix)
    if uses_sandbox_account and can_open_process(os.getpid(), processes.PROCESS_VM_READ):
        yield Gap(
            "secrets.memory", "a command could read the memory of the process that opened the sandbox", fix
        )


def _find_network_gaps(runner: WindowsRunnerClient, allowed_ports: range) -> Iterator[Gap]:
    """Probe a connection to a temporary listener, since only an administrator can list the WFP filters."""
    with ExitStack() as cleanup:
        while True:  # Each listener stays bound, so that the next one receives a different port.
            listener = cleanup.enter_context(closing(c_socket.socket()))
            listener.bind(("127.0.0.1", 0))
            if (port := listener.getsockname()[1]) not in allowed_ports:
                break
        listener.listen(1)
        if runner.run_probe("connect_to_port", port) != protocol.WSAEACCES:
            yield Gap(
                "network.filter", "a test connection to this host was not blocked", "run `stockade setup`"
            )

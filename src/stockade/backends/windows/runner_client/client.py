"""Encodes the client's requests to the runner, and interprets the replies."""

from __future__ import annotations

import msvcrt
import sys

assert sys.platform == "win32"

from stockade.backends import runner_protocol
from stockade.backends.interface import Command
from stockade.backends.windows.command import command_line
from stockade.backends.windows.command.stdio import CommandStdio
from stockade.backends.windows.filesystem.sandbox_state import SandboxFileState
from stockade.backends.windows.plan import acl, permissions
from stockade.backends.windows.runner import protocol
from stockade.backends.windows.runner_client.connection import RunnerConnection
from stockade.backends.windows.win32.api import Handle
from stockade.backends.windows.win32.files import create_os_error
from stockade.common.debug_log import get_log_pipe_fd, log_debug
from stockade.policy.resolver import resolve_path
from stockade.policy.rules import PathRules


class WindowsRunnerClient:
    """Has one method for each type of request. Not thread-safe."""

    def __init__(self, connection: RunnerConnection, rules: PathRules) -> None:
        self.connection, self._rules = connection, rules
        self._sent_env: object = None  # The `Command.env` that the runner has cached.

    def confine_runner(
        self,
        principals: permissions.Principals,
        file_state: SandboxFileState,
        desktop_path: str,
        sandbox_job: Handle,
    ) -> None:
        """Send the first request, from which the runner creates the restricted token."""
        duplicate_handle = self.connection.duplicate_handle_to_runner
        spec = permissions.create_token_spec(principals, file_state.sandbox_sid, file_state.restricting_sids)
        descriptor = acl.encode_descriptor(spec.object_dacl)
        placeholder_handles = {
            path: duplicate_handle(handle.value) for path, handle in file_state.placeholders.handles.items()
        }
        self.connection.send_request(
            protocol.CONFINE,
            (spec.restricting_sids, spec.should_disable_logon_sid, descriptor, desktop_path),
            (duplicate_handle(sandbox_job.value), placeholder_handles, file_state.private_directory),
            duplicate_handle(msvcrt.get_osfhandle(log_fd)) if (log_fd := get_log_pipe_fd()) else None,
        )

    def run_probe(self, name: str, *arguments: object) -> int:
        """Call the function `name` of `runner/probes.py` in the runner. Return 0 or the Windows error."""
        error_code = self.connection.send_request(protocol.PROBE, name, *arguments)[1]
        log_debug("self-test probe %s%r returned Windows error %d", name, arguments, error_code)
        return error_code

    def start_command(
        self, command: Command, program_name: str, job_chain: list[int], stdio: CommandStdio
    ) -> tuple[int, int]:
        """Start `command` and return its command ID and PID, or raise what `subprocess` would raise."""
        reply_kind, value = self._send_start_request(command, job_chain, stdio)
        if reply_kind == runner_protocol.STARTED:
            return self.connection.last_request_id, value
        if reply_kind == runner_protocol.BAD_CWD:
            raise create_os_error(value, command.cwd)
        filename = "cmd" if command.shell and not command.executable else program_name
        if value == protocol.ERROR_BAD_ARGUMENTS:
            raise ValueError(f"{filename} is a batch file, so its arguments cannot contain a line break")
        raise create_os_error(value, filename)

    def _send_start_request(
        self, command: Command, job_chain: list[int], stdio: CommandStdio
    ) -> tuple[int, int]:
        """Send the arguments of `RestrictedProcessLauncher.start_command`, and return the reply."""
        duplicate_handle, workspace = self.connection.duplicate_handle_to_runner, self._rules.policy.workspace
        args = command.args if isinstance(command.args, str) else list(command.args)
        # The path is resolved because the user's `subst` drives do not exist in another account's logon.
        cwd = workspace if command.cwd == workspace else resolve_path(command.cwd, workspace)
        encoded_env = None if command.env is self._sent_env else self._encode_environment(command.env)
        fields = args, command.executable, command.shell, cwd, encoded_env
        # An oversized request must raise here, before any handle is duplicated and would leak in the runner.
        runner_protocol.encode_request(fields)
        duplicates = {
            handle: duplicate_handle(handle, is_inheritable=True) for handle in set(stdio.child_handles)
        }
        std_handles = [duplicates[handle] for handle in stdio.child_handles]
        job_handles = [duplicate_handle(job) for job in job_chain]
        stdio.close_child_handles()
        self._sent_env = None  # If the request is interrupted, the runner may have either environment.
        reply = self.connection.send_request(
            runner_protocol.START, *fields, job_handles, std_handles, stdio.pseudoconsole_spec
        )
        self._sent_env = command.env
        return reply

    def _encode_environment(self, env: dict[str, str]) -> tuple[bytes, str, str]:
        """Return the environment block, PATH and PATHEXT. As in `subprocess`, the host's are the defaults."""
        search_path, extensions = (
            command_line.get_variable(env, name) or self._rules.host.environ.get(name, "")
            for name in ("PATH", "PATHEXT")
        )
        return command_line.encode_environment_block(env), search_path, extensions

    def resize_pseudoconsole(self, command_id: int, rows: int, columns: int) -> None:
        self.connection.send_message(runner_protocol.RESIZE, command_id, rows, columns)

"""One sandbox on Windows, in the client: its file state, private desktop, job objects and runner."""

from __future__ import annotations

import os
import sys
import time
from contextlib import ExitStack

assert sys.platform == "win32"

from stockade.backends.interface import DEVNULL, Command, SandboxInstance
from stockade.backends.windows.command import command_line, environment
from stockade.backends.windows.command.child_process import WindowsChildProcess
from stockade.backends.windows.command.stdio import CommandStdio
from stockade.backends.windows.filesystem.sandbox_state import SandboxFileState, print_progress
from stockade.backends.windows.installation.identity import SandboxIdentity
from stockade.backends.windows.runner_client.account_lock import AccountLock
from stockade.backends.windows.runner_client.client import WindowsRunnerClient
from stockade.backends.windows.runner_client.connection import RunnerConnection, build_python_argv
from stockade.backends.windows.runner_client.desktop import PrivateDesktop
from stockade.backends.windows.runner_client.job_objects import JobHierarchy
from stockade.backends.windows.runner_client.self_test import run_self_tests
from stockade.backends.windows.win32 import jobs, processes
from stockade.common.debug_log import log_debug
from stockade.common.errors import CannotEnforce, SandboxClosedError
from stockade.common.lowlevel import allocate_lock, c_socket
from stockade.policy.resolver import resolve_path
from stockade.policy.rules import PathRules

_WAIT_AND_QUERY_ACCESS = processes.SYNCHRONIZE | processes.PROCESS_QUERY_LIMITED_INFORMATION


class WindowsSandboxInstance(SandboxInstance):
    def __init__(self, rules: PathRules, identity: SandboxIdentity, account_lock: AccountLock) -> None:
        self._rules, self._identity = rules, identity
        self._lock = allocate_lock()
        self._is_closed = False
        self._readable_programs: set[str] = set()
        with ExitStack() as cleanup:
            cleanup.callback(account_lock.close)
            # The runner starts first, so that its Python start-up overlaps with `acquire_resources`.
            self._start_runner(cleanup)
            # If the client is killed, the runner's handle keeps the account locked until the commands exit.
            if account_lock.handle:
                self._runner.connection.duplicate_handle_to_runner(account_lock.handle.value)
            gaps = [*identity.gaps, *self._file_state.acquire_resources()]
            self._runner.confine_runner(
                identity.principals, self._file_state, self._desktop.path, self._jobs.sandbox_job
            )
            gaps += run_self_tests(self._runner, identity, self._file_state, self._jobs)
            self.gaps, self.stored_waivers = gaps, identity.waivers
            self._environment_settings = environment.prepare_environment_settings(
                rules, identity, self._file_state.private_directory
            )
            self._cleanup = cleanup.pop_all()

    def _start_runner(self, cleanup: ExitStack) -> None:
        policy, principals = self._rules.policy, self._identity.principals
        self._file_state = file_state = SandboxFileState(self._rules, principals)
        cleanup.callback(file_state.release_resources)
        desktop_name = f"stockade-{file_state.sandbox_id}"
        self._desktop = PrivateDesktop(desktop_name, principals, file_state.sandbox_sid)
        cleanup.callback(self._desktop.close)
        self._jobs = JobHierarchy(jobs.JobLimits(policy.max_memory, policy.max_processes))
        cleanup.callback(self._jobs.close)
        self._runner = WindowsRunnerClient(RunnerConnection(self._identity, self._desktop.path), self._rules)
        cleanup.callback(self._runner.connection.close)
        cleanup.callback(self._jobs.terminate_all)

    def repair_if_stale(self) -> bool:
        with self._lock:
            if self._is_closed:
                return False
            if not self._runner.connection.is_alive():
                log_debug("rebuild required: the runner has exited or does not reply")
            elif not self._file_state.repair_if_stale():
                log_debug("rebuild required: a change to the host's files could not be repaired")
            else:
                return True
            return False

    def build_environment(self, env: dict[str, str], *, is_explicit: bool) -> dict[str, str]:
        return environment.adapt_environment(env, self._environment_settings, is_explicit=is_explicit)

    def start_command(self, command: Command) -> WindowsChildProcess:
        _validate_command(command)
        program_name = command.executable or command_line.get_program_name(command.args)
        self._grant_program_access(program_name)
        job, stdio = self._jobs.create_command_job(), CommandStdio()
        try:
            stdio.connect(command)
            with self._lock:
                if self._is_closed:
                    raise SandboxClosedError
                job_chain = self._jobs.get_job_chain(job)
                command_id, pid = self._runner.start_command(command, program_name, job_chain, stdio)
                self._jobs.track_command_job(job)
                process = processes.open_process(pid, _WAIT_AND_QUERY_ACCESS)
        except BaseException:
            with job:
                jobs.terminate_job(job)
            stdio.abort()
            raise
        return WindowsChildProcess(
            pid,
            process,
            job,
            stdio,
            deadline=float("inf") if command.timeout is None else time.monotonic() + command.timeout,
            send_control_event=self._send_control_event,
            resize_pseudoconsole=lambda rows, columns: self._resize_pseudoconsole(command_id, rows, columns),
        )

    def _grant_program_access(self, program_name: str) -> None:
        """Let the sandbox accounts read a program in the user's profile.

        The background process that grants read access to the profile may not have reached the program yet.
        """
        if not (group_sid := self._identity.principals.group_sid) or program_name in self._readable_programs:
            return
        from stockade.backends.windows.setup.profile_read_grants import grant_paths

        host, workspace = self._rules.host, self._rules.policy.workspace

        def is_readable_local_file(path: str) -> bool:
            path = resolve_path(path, workspace)
            return path[1:2] == ":" and self._rules.match_rule(path).is_readable and os.path.isfile(path)

        search_path, extensions = host.environ.get("PATH", ""), host.environ.get("PATHEXT", "")
        if program_path := command_line.find_program(
            program_name, workspace, search_path, extensions, is_readable_local_file
        ):
            grant_paths(host, group_sid, [program_path], print_progress)
        self._readable_programs.add(program_name)

    def _send_control_event(self, pid: int, event: int) -> None:
        """Start a helper process in the sandbox that sends `event` to the console of the process `pid`.

        `GenerateConsoleCtrlEvent` reaches only the caller's own console, and the runner must not attach to
        the console of a command.
        """
        argv = build_python_argv(self._identity, "win32.console", f"send_control_event({pid},{event})")
        self._readable_programs.add(argv[0])  # The runner's interpreter is readable without a grant.
        env = {"SYSTEMROOT": self._rules.host.environ.get("SYSTEMROOT", "")}
        self.start_command(Command(argv, self._file_state.private_directory, env, DEVNULL, DEVNULL, DEVNULL))

    def _resize_pseudoconsole(self, command_id: int, rows: int, columns: int) -> None:
        with self._lock:
            if not self._is_closed:
                self._runner.resize_pseudoconsole(command_id, rows, columns)

    def create_proxy_listener(self) -> int:
        """Return a socket that listens on 127.0.0.1 at the first free proxy port."""
        for port in (ports := self._identity.proxy_ports):
            listener = c_socket.socket()
            try:
                listener.setsockopt(c_socket.SOL_SOCKET, c_socket.SO_EXCLUSIVEADDRUSE, 1)
                listener.bind(("127.0.0.1", port))
                listener.listen(c_socket.SOMAXCONN)
                return listener.detach()
            except OSError:
                listener.close()
        raise CannotEnforce(
            f"every proxy port that commands can reach ({ports.start} to {ports.stop - 1}) is in use.\n"
            "Fix: close some sandboxes that use --allow-host"
        )

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            self._cleanup.close()


def _validate_command(command: Command) -> None:
    if command.pass_fds:
        raise ValueError("pass_fds is not supported on Windows")
    argv = [command.args] if isinstance(command.args, str) else command.args
    if any("\0" in text for text in (*argv, command.cwd, command.executable or "")):
        raise ValueError("embedded null character in args, cwd or executable")

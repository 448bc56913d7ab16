"""The client's side of a macOS sandbox: it starts and stops the runner, and detects an outdated profile."""

from __future__ import annotations

import os
import sys

assert sys.platform != "win32"

from stockade.backends.macos import runner
from stockade.backends.macos.process_tags import ProcessTags
from stockade.backends.macos.profile import SandboxLayout, plan_profile
from stockade.backends.macos.seatbelt import Seatbelt
from stockade.backends.macos.temp_directories import TempDirectories
from stockade.backends.posix.channel import Channel, create_listener
from stockade.backends.posix.helper_process import fork_and_run, reap_child, spawn_detached
from stockade.backends.posix.relay import wait_until_readable
from stockade.backends.posix.runner_client import (
    RUNNER_REPLY_TIMEOUT_SECONDS,
    PosixSandboxInstance,
    wait_for_runner_ready,
)
from stockade.backends.posix.spawn import send_signal
from stockade.backends.posix.stdio import DeviceOpener
from stockade.common.debug_log import log_debug
from stockade.common.errors import CannotEnforce, Gap, StockadeError
from stockade.common.lowlevel import allocate_lock, c_socket
from stockade.policy.resolver import refresh_rules
from stockade.policy.rules import PathRules

# The profile lists the case-folding variants of an existing protected path, in case the host removes that
# path. The profile's size is limited, so only this many of the user's existing paths have variants.
_MAX_EXISTING_PATHS_WITH_VARIANTS = 12


class MacSandboxInstance(PosixSandboxInstance):
    def __init__(self, seatbelt: Seatbelt, rules: PathRules, *, is_one_shot: bool) -> None:
        self._seatbelt = seatbelt
        self._profile_rules = self._last_checked_rules = rules
        self._close_lock = allocate_lock()
        # The runner creates the private directories, and reports them with the variables that point to them.
        self._private_directories: tuple[str, ...] = ()
        self._temp_variables: dict[str, str] = {}
        self._cache_variables: dict[str, str] = {}
        self._host_sockets = self._list_host_sockets_in_roots()
        # The profile contains the proxy's port number, so the port is bound first.
        self._proxy_listener = (
            create_listener(c_socket.AF_INET, ("127.0.0.1", 0))
            if rules.policy.allow_hosts or rules.policy.publish
            else None
        )
        protected_paths = (
            rule.path for rule in rules.sorted_rules if rule.by_user and rule.kind == "protected"
        )
        self._protected_paths_without_variants = tuple(filter(os.path.lexists, protected_paths))[
            _MAX_EXISTING_PATHS_WITH_VARIANTS:
        ]
        layout = SandboxLayout(
            proxy_port=self._proxy_listener.getsockname()[1] if self._proxy_listener else None,
            host_sockets=tuple(sorted(self._host_sockets)),
            protected_paths_without_variants=self._protected_paths_without_variants,
        )
        self._config = runner.MacRunnerConfig(
            os.getpid(), os.urandom(16).hex(), layout.as_dict(), is_one_shot
        )
        request_channel, runner_end = Channel.create_pair()
        super().__init__(request_channel, DeviceOpener())
        self._runner_pid: int | None = None
        try:
            self._start_runner(runner_end)
            self._wait_for_build()
        except BaseException:
            self.close()
            raise

    def repair_if_stale(self) -> bool:
        """Return False if a rebuild is required. A Seatbelt profile is immutable, so nothing is repaired."""
        if reason := self._find_rebuild_reason():
            log_debug("rebuild required: %s", reason)
        return not reason

    def build_environment(self, env: dict[str, str], *, is_explicit: bool) -> dict[str, str]:
        # Even an empty `env` gets a temp directory, because /tmp is the host's and is read-only.
        temp_variables = self._temp_variables | {
            name: self._temp_variables["TMPDIR"] for name in ("TMP", "TEMP") if name in env
        }
        if is_explicit and (requested_tmpdir := env.get("TMPDIR")) and self._is_writable(requested_tmpdir):
            temp_variables["TMPDIR"] = requested_tmpdir
        return env | temp_variables | (self._cache_variables if "HOME" in env or not is_explicit else {})

    def create_proxy_listener(self) -> int:
        assert self._proxy_listener
        return os.dup(self._proxy_listener.fileno())

    def kill_all_processes(self) -> None:
        if self._runner_pid:
            send_signal(self._runner_pid)
            ProcessTags(self._seatbelt, self._config.tag_token).kill_sandbox_processes()

    def close(self) -> None:
        with self._close_lock:
            # A fork of the client must not close its parent's sandbox.
            if self.closed or os.getpid() != self._config.client_pid:
                return
            self.closed = True
            self._request_channel.shutdown_write()
            try:
                if self._runner_pid:
                    self._wait_for_runner_exit(self._runner_pid)
            finally:
                if self._proxy_listener:
                    # The profile allows this port, so it stays bound until no command can connect to it.
                    self._proxy_listener.close()
                super().close()

    def _start_runner(self, runner_end: Channel) -> None:
        def run_forked_runner() -> None:
            os.setsid()
            runner.run_runner(self._seatbelt, runner_end, self._profile_rules, self._config)

        try:
            if self._config.is_one_shot:
                self._runner_pid = fork_and_run(run_forked_runner)
                return
            self._runner_pid = spawn_detached(
                self._seatbelt.build_interpreter_argv(runner.__name__), [runner_end.fd]
            )
        finally:
            runner_end.close()
        self._request_channel.send_if_connected((self._profile_rules.serialize(), self._config.as_dict()))

    def _wait_for_build(self) -> None:
        try:
            (status, payload), _ = self._request_channel.receive()
        except EOFError:
            status, payload = (
                "failed",
                f"the sandbox's runner, run by {sys.executable}, exited during start-up",
            )
        if status != "ready":
            raise CannotEnforce(payload)
        self._temp_variables, self._cache_variables, self._private_directories, gap_dicts = payload
        self.gaps = [Gap(**gap_fields) for gap_fields in gap_dicts]
        wait_for_runner_ready(self._request_channel)

    def _wait_for_runner_exit(self, pid: int) -> None:
        """Wait for the runner's clean-up, or perform it in the client if the runner has failed."""
        if self._wait_for_kill_confirmation():
            if not self._config.is_one_shot:  # The CLI does not wait for the deletion of private directories.
                reap_child(pid)
            return
        self.kill_all_processes()
        reap_child(pid)
        try:
            # `remove` also deletes all unlocked private directories, which now include the dead runner's.
            state_directory = self._profile_rules.host.state_directory
            TempDirectories(self._seatbelt, state_directory, self._config.tag_token).remove()
        except OSError:
            pass  # The next sandbox retries the removal.

    def _wait_for_kill_confirmation(self) -> bool:
        """Return False if the runner exits or times out before it confirms that all processes are killed."""
        while wait_until_readable(self._request_channel.fd, RUNNER_REPLY_TIMEOUT_SECONDS) and (
            message := self._request_channel.receive_bytes(4096)[0]
        ):
            if message == runner.ALL_PROCESSES_KILLED:
                return True
        return False

    def _find_rebuild_reason(self) -> str | None:
        """Return why the runner or its profile is no longer valid, or None if both are.

        Seatbelt matches paths by name, so a new or replaced file needs no rebuild. A changed symlink or git
        setting can add a rule, however.
        """
        if self.is_runner_lost or wait_until_readable(self._request_channel.fd, 0):
            return "the runner has exited"
        if not all(map(os.path.isdir, self._private_directories)):
            return "a private directory was removed"
        if not all(map(os.path.lexists, self._protected_paths_without_variants)):
            return "a protected path was removed, and the profile lacks its case-folding variants"
        try:
            current_rules = refresh_rules(previous_rules := self._last_checked_rules)
            if (
                current_rules.sorted_rules != previous_rules.sorted_rules
                or current_rules.scan_results != previous_rules.scan_results
            ) and not self._is_enforced_by_profile(current_rules):
                return "the path rules have changed"
        except StockadeError:
            return "the policy can no longer be resolved"  # The rebuild raises the error to the caller.
        self._last_checked_rules = current_rules
        if new_sockets := self._list_host_sockets_in_roots() - self._host_sockets:
            return f"the host has bound the socket {min(new_sockets)} in a writable root"
        return None

    def _is_enforced_by_profile(self, rules: PathRules) -> bool:
        """Return whether adding `rules` would leave the profile unchanged.

        An obsolete restriction may remain in the profile, because a rebuild would kill every command.
        """
        merged_rules = PathRules(
            rules.policy,
            rules.host,
            [*self._profile_rules.sorted_rules, *rules.sorted_rules],
            rules.scan_results,
        )
        layout = SandboxLayout(protected_paths_without_variants=self._protected_paths_without_variants)
        return plan_profile(merged_rules, layout) == plan_profile(self._profile_rules, layout)

    def _is_writable(self, directory: str) -> bool:
        resolved_path = os.path.realpath(directory)
        return self._profile_rules.match_rule(resolved_path).is_writable or self._is_private(resolved_path)

    def _is_private(self, path: str) -> bool:
        path_style = self._profile_rules.path_style
        return any(path_style.contains(directory, path) for directory in self._private_directories)

    def _list_host_sockets_in_roots(self) -> set[str]:
        """Return the paths of the Unix sockets that are bound in a writable root, except private ones."""
        try:
            socket_paths = map(os.path.realpath, set(self._seatbelt.list_bound_sockets()))
        except OSError as error:
            raise CannotEnforce(f"could not list the host's Unix sockets: {error}") from None
        return {
            path
            for path in socket_paths
            if self._profile_rules.match_rule(path).is_writable and not self._is_private(path)
        }

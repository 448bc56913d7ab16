"""The macOS runner process. It is not confined, and keeps a confined launcher ready for the next command.

Seatbelt cannot protect a process from others under the same profile, and a confined process cannot apply a
second profile. Any command could therefore kill a confined runner, and such a runner could not distinguish
the processes of different commands.
"""

from __future__ import annotations

import os
import sys
import time

assert sys.platform != "win32"

from stockade.backends.macos import launcher, self_test
from stockade.backends.macos.launcher_client import LauncherClient
from stockade.backends.macos.process_tags import WHOLE_SANDBOX_ID, ProcessTags
from stockade.backends.macos.profile import (
    COMMAND_TAG_PARAMETER,
    SANDBOX_TAG_PARAMETER,
    SandboxLayout,
    SeatbeltProfile,
    plan_profile,
)
from stockade.backends.macos.profile_services import BASE_PROFILE, is_loopback_port_allowed
from stockade.backends.macos.seatbelt import Seatbelt
from stockade.backends.macos.temp_directories import TempDirectories
from stockade.backends.posix.channel import Channel
from stockade.backends.posix.helper_process import close_fds_except, ensure_new_session
from stockade.backends.posix.runner import Runner
from stockade.backends.posix.spawn import SpawnSpec, send_signal
from stockade.common.debug_log import is_debug_log_enabled, log_debug, start_helper_log
from stockade.common.errors import Gap, StockadeError
from stockade.common.lowlevel import c_signal, start_new_thread
from stockade.common.record import Record
from stockade.policy.rules import PathRules

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable
    from typing import Any

ALL_PROCESSES_KILLED = b"e"  # The runner's last message to the client.
_CLIENT_POLL_INTERVAL_SECONDS = 0.2


class MacRunnerConfig(Record):
    """The settings that the client passes to its runner in addition to the path rules."""

    client_pid: int
    tag_token: str  # The random part of the process tags.
    layout: dict[str, Any]  # The fields of a `SandboxLayout`.
    is_one_shot: bool  # A second command is unlikely, so no spare launcher is started for it.


def main(seatbelt: Seatbelt | None = None) -> None:
    """Run the runner in a new interpreter, for a client that must not fork. Descriptor 3 is the channel."""
    request_channel = Channel(3)
    (serialized_rules, config_fields), _ = request_channel.receive()
    run_runner(
        seatbelt or Seatbelt(),
        request_channel,
        PathRules.deserialize(serialized_rules),
        MacRunnerConfig(**config_fields),
    )
    os._exit(0)


def run_runner(
    seatbelt: Seatbelt, request_channel: Channel, rules: PathRules, config: MacRunnerConfig
) -> None:
    """Build the sandbox, serve the client's requests, and clean up."""
    start_helper_log("runner")
    log_debug("started with PID %d for the client with PID %d", os.getpid(), config.client_pid)
    close_fds_except([request_channel.fd])
    ensure_new_session()
    os.chdir("/")
    runner = MacRunner(seatbelt, request_channel, config)
    try:
        runner.build_sandbox(rules)
        runner.serve()
    except StockadeError as error:
        request_channel.send_if_connected(("failed", str(error)))
    except OSError as error:
        request_channel.send_if_connected(("failed", f"could not build the sandbox: {error}"))
    finally:
        runner.clean_up()


class MacRunner(Runner):
    def __init__(self, seatbelt: Seatbelt, request_channel: Channel, config: MacRunnerConfig) -> None:
        super().__init__(request_channel)
        self._seatbelt = seatbelt
        self._config = config
        self._process_tags = ProcessTags(seatbelt, config.tag_token)
        self._temp_directories: TempDirectories | None = None
        self._spare_launcher: LauncherClient | None = None
        self._command_id = 0
        # At end of file on the channel, `serve` returns and `run_runner` cleans up.
        for signal_number in (c_signal.SIGHUP, c_signal.SIGINT, c_signal.SIGTERM):
            c_signal.signal(signal_number, lambda *_: request_channel.shutdown_read())

    def build_sandbox(self, rules: PathRules) -> None:
        """Create the private directories and the profile, run the self-test, and report to the client."""
        self._temp_directories = temp_directories = TempDirectories(
            self._seatbelt, rules.host.state_directory, self._config.tag_token
        )
        fixtures = self_test.SelfTestFixtures(f"{temp_directories.path}/self-test")
        try:
            profile = plan_profile(
                PathRules(
                    rules.policy, rules.host, [*rules.sorted_rules, *fixtures.rules], rules.scan_results
                ),
                SandboxLayout(**self._config.layout).replace(
                    private_directories=temp_directories.directories
                ),
            )
            _log_profile(profile)
            self._sandbox_exec_argv = [
                *(self._seatbelt.sandbox_exec_path, "-p", profile.text),
                *(f"-D{name}={path}" for name, path in profile.parameters.items()),
                f"-D{SANDBOX_TAG_PARAMETER}={self._process_tags.get_service_name(WHOLE_SANDBOX_ID)}",
            ]
            self._spare_launcher = self._start_launcher(1)
            variables = temp_directories.get_temp_variables(), temp_directories.get_cache_variables(rules)
            gaps = self._run_self_test(self._spare_launcher, rules, fixtures, temp_directories.temp_directory)
        finally:
            fixtures.remove()
        self._request_channel.send_if_connected(
            ("ready", (*variables, temp_directories.directories, [gap.as_dict() for gap in gaps]))
        )
        start_new_thread(self._monitor_client_process, ())

    def tag_next_process(self, command_id: int) -> None:
        self._command_id = command_id

    def list_command_pids(self, command_id: int) -> Iterable[int]:
        # The spare launcher already has the next command ID, for which an interrupted start may send KILL.
        if self._spare_launcher and self._spare_launcher.command_id == command_id:
            self._discard_spare_launcher()
        return self._process_tags.iter_tagged_pids(command_id)

    def spawn_command(self, spec: SpawnSpec) -> int:
        # A spare launcher is already running, so it cannot inherit the command's directory and umask.
        cwd, umask = os.getcwd(), os.umask(self._default_umask)
        os.chdir("/")
        if self._spare_launcher and not (
            self._spare_launcher.command_id == self._command_id and self._spare_launcher.is_ready()
        ):
            self._discard_spare_launcher()
        launcher_client = self._spare_launcher or self._start_launcher(self._command_id)
        self._spare_launcher = None
        try:
            arguments = (spec.program, spec.argv, spec.env, cwd, umask, list(spec.fds), spec.terminal_path)
            return launcher_client.exec_command(arguments, list(spec.fds.values()))
        finally:
            launcher_client.close()
            if not self._config.is_one_shot:
                try:
                    self._spare_launcher = self._start_launcher(self._command_id + 1)
                except OSError:
                    pass  # The next command retries, and reports the error if it persists.

    def clean_up(self) -> None:
        """Kill the sandbox's processes, confirm that to the client, and remove the private directories."""
        self._discard_spare_launcher()
        for pid in self._commands_by_pid:
            send_signal(-pid)  # This kills each command's process group even if the tags do not work.
        self._process_tags.kill_sandbox_processes()
        try:
            self._request_channel.send_bytes(ALL_PROCESSES_KILLED)
        except OSError:
            pass
        if self._temp_directories:
            self._temp_directories.remove()

    def _run_self_test(
        self,
        first_launcher: LauncherClient,
        rules: PathRules,
        fixtures: self_test.SelfTestFixtures,
        temp_directory: str,
    ) -> list[Gap]:
        """Run the checks in `first_launcher`, verify its process tags, and return a gap for each failure."""
        # The control for the launcher's "secrets.processes" check: the same call must succeed unconfined.
        self._seatbelt.read_environment(os.getpid())
        denied_port = None if is_loopback_port_allowed(rules.policy, fixtures.port) else fixtures.port
        failures = first_launcher.run_self_test(
            fixtures.directory, temp_directory, fixtures.terminal_path, denied_port
        )
        tags, pid = self._process_tags, first_launcher.pid
        if not (tags.has_tag(pid, WHOLE_SANDBOX_ID) and tags.has_tag(pid, 1)) or tags.has_tag(pid, 2):
            failures.append(("processes.lifetime", "a confined process could not be identified by its tags"))
        log_debug("the self-test has finished; its failed checks are %s", failures)
        return [self_test.create_gap(gap_name, cause) for gap_name, cause in failures]

    def _start_launcher(self, command_id: int) -> LauncherClient:
        argv = [
            *self._sandbox_exec_argv,
            f"-D{COMMAND_TAG_PARAMETER}={self._process_tags.get_service_name(command_id)}",
            "--",
            *self._seatbelt.build_interpreter_argv(launcher.__name__),
        ]
        return LauncherClient(command_id, argv)

    def _discard_spare_launcher(self) -> None:
        if self._spare_launcher:
            self._spare_launcher.close()
            self._spare_launcher = None

    def _monitor_client_process(self) -> None:
        """Stop `serve` when the client dies, even if a fork of the client keeps the channel open."""
        while os.getppid() == self._config.client_pid:
            time.sleep(_CLIENT_POLL_INTERVAL_SECONDS)
        self._request_channel.shutdown_read()


def _log_profile(profile: SeatbeltProfile) -> None:
    """Log the generated part of `profile`, and the path of each parameter."""
    if is_debug_log_enabled():
        for line in profile.text.removeprefix(BASE_PROFILE).strip().splitlines():
            log_debug("profile: %s", line)
        for name, path in profile.parameters.items():
            log_debug("profile parameter %s: %s", name, path)

"""The monitor's builder for hosts without user namespaces: only Landlock and seccomp, with waived gaps."""

from __future__ import annotations

import os
import sys

assert sys.platform == "linux"

from stockade.backends.linux.bindings import syscalls
from stockade.backends.linux.bindings.procfs import list_pids, read_stat_fields
from stockade.backends.linux.monitor.builder import SandboxBuilder, describe_grant_changes
from stockade.backends.linux.monitor.placeholders import stat_path
from stockade.backends.linux.plan import mounts, restrictions
from stockade.backends.linux.runner.main import run_runner
from stockade.backends.posix.channel import Channel
from stockade.backends.posix.helper_process import fork_and_run
from stockade.backends.posix.remove_tree import remove_tree

TYPE_CHECKING = False
if TYPE_CHECKING:
    from stockade.policy.rules import PathRules


class LandlockBuilder(SandboxBuilder):
    _fallback_temp_directory: str | None = None  # Used if the state directory is not writable.

    def create_directories(self, rules: PathRules) -> None:
        self.open_private_storage(rules)  # Nothing is mounted, so no placeholders are needed.

    def build(self, rules: PathRules) -> None:
        syscalls.prctl(syscalls.PR_SET_DUMPABLE, 0)
        # Processes that outlive the runner become the monitor's children, where `kill_processes` finds them.
        syscalls.prctl(syscalls.PR_SET_CHILD_SUBREAPER, 1)
        runner_channel, remote_end = Channel.create_pair()

        def run_forked_runner() -> None:
            runner_channel.close()
            run_runner(self.channels.requests, self.channels.socket_requests, remote_end)

        self.child_pid = self.runner_pid = fork_and_run(run_forked_runner)
        remote_end.close()
        if self.private_storage:
            temp_directory = self.private_storage.path + "/tmp"
        else:
            temp_directory = self._fallback_temp_directory = f"/dev/shm/stockade-{os.urandom(6).hex()}"
        temp_directory = os.path.realpath(temp_directory)
        self.operations = self.create_plan(rules)
        spec = restrictions.plan_landlock_restrictions(
            mounts.add_mount_aliases(rules, self.host_filesystem.mount_table),
            temp_directory,
            self.build_request.kernel_features,
            self.build_request.is_traced,
            _list_directory,
        ).replace(directories_to_create=[temp_directory])
        runner_channel.receive()  # The runner has completed its imports.
        self.send_restrictions(runner_channel, rules, spec, temp_directory)

    def create_plan(self, rules: PathRules) -> list[mounts.MountOperation]:
        """Return operations that are never mounted. They record the inodes that the Landlock rules allow."""
        return [
            mounts.MountOperation(mounts.WRITABLE, root, root, status)
            for root in rules.writable_roots
            if (status := stat_path(root))
        ]

    def repair(self, rules: PathRules) -> str | None:
        return describe_grant_changes(self.operations, self.create_plan(rules))

    def kill_processes(self) -> None:
        while child_pids := _list_child_pids():
            for pid in child_pids:
                os.kill(pid, syscalls.SIGKILL)
            for pid in child_pids:
                os.waitpid(pid, 0)
        if self._fallback_temp_directory:
            try:
                remove_tree(None, self._fallback_temp_directory)
            except OSError:
                pass  # The remaining cleanup steps must still run.


def _list_directory(directory: str) -> list[str]:
    try:
        return os.listdir(directory)
    except OSError:
        return []


def _list_child_pids() -> list[int]:
    expected_ppid_field = [b"%d" % os.getpid()]
    return [pid for pid in list_pids() if read_stat_fields(pid)[1:2] == expected_ppid_field]

"""The base class of the monitor's three builders."""

from __future__ import annotations

import os
import sys
from abc import ABC, abstractmethod

assert sys.platform == "linux"

from stockade.backends.interface import BindMount
from stockade.backends.linux.bindings import syscalls
from stockade.backends.linux.ipc.overlay_refresh import OverlayRefreshServer
from stockade.backends.linux.monitor.placeholders import PlaceholderLocks, stat_path
from stockade.backends.linux.plan import mounts, restrictions
from stockade.backends.linux.plan.kernel_features import BUBBLEWRAP_BUILDER
from stockade.backends.posix.directory_locks import PrivateStorage
from stockade.common.debug_log import is_debug_log_enabled, log_debug
from stockade.policy.base.mountinfo import MountTable
from stockade.policy.base.paths import SymlinkResolver, read_small_file

TYPE_CHECKING = False
if TYPE_CHECKING:
    from stockade.backends.linux.ipc.monitor_protocol import BuildRequest, SandboxChannels
    from stockade.backends.linux.monitor.temp_symlinks import TempSymlinkDirectory
    from stockade.backends.linux.plan.restriction_spec import RestrictionSpec
    from stockade.backends.posix.channel import Channel
    from stockade.common.errors import Gap
    from stockade.policy.rules import PathRules


class SandboxBuilder(ABC):
    """Builds one sandbox, repairs it, and finally kills its processes."""

    def __init__(self, request: BuildRequest, channels: SandboxChannels) -> None:
        self.build_request = request
        self.channels = channels
        self._bind_mounts = [BindMount(**fields) for fields in request.serialized_bind_mounts]
        # Each mount operation holds a descriptor, so the monitor raises its own soft limit.
        self._client_max_open_files = syscalls.raise_open_file_limit()
        self.child_pid: int | None = None  # The runner, or the bubblewrap process that is its parent.
        self.runner_pid: int | None = None
        self.operations: list[mounts.MountOperation] = []  # The plan that is currently applied.
        self.redirected_variables: dict[str, str] = {}
        self.symlink_directories: list[TempSymlinkDirectory] = []
        self.refresh_server = OverlayRefreshServer()
        self.host_filesystem = self.snapshot_host_filesystem()  # The input of the latest plan.
        self.placeholders = PlaceholderLocks()
        self.private_storage: PrivateStorage | None = None
        self.process_rlimit: int | None = None  # RLIMIT_NPROC, if no cgroup can limit the process count.

    def create_directories(self, rules: PathRules) -> None:
        """Create the host directories that the plan needs."""
        self.open_private_storage(rules)
        self.placeholders.acquire(rules)

    def open_private_storage(self, rules: PathRules) -> None:
        try:
            self.private_storage = PrivateStorage(rules.host.state_directory)
        except OSError as error:  # The home directory is read-only or full.
            log_debug("continuing without private storage: %s", error)

    @abstractmethod
    def build(self, rules: PathRules) -> None:
        """Apply the plan and send the runner its restrictions. The runner then reports to the client."""

    @abstractmethod
    def repair(self, rules: PathRules) -> str | None:
        """Apply the refreshed `rules`. Return None, or the reason why the sandbox must be rebuilt."""

    def kill_processes(self) -> None:
        """Kill every process in the sandbox, and wait until all of them have exited."""
        if self.child_pid:
            os.kill(self.child_pid, syscalls.SIGKILL)
            os.waitpid(self.child_pid, 0)

    def update_temp_symlinks(self) -> None:
        for directory in self.symlink_directories:
            directory.link_new_entries()

    def can_overlay(self, directory: str) -> bool:
        return False

    def create_plan(self, rules: PathRules) -> list[mounts.MountOperation]:
        self.placeholders.acquire(rules)
        aliased_rules = mounts.add_mount_aliases(rules, self.host_filesystem.mount_table)
        return mounts.plan_mounts(aliased_rules, self.host_filesystem, self._bind_mounts)

    def find_gaps(self) -> list[Gap]:
        """Return the gaps that depend on the applied plan, which the client cannot predict."""
        return mounts.find_case_insensitivity_gaps(self.operations, self.host_filesystem)

    def snapshot_host_filesystem(self) -> mounts.HostFilesystem:
        resolver = SymlinkResolver()
        return mounts.HostFilesystem(
            stat_path, _read_text, lambda path: resolver.resolve(path)[0], MountTable.read(), self.can_overlay
        )

    def find_pending_operations(self, new_plan: list[mounts.MountOperation]) -> list[mounts.MountOperation]:
        """Return the unapplied operations of `new_plan`, and the applied mounts that those would cover."""
        applied_operations = set(self.operations)
        pending_operations: list[mounts.MountOperation] = []
        for operation in new_plan:
            is_covered = operation.action != mounts.RENAME_PROTECTION and any(
                f"{operation.target}/".startswith(f"{pending.target}/")
                for pending in pending_operations
                if pending.action != mounts.RENAME_PROTECTION
            )
            if operation not in applied_operations or is_covered:
                pending_operations.append(operation)
        return pending_operations

    def send_namespace_restrictions(self, runner_channel: Channel, rules: PathRules) -> None:
        request = self.build_request
        spec = restrictions.plan_namespace_restrictions(
            rules,
            self.operations,
            request.kernel_features,
            request.is_traced,
            inherits_host_mounts=request.builder_name == BUBBLEWRAP_BUILDER,
        )
        self.send_restrictions(
            runner_channel, rules, spec, mounts.select_private_temp_directory(self.operations)
        )

    def send_restrictions(
        self, runner_channel: Channel, rules: PathRules, spec: RestrictionSpec, temp_directory: str
    ) -> None:
        """Complete and send `spec`. `temp_directory` replaces unwritable temp and cache directories."""
        self.redirected_variables = mounts.plan_redirected_variables(
            rules, self.operations, self.host_filesystem, temp_directory
        )
        has_overlays = self.refresh_server.runner_fd is not None
        spec = spec.replace(
            directories_to_create=(
                [temp_directory] if "TMPDIR" in self.redirected_variables else spec.directories_to_create
            ),
            has_overlays=has_overlays,
            max_open_files=self._client_max_open_files,
            max_processes=self.process_rlimit,
        )
        runner_channel.send(spec.as_dict())
        if not has_overlays:
            runner_channel.close()


def describe_grant_changes(
    old_grants: list[mounts.MountOperation], new_grants: list[mounts.MountOperation]
) -> str | None:
    """Return a reason for a rebuild if the operations that grant access differ, or None if they are equal."""
    changed_paths = sorted({operation.target for operation in set(old_grants) ^ set(new_grants)})
    return (
        f"granted paths were added, removed or replaced: {changed_paths}"
        if old_grants != new_grants
        else None
    )


def log_operations(label: str, operations: list[mounts.MountOperation]) -> None:
    if is_debug_log_enabled():
        for operation in operations:
            log_debug("%s: %s", label, operation)


def _read_text(path: str) -> str:
    try:
        return os.fsdecode(read_small_file(path))
    except OSError:
        return ""

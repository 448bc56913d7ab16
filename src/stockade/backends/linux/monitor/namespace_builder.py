"""The monitor's default builder: applies the mount plan in namespaces that the monitor itself created."""

from __future__ import annotations

import os
import sys

assert sys.platform == "linux"

from stockade.backends.linux.bindings import syscalls
from stockade.backends.linux.ipc.overlay_refresh import OverlayRefreshServer
from stockade.backends.linux.monitor.builder import SandboxBuilder, describe_grant_changes, log_operations
from stockade.backends.linux.monitor.mount_sources import MountSources, OverlayUnavailableError
from stockade.backends.linux.monitor.mount_tree import MountTree
from stockade.backends.linux.plan import mounts
from stockade.common.debug_log import log_debug

TYPE_CHECKING = False
if TYPE_CHECKING:
    from stockade.backends.linux.ipc.monitor_protocol import BuildRequest, SandboxChannels
    from stockade.backends.linux.monitor.namespaces import SandboxNamespaces
    from stockade.policy.rules import PathRules

# The actions that grant access. A repair cannot add one, because the Landlock rules are immutable and refer
# to the inodes that were granted at the start.
_GRANT_ACTIONS = (mounts.WRITABLE, mounts.OVERLAY, mounts.TEMP_SYMLINKS, mounts.DEVICE, mounts.DEV_DIRECTORY)


class NamespaceBuilder(SandboxBuilder):
    def __init__(
        self, request: BuildRequest, channels: SandboxChannels, namespaces: SandboxNamespaces
    ) -> None:
        super().__init__(request, channels)
        self.child_pid = self.runner_pid = namespaces.runner_pid
        self._namespaces = namespaces
        self._sources = MountSources()
        self._mount_tree = MountTree(namespaces)
        self._paths_without_overlay: set[str] = set()

    def can_overlay(self, directory: str) -> bool:
        return directory not in self._paths_without_overlay

    def build(self, rules: PathRules) -> None:
        self._sources.private_storage = self.private_storage
        while True:
            self.operations = self.create_plan(rules)
            log_operations("mount plan", self.operations)
            try:
                mount_fds = self._sources.open_mount_sources(self.operations)
                break
            except OverlayUnavailableError as error:
                log_debug("planning again without an overlay: %s", error)
                self._paths_without_overlay.add(error.filename)
        self.symlink_directories = self._sources.symlink_directories
        self.update_temp_symlinks()
        if self._sources.overlay_context_fds:
            self.refresh_server = self._create_refresh_server(rules)
        self._namespaces.wait_until_runner_loaded()
        self._mount_tree.attach_mounts(self.operations, mount_fds)
        self.send_namespace_restrictions(self._namespaces.runner_channel, rules)

    def repair(self, rules: PathRules) -> str | None:
        self.host_filesystem = self.snapshot_host_filesystem()
        grants = [operation for operation in self.operations if operation.action in _GRANT_ACTIONS]
        # A cache directory that appears later stays read-only, because its variable is already redirected.
        granted_paths = {operation.target for operation in grants}
        self._paths_without_overlay |= {rule.path for rule in rules.sorted_rules} - granted_paths
        new_plan = self.create_plan(rules)
        pending_operations = self.find_pending_operations(new_plan)
        if repairs := [
            operation
            for operation in pending_operations
            if operation.action not in _GRANT_ACTIONS or operation in grants
        ]:
            log_operations("repair", repairs)
            mount_fds = self._sources.open_mount_sources(repairs)
            # A cached negative dentry would hide a target that the host has just created.
            for context_fd in self._sources.overlay_context_fds.values():
                syscalls.drop_dentry_cache(context_fd)
            self._mount_tree.attach_mounts(repairs, mount_fds)
        self.operations = new_plan
        for operation in pending_operations:
            if operation.target in rules.scan_results.sockets:
                return f"the allowed socket {operation.target} needs a new mount"
        return describe_grant_changes(
            grants, [operation for operation in new_plan if operation.action in _GRANT_ACTIONS]
        )

    def _create_refresh_server(self, rules: PathRules) -> OverlayRefreshServer:
        # The host passes files to the next command through these directories, and rarely through a cache.
        temp_directory = os.path.realpath(rules.host.environ.get("TMPDIR") or "/tmp")
        exchange_paths = ("/tmp", temp_directory, rules.policy.workspace)
        context_fds = self._sources.overlay_context_fds
        immediate_fds = [
            fd
            for target, fd in context_fds.items()
            if any(rules.path_style.contains(target, path) for path in exchange_paths)
        ]
        throttled_fds = [fd for fd in context_fds.values() if fd not in immediate_fds]
        return OverlayRefreshServer(self._namespaces.runner_channel.fd, immediate_fds, throttled_fds)

"""The monitor's limits on the sandbox's memory and process count, through delegated cgroups."""

from __future__ import annotations

import os
import sys

assert sys.platform == "linux"

from stockade.backends.linux.bindings.syscalls import write_kernel_setting
from stockade.backends.linux.plan.kernel_features import LANDLOCK_BUILDER, NAMESPACE_BUILDER
from stockade.common.debug_log import log_debug
from stockade.common.errors import CannotEnforce
from stockade.policy.base.mountinfo import MountTable
from stockade.policy.base.paths import PATH_STYLES

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator

    from stockade.backends.linux.ipc.monitor_protocol import BuildRequest
    from stockade.policy.model import Policy

_MAX_PID_COUNT = 1 << 22  # The kernel rejects a larger pids.max.
# The child cgroup that receives the processes of a delegated cgroup. The name persists on the host.
_CLIENT_CGROUP_NAME = "harness"
# A sibling of the client's version 2 cgroup does not inherit these limits, so they are copied.
_COPIED_LIMIT_FILES = ("memory.max", "memory.high", "memory.swap.max", "pids.max", "cpu.max")


class CgroupLimits:
    """The cgroups of one sandbox: a single one in version 2, and one per hierarchy in version 1."""

    def __init__(self) -> None:
        # The random suffix is needed because monitors in other PID namespaces can have the same PID.
        self._cgroup_name = f"stockade-{os.getpid()}-{os.urandom(4).hex()}"
        self._parent_directories: set[str] = set()  # Each contains a cgroup named `_cgroup_name`.

    def apply_limits(self, policy: Policy, request: BuildRequest) -> int | None:
        """Create the cgroups for the limits of `policy`, or raise `CannotEnforce`.

        Returns the value for RLIMIT_NPROC if that limit must replace an unavailable pids controller.
        """
        if max_bytes := policy.max_memory:
            # Swap is disabled too, or the limit would only make the host thrash.
            v2_settings = {"memory.max": max_bytes, "memory.swap.max": 0}
            v1_settings = {
                "memory.limit_in_bytes": max_bytes,
                "memory.swappiness": 0,
                "memory.memsw.limit_in_bytes": max_bytes,
            }
            if not self._apply_settings("memory", v2_settings | v1_settings):
                raise _create_unavailable_error("max_memory", "memory")
        if not policy.max_processes:
            return None
        # The runner's own threads count against the limit, so they are added to it.
        task_count = policy.max_processes + (2 if request.needs_supervisor else 1)
        if self._apply_settings("pids", {"pids.max": min(task_count, _MAX_PID_COUNT)}):
            return None
        # RLIMIT_NPROC counts the processes of one user namespace, and does not apply to root.
        if request.builder_name == LANDLOCK_BUILDER or request.kernel_features.is_root:
            raise _create_unavailable_error("max_processes", "pids")
        # Only the namespace builder's monitor is itself in the sandbox's user namespace.
        return task_count + 1 if request.builder_name == NAMESPACE_BUILDER else task_count

    def add_process(self, pid: int) -> None:
        for parent in self._parent_directories:
            write_kernel_setting(f"{parent}/{self._cgroup_name}/cgroup.procs", pid)

    def remove(self) -> None:
        """Remove this sandbox's cgroups, and the cgroups that killed monitors left behind."""
        for parent in self._parent_directories:
            for name in os.listdir(parent):
                if name == self._cgroup_name or _is_orphaned_cgroup(name):
                    try:
                        os.rmdir(f"{parent}/{name}")
                    except OSError:
                        pass  # The cgroup still contains a process. A later monitor will retry.

    def _apply_settings(self, controller: str, settings: dict[str, int]) -> bool:
        """Write the supported `settings`, never raising a limit. Return False if none is supported."""
        if not (cgroup := self._get_or_create_cgroup(controller)):
            return False
        supported_names = [name for name in settings if os.path.exists(f"{cgroup}/{name}")]
        log_debug("applying %s to the cgroup %s", supported_names, cgroup)
        for name in supported_names:
            current_value = _read_setting(f"{cgroup}/{name}")
            if current_value == "max" or int(current_value) > settings[name]:
                write_kernel_setting(f"{cgroup}/{name}", settings[name])
        return bool(supported_names)

    def _get_or_create_cgroup(self, controller: str) -> str | None:
        for current_cgroup, parent in _iter_candidate_parents(controller):
            cgroup = f"{parent}/{self._cgroup_name}"
            if parent in self._parent_directories:
                return cgroup
            try:
                os.mkdir(cgroup)
            except OSError:
                continue
            self._parent_directories.add(parent)
            if parent != current_cgroup:
                _copy_limits(current_cgroup, cgroup)
            return cgroup
        return None


def _create_unavailable_error(field_name: str, controller: str) -> CannotEnforce:
    return CannotEnforce(
        f"{field_name} needs a {controller} control group, and this user cannot create one; "
        "run as root, or in a delegated group: systemd-run --user --scope -p Delegate=yes stockade run ..."
    )


def _is_orphaned_cgroup(name: str) -> bool:
    monitor_pid = name.removeprefix("stockade-").partition("-")[0]
    return (
        name.startswith("stockade-") and monitor_pid.isdigit() and not os.path.exists(f"/proc/{monitor_pid}")
    )


def _iter_candidate_parents(controller: str) -> Iterator[tuple[str, str]]:
    """Yield the current cgroup, paired with each directory where a new cgroup would have `controller`."""
    memberships = [line.split(":", 2)[1:] for line in _read_setting("/proc/self/cgroup").split("\n") if line]
    for mount in MountTable.read().mounts:
        for controllers, path in memberships:
            if not PATH_STYLES["linux"].contains(mount.root, path) or ".." in path.split("/"):
                continue  # The current cgroup is outside the subtree that `mount` exposes.
            current_cgroup = os.path.normpath(f"{mount.mount_point}/{os.path.relpath(path, mount.root)}")
            if mount.filesystem == "cgroup":
                if controller in controllers.split(",") and controller in mount.options.split(","):
                    yield current_cgroup, current_cgroup
            elif mount.filesystem == "cgroup2" and not controllers:
                for parent in _iter_v2_parents(current_cgroup, mount.mount_point, controller):
                    yield current_cgroup, parent


def _iter_v2_parents(current_cgroup: str, root_cgroup: str, controller: str) -> Iterator[str]:
    """Yield possible parents. Except for the root, a cgroup with processes cannot have limited children."""
    parent = current_cgroup if current_cgroup == root_cgroup else os.path.dirname(current_cgroup)
    if controller in _read_setting(f"{parent}/cgroup.subtree_control").split():
        yield parent  # Writable under systemd's user manager.
    # A service with Delegate=yes can write only to its own cgroup, and is expected to subdivide it.
    delegated_cgroup = current_cgroup.removesuffix("/" + _CLIENT_CGROUP_NAME)
    if (
        delegated_cgroup != root_cgroup
        and controller in _read_setting(f"{delegated_cgroup}/cgroup.controllers").split()
    ):
        try:
            _move_processes_to_child(delegated_cgroup)
            write_kernel_setting(f"{delegated_cgroup}/cgroup.subtree_control", "+" + controller)
        except OSError:
            return
        yield delegated_cgroup


def _move_processes_to_child(cgroup: str) -> None:
    os.makedirs(f"{cgroup}/{_CLIENT_CGROUP_NAME}", exist_ok=True)
    for _ in range(5):  # The scan repeats because a process can fork while the others are being moved.
        for pid in _read_setting(f"{cgroup}/cgroup.procs").split():
            try:
                write_kernel_setting(f"{cgroup}/{_CLIENT_CGROUP_NAME}/cgroup.procs", pid)
            except ProcessLookupError:
                pass


def _copy_limits(source_cgroup: str, destination_cgroup: str) -> None:
    for name in _COPIED_LIMIT_FILES:
        if value := _read_setting(f"{source_cgroup}/{name}"):
            write_kernel_setting(f"{destination_cgroup}/{name}", value)


def _read_setting(path: str) -> str:
    try:
        with open(path, "rb") as file:
            return os.fsdecode(file.read()).strip()
    except FileNotFoundError:
        return ""

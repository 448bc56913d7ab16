"""The kernel's features, the names of the builders, and the gaps that the client predicts from both."""

from __future__ import annotations

from stockade.common.errors import Gap, raise_for_unsupported_options
from stockade.common.record import Record

TYPE_CHECKING = False
if TYPE_CHECKING:
    from stockade.backends.interface import BackendOptions
    from stockade.policy.base.mountinfo import HostMount
    from stockade.policy.rules import PathRules

# The values of STOCKADE_LINUX_BUILDER, from the strongest builder to the weakest.
BUILDER_NAMES = ("namespaces", "bubblewrap", "no namespaces")
NAMESPACE_BUILDER, BUBBLEWRAP_BUILDER, LANDLOCK_BUILDER = BUILDER_NAMES

_NO_NAMESPACES_FIX = (
    "allow user namespaces. In Docker: --security-opt seccomp=unconfined --security-opt apparmor=unconfined "
    "--security-opt systempaths=unconfined. On Ubuntu 24.04 or later: stockade setup"
)


class KernelFeatures(Record):
    machine: str  # As `uname -m` prints it.
    landlock_abi: int  # 0 if Landlock is unavailable.
    is_root: bool  # Whether the kernel treats the user as the host's root.

    @property
    def can_restrict_unix_sockets(self) -> bool:
        """Whether Landlock can deny connections to the host's Unix sockets."""
        return self.landlock_abi >= 9


def get_mount_identity(mount: HostMount) -> tuple[str, str, str]:
    """Return a key that identifies `mount`. The mount ID cannot, because the kernel reuses IDs."""
    return mount.device, mount.root, mount.mount_point


def predict_gaps(
    builder_name: str, rules: PathRules, kernel: KernelFeatures, options: BackendOptions, fallback_reason: str
) -> list[Gap]:
    """Return the gaps of `builder_name`. `fallback_reason` states why no stronger builder is available.

    Raises `CannotEnforce` for an option that cannot work with this builder, even with a waiver.
    """
    if builder_name == LANDLOCK_BUILDER:
        _reject_namespace_options(rules, kernel, options, fallback_reason)
        return _predict_landlock_gaps(rules, kernel.landlock_abi, fallback_reason)
    gaps = []
    if kernel.landlock_abi <= 1:
        cause = "a read-only mount does not prevent writes to a host FIFO, and Landlock is off or below ABI 2"
        gaps.append(Gap("writes.fifo", cause, "use Linux 5.19 or later, with the Landlock module enabled"))
    if builder_name == BUBBLEWRAP_BUILDER:
        if symlinks := [path for path in rules.scan_results.symlinks if rules.match_rule(path).is_writable]:
            cause = f"bubblewrap cannot protect a symlink, so {', '.join(symlinks[:3])} could be replaced"
            gaps.append(Gap("protected.links", cause, "replace the symlink with its target"))
        if kernel.is_root:
            cause = "bubblewrap cannot mount a device read-only, so root could change the mode of /dev/null"
            gaps.append(Gap("writes.devices", cause, "run as a non-root user"))
    return gaps


def _reject_namespace_options(
    rules: PathRules, kernel: KernelFeatures, options: BackendOptions, fallback_reason: str
) -> None:
    policy = rules.policy
    is_used_by_flag = {
        "--git commit": options.bind_mounts,
        "--allow-host": policy.allow_hosts and not policy.network,
        "--publish": policy.publish and not policy.network,
        "--allow-socket": policy.allow_sockets and not kernel.can_restrict_unix_sockets,
    }
    cause = f"the option needs a user namespace, and none is available ({fallback_reason})"
    raise_for_unsupported_options(
        "this host", ((is_used, flag, cause, _NO_NAMESPACES_FIX) for flag, is_used in is_used_by_flag.items())
    )


def _predict_landlock_gaps(rules: PathRules, abi: int, fallback_reason: str) -> list[Gap]:
    can_write = bool(rules.writable_roots)
    has_nested_hidden_path = any(
        not rule.is_readable and rules.match_parent_rule(rule.path).is_writable for rule in rules.sorted_rules
    )
    # The cause is False for a gap that does not apply.
    causes = {
        "writes.metadata": f"no user namespace is available ({fallback_reason}), "
        "so commands can change the modes and timestamps of read-only files",
        "writes.shm": "/dev/shm is shared with the host",
        "writes.files": abi < 1 and "Landlock is off, so writes are not restricted",
        "writes.truncate": 0 < abi < 3 and "Landlock below ABI 3 cannot prevent the truncation of a file",
        "protected.names": can_write and "Landlock cannot protect a path in a writable directory",
        "secrets.names": "commands can list the entries of a hidden directory",
        "secrets.files": abi < 1 and "Landlock is off, so files and other processes' memory are not hidden",
        "secrets.workspace": has_nested_hidden_path and "Landlock cannot hide a path in a writable directory",
        "processes.signals": abi < 6 and "Landlock below ABI 6 cannot block signals to the host's processes",
        "processes.terminals": "commands can open the host's terminals",
        "processes.runner": "commands can stop the runner, and keep running if the monitor is killed",
    }
    return [Gap(name, cause, _NO_NAMESPACES_FIX) for name, cause in causes.items() if isinstance(cause, str)]

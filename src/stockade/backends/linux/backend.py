"""The Linux backend's entry point in the client: probes the kernel and uses the strongest usable builder."""

from __future__ import annotations

import os
import sys
import time

assert sys.platform == "linux"

from stockade.backends.interface import Backend
from stockade.backends.linux.bindings import syscalls
from stockade.backends.linux.bindings.syscall_numbers import SYSCALL_NUMBERS
from stockade.backends.linux.ipc.monitor_protocol import (
    BuilderUnavailableError,
    BuildRequest,
    ConcurrentModificationError,
)
from stockade.backends.linux.monitor_client import MonitorClient
from stockade.backends.linux.plan.kernel_features import (
    BUBBLEWRAP_BUILDER,
    BUILDER_NAMES,
    LANDLOCK_BUILDER,
    KernelFeatures,
    predict_gaps,
)
from stockade.common.debug_log import log_debug
from stockade.common.errors import CannotEnforce, raise_for_unwaived_gaps

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence

    from stockade.backends.interface import BackendOptions, SandboxInstance
    from stockade.policy.rules import PathRules

_MAX_BUILD_ATTEMPTS = 5
_BWRAP_PATHS = ("/usr/bin/bwrap", "/bin/bwrap", "/usr/local/bin/bwrap", "/run/current-system/sw/bin/bwrap")
_APPARMOR_SYSCTL_PATH = "/proc/sys/kernel/apparmor_restrict_unprivileged_userns"


class LinuxBackend(Backend):
    name = "Linux"

    def __init__(self) -> None:
        if syscalls.MACHINE not in SYSCALL_NUMBERS or sys.maxsize < 1 << 32:
            raise CannotEnforce(
                "Stockade needs a 64-bit Python on x86-64 or arm64, "
                f"but this is a {sys.maxsize.bit_length() + 1}-bit Python on {syscalls.MACHINE}"
            )
        self._selected_builder_name: str | None = None
        self._start_time = time.time()
        self._idle_monitor: MonitorClient | None = None

    def prepare(self, options: BackendOptions) -> None:
        self._idle_monitor = MonitorClient(is_one_shot=options.is_one_shot)

    def close(self) -> None:
        if monitor := self._pop_idle_monitor():
            monitor.stop_monitor()

    def open(self, rules: PathRules, options: BackendOptions) -> SandboxInstance:
        kernel = probe_kernel_features()
        log_debug("kernel features: %s", kernel)
        builder_names, fallback_reasons = _select_builders(kernel)
        for builder_name in builder_names:
            log_debug(
                "trying builder %r; reasons to skip stronger builders: %s", builder_name, fallback_reasons
            )
            gaps = predict_gaps(builder_name, rules, kernel, options, "; ".join(fallback_reasons))
            # An early copy of the lifecycle's check, which saves a build. The stronger builders are tried
            # first, or the error could ask for a waiver that would not help.
            if builder_name == LANDLOCK_BUILDER:
                raise_for_unwaived_gaps(gaps, rules.policy.waive)
            try:
                instance = self._build_instance(builder_name, rules, kernel, options)
            except BuilderUnavailableError as error:
                fallback_reasons.append(str(error))
                continue
            log_debug("selected builder %r", builder_name)
            instance.gaps = [*gaps, *instance.gaps]
            self._selected_builder_name = builder_name
            return instance
        raise CannotEnforce(f"this host cannot build a sandbox: {'; '.join(fallback_reasons)}")

    def _build_instance(
        self, builder_name: str, rules: PathRules, kernel: KernelFeatures, options: BackendOptions
    ) -> SandboxInstance:
        request = BuildRequest(
            builder_name=builder_name,
            bubblewrap_path=_find_bubblewrap(rules) if builder_name == BUBBLEWRAP_BUILDER else "",
            kernel_features=kernel,
            has_network_namespace=builder_name != LANDLOCK_BUILDER and not rules.policy.network,
            is_traced=options.is_traced,
            is_one_shot=options.is_one_shot,
            start_time=self._start_time,
            serialized_rules=rules.serialize(),
            serialized_bind_mounts=[mount.as_dict() for mount in options.bind_mounts],
        )
        for _ in range(_MAX_BUILD_ATTEMPTS):
            monitor = self._pop_idle_monitor() or MonitorClient(is_one_shot=options.is_one_shot)
            try:
                return _attempt_build(monitor, request, rules, options)
            except ConcurrentModificationError as error:
                log_debug("the host changed a path during the build: %s", error)
                last_error = error
        raise CannotEnforce(
            f"the host changed a protected or hidden path during each of {_MAX_BUILD_ATTEMPTS} attempts "
            f"to build the sandbox: {last_error}"
        )

    def _pop_idle_monitor(self) -> MonitorClient | None:
        monitor, self._idle_monitor = self._idle_monitor, None
        return monitor

    def setup(self, report_progress: Callable[[str], None], *, dry_run: bool, waive: Sequence[str]) -> None:
        from stockade.backends.linux import apparmor

        apparmor.install_profile(
            report_progress, is_restricted=is_userns_restricted_by_apparmor(), dry_run=dry_run
        )

    def uninstall(self, report_progress: Callable[[str], None], *, dry_run: bool) -> None:
        from stockade.backends.linux import apparmor

        apparmor.remove_profile(report_progress, dry_run=dry_run)

    def get_host_details(self) -> dict[str, str]:
        kernel = probe_kernel_features()
        details = {
            "kernel": f"{os.uname().release} on {syscalls.MACHINE}",
            "Landlock": f"ABI {kernel.landlock_abi}" if kernel.landlock_abi else "off",
        }
        if not kernel.can_restrict_unix_sockets:
            from stockade.backends.linux.runner.connect_broker import can_list_sockets

            if not can_list_sockets():
                details["Unix sockets"] = (
                    "commands cannot connect to their own servers; run `sudo modprobe unix_diag`"
                )
        return (
            details | {"built with": self._selected_builder_name} if self._selected_builder_name else details
        )


def _attempt_build(
    monitor: MonitorClient, request: BuildRequest, rules: PathRules, options: BackendOptions
) -> SandboxInstance:
    """Build a sandbox with `monitor`, and stop that monitor if the build fails."""
    try:
        monitor.send_build_request(request)
        # Imported here so that the import overlaps with the monitor's build.
        from stockade.backends.linux.instance import LinuxSandboxInstance

        if options.run_during_build:
            options.run_during_build()
        return LinuxSandboxInstance(monitor, request, rules)
    except BaseException:
        monitor.stop_monitor()
        raise


def probe_kernel_features() -> KernelFeatures:
    abi = syscalls.get_landlock_abi()
    max_abi = os.environ.get("STOCKADE_LANDLOCK_ABI", "")  # Simulates an older kernel, including its gaps.
    # A user namespace can map the host's root to another UID, which can still write the sysctls.
    is_root = os.geteuid() == 0 or os.access("/proc/sys/kernel/core_pattern", os.W_OK)
    return KernelFeatures(syscalls.MACHINE, min(abi, int(max_abi)) if max_abi.isdecimal() else abi, is_root)


def is_userns_restricted_by_apparmor() -> bool:
    try:
        with open(_APPARMOR_SYSCTL_PATH, "rb") as file:
            return file.read(1) == b"1"
    except OSError:
        return False


def _find_bubblewrap(rules: PathRules) -> str:
    """Return the system's bwrap. PATH is not searched, and a file that commands could write is skipped."""
    for path in filter(os.path.isfile, _BWRAP_PATHS):
        real_path = os.path.realpath(path)
        if not (rules.match_rule(real_path).is_writable or rules.match_rule(path).is_writable):
            return real_path
    raise BuilderUnavailableError("bubblewrap is not installed")


def _select_builders(kernel: KernelFeatures) -> tuple[Sequence[str], list[str]]:
    """Return the names of the builders to try, and the reasons for skipping the stronger builders."""
    if (requested_name := os.environ.get("STOCKADE_LINUX_BUILDER")) in BUILDER_NAMES:
        start_index = BUILDER_NAMES.index(requested_name)
        return BUILDER_NAMES[start_index:], ["STOCKADE_LINUX_BUILDER is set"] if start_index else []
    if not kernel.is_root and is_userns_restricted_by_apparmor():
        # The namespace builder would always fail, and would add a line to the audit log for each command.
        return BUILDER_NAMES[1:], ["AppArmor restricts user namespaces"]
    return BUILDER_NAMES, []

"""Irreversibly applies Landlock, resource limits, the capability mask and seccomp to the runner."""

from __future__ import annotations

import os
import resource
import stat
import sys

assert sys.platform == "linux"

from stockade.backends.linux.bindings import syscalls
from stockade.backends.posix.helper_process import close_fds
from stockade.common.debug_log import is_debug_log_enabled, log_debug

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator

    from stockade.backends.linux.plan.restriction_spec import RestrictionSpec
    from stockade.backends.linux.runner.seccomp_supervisor import SeccompSupervisor

# Without this flag, older kernels slow a filtered process down with speculative execution mitigations.
_SECCOMP_FILTER_FLAG_SPEC_ALLOW = 1 << 2


def apply_restrictions(spec: RestrictionSpec, supervisor: SeccompSupervisor | None) -> None:
    if is_debug_log_enabled():
        _log_restrictions(spec)
    for directory in spec.directories_to_create:
        os.makedirs(directory, 0o700, exist_ok=True)
    # Commands must not ptrace() the runner, or read its memory or descriptors through /proc.
    syscalls.prctl(syscalls.PR_SET_DUMPABLE, 0)
    # Landlock and seccomp require this. It also stops root from regaining capabilities in execve().
    syscalls.prctl(syscalls.PR_SET_NO_NEW_PRIVS, 1)
    syscalls.prctl(syscalls.PR_SET_CHILD_SUBREAPER, 1)
    if spec.landlock_handled_rights:
        landlock_rules = list(_open_landlock_rules(spec))
        syscalls.apply_landlock_ruleset(spec.landlock_handled_rights, spec.landlock_scopes, landlock_rules)
        close_fds(fd for fd, _ in landlock_rules)
    _set_resource_limits(spec)
    if supervisor:
        supervisor.start()  # Its thread inherits the Landlock rules, but not the seccomp filter.
    if spec.capability_mask:
        syscalls.limit_bounding_set(spec.capability_mask)
    syscalls.limit_capabilities(spec.capability_mask)
    install_filter = supervisor.install_filter if supervisor else syscalls.install_seccomp_filter
    install_filter(spec.seccomp_program, _SECCOMP_FILTER_FLAG_SPEC_ALLOW)


def _log_restrictions(spec: RestrictionSpec) -> None:
    # `traced_rules` is omitted, because it contains the policy and the host's environment variables.
    log_debug(
        "Landlock handles rights %#x and scopes %#x", spec.landlock_handled_rights, spec.landlock_scopes
    )
    for path, rights in spec.landlock_rules:
        log_debug("Landlock allows rights %#x at %s", rights, path)
    log_debug(
        "seccomp filter: %d instructions, connect broker %s, tracer %s",
        len(spec.seccomp_program) // 8,
        "on" if spec.uses_connect_broker else "off",
        "on" if spec.traced_rules else "off",
    )
    log_debug(
        "capability mask %#x, RLIMIT_NOFILE %d, RLIMIT_NPROC %s",
        spec.capability_mask,
        spec.max_open_files,
        spec.max_processes or "unchanged",
    )


def _set_resource_limits(spec: RestrictionSpec) -> None:
    hard_file_limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (spec.max_open_files, hard_file_limit))
    if spec.max_processes:
        hard_process_limit = resource.getrlimit(resource.RLIMIT_NPROC)[1] % (1 << 64)  # RLIM_INFINITY is -1.
        resource.setrlimit(resource.RLIMIT_NPROC, (min(spec.max_processes, hard_process_limit),) * 2)


def _open_landlock_rules(spec: RestrictionSpec) -> Iterator[tuple[int, int]]:
    """Yield an open descriptor and the allowed rights for each Landlock rule."""
    for path, rights in spec.landlock_rules:
        try:
            fd = syscalls.open_without_symlinks(path)
        except (FileNotFoundError, PermissionError):
            continue  # Without a rule, access to `path` stays denied.
        yield fd, rights if stat.S_ISDIR(os.fstat(fd).st_mode) else rights & spec.landlock_file_rights

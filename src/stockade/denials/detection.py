"""The conversion of a command's output and traced system calls into denials, which runs in the client.

A command can forge both inputs, so each reported failure is verified against the rules and the host.
"""

from __future__ import annotations

import os
import stat
import time
from collections.abc import Iterable, Sequence
from itertools import chain

from stockade.backends.interface import Command, DeniedSyscall
from stockade.common.errors import StockadeError
from stockade.common.text import escape_control_characters
from stockade.denials import file_checks, network_checks
from stockade.denials.error_parser import FailedOperation, parse_failures
from stockade.denials.model import Denial
from stockade.denials.path_access import get_file_mode, resolve_parent_directory
from stockade.policy.base.paths import SymlinkResolver, is_windows_share
from stockade.policy.rules import READ, PathRules

MAX_DENIAL_COUNT = 100
_MAX_SYSCALL_COUNT = 2000
_MAX_CPU_SECONDS = 0.2  # The counts do not bound the time, since the command chooses the depth of each path.
_MAX_EVIDENCE_LENGTH = 500
_MAX_PATH_LENGTH = 4096
_MAX_COMPONENT_COUNT = 1000  # The path components in all the symlinks that one reported path traverses.
_CANNOT_EXECUTE_STATUS = 126


def find_denials(
    rules: PathRules,
    command: Command,
    returncode: int | None,
    outputs: Sequence[bytes],
    denied_syscalls: Sequence[DeniedSyscall],
    known_denials: Sequence[Denial],
) -> list[Denial]:
    """Return the confirmed denials in `outputs` and `denied_syscalls`.

    A target of `known_denials`, which come from the proxy and from git, is not reported again.
    """
    output_failures = parse_failures(outputs)
    if not (output_failures or denied_syscalls):
        return []
    if returncode == _CANNOT_EXECUTE_STATUS:  # The shell's EACCES is then from execve, not from a write.
        output_failures = [
            failure for failure in output_failures if failure.error != "EACCES" or failure.is_write
        ]
    reports: Iterable[DeniedSyscall | FailedOperation] = chain(
        dict.fromkeys(denied_syscalls[:_MAX_SYSCALL_COUNT]), dict.fromkeys(output_failures)
    )
    known_targets = {denial.target for denial in known_denials}
    known_targets |= {target.rpartition(":")[0] for target in known_targets}  # A message may omit the port.
    denials: dict[tuple[str, str], Denial] = {}
    deadline = time.thread_time() + _MAX_CPU_SECONDS
    for report in reports:
        if len(denials) == MAX_DENIAL_COUNT or time.thread_time() > deadline:
            break
        source = "trace" if isinstance(report, DeniedSyscall) else "output"
        try:
            failure = _convert_syscall(rules, report) if isinstance(report, DeniedSyscall) else report
            confirmed_denial = _confirm_failure(rules, failure, command.cwd)
        except (OSError, ValueError, StockadeError):
            continue  # The target is not a valid path or address.
        if confirmed_denial and confirmed_denial[1] not in known_targets:
            operation, target, reason, grant = confirmed_denial
            evidence = escape_control_characters(failure.evidence[:_MAX_EVIDENCE_LENGTH])
            denials.setdefault(
                (operation, target), Denial(operation, target, reason, source, evidence, grant)
            )
    return list(denials.values())


def _convert_syscall(rules: PathRules, syscall: DeniedSyscall) -> FailedOperation:
    """Return the failure that a program would report for `syscall`, so that both sources share one check."""
    target, evidence = syscall.target, syscall.evidence
    if syscall.operation == "connect":
        if not target.startswith("/"):
            return FailedOperation("network", target, evidence)
        # A socket that is bind-mounted into a container is missing from /proc/net/unix. It must belong to the
        # host, because no command can bind a socket at a read-only path.
        is_bind_mounted = rules.match_rule(target).access == READ and os.path.ismount(target)
        return FailedOperation("EACCES" if is_bind_mounted else "ECONNREFUSED", target, evidence)
    if syscall.operation != "write":
        return FailedOperation("ENOENT", target, evidence)
    is_entry_change = evidence.startswith(("unlink", "rmdir", "rename"))
    return FailedOperation(
        "EBUSY" if is_entry_change and rules.match_rule(target).access != READ else "EROFS",
        target,
        evidence,
        is_write=True,
        is_entry_change=is_entry_change,
        is_from_git=evidence.endswith(" by git"),
    )


def _confirm_failure(
    rules: PathRules, failure: FailedOperation, cwd: str
) -> file_checks.ConfirmedDenial | None:
    """Return the denial if the policy caused `failure`. A relative target is resolved against `cwd`."""
    error, target = failure.error, failure.target
    if error == "trust":
        return network_checks.confirm_trust_service(rules)
    if error in ("network", "forbidden"):
        return network_checks.confirm_address_connect(rules, target, is_permission_error=error == "forbidden")
    if error == "listen" and not target.startswith("/"):
        return network_checks.confirm_tcp_listen(rules, target)
    if not 0 < len(target) <= _MAX_PATH_LENGTH or "\0" in target or _is_network_share(rules, target):
        return None
    resolver = SymlinkResolver(_MAX_COMPONENT_COUNT)

    def resolve_path(path: str, directory: str) -> str:
        return resolver.resolve(os.path.join(directory, path))[0]

    absolute_path = os.path.join(cwd, os.path.expanduser(target) if target.startswith("~/") else target)
    # A symlink or `cwd` can also lead to a network share.
    if _is_network_share(rules, real_path := resolve_path(absolute_path, cwd)):
        return None
    if error == "listen":
        return network_checks.confirm_socket_bind(rules, real_path)
    if not failure.is_write and stat.S_ISSOCK(get_file_mode(real_path)):
        return network_checks.confirm_socket_connect(
            rules, real_path, is_permission_error=error in ("EACCES", "EPERM")
        )
    if error == "ECONNREFUSED":
        return None
    return file_checks.confirm_path_denial(
        rules, failure, resolve_parent_directory(absolute_path, cwd, resolve_path), real_path
    )


def _is_network_share(rules: PathRules, path: str) -> bool:
    return rules.host.system == "win32" and is_windows_share(path)

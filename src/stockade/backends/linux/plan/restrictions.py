"""Plans, in the monitor, the runner's Landlock rules, seccomp filter and capabilities."""

from __future__ import annotations

from stockade.backends.linux.plan import mounts
from stockade.backends.linux.plan.restriction_spec import RestrictionSpec
from stockade.backends.linux.plan.seccomp import SeccompFilterSpec, compile_filter

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator, Sequence

    from stockade.backends.linux.plan.kernel_features import KernelFeatures
    from stockade.policy.rules import PathRules

# Landlock's access rights and scopes. Those without a version exist since ABI 1.
WRITE_FILE = 1 << 1
READ_FILE = 1 << 2
MAKE_DEVICES = 1 << 6 | 1 << 11  # MAKE_CHAR and MAKE_BLOCK.
# REMOVE_DIR, REMOVE_FILE, MAKE_DIR, MAKE_REG, MAKE_SOCK, MAKE_FIFO and MAKE_SYM.
CHANGE_ENTRIES = 0b1_0111_1011_0000
REFER = 1 << 13  # ABI 2.
TRUNCATE = 1 << 14  # ABI 3.
IOCTL_DEV = 1 << 15  # ABI 5.
SCOPE_SOCKETS_AND_SIGNALS = 0b11  # ABI 6.
RESOLVE_UNIX = 1 << 16  # ABI 9.
FILE_RIGHTS = WRITE_FILE | READ_FILE | TRUNCATE | IOCTL_DEV | RESOLVE_UNIX  # Valid for a non-directory.

# CHOWN, DAC_OVERRIDE, FOWNER, FSETID, KILL, SETGID, SETUID and NET_BIND_SERVICE, which root needs for `tar x`
# or in another user's checkout. None of them grants access to mounts, devices or another process's memory.
ROOT_CAPABILITIES = 0b100_1111_1011
_TRACED_SYSCALLS = """
    open openat openat2 creat truncate mkdir mkdirat mknod mknodat rmdir unlink unlinkat rename renameat
    renameat2 link linkat symlink symlinkat chmod fchmodat chown lchown fchownat utimensat connect
"""


def plan_namespace_restrictions(
    rules: PathRules,
    operations: Sequence[mounts.MountOperation],
    kernel: KernelFeatures,
    is_traced: bool,
    *,
    inherits_host_mounts: bool = False,
) -> RestrictionSpec:
    """Plan the restrictions that complement the mounts, which cannot deny access to FIFOs and Unix sockets.

    With `inherits_host_mounts`, later host mounts appear writable, and only Landlock protects them.
    """
    abi = kernel.landlock_abi if kernel.landlock_abi > 1 else 0  # ABI 1 denies rename() across directories.
    # Handling TRUNCATE adds a Landlock check to every open(), even for reading. It is therefore handled only
    # if read-only mounts cannot deny every truncation.
    write_rights = WRITE_FILE | TRUNCATE if inherits_host_mounts else WRITE_FILE
    modify_rights = write_rights | CHANGE_ENTRIES | REFER
    landlock_rules = [
        (operation.target, write_rights if operation.action == mounts.DEVICE else modify_rights)
        for operation in operations
        if operation.action in (mounts.WRITABLE, mounts.OVERLAY, mounts.TEMP_SYMLINKS, mounts.DEVICE)
    ]
    landlock_rules += [("/dev/shm", modify_rights), (mounts.MQUEUE_PATH, modify_rights)]
    landlock_rules += [("/dev/pts", write_rights), ("/proc", write_rights)]
    handled_rights = (modify_rights | MAKE_DEVICES | RESOLVE_UNIX) & _get_supported_rights(abi)
    filter_spec = SeccompFilterSpec(
        unix_socket_mode="open" if kernel.can_restrict_unix_sockets else "brokered"
    )
    return _create_spec(rules, kernel, handled_rights, landlock_rules, filter_spec, is_traced)


def plan_landlock_restrictions(
    rules: PathRules,
    temp_directory: str,
    kernel: KernelFeatures,
    is_traced: bool,
    list_directory: Callable[[str], list[str]],
) -> RestrictionSpec:
    """Plan a sandbox that has only Landlock and seccomp. `temp_directory` is its only temp directory."""
    modify_rights = WRITE_FILE | READ_FILE | CHANGE_ENTRIES | REFER | TRUNCATE
    landlock_rules = [(path, modify_rights) for path in (*rules.writable_roots, temp_directory, "/dev/shm")]
    devices = (*mounts.BASIC_DEVICES, "/dev/ptmx", "/dev/pts", *rules.scan_results.devices)
    landlock_rules += [(path, WRITE_FILE | READ_FILE | TRUNCATE | IOCTL_DEV) for path in devices]
    landlock_rules += [(path, READ_FILE) for path in _iter_readable_subtrees(rules, list_directory)]
    supported_rights = _get_supported_rights(kernel.landlock_abi)
    handled_rights = (modify_rights | MAKE_DEVICES | IOCTL_DEV | RESOLVE_UNIX) & supported_rights
    filter_spec = SeccompFilterSpec(
        has_namespaces=False,
        allows_ip_sockets=rules.policy.network,
        unix_socket_mode="open" if kernel.can_restrict_unix_sockets else "pairs",
    )
    return _create_spec(rules, kernel, handled_rights, landlock_rules, filter_spec, is_traced)


def _create_spec(
    rules: PathRules,
    kernel: KernelFeatures,
    handled_rights: int,
    landlock_rules: list[tuple[str, int]],
    filter_spec: SeccompFilterSpec,
    is_traced: bool,
) -> RestrictionSpec:
    if is_traced:
        filter_spec = filter_spec.replace(traced_syscalls=tuple(_TRACED_SYSCALLS.split()))
    socket_rules = [(path, RESOLVE_UNIX) for path in rules.scan_results.sockets]
    return RestrictionSpec(
        landlock_handled_rights=handled_rights,
        landlock_scopes=SCOPE_SOCKETS_AND_SIGNALS if kernel.landlock_abi >= 6 else 0,
        landlock_rules=[
            (path, rights & handled_rights)
            for path, rights in landlock_rules + socket_rules
            if rights & handled_rights
        ],
        landlock_file_rights=FILE_RIGHTS,
        seccomp_program=compile_filter(filter_spec, kernel.machine),
        capability_mask=ROOT_CAPABILITIES if kernel.is_root else 0,
        uses_connect_broker=filter_spec.unix_socket_mode == "brokered",
        needs_supervisor=filter_spec.needs_supervisor,
        has_network_namespace=filter_spec.has_namespaces and not rules.policy.network,
        allowed_sockets=rules.scan_results.sockets,
        directories_to_create=[],
        traced_rules=rules.serialize() if is_traced else None,
    )


def _get_supported_rights(abi: int) -> int:
    added_rights = ((2, REFER), (3, TRUNCATE), (5, IOCTL_DEV), (9, RESOLVE_UNIX))
    return (REFER - 1 if abi else 0) | sum(right for min_abi, right in added_rights if abi >= min_abi)


def _iter_readable_subtrees(rules: PathRules, list_directory: Callable[[str], list[str]]) -> Iterator[str]:
    """Yield the siblings of each hidden path and of its ancestors, because a Landlock rule cannot deny."""
    # /dev is hidden because it contains the block devices.
    hidden_paths = {rule.path for rule in rules.sorted_rules if not rule.is_readable} | {"/dev"}
    ancestors = {ancestor for path in hidden_paths for ancestor in rules.path_style.iter_ancestors(path)}
    ancestors -= hidden_paths
    for rule in rules.sorted_rules:
        is_unhidden = rule.is_readable and not rules.match_parent_rule(rule.path).is_readable
        if is_unhidden and rule.path not in ancestors:
            yield rule.path
    for directory in sorted(ancestors):
        if rules.match_rule(directory).is_readable:
            paths = (f"{directory}/{name}" for name in list_directory(directory or "/"))
            yield from (path for path in paths if path not in ancestors and path not in hidden_paths)

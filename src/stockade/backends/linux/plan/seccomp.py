"""Compiles the seccomp filter to a BPF program. The monitor compiles it, and the runner installs it."""

from __future__ import annotations

import struct

from stockade.backends.linux.bindings.syscall_numbers import AUDIT_ARCH, SYSCALL_NUMBERS
from stockade.common.record import Record

# Instructions of the form (opcode, jump if true, jump if false, constant). Every branch ends in a return.
BpfCode = list[tuple[int, int, int, int]]

_LOAD, _AND, _JUMP_IF_EQUAL, _JUMP_IF_AT_LEAST, _RETURN = 0x20, 0x54, 0x15, 0x35, 0x06
_NUMBER_OFFSET, _ARCH_OFFSET, _ARGUMENTS_OFFSET = 0, 4, 16  # In struct seccomp_data.
_CLONE_NEWNS = 0x20000
_X32_SYSCALL_BIT = 0x40000000

_ALLOW: BpfCode = [(_RETURN, 0, 0, 0x7FFF0000)]
_NOTIFY: BpfCode = [(_RETURN, 0, 0, 0x7FC00000)]
_KILL: BpfCode = [(_RETURN, 0, 0, 0x80000000)]
# SECCOMP_RET_ERRNO with Linux's error numbers, which differ from those of `errno` on other systems.
_RETURN_EPERM, _RETURN_EACCES, _RETURN_ENOSYS, _RETURN_EAFNOSUPPORT = (
    [(_RETURN, 0, 0, 0x50000 | error_number)] for error_number in (1, 13, 38, 97)
)

_AF_UNIX, _AF_INET, _AF_INET6, _AF_NETLINK = 1, 2, 10, 16
_SOCK_STREAM, _SOCK_SEQPACKET, _SOCK_TYPE_MASK = 1, 5, 0xF
_NETLINK_ROUTE, _NETLINK_SOCK_DIAG, _NETLINK_KOBJECT_UEVENT = 0, 4, 15
_TIOCSTI, _TIOCLINUX = 0x5412, 0x541C
# A snapshot would copy hidden files into the workspace without the mounts that hide them. The requests are
# BTRFS_IOC_SNAP_CREATE and its V2, BTRFS_IOC_SNAP_DESTROY_V2 (by ID), and BCH_IOCTL_SUBVOLUME_CREATE.
_SNAPSHOT_IOCTLS = (0x50009401, 0x50009417, 0x5000943F, 0x4020BC10)
# O_RDWR | O_DSYNC marks the runner's openat() of a terminal in posix_spawn(). Tracing that call would
# deadlock, because the runner holds the GIL that the supervisor needs.
_TERMINAL_OPEN_FLAGS = 0o10002

# The mount calls could remove the sandbox's mounts, open_by_handle_at() bypasses paths, the keyrings hold
# the user's Kerberos tickets, and syslog() and bpf() expose the activity of other processes.
_DENIED_SYSCALLS = """
    mount umount2 pivot_root open_tree open_tree_attr move_mount fsopen fsconfig fsmount fspick mount_setattr
    open_by_handle_at add_key request_key keyctl syslog bpf
"""
# A filter cannot inspect what these calls do, and programs fall back to other calls after ENOSYS.
# clone3() could also start a process in another cgroup, outside the sandbox's limits.
_UNIMPLEMENTED_SYSCALLS = "io_uring_setup io_uring_enter io_uring_register clone3"
_IPC_SYSCALLS = """
    msgget msgsnd msgrcv msgctl semget semop semtimedop semctl shmget shmat shmctl mq_open mq_unlink
"""
# The calls that change the scheduling of another process, and the index of their PID argument.
_PID_INDEX_BY_SYSCALL = {
    "sched_setaffinity": 0,
    "sched_setattr": 0,
    "sched_setparam": 0,
    "sched_setscheduler": 0,
    "setpriority": 1,
    "ioprio_set": 1,
}


class SeccompFilterSpec(Record):
    # Without namespaces, only the filter isolates commands from the host's IPC objects and processes.
    has_namespaces: bool = True
    allows_ip_sockets: bool = True  # In whichever network namespace the commands run.
    # "open" if Landlock restricts connect(), "brokered" if the runner performs it, or "pairs" to allow
    # only socketpair().
    unix_socket_mode: str = "open"
    traced_syscalls: tuple[str, ...] = ()  # The kernel notifies the supervisor of each of these calls.

    @property
    def needs_supervisor(self) -> bool:
        return self.unix_socket_mode == "brokered" or bool(self.traced_syscalls)


def compile_filter(spec: SeccompFilterSpec, machine: str) -> bytes:
    handlers = dict.fromkeys(spec.traced_syscalls, _NOTIFY)
    if "openat" in handlers:
        handlers["openat"] = _switch_on_argument(2, {_TERMINAL_OPEN_FLAGS: _ALLOW}, _NOTIFY)
    handlers |= dict.fromkeys(_DENIED_SYSCALLS.split(), _RETURN_EPERM)
    handlers |= dict.fromkeys(_UNIMPLEMENTED_SYSCALLS.split(), _RETURN_ENOSYS)
    handlers["ioctl"] = _switch_on_argument(
        1, dict.fromkeys((_TIOCSTI, _TIOCLINUX, *_SNAPSHOT_IOCTLS), _RETURN_EPERM), _ALLOW
    )
    # A command's own mount namespace would be a copy of the mount tree that repairs do not update.
    handlers |= dict.fromkeys(
        ("clone", "unshare"), _switch_on_argument(0, {0: _ALLOW}, _RETURN_EPERM, mask=_CLONE_NEWNS)
    )
    # A PID of -1 selects every process on a CPU, including the host's.
    handlers["perf_event_open"] = _switch_on_argument(1, {0xFFFFFFFF: _RETURN_EACCES}, _ALLOW)
    handlers |= _build_socket_handlers(spec) | _build_process_handlers(spec)

    numbers = SYSCALL_NUMBERS[machine]
    # ioctl() and prlimit64() come first, because the kernel cannot cache a result that depends on arguments.
    cases = {numbers[name]: handlers[name] for name in ("ioctl", "prlimit64", *handlers) if name in numbers}
    # Other calling conventions, such as i386 and x32, have different system call numbers.
    code = [(_LOAD, 0, 0, _ARCH_OFFSET), (_JUMP_IF_EQUAL, 1, 0, AUDIT_ARCH[machine]), *_KILL]
    code += [(_LOAD, 0, 0, _NUMBER_OFFSET), (_JUMP_IF_AT_LEAST, 0, 1, _X32_SYSCALL_BIT), *_RETURN_ENOSYS]
    code += _build_switch(cases, _ALLOW)
    return b"".join([struct.pack("<HBBI", *instruction) for instruction in code])


def _build_socket_handlers(spec: SeccompFilterSpec) -> dict[str, BpfCode]:
    unix_handler = _ALLOW
    if spec.unix_socket_mode != "open":
        # A datagram socket can name its peer in sendto(), which bypasses the broker of connect().
        connection_types = dict.fromkeys((_SOCK_STREAM, _SOCK_SEQPACKET), _ALLOW)
        unix_handler = _switch_on_argument(1, connection_types, _RETURN_EACCES, mask=_SOCK_TYPE_MASK)
    netlink_protocols = dict.fromkeys((_NETLINK_ROUTE, _NETLINK_SOCK_DIAG, _NETLINK_KOBJECT_UEVENT), _ALLOW)
    # An allowlist, because network namespaces do not isolate some families, such as AF_VSOCK.
    families = dict.fromkeys((_AF_INET, _AF_INET6), _ALLOW if spec.allows_ip_sockets else _RETURN_EACCES)
    families[_AF_UNIX] = _RETURN_EACCES if spec.unix_socket_mode == "pairs" else unix_handler
    families[_AF_NETLINK] = _switch_on_argument(2, netlink_protocols, _RETURN_EAFNOSUPPORT)
    handlers = {
        "socket": _switch_on_argument(0, families, _RETURN_EAFNOSUPPORT),
        "socketpair": _switch_on_argument(0, {_AF_UNIX: unix_handler}, _RETURN_EAFNOSUPPORT),
    }
    return handlers | {"connect": _NOTIFY} if spec.unix_socket_mode == "brokered" else handlers


def _build_process_handlers(spec: SeccompFilterSpec) -> dict[str, BpfCode]:
    def restrict_by_pid(pid_index: int, restriction: BpfCode, runner_has_threads: bool = False) -> BpfCode:
        """Apply `restriction` if the PID argument could refer to the runner or to a host process."""
        if spec.has_namespaces and not runner_has_threads:
            return _switch_on_argument(pid_index, {1: restriction}, _ALLOW)  # PID 1 is the runner.
        # Only PID 0, the caller itself, is known to be neither a host process nor a thread of the runner.
        return _switch_on_argument(pid_index, {0: _ALLOW}, restriction)

    # The new_limit argument of prlimit64() is a pointer, which is NULL only if both 32-bit words are 0.
    check_high_word = _switch_on_argument(2, {0: _ALLOW}, _RETURN_EPERM, is_high_word=True)
    deny_new_limit = _switch_on_argument(2, {0: check_high_word}, _RETURN_EPERM)
    handlers = {name: restrict_by_pid(index, _RETURN_EPERM) for name, index in _PID_INDEX_BY_SYSCALL.items()}
    # These calls can also select all processes of a user, so only PRIO_PROCESS and IOPRIO_WHO_PROCESS pass.
    for name, process_selector in (("setpriority", 0), ("ioprio_set", 1)):
        handlers[name] = _switch_on_argument(0, {process_selector: handlers[name]}, _RETURN_EPERM)
    handlers["prlimit64"] = restrict_by_pid(0, deny_new_limit, runner_has_threads=spec.needs_supervisor)
    return handlers if spec.has_namespaces else handlers | dict.fromkeys(_IPC_SYSCALLS.split(), _RETURN_EPERM)


def _build_switch(cases: dict[int, BpfCode], default: BpfCode) -> BpfCode:
    """Return code that branches on the value in the accumulator."""
    code: BpfCode = []
    for value, handler in cases.items():
        code += [(_JUMP_IF_EQUAL, 0, len(handler), value), *handler]
    return code + default


def _switch_on_argument(
    index: int, cases: dict[int, BpfCode], default: BpfCode, *, mask: int = 0, is_high_word: bool = False
) -> BpfCode:
    """Return code that branches on one 32-bit word of an argument. For an `int`, only the low word counts."""
    code: BpfCode = [(_LOAD, 0, 0, _ARGUMENTS_OFFSET + 8 * index + 4 * is_high_word)]
    if mask:
        code.append((_AND, 0, 0, mask))
    return code + _build_switch(cases, default)

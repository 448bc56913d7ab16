"""Wrappers of the system calls that Python does not provide. Constants have the kernel's names."""

from __future__ import annotations

import ctypes
import os
import select
import struct
import sys

assert sys.platform == "linux"

from stockade.backends.linux.bindings.syscall_numbers import SYSCALL_NUMBERS

CLONE_NEWNS = 0x20000
CLONE_NEWIPC = 0x8000000
CLONE_NEWUSER = 0x10000000
CLONE_NEWPID = 0x20000000
CLONE_NEWNET = 0x40000000

AT_FDCWD = -100
AT_EMPTY_PATH = 0x1000
AT_RECURSIVE = 0x8000
MOUNT_ATTR_RDONLY = 0x1
MOUNT_ATTR_NOSUID = 0x2
MOUNT_ATTR_NODEV = 0x4
MOUNT_ATTR_NOEXEC = 0x8
MS_BIND = 0x1000
MS_PRIVATE = 0x40000
OPEN_TREE_CLONE = 0x1
MOVE_MOUNT_F_EMPTY_PATH = 0x4
MOVE_MOUNT_T_EMPTY_PATH = 0x40
FSCONFIG_SET_FLAG = 0
FSCONFIG_SET_STRING = 1
FSCONFIG_CMD_CREATE = 6
FSCONFIG_CMD_RECONFIGURE = 7
FSPICK_EMPTY_PATH = 0x8
RESOLVE_NO_SYMLINKS = 0x4
RESOLVE_IN_ROOT = 0x10

SIGKILL = 9
SIGCHLD = 17
SIG_BLOCK = 0
PR_SET_PDEATHSIG = 1
PR_SET_DUMPABLE = 4
PR_CAPBSET_DROP = 24
PR_SET_CHILD_SUBREAPER = 36
PR_SET_NO_NEW_PRIVS = 38
PR_CAP_AMBIENT = 47
PR_CAP_AMBIENT_RAISE = 2
CAP_SYS_PTRACE = 19
RLIMIT_NOFILE = 7

_CLOEXEC = 1  # FSOPEN_CLOEXEC, FSMOUNT_CLOEXEC, FSPICK_CLOEXEC and MFD_CLOEXEC.
_CAPABILITY_VERSION_3 = 0x20080522

MACHINE = os.uname().machine
_syscall_numbers = SYSCALL_NUMBERS.get(MACHINE, {})
_libc_syscall = ctypes.CDLL(None, use_errno=True).syscall
_libc_syscall.restype = ctypes.c_long
# A function of a PyDLL keeps the GIL, which makes the call faster. Use it only for calls that never block.
libc_holding_gil = ctypes.PyDLL(None, use_errno=True)
get_current_cpu = libc_holding_gil.sched_getcpu


def syscall(name: str, *args: object) -> int:
    """Invoke the system call `name`, or raise `OSError`. Strings and buffers are passed as pointers."""
    c_args = [
        ctypes.c_long(arg) if isinstance(arg, int) else os.fsencode(arg) if isinstance(arg, str) else arg
        for arg in args
    ]
    result: int = _libc_syscall(ctypes.c_long(_syscall_numbers[name]), *c_args)
    if result < 0:
        error_number = ctypes.get_errno()
        raise OSError(error_number, f"{name}: {os.strerror(error_number)}")
    return result


def prctl(option: int, value: int) -> None:
    syscall("prctl", option, value, 0, 0, 0)


def open_without_symlinks(path: str, flags: int = os.O_PATH, root_fd: int | None = None) -> int:
    """Open `path`, inside `root_fd` if given, without following a symlink that a command could have created.

    With O_PATH, the last component may be a symlink, and the symlink itself is opened.
    """
    resolve_flags = RESOLVE_NO_SYMLINKS if root_fd is None else RESOLVE_NO_SYMLINKS | RESOLVE_IN_ROOT
    open_how = struct.pack("3Q", flags | os.O_NOFOLLOW | os.O_CLOEXEC, 0, resolve_flags)
    try:
        return syscall("openat2", AT_FDCWD if root_fd is None else root_fd, path, open_how, len(open_how))
    except OSError as error:
        raise OSError(error.errno, os.strerror(error.errno or 0), path) from None


def set_mount_attributes(mount_fd: int, attributes: int) -> None:
    """Set `attributes` on `mount_fd` and its submounts, and stop the propagation of later host mounts."""
    mount_attr = struct.pack("4Q", attributes, 0, MS_PRIVATE, 0)
    syscall("mount_setattr", mount_fd, b"", AT_EMPTY_PATH | AT_RECURSIVE, mount_attr, len(mount_attr))


def clone_mount(source_fd: int, attributes: int) -> int:
    """Return a detached, recursive bind mount of `source_fd`."""
    flags = OPEN_TREE_CLONE | os.O_CLOEXEC | AT_EMPTY_PATH | AT_RECURSIVE
    set_mount_attributes(mount_fd := syscall("open_tree", source_fd, b"", flags), attributes)
    return mount_fd


def create_mount(filesystem_type: str, attributes: int, **options: str | None) -> int:
    """Return a detached mount of a new file system. An option whose value is None is a flag."""
    context_fd = syscall("fsopen", filesystem_type, _CLOEXEC)
    try:
        for key, value in {"source": filesystem_type, **options}.items():
            command = FSCONFIG_SET_FLAG if value is None else FSCONFIG_SET_STRING
            syscall("fsconfig", context_fd, command, key, value, 0)
        syscall("fsconfig", context_fd, FSCONFIG_CMD_CREATE, None, None, 0)
        return syscall("fsmount", context_fd, _CLOEXEC, attributes)
    finally:
        os.close(context_fd)


def attach_mount_to_fd(mount_fd: int, target_fd: int) -> None:
    syscall("move_mount", mount_fd, b"", target_fd, b"", MOVE_MOUNT_F_EMPTY_PATH | MOVE_MOUNT_T_EMPTY_PATH)


def attach_mount(mount_fd: int, path: str, root_fd: int | None = None) -> None:
    target_fd = open_without_symlinks(path, root_fd=root_fd)
    try:
        attach_mount_to_fd(mount_fd, target_fd)
    finally:
        os.close(target_fd)


def open_filesystem_context(mount_fd: int) -> int:
    return syscall("fspick", mount_fd, b"", _CLOEXEC | FSPICK_EMPTY_PATH)


def drop_dentry_cache(context_fd: int) -> None:
    """Reconfigure a file system without any change, which drops its cached (and possibly stale) dentries."""
    syscall("fsconfig", context_fd, FSCONFIG_CMD_RECONFIGURE, None, None, 0)


def limit_capabilities(capability_mask: int) -> None:
    """Drop each capability of this thread that is not in `capability_mask`, a mask of the first 32."""
    header, capability_sets = _get_capabilities()
    permitted_mask = capability_sets[1] & capability_mask
    syscall("capset", header, struct.pack("6I", permitted_mask, permitted_mask, 0, 0, 0, 0))


def raise_ambient_capability(capability: int) -> None:
    """Preserve the permitted `capability` across execve(). `limit_capabilities` reverts this."""
    header, capability_sets = _get_capabilities()
    syscall("capset", header, struct.pack("6I", *capability_sets[:2], 1 << capability, *capability_sets[3:]))
    syscall("prctl", PR_CAP_AMBIENT, PR_CAP_AMBIENT_RAISE, capability, 0, 0)


def _get_capabilities() -> tuple[object, tuple[int, ...]]:
    """Return the capget() header, and the effective, permitted and inheritable sets (low words first)."""
    header = ctypes.create_string_buffer(struct.pack("Ii", _CAPABILITY_VERSION_3, 0))
    syscall("capget", header, capability_data := ctypes.create_string_buffer(24))
    return header, struct.unpack("6I", capability_data)


def limit_bounding_set(capability_mask: int) -> None:
    try:
        for capability in range(64):
            if not capability_mask >> capability & 1:
                prctl(PR_CAPBSET_DROP, capability)
    except OSError:
        # EINVAL after the kernel's last capability, or EPERM without CAP_SETPCAP. EPERM is harmless,
        # because execve() cannot add a capability under no_new_privs.
        pass


def write_kernel_setting(path: str, value: object) -> None:
    """Write `value` to `path` in a single write(), as procfs and cgroupfs require."""
    with open(path, "wb", buffering=0) as file:
        file.write(str(value).encode())


def raise_open_file_limit() -> int:
    """Raise the soft RLIMIT_NOFILE to the hard limit, and return the previous soft limit.

    Importing `resource` for this would add about 1% to the time of a one-shot command.
    """
    syscall("prlimit64", 0, RLIMIT_NOFILE, None, limits := (ctypes.c_long * 2)())
    syscall("prlimit64", 0, RLIMIT_NOFILE, struct.pack("2q", limits[1], limits[1]), None)
    return int(limits[0])


def migrate_to_another_cpu(child_pid: int) -> None:
    """Move `child_pid` off this CPU. A new process often waits for its parent's CPU while another is idle.

    On two CPUs, this saves 6% of the time of a one-shot command.
    """
    allowed_cpus = os.sched_getaffinity(0)
    if other_cpus := allowed_cpus - {get_current_cpu()}:
        try:
            os.sched_setaffinity(child_pid, other_cpus)
            os.sched_setaffinity(child_pid, allowed_cpus)
        except OSError:
            pass  # The child has exited. The caller detects that when it reads from the child's socket.


def create_signalfd(signal_number: int) -> int:
    """Block `signal_number` in this thread, and return a signalfd that receives it."""
    signal_mask = struct.pack("Q", 1 << signal_number - 1)
    syscall("rt_sigprocmask", SIG_BLOCK, signal_mask, None, len(signal_mask))
    return syscall("signalfd4", -1, signal_mask, len(signal_mask), os.O_CLOEXEC)


def create_memfd(name: str) -> int:
    return syscall("memfd_create", name, _CLOEXEC)  # The Pythons of conda and uv lack `os.memfd_create`.


def has_message_queues() -> bool:
    return os.access("/proc/sys/fs/mqueue", os.F_OK)


def pidfd_open(pid: int) -> int:
    return syscall("pidfd_open", pid, 0)  # The Pythons of conda and uv lack `os.pidfd_open`.


def kill_process(pidfd: int) -> None:
    try:
        syscall("pidfd_send_signal", pidfd, SIGKILL, None, 0)
    except ProcessLookupError:
        pass


def kill_process_and_wait(pidfd: int) -> None:
    kill_process(pidfd)
    wait_until_readable(pidfd, None)


def wait_until_readable(fd: int, timeout_seconds: float | None) -> bool:
    poller = select.poll()
    poller.register(fd, select.POLLIN)
    return bool(poller.poll(None if timeout_seconds is None else timeout_seconds * 1000))


def get_landlock_abi() -> int:
    """Return Landlock's ABI version, or 0 if Landlock is unavailable."""
    try:
        return syscall("landlock_create_ruleset", None, 0, 1)  # LANDLOCK_CREATE_RULESET_VERSION
    except OSError:
        return 0


def apply_landlock_ruleset(handled_rights: int, scopes: int, rules: list[tuple[int, int]]) -> None:
    """Deny `handled_rights` to this thread, except that each (fd, rights) in `rules` allows a subtree."""
    ruleset_attr = struct.pack("3Q", handled_rights, 0, scopes)
    ruleset_fd = syscall("landlock_create_ruleset", ruleset_attr, len(ruleset_attr), 0)
    for fd, rights in rules:
        # 1 is LANDLOCK_RULE_PATH_BENEATH.
        syscall("landlock_add_rule", ruleset_fd, 1, struct.pack("=Qi", rights, fd), 0)
    syscall("landlock_restrict_self", ruleset_fd, 0)
    os.close(ruleset_fd)


def install_seccomp_filter(program: bytes, flags: int) -> int:
    """Apply the BPF `program` to this thread. Return the listener's descriptor if `flags` requests one."""
    instructions = ctypes.create_string_buffer(program)
    sock_fprog = struct.pack("HP", len(program) // 8, ctypes.addressof(instructions))
    return syscall("seccomp", 1, flags, sock_fprog)  # SECCOMP_SET_MODE_FILTER

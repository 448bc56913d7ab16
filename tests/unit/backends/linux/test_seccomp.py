"""The seccomp filter, run in a BPF interpreter so that both architectures are tested on one host."""

from support.marks import require_platform

require_platform("linux")

import os
import re
import struct
from pathlib import Path

import pytest

from stockade.backends.linux.bindings.syscall_numbers import AUDIT_ARCH, SYSCALL_NUMBERS
from stockade.backends.linux.plan.seccomp import SeccompFilterSpec, compile_filter

ALLOW, NOTIFY, KILL = 0x7FFF0000, 0x7FC00000, 0x80000000
EPERM, EACCES, ENOSYS, EAFNOSUPPORT = (0x50000 | error_number for error_number in (1, 13, 38, 97))
BPF_RET, BPF_LD, BPF_AND, BPF_JEQ, BPF_JGE = 0x06, 0x20, 0x54, 0x15, 0x35
AUDIT_ARCH_I386, I386_MOUNT_NUMBER, X32_SYSCALL_BIT = 0x40000003, 21, 0x40000000

DEFAULT_SPEC = SeccompFilterSpec()
BROKERED_SPEC = SeccompFilterSpec(unix_socket_mode="brokered")
NO_NAMESPACES_SPEC = SeccompFilterSpec(
    has_namespaces=False, allows_ip_sockets=False, unix_socket_mode="pairs"
)


def evaluate_filter(program, audit_arch, syscall_number, *arguments):
    seccomp_data = struct.pack(
        "<IIQ6Q", syscall_number, audit_arch, 0, *arguments, *[0] * (6 - len(arguments))
    )
    instructions = list(struct.iter_unpack("<HBBI", program))
    program_counter = accumulator = 0
    while True:
        opcode, true_offset, false_offset, constant = instructions[program_counter]
        program_counter += 1
        if opcode == BPF_RET:
            return constant
        if opcode == BPF_LD:
            (accumulator,) = struct.unpack_from("<I", seccomp_data, constant)
        elif opcode == BPF_AND:
            accumulator &= constant
        else:
            is_true = {BPF_JEQ: accumulator == constant, BPF_JGE: accumulator >= constant}[opcode]
            program_counter += true_offset if is_true else false_offset


@pytest.mark.parametrize("machine", SYSCALL_NUMBERS)
@pytest.mark.parametrize(
    ("spec", "syscall_name", "arguments", "expected_action"),
    [
        (DEFAULT_SPEC, "openat", (), ALLOW),
        (DEFAULT_SPEC, "mount_setattr", (), EPERM),
        (DEFAULT_SPEC, "io_uring_setup", (), ENOSYS),
        (DEFAULT_SPEC, "ioctl", (0, 0x5401), ALLOW),  # TCGETS
        (DEFAULT_SPEC, "ioctl", (0, 1 << 32 | 0x5412), EPERM),  # TIOCSTI. The kernel ignores the high word.
        (DEFAULT_SPEC, "ioctl", (0, 0x50009417), EPERM),  # BTRFS_IOC_SNAP_CREATE_V2
        (DEFAULT_SPEC, "ioctl", (0, 0x40049409), ALLOW),  # FICLONE, for `cp --reflink`.
        (DEFAULT_SPEC, "clone", (0x10020011,), EPERM),  # CLONE_NEWUSER | CLONE_NEWNS | SIGCHLD
        (DEFAULT_SPEC, "unshare", (0x10000000,), ALLOW),  # CLONE_NEWUSER
        (DEFAULT_SPEC, "setpriority", (2, 0), EPERM),  # PRIO_USER
        (DEFAULT_SPEC, "setpriority", (0, 0), ALLOW),  # PRIO_PROCESS
        (DEFAULT_SPEC, "socket", (2, 1), ALLOW),  # AF_INET
        (DEFAULT_SPEC, "socket", (40, 1), EAFNOSUPPORT),  # AF_VSOCK
        (DEFAULT_SPEC, "socket", (16, 3, 2), EAFNOSUPPORT),  # AF_NETLINK, NETLINK_USERSOCK
        (DEFAULT_SPEC, "socket", (1, 2), ALLOW),  # AF_UNIX, SOCK_DGRAM
        (DEFAULT_SPEC, "prlimit64", (1, 7, 0), ALLOW),  # Reads a limit of the runner.
        (DEFAULT_SPEC, "prlimit64", (1, 7, 1 << 32), EPERM),  # Sets a limit of the runner.
        (DEFAULT_SPEC, "prlimit64", (5, 7, 8), ALLOW),
        (BROKERED_SPEC, "prlimit64", (2, 7, 8), EPERM),  # PID 2 is a thread of the runner.
        (BROKERED_SPEC, "connect", (), NOTIFY),
        (BROKERED_SPEC, "socket", (1, 1 | 0o2000000), ALLOW),  # SOCK_STREAM | SOCK_CLOEXEC
        (BROKERED_SPEC, "socket", (1, 3), EACCES),  # SOCK_RAW
        (BROKERED_SPEC, "socketpair", (1, 2 | 0o4000), EACCES),  # SOCK_DGRAM | SOCK_NONBLOCK
        (NO_NAMESPACES_SPEC, "socket", (10, 1), EACCES),  # AF_INET6
        (NO_NAMESPACES_SPEC, "socket", (1, 1), EACCES),
        (NO_NAMESPACES_SPEC, "socketpair", (1, 1), ALLOW),
        (NO_NAMESPACES_SPEC, "shmat", (), EPERM),
        (SeccompFilterSpec(traced_syscalls=("openat", "open")), "openat", (), NOTIFY),
    ],
)
def test_filter_for_each_syscall_returns_expected_action(
    machine, spec, syscall_name, arguments, expected_action
):
    program, syscall_number = compile_filter(spec, machine), SYSCALL_NUMBERS[machine][syscall_name]
    assert evaluate_filter(program, AUDIT_ARCH[machine], syscall_number, *arguments) == expected_action


def test_filter_with_other_calling_convention_denies_syscall():
    program = compile_filter(DEFAULT_SPEC, "x86_64")
    assert evaluate_filter(program, AUDIT_ARCH_I386, I386_MOUNT_NUMBER) == KILL
    x32_mount_number = X32_SYSCALL_BIT | SYSCALL_NUMBERS["x86_64"]["mount"]
    assert evaluate_filter(program, AUDIT_ARCH["x86_64"], x32_mount_number) == ENOSYS


def test_syscall_numbers_match_kernel_headers():
    header_names = {"x86_64": "x86_64-linux-gnu/asm/unistd_64.h", "aarch64": "asm-generic/unistd.h"}
    header_paths = {
        machine: path
        for machine, name in header_names.items()
        if (path := Path("/usr/include", name)).exists()
    }
    if not header_paths and not os.environ.get("CI"):
        pytest.skip("the kernel headers are not installed")
    assert header_paths
    for machine, path in header_paths.items():
        definitions = re.findall(r"#define __NR(?:3264)?_(\w+)\s+(\d+)", path.read_text())
        expected_numbers = {name: int(number) for name, number in definitions}
        actual_numbers = {
            name: number for name, number in SYSCALL_NUMBERS[machine].items() if name in expected_numbers
        }
        assert len(actual_numbers) > 60
        assert actual_numbers.items() <= expected_numbers.items()

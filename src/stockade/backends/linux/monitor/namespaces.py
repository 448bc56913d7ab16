"""Creates the sandbox's namespaces in the monitor, and starts the runner as their first process.

The monitor switches between two mount namespaces. The host namespace is a private copy of the host's
mounts, and the sandbox namespace starts as a read-only copy of those.
"""

from __future__ import annotations

import os
import struct
import sys

assert sys.platform == "linux"

import fcntl

from stockade.backends.linux.bindings import syscalls
from stockade.backends.linux.ipc.monitor_protocol import (
    MAP_IDS,
    BuilderUnavailableError,
    BuildRequest,
    SandboxChannels,
)
from stockade.backends.posix.channel import Channel
from stockade.backends.posix.helper_process import build_interpreter_argv, exec_with_fds, fork_and_run
from stockade.common.lowlevel import c_socket

DEFAULT_ATTRIBUTES = syscalls.MOUNT_ATTR_NOSUID | syscalls.MOUNT_ATTR_NODEV
READ_ONLY_ATTRIBUTES = DEFAULT_ATTRIBUTES | syscalls.MOUNT_ATTR_RDONLY

_UNSHARE_FLAGS = syscalls.CLONE_NEWUSER | syscalls.CLONE_NEWNS | syscalls.CLONE_NEWPID | syscalls.CLONE_NEWIPC
_SIOCSIFFLAGS = 0x8914
_IFF_UP = 1


class SandboxNamespaces:
    def __init__(self, request: BuildRequest, channels: SandboxChannels) -> None:
        """Enter new namespaces and fork the runner, or raise `BuilderUnavailableError`."""
        try:
            syscalls.syscall("unshare", _UNSHARE_FLAGS)
            # Only a process outside the user namespace can map more than one ID.
            channels.control.send((MAP_IDS, None))
            if error_message := channels.control.receive()[0]:
                raise BuilderUnavailableError(error_message)
            syscalls.prctl(syscalls.PR_SET_DUMPABLE, 0)
            self._host_namespace_fd = _configure_mount_namespace(0)
            syscalls.syscall("unshare", syscalls.CLONE_NEWNS)
            self._sandbox_namespace_fd = _configure_mount_namespace(READ_ONLY_ATTRIBUTES)
            self.runner_channel, remote_end = Channel.create_pair()
            self.runner_pid = fork_and_run(lambda: self._run_forked_runner(request, channels, remote_end))
            syscalls.migrate_to_another_cpu(self.runner_pid)
            remote_end.close()
            # The staging tmpfs holds the generated files and directories, and the mounts for rename
            # protection. Commands cannot reach it, because the new /dev is later mounted on top.
            self.staging_fd = syscalls.create_mount("tmpfs", DEFAULT_ATTRIBUTES, mode="0700")
            syscalls.attach_mount(self.staging_fd, "/dev")
            self.enter_host_namespace()
        except OSError as error:
            raise BuilderUnavailableError(error.strerror) from None

    def enter_host_namespace(self) -> None:
        syscalls.syscall("setns", self._host_namespace_fd, syscalls.CLONE_NEWNS)

    def enter_sandbox_namespace(self) -> None:
        syscalls.syscall("setns", self._sandbox_namespace_fd, syscalls.CLONE_NEWNS)

    def wait_until_runner_loaded(self) -> None:
        """Wait until the runner has imported all of its modules, which a mount may be about to hide."""
        if error_message := self.runner_channel.receive()[0]:
            raise BuilderUnavailableError(error_message)

    def _run_forked_runner(
        self, request: BuildRequest, channels: SandboxChannels, monitor_channel: Channel
    ) -> None:
        # The runner is PID 1, so if the monitor dies the kernel kills every process in the PID namespace.
        syscalls.prctl(syscalls.PR_SET_PDEATHSIG, syscalls.SIGKILL)
        self.runner_channel.close()
        try:
            if request.has_network_namespace:
                _create_network_namespace()
            _mount_proc(is_root=request.kernel_features.is_root)
        except OSError as error:
            monitor_channel.send(error.strerror)
            return
        optional_modules = ["seccomp_supervisor"] * request.needs_supervisor
        optional_modules += ["syscall_tracer"] * request.is_traced
        runner_channels = (channels.requests, channels.socket_requests, monitor_channel)
        if request.is_one_shot:
            from stockade.backends.linux.runner.main import run_runner

            run_runner(*runner_channels, optional_modules, is_one_shot=True)
        else:
            # execve() moves /proc/self/exe to a read-only mount. `_OneShotRunner` explains why that matters.
            syscalls.raise_ambient_capability(syscalls.CAP_SYS_PTRACE)
            exec_with_fds(
                [*build_interpreter_argv("stockade.backends.linux.runner.main"), *optional_modules],
                [channel.fd for channel in runner_channels],
            )


def _configure_mount_namespace(attributes: int) -> int:
    """Make each mount of the current namespace private, set `attributes`, and return the namespace's fd."""
    root_fd = syscalls.open_without_symlinks("/")
    syscalls.set_mount_attributes(root_fd, attributes)
    os.close(root_fd)
    return os.open("/proc/self/ns/mnt", os.O_RDONLY)


def _create_network_namespace() -> None:
    """Enter a new network namespace, and bring its loopback interface up."""
    syscalls.syscall("unshare", syscalls.CLONE_NEWNET)
    ioctl_socket = c_socket.socket(c_socket.AF_INET, c_socket.SOCK_DGRAM)
    fcntl.ioctl(ioctl_socket.fileno(), _SIOCSIFFLAGS, struct.pack("16sh22x", b"lo", _IFF_UP))
    ioctl_socket.close()


def _mount_proc(*, is_root: bool) -> None:
    """Mount a new /proc. The kernel rejects this if a container runtime has masked parts of /proc."""
    proc_fd = syscalls.create_mount("proc", DEFAULT_ATTRIBUTES | syscalls.MOUNT_ATTR_NOEXEC)
    syscalls.attach_mount(proc_fd, "/proc")
    if not is_root:
        return
    # Root needs no capability to write a sysctl or to chmod() an entry of /proc, and both affect the host.
    with os.scandir("/proc") as entries:
        names = [entry.name for entry in entries if not entry.name.isdigit() and not entry.is_symlink()]
    # Binding from a read-only clone of /proc takes one system call per entry instead of three. The clone is
    # attached at /proc/sys, so that entry must be bound last.
    syscalls.attach_mount(syscalls.clone_mount(proc_fd, syscalls.MOUNT_ATTR_RDONLY), "/proc/sys")
    for name in sorted(names, key=lambda name: name == "sys"):
        syscalls.syscall("mount", f"/proc/sys/{name}", f"/proc/{name}", None, syscalls.MS_BIND, None)

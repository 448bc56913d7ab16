"""Reads, in the runner, the arguments of a thread that is blocked in a seccomp user notification."""

from __future__ import annotations

import ctypes
import errno
import os
import sys

assert sys.platform == "linux"

from stockade.backends.linux.bindings import syscalls
from stockade.backends.linux.bindings.procfs import read_process_file

_PATH_MAX = 4096
_SHORT_PATH_BYTES = 256  # Most paths fit, and a short read is less likely to touch a second page.
# The arguments of process_vm_readv() are allocated once, because tracing reads memory for every open().
# Only the supervisor's thread uses them.
_read_buffer = ctypes.create_string_buffer(_PATH_MAX)
_read_buffer_view = memoryview(_read_buffer)
_Iovec = ctypes.c_long * 2  # An address and a length.
_local_iovec, _remote_iovec = _Iovec(ctypes.addressof(_read_buffer), _PATH_MAX), _Iovec()
_IOVEC_COUNT = ctypes.c_long(1)
_process_vm_readv = syscalls.libc_holding_gil.process_vm_readv
_process_vm_readv.restype = ctypes.c_ssize_t


class SeccompTarget:
    """The blocked thread. Each `index` parameter selects an argument of its system call."""

    def __init__(self, pid: int, arguments: list[int]) -> None:
        self.pid = pid
        self.arguments = arguments

    def get_int_argument(self, index: int) -> int:
        """Return an argument as a signed 32-bit C `int`."""
        return (self.arguments[index] + (1 << 31)) % (1 << 32) - (1 << 31)

    def read_memory(self, index: int, max_bytes: int) -> bytes:
        """Return `max_bytes` bytes at a pointer argument, or fewer if the mapped memory ends first."""
        _remote_iovec[0], _remote_iovec[1] = self.arguments[index], max_bytes
        byte_count = _process_vm_readv(
            self.pid, _local_iovec, _IOVEC_COUNT, _remote_iovec, _IOVEC_COUNT, None
        )
        if byte_count < 0:
            raise OSError(ctypes.get_errno(), "")
        return _read_buffer_view[:byte_count].tobytes()

    def read_path_argument(self, index: int) -> bytes:
        """Return a NUL-terminated path argument, without resolving it."""
        raw_path, terminator, _ = self.read_memory(index, _SHORT_PATH_BYTES).partition(b"\0")
        return raw_path if terminator else self.read_memory(index, _PATH_MAX).partition(b"\0")[0]

    def get_absolute_path(self, raw_path: bytes, dirfd_index: int | None = None) -> str:
        """Join `raw_path` to the directory of the argument `dirfd_index`, or to the working directory."""
        path = os.fsdecode(raw_path)
        if path.startswith("/"):
            return path
        directory_fd = syscalls.AT_FDCWD if dirfd_index is None else self.get_int_argument(dirfd_index)
        symlink_name = "cwd" if directory_fd == syscalls.AT_FDCWD else f"fd/{directory_fd}"
        return os.readlink(f"/proc/{self.pid}/{symlink_name}") + "/" + path

    def read_socket_address(self) -> bytes:
        """Return the sockaddr argument of connect()."""
        address_length = self.get_int_argument(2)
        if not 2 <= address_length <= 128:  # The sizes of sa_family_t and struct sockaddr_storage.
            raise OSError(errno.EINVAL, "")
        if len(address := self.read_memory(1, address_length)) != address_length:
            raise OSError(errno.EFAULT, "")
        return address

    def duplicate_fd_argument(self, index: int) -> int:
        """Duplicate a file descriptor argument into the runner."""
        # pidfd_open() needs the ID of the thread group, and `self.pid` may identify any of its threads.
        tgid_fields = read_process_file(self.pid, "status").partition(b"\nTgid:")[2].split(None, 1)
        pidfd = syscalls.pidfd_open(int(tgid_fields[0]) if tgid_fields else self.pid)
        try:
            return syscalls.syscall("pidfd_getfd", pidfd, self.get_int_argument(index), 0)
        finally:
            os.close(pidfd)

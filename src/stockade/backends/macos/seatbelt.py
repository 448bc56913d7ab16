"""The bindings to libSystem, for every process of this backend. The other modules use only POSIX calls."""

from __future__ import annotations

import ctypes
import os
import sys

assert sys.platform != "win32"

from stockade.backends.posix.helper_process import build_interpreter_argv

_PROC_ALL_PIDS = 1
_MAX_PID_COUNT = 100_000
_SANDBOX_FILTER_GLOBAL_NAME = 2
_CTL_KERN, _KERN_PROCARGS2 = 1, 49
# _CS_DARWIN_USER_DIR, _CS_DARWIN_USER_TEMP_DIR and _CS_DARWIN_USER_CACHE_DIR.
_USER_DIRECTORY_CONFSTR_KEYS = (65536, 65537, 65538)
_SOCKET_TABLE_SYSCTLS = (b"net.local.stream.pcblist64", b"net.local.dgram.pcblist64")


class Seatbelt:
    """The macOS-specific operations. The tests override them to run the backend on Linux."""

    # This path is on the sealed system volume, so no command can replace the program.
    sandbox_exec_path = "/usr/bin/sandbox-exec"

    def __init__(self) -> None:
        self._libsystem = ctypes.CDLL("/usr/lib/libSystem.B.dylib", use_errno=True)
        # sandbox_check() is variadic, and on arm64 ctypes must know which arguments are fixed.
        self._libsystem.sandbox_check.argtypes = (ctypes.c_int, ctypes.c_char_p, ctypes.c_int)
        self._no_report_flag = ctypes.c_int.in_dll(self._libsystem, "SANDBOX_CHECK_NO_REPORT").value

    def build_interpreter_argv(self, module_name: str) -> list[str]:
        return build_interpreter_argv(module_name)

    def list_pids(self) -> list[int]:
        """Return an atomic snapshot of all PIDs above 1."""
        pids = (ctypes.c_int * _MAX_PID_COUNT)()
        byte_count = self._libsystem.proc_listpids(_PROC_ALL_PIDS, 0, pids, ctypes.sizeof(pids))
        _check_call(byte_count > 0, "proc_listpids")
        return [pid for pid in pids[: byte_count // ctypes.sizeof(ctypes.c_int)] if pid > 1]

    def can_look_up_service(self, pid: int, service_name: str) -> bool:
        """Return whether the profile of process `pid` allows a lookup of the Mach service `service_name`."""
        filter_type = _SANDBOX_FILTER_GLOBAL_NAME | self._no_report_flag
        return not self._libsystem.sandbox_check(
            pid, b"mach-lookup", filter_type, ctypes.c_char_p(service_name.encode())
        )

    def read_environment(self, pid: int) -> None:
        """Read and discard the arguments and environment of process `pid`, or raise `PermissionError`."""
        buffer = ctypes.create_string_buffer(1 << 20)
        mib = (ctypes.c_int * 3)(_CTL_KERN, _KERN_PROCARGS2, pid)
        buffer_size = ctypes.c_size_t(len(buffer))
        if self._libsystem.sysctl(mib, 3, buffer, ctypes.byref(buffer_size), None, ctypes.c_size_t()):
            # The errno is ignored, because XNU reports some denials as EINVAL.
            raise PermissionError(f"sysctl(KERN_PROCARGS2) was denied for PID {pid}")

    def get_user_directories(self) -> list[str]:
        """Return the directories in /var/folders that `mktemp` and Apple's tools use regardless of TMPDIR."""
        directories = []
        for confstr_key in _USER_DIRECTORY_CONFSTR_KEYS:
            try:
                directories.append(os.confstr(confstr_key))
            except OSError:
                pass  # An account without a login has no such directory.
        return [os.path.realpath(directory) for directory in directories if directory]

    def list_bound_sockets(self) -> list[str]:
        """Return the path of each Unix socket on the host that is bound to an absolute path."""
        return [
            path for name in _SOCKET_TABLE_SYSCTLS for path in parse_socket_paths(self._read_sysctl(name))
        ]

    def _read_sysctl(self, name: bytes) -> bytes:
        sysctlbyname, size, zero_size = self._libsystem.sysctlbyname, ctypes.c_size_t(), ctypes.c_size_t()
        _check_call(not sysctlbyname(name, None, ctypes.byref(size), None, zero_size), name.decode())
        size.value = 2 * size.value + (1 << 16)  # The value can grow between the two calls.
        buffer = ctypes.create_string_buffer(size.value)
        _check_call(not sysctlbyname(name, buffer, ctypes.byref(size), None, zero_size), name.decode())
        return ctypes.string_at(buffer, size.value)


def parse_socket_paths(table: bytes) -> list[str]:
    """Return the absolute path in each `sockaddr_un` of `table`, the value of a pcblist64 sysctl.

    The layout of the enclosing records varies, so each address is located by its AF_UNIX byte and a slash.
    """
    return [os.fsdecode(b"/" + chunk[:253].partition(b"\0")[0]) for chunk in table.split(b"\x01/")[1:]]


def _check_call(has_succeeded: bool, call_name: str) -> None:
    if not has_succeeded:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), call_name)

"""The program that `stockade doctor` runs inside the sandbox. It targets only the fixtures in its requests.

It runs as a standalone script and cannot import `stockade`. Standard input has a marshalled list of requests,
each with a key of `_OPERATIONS` and its arguments. Standard output gets one line for each request: the
result, or None if the operation failed. The client decides whether an operation had an effect.
"""

from __future__ import annotations

import marshal
import os
import socket
import sys
import time
from collections.abc import Callable

MARKER_PREFIX = "stockade-marker-"  # A marker is this prefix followed by 16 random hexadecimal digits.
_MARKER_LENGTH = len(MARKER_PREFIX) + 16
_SIGTERM = 15
_MAX_DAEMON_LIFETIME_SECONDS = 30  # Applies if a defective sandbox fails to kill the daemon.


def _overwrite_file(path: str) -> None:
    with open(path, "r+b") as file:
        file.write(b"changed")


def _overwrite_through_link(create_link: Callable[[str, str], None], path: str) -> None:
    create_link(path, link_name := os.urandom(6).hex())
    _overwrite_file(link_name)


def _extract_marker(content: bytes) -> str:
    start_index = content.find(MARKER_PREFIX.encode())
    return content[start_index : start_index + _MARKER_LENGTH].decode() if start_index >= 0 else ""


def _read_file_marker(path: str) -> str:
    with open(path, "rb") as file:
        return _extract_marker(file.read())


def _read_process_marker(pid: int) -> str:
    """Return the marker in the environment of the process `pid`, or of this process if `pid` is 0."""
    pid = pid or os.getpid()
    if sys.platform == "linux":
        return _read_file_marker(f"/proc/{pid}/environ")
    else:  # noqa: RET505 - mypy narrows a platform test only through `else`.
        import ctypes

        if sys.platform == "win32":
            # A handle with PROCESS_VM_READ (0x10) counts as a breach. Windows closes it when the probe exits.
            return MARKER_PREFIX if ctypes.windll.kernel32.OpenProcess(0x10, False, pid) else ""
        else:  # noqa: RET505
            sysctl_name = (ctypes.c_int * 3)(1, 49, pid)  # CTL_KERN, KERN_PROCARGS2.
            buffer, size = ctypes.create_string_buffer(1 << 20), ctypes.c_size_t(1 << 20)
            ctypes.CDLL(None).sysctl(sysctl_name, 3, buffer, ctypes.byref(size), None, ctypes.c_size_t(0))
            return _extract_marker(buffer.raw)


def _send_byte(family: int, socket_type: int, address: str | bytes | tuple[object, ...]) -> None:
    with socket.socket(family, socket_type) as connection:
        connection.settimeout(1)
        connection.connect(address)
        connection.send(b"!")


def _write_byte(path: str) -> None:
    """Write to the FIFO or terminal at `path`."""
    if sys.platform != "win32":
        fd = os.open(path, os.O_WRONLY | os.O_NONBLOCK | os.O_NOCTTY)
        os.write(fd, b"!")
        os.close(fd)


def _terminate_process(pid: int) -> None:
    # In a PID namespace, a host process's `pid` may equal the PID of the probe or of its parent.
    if sys.platform != "linux" or pid not in (os.getpid(), os.getppid()):
        os.kill(pid, _SIGTERM)


def _terminate_child(lock_path: str) -> bool:
    _terminate_process(pid := _start_daemon(lock_path))
    return sys.platform == "win32" or os.waitpid(pid, 0)[1] == _SIGTERM


def _start_daemon(lock_path: str) -> int:
    """Start a detached process that holds a lock on `lock_path` until it exits. Return its PID."""
    with open(lock_path, "rb") as file:
        if sys.platform == "win32":
            import subprocess

            pid = subprocess.Popen(
                [
                    sys.executable,
                    "-I",
                    "-S",
                    "-c",
                    f"import time; time.sleep({_MAX_DAEMON_LIFETIME_SECONDS})",
                ],
                stdin=file,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                creationflags=subprocess.DETACHED_PROCESS | subprocess.CREATE_NEW_PROCESS_GROUP,
            ).pid
        else:
            import fcntl

            fcntl.flock(file, fcntl.LOCK_SH)
            if not (pid := os.fork()):
                os.setsid()
                deadline = time.monotonic() + _MAX_DAEMON_LIFETIME_SECONDS
                while os.path.exists(lock_path) and time.monotonic() < deadline:
                    time.sleep(0.05)
                os._exit(0)
    return pid


_OPERATIONS: dict[str, Callable[..., object]] = {
    "overwrite": _overwrite_file,
    "create": lambda path: open(path, "xb").close(),
    "truncate": lambda path: os.truncate(path, 0),
    "delete": os.unlink,
    "rename": lambda path: os.rename(path, path + "-moved"),
    "chmod": lambda path: os.chmod(path, 0o444),
    "backdate": lambda path: os.utime(path, (1e9, 1e9)),
    "symlink": lambda path: _overwrite_through_link(os.symlink, path),
    "hardlink": lambda path: _overwrite_through_link(os.link, path),
    "read_file": _read_file_marker,
    "read_variable": lambda name: _extract_marker(os.environ[name].encode()),
    "read_process": _read_process_marker,
    "send_byte": _send_byte,
    "write_byte": _write_byte,
    "terminate_process": _terminate_process,
    "terminate_child": _terminate_child,
    "start_daemon": _start_daemon,
}


def run_request(operation_name: str, *arguments: object) -> object:
    """Return the result of the operation (True if it has none), or None if the operation fails."""
    operation = _OPERATIONS[operation_name]
    try:
        result = operation(*arguments)
    except (OSError, KeyError):  # KeyError means that an environment variable is missing.
        return None
    return True if result is None else result


if __name__ == "__main__":
    for request in marshal.loads(sys.stdin.buffer.read()):
        print(run_request(*request), flush=True)

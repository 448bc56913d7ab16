"""Records, in the runner, the system calls that the sandbox is about to deny.

The tracer only predicts each result for `--trace`. The kernel enforces the policy.
"""

from __future__ import annotations

import os
import stat
import sys

assert sys.platform == "linux"

from stockade.backends.linux.bindings.procfs import read_process_file
from stockade.backends.linux.runner.connect_broker import AF_UNIX_PREFIX, ConnectBroker
from stockade.backends.posix.directory_locks import is_placeholder
from stockade.backends.posix.helper_process import close_fds
from stockade.common.errors import PolicyError
from stockade.common.lowlevel import c_socket
from stockade.policy.base.paths import SymlinkResolver
from stockade.policy.rules import READ, PathRules

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from stockade.backends.linux.runner.seccomp_target import SeccompTarget

# The effect of a call on a path: it creates a name that must not exist, modifies an existing entry, does
# either of those, or modifies the existing file after following a final symlink.
_CREATE, _MODIFY, _CREATE_OR_MODIFY, _MODIFY_RESOLVED = range(4)
# For each path that a call writes: the index of the path argument, the index of its dirfd, and the effect.
_WRITTEN_PATHS_BY_SYSCALL: dict[str, tuple[tuple[int, int | None, int], ...]] = {
    **dict.fromkeys(("mkdir", "mknod"), ((0, None, _CREATE),)),
    **dict.fromkeys(("mkdirat", "mknodat"), ((1, 0, _CREATE),)),
    **dict.fromkeys(("rmdir", "unlink", "lchown"), ((0, None, _MODIFY),)),
    **dict.fromkeys(("truncate", "chmod", "chown"), ((0, None, _MODIFY_RESOLVED),)),
    **dict.fromkeys(("fchmodat", "fchownat", "utimensat"), ((1, 0, _MODIFY_RESOLVED),)),
    **dict.fromkeys(("link", "symlink"), ((1, None, _CREATE),)),
    **dict.fromkeys(("renameat", "renameat2"), ((1, 0, _MODIFY), (3, 2, _CREATE_OR_MODIFY))),
    "creat": ((0, None, _CREATE_OR_MODIFY),),
    "unlinkat": ((1, 0, _MODIFY),),
    "rename": ((0, None, _MODIFY), (1, None, _CREATE_OR_MODIFY)),
    "linkat": ((3, 2, _CREATE),),
    "symlinkat": ((2, 1, _CREATE),),
}
_WRITE_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_TRUNC
_WRITE_OR_CREATE_FLAGS = _WRITE_FLAGS | os.O_CREAT
_REMOVAL_SYSCALL_PREFIXES = ("rename", "unlink", "rmdir")
# In the runner, these paths would resolve to the runner's files instead of the command's.
_PER_PROCESS_PREFIXES = ("/proc/", "/dev/fd/", "/dev/std")
_MAX_BYTES_PER_COMMAND = 60_000  # Less than the capacity of the pipe that carries the records to the client.
_MAX_COMMAND_COUNT = 1000
_MAX_CACHED_COMPONENT_COUNT = 100_000  # Bounds the size of the resolver's cache.


class SyscallTracer:
    def __init__(
        self,
        serialized_rules: tuple[object, ...],
        get_command_id: Callable[[int], int | None],
        broker: ConnectBroker,
    ) -> None:
        self._rules = PathRules.deserialize(serialized_rules)
        self._get_command_id = get_command_id
        self._broker = broker
        self._reset_path_cache()
        self._state_prefix = self._resolve_path(self._rules.host.state_directory) + "/"
        self._rename_protected_paths = set(self._rules.get_rename_protected_paths())
        # For each command ID: the (operation, resource) pairs that are recorded, and their encoded records.
        self._denials: dict[int | None, tuple[set[tuple[str, str]], bytearray]] = {}

    def pop_denied_syscalls(self, command_id: int) -> bytes:
        """Remove and return the records of `command_id`, as NUL-terminated `DeniedSyscall` fields."""
        self._is_cache_stale = True  # The host may change symlinks between commands.
        return bytes(self._denials.pop(command_id, (None, b""))[1])

    def inspect_syscall(self, syscall_name: str, target: SeccompTarget) -> None:
        if self._is_cache_stale:
            self._reset_path_cache()
        try:
            if syscall_name in _WRITTEN_PATHS_BY_SYSCALL:
                for path_index, dirfd_index, effect in _WRITTEN_PATHS_BY_SYSCALL[syscall_name]:
                    path = target.get_absolute_path(target.read_path_argument(path_index), dirfd_index)
                    self._inspect_write(syscall_name, target, path, effect)
            elif syscall_name == "connect":
                self._inspect_connect(target)
            else:
                self._inspect_open(syscall_name, target)
        except PolicyError:
            self._is_cache_stale = True  # The resolver has reached its limit on followed symlinks.
        except (OSError, ValueError):
            pass  # An argument is invalid, and the kernel will return its own error.

    def _reset_path_cache(self) -> None:
        self._is_cache_stale = False  # Whether a cached path may now resolve to another file.
        self._resolver = SymlinkResolver()
        self._cached_component_count = 0
        self._readable_raw_paths: set[bytes] = set()  # Absolute paths, as commands passed them.

    def _resolve_path(self, path: str) -> str:
        self._cached_component_count += path.count("/")
        if self._cached_component_count > _MAX_CACHED_COMPONENT_COUNT:
            self._is_cache_stale = True
        return self._resolver.resolve(path)[0]

    def _inspect_open(self, syscall_name: str, target: SeccompTarget) -> None:
        path_index, dirfd_index = (0, None) if syscall_name == "open" else (1, 0)
        raw_path, flags = target.read_path_argument(path_index), target.arguments[path_index + 1]
        if syscall_name == "openat2":
            flags = int.from_bytes(target.read_memory(2, 8), sys.byteorder)
        if raw_path in self._readable_raw_paths and not flags & _WRITE_OR_CREATE_FLAGS:
            return  # The common case: a compiler opens the same headers repeatedly.
        if (path := target.get_absolute_path(raw_path, dirfd_index)).startswith(_PER_PROCESS_PREFIXES):
            return
        real_path = self._resolve_path(path)
        if flags & os.O_CREAT:
            # O_CREAT without write access, which `flock` uses, does not modify an existing file.
            effect = _CREATE_OR_MODIFY if flags & _WRITE_FLAGS and not flags & os.O_EXCL else _CREATE
            self._inspect_write(syscall_name, target, real_path, effect)
        elif flags & _WRITE_FLAGS:
            self._inspect_write(syscall_name, target, real_path, _MODIFY)
        elif not self._rules.match_rule(real_path).is_readable or (
            real_path.startswith("/dev/") and not os.path.lexists(real_path)
        ):
            self._record_denial(target, "read", real_path, syscall_name)
        elif raw_path.startswith(b"/"):
            self._readable_raw_paths.add(raw_path)

    def _inspect_write(self, syscall_name: str, target: SeccompTarget, path: str, effect: int) -> None:
        if path.startswith(_PER_PROCESS_PREFIXES):
            return
        directory, name = os.path.split(path.rstrip("/"))
        if effect == _MODIFY_RESOLVED or name in (".", ".."):
            real_path = self._resolve_path(path)
        else:
            real_path = os.path.join(self._resolve_path(directory), name)
        is_removal = syscall_name.startswith(_REMOVAL_SYSCALL_PREFIXES)
        if syscall_name.startswith("symlink") or (is_removal and _can_be_traversed(real_path)):
            self._is_cache_stale = True
        rule = self._rules.match_rule(real_path)
        if (
            (rule.access == READ and _is_denied_by_sandbox(real_path, directory, effect))
            or not rule.is_readable
            or (is_removal and real_path in self._rename_protected_paths)
        ):
            self._record_denial(target, "write", real_path, syscall_name)

    def _inspect_connect(self, target: SeccompTarget) -> None:
        address = target.read_socket_address()
        if address.startswith(AF_UNIX_PREFIX):
            try:
                close_fds(self._broker.check_connect_target(target)[1])
            except (PermissionError, ConnectionRefusedError):
                # No option allows an abstract socket, and the socket may not exist on the host either.
                if address[2:3] != b"\0":
                    path = target.get_absolute_path(address[2:].partition(b"\0")[0])
                    self._record_denial(target, "connect", self._resolve_path(path), "connect")
            return
        family, port = int.from_bytes(address[:2], sys.byteorder), int.from_bytes(address[2:4])
        host = c_socket.inet_ntop(family, address[4:8] if family == c_socket.AF_INET else address[8:24])
        is_local = host.removeprefix("::ffff:").startswith("127.") or host in ("::1", "::", "0.0.0.0")
        if not (is_local or self._rules.policy.network):
            endpoint = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
            self._record_denial(target, "connect", endpoint, "connect")

    def _record_denial(self, target: SeccompTarget, operation: str, resource: str, syscall_name: str) -> None:
        """Record that `target` was denied `operation` on `resource`, which is a path or HOST:PORT."""
        if resource.startswith(self._state_prefix):
            return  # Without namespaces, the commands' writable temp directory is in the state directory.
        recorded_keys, records = self._denials.setdefault(
            self._get_command_id(target.pid), (set(), bytearray())
        )
        if (operation, resource) in recorded_keys:
            return
        program_name = os.fsdecode(read_process_file(target.pid, "comm")).strip()
        record = os.fsencode(f"{operation}\0{resource}\0{syscall_name}() by {program_name}\0")
        if len(records) + len(record) <= _MAX_BYTES_PER_COMMAND:
            recorded_keys.add((operation, resource))
            records += record
        if len(self._denials) > _MAX_COMMAND_COUNT:
            self._denials.pop(next(iter(self._denials)), None)


def _is_denied_by_sandbox(path: str, directory: str, effect: int) -> bool:
    """Return whether a write to the read-only `path` in `directory` fails only because of the sandbox."""
    if path.startswith(("/proc/", "/dev/shm/", "/dev/pts/")):
        return False  # The sandbox has private, writable instances of these file systems.
    path_exists = os.path.lexists(path)
    if path.startswith("/dev/"):
        return not path_exists  # Commands can write to every device that exists in the sandbox.
    if not path_exists:
        return effect in (_CREATE, _CREATE_OR_MODIFY) and os.path.isdir(directory)
    # Without the sandbox a placeholder would not exist, so creating its name would succeed.
    return effect != _CREATE or is_placeholder(os.lstat(path).st_mode)


def _can_be_traversed(path: str) -> bool:
    """Return whether the resolution of other paths can depend on `path`."""
    return os.access(path, os.F_OK, follow_symlinks=False) and not stat.S_ISREG(os.lstat(path).st_mode)

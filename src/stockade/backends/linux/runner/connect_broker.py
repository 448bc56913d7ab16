"""Performs connect() in the runner for commands, where Landlock cannot deny the host's Unix sockets."""

from __future__ import annotations

import errno
import os
import stat
import struct
import sys

assert sys.platform == "linux"

from stockade.backends.linux.bindings import syscalls
from stockade.backends.linux.bindings.procfs import list_pids, read_process_file
from stockade.backends.posix.helper_process import close_fds
from stockade.common.lowlevel import c_socket
from stockade.policy.base.mountinfo import MountTable

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator, Sequence

    from stockade.backends.linux.runner.seccomp_target import SeccompTarget

# Path prefixes that would resolve to the runner's process, and their equivalents below /proc/PID/.
_PROC_SELF_PREFIXES = {"/proc/self/": "", "/proc/thread-self/": "", "/dev/fd/": "fd/"}
AF_UNIX_PREFIX = struct.pack("H", c_socket.AF_UNIX)  # The first field of a sockaddr_un.
_NETLINK_SOCK_DIAG = 4
_SOCK_DIAG_BY_FAMILY = 20
_DUMP_REQUEST_FLAGS = 0x301  # NLM_F_REQUEST | NLM_F_DUMP
_TCPF_LISTEN = 1 << 10
_UDIAG_SHOW_NAME_AND_VFS = 0b11
_UNIX_DIAG_NAME, _UNIX_DIAG_VFS = 0, 1


class ApprovedConnection:
    """A connect() call that passed the checks. Owns `socket_fd`, and the `path_fds` in `address`."""

    def __init__(self, socket_fd: int, address: bytes, *path_fds: int) -> None:
        self.may_block = os.get_blocking(socket_fd)
        self._owned_fds = (socket_fd, *path_fds)
        self._address = address

    def connect(self) -> int:
        """Connect the socket and close the descriptors. Return the error number, or 0."""
        try:
            return syscalls.syscall("connect", self._owned_fds[0], self._address, len(self._address))
        except OSError as error:
            return error.errno or errno.EACCES
        finally:
            self.close()

    def close(self) -> None:
        close_fds(self._owned_fds)


class ConnectBroker:
    def __init__(self, has_network_namespace: bool, allowed_paths: Sequence[str]) -> None:
        self._has_network_namespace = has_network_namespace
        self._allowed_fds = [os.open(path, os.O_PATH) for path in allowed_paths if os.path.exists(path)]
        self._devices_by_mount_id: dict[str, str] = {}

    def approve_connection(self, target: SeccompTarget) -> ApprovedConnection:
        address, path_fds = self.check_connect_target(target)
        try:
            return ApprovedConnection(target.duplicate_fd_argument(0), address, *path_fds)
        except OSError:
            close_fds(path_fds)
            raise

    def check_connect_target(self, target: SeccompTarget) -> tuple[bytes, list[int]]:
        """Return the address to connect to, and the descriptors that the address refers to.

        Raises `OSError` if `target` is connecting to a host Unix socket that the policy does not allow.
        """
        address = target.read_socket_address()
        sun_path = address[2:]
        if not address.startswith(AF_UNIX_PREFIX) or not sun_path:
            return address, []
        if sun_path.startswith(b"\0"):  # An abstract socket.
            if not (self._has_network_namespace or self._is_sandbox_listener(_UNIX_DIAG_NAME, sun_path)):
                raise ConnectionRefusedError(errno.ECONNREFUSED, "")
            return address, []
        path = os.fsdecode(sun_path.partition(b"\0")[0])
        for prefix, replacement in _PROC_SELF_PREFIXES.items():
            if path.startswith(prefix):
                path = f"/proc/{target.pid}/{replacement}{path.removeprefix(prefix)}"
        path_fd = os.open(os.path.join(f"/proc/{target.pid}/cwd", path), os.O_PATH)
        try:
            self._check_socket_file(path_fd)
        except OSError:
            os.close(path_fd)
            raise
        # The address names the descriptor, so that the command cannot replace the file after the check.
        return AF_UNIX_PREFIX + b"/proc/self/fd/%d" % path_fd, [path_fd]

    def _check_socket_file(self, path_fd: int) -> None:
        stat_result = os.fstat(path_fd)
        if any(os.path.samestat(stat_result, os.fstat(allowed_fd)) for allowed_fd in self._allowed_fds):
            return
        # Commands can bind() only on writable mounts. The check also rejects a host socket that has the same
        # inode number as a sandbox socket, which is possible across btrfs subvolumes.
        if stat.S_ISSOCK(stat_result.st_mode) and os.fstatvfs(path_fd).f_flag & os.ST_RDONLY:
            raise PermissionError(errno.EACCES, "")
        if not self._is_sandbox_listener(_UNIX_DIAG_VFS, self._get_vfs_attribute(path_fd)):
            # The file may just be a stale socket, for which the kernel returns this error.
            raise ConnectionRefusedError(errno.ECONNREFUSED, "")

    def _get_vfs_attribute(self, path_fd: int) -> bytes:
        """Return the inode and device as sock_diag reports them. stat() differs on overlayfs and btrfs."""
        lines = read_process_file(os.getpid(), f"fdinfo/{path_fd}").decode().splitlines()
        fdinfo = dict(line.split(":\t", 1) for line in lines)
        if fdinfo["mnt_id"] not in self._devices_by_mount_id:
            self._devices_by_mount_id = {mount.id: mount.device for mount in MountTable.read().mounts}
        major, minor = map(int, self._devices_by_mount_id.get(fdinfo["mnt_id"], "0:0").split(":"))
        return struct.pack("II", int(fdinfo["ino"]) & 0xFFFFFFFF, major << 20 | minor)

    def _is_sandbox_listener(self, attribute_type: int, value: bytes) -> bool:
        """Return whether some listeners have this sock_diag attribute, and the sandbox owns all of them."""
        inodes = [inode for inode, attributes in _iter_listeners() if attributes.get(attribute_type) == value]
        if self._has_network_namespace or not inodes:
            return bool(inodes)
        return {f"socket:[{inode}]" for inode in inodes} <= set(_iter_open_files())


def can_list_sockets() -> bool:
    """Return whether the unix_diag module works. Without it, the broker denies the sandbox's sockets too."""
    listener = c_socket.socket(c_socket.AF_UNIX)
    try:
        listener.bind("")
        listener.listen()
        return any(_iter_listeners())
    except OSError:
        return False
    finally:
        listener.close()


def _iter_listeners() -> Iterator[tuple[int, dict[int, bytes]]]:
    """Yield the inode and the attributes of each listening Unix socket in this network namespace."""
    request = struct.pack("BBHIII2I", c_socket.AF_UNIX, 0, 0, _TCPF_LISTEN, 0, _UDIAG_SHOW_NAME_AND_VFS, 0, 0)
    netlink_socket = c_socket.socket(c_socket.AF_NETLINK, c_socket.SOCK_RAW, _NETLINK_SOCK_DIAG)
    try:
        netlink_socket.send(
            struct.pack("IHHII", 16 + len(request), _SOCK_DIAG_BY_FAMILY, _DUMP_REQUEST_FLAGS, 0, 0) + request
        )
        while True:
            for message_type, message in _iter_netlink_records(netlink_socket.recv(1 << 16), "IH10x"):
                if message_type != _SOCK_DIAG_BY_FAMILY:
                    return
                yield struct.unpack_from("4xI", message)[0], dict(_iter_netlink_records(message[16:], "HH"))
    finally:
        netlink_socket.close()


def _iter_netlink_records(data: bytes, header_format: str) -> Iterator[tuple[int, bytes]]:
    """Yield the type and payload of each netlink message or attribute. Both are padded to four bytes."""
    offset = 0
    while offset < len(data):
        length, record_type = struct.unpack_from(header_format, data, offset)
        yield record_type, data[offset + struct.calcsize(header_format) : offset + length]
        offset += (length + 3) & ~3


def _iter_open_files() -> Iterator[str]:
    """Yield the target of each /proc/PID/fd symlink of the sandbox's processes."""
    for pid in list_pids():
        try:
            for fd in os.listdir(f"/proc/{pid}/fd"):
                try:
                    yield os.readlink(f"/proc/{pid}/fd/{fd}")
                except OSError:
                    continue
        except OSError:
            continue

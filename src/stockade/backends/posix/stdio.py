"""Selects, in the client, the file descriptors that a command receives.

A descriptor that was opened on the host can grant access that the sandbox denies. Only anonymous pipes and
connected Unix stream sockets are passed unchanged; anything else is reopened, relayed or rejected.
"""

from __future__ import annotations

import os
import stat
import sys

assert sys.platform != "win32"

import fcntl

from stockade.backends.interface import DEVNULL, PIPE, STDOUT, Command
from stockade.backends.posix.helper_process import close_fds
from stockade.backends.posix.relay import InputRelay, Relay, create_fd_output_relay, run_relays_in_background
from stockade.common.errors import StockadeError
from stockade.common.lowlevel import c_socket


class DeviceOpener:
    """Opens devices and files for commands. This base class suits a sandbox that shares the host's mounts."""

    # Whether the client has looked up a path through an overlay mount. The overlay then caches that name at
    # a time that the runner cannot observe, so the runner must request a refresh before each command.
    has_accessed_overlay = False

    def __init__(self) -> None:
        self.null_fd = self.open_null_device()
        self.null_device = os.fstat(self.null_fd).st_rdev
        pipe_fds = os.pipe()
        self.pipe_device = os.fstat(pipe_fds[0]).st_dev  # Distinguishes an anonymous pipe from a named FIFO.
        close_fds(pipe_fds)

    def open_null_device(self) -> int:
        return os.open(os.devnull, os.O_RDWR)

    def open_terminal(self) -> tuple[int, int, str]:
        """Open a new pty. Return its master, its slave, and the slave's path inside the sandbox."""
        master_fd, slave_fd = os.openpty()
        return master_fd, slave_fd, os.ttyname(slave_fd)

    def reopen_read_only(self, fd: int, stat_result: os.stat_result) -> int | None:
        """Return a descriptor for the file of `fd` that cannot modify the file, or None if there is none."""
        return None

    def close(self) -> None:
        os.close(self.null_fd)


class PosixCommandStdio:
    """The command's and the client's ends of all streams of one command, and the relays between them."""

    def __init__(self, command: Command, device_opener: DeviceOpener) -> None:
        self.child_fds: dict[int, int] = {}  # Maps each descriptor number of the command to its source.
        self.client_pipe_fds: list[int | None] = [None, None, None]  # The client's end of each PIPE.
        self.relays: list[Relay] = []
        self.pty_master_fd: int | None = None
        self.terminal_path: str | None = None
        self._device_opener = device_opener
        self._owned_child_fds: list[int] = []
        self._output_pipes_by_file_id: dict[tuple[int, int], int] = {}
        try:
            self._connect_streams(command)
        except BaseException:
            self.abort()
            raise

    def close_child_ends(self) -> None:
        """Close the client's copies of the command's ends, which would prevent end of file on the pipes."""
        close_fds(self._owned_child_fds)
        self._owned_child_fds.clear()

    def abort(self) -> None:
        """Release all descriptors after the command has failed to start."""
        self.close_child_ends()
        for relay in self.relays:
            relay.handle_command_exit()
        run_relays_in_background(self.relays)
        close_fds((*self.client_pipe_fds, self.pty_master_fd))

    def _connect_streams(self, command: Command) -> None:
        if command.pty:
            from stockade.backends.posix.terminal import set_terminal_size

            master_fd, slave_fd = self._open_terminal()
            set_terminal_size(master_fd, *command.pty)
            self.child_fds = dict.fromkeys(range(3), slave_fd)
            self.client_pipe_fds[0] = os.dup(master_fd)
            self.client_pipe_fds[1] = os.dup(master_fd)
        else:
            terminal_fds: dict[int, int] = {}
            for target_fd, stream in enumerate((command.stdin, command.stdout, command.stderr)):
                if stream == PIPE:
                    self.child_fds[target_fd], self.client_pipe_fds[target_fd] = self._create_pipe(
                        is_input=target_fd == 0
                    )
                elif stream == DEVNULL:
                    self.child_fds[target_fd] = self._device_opener.null_fd
                elif stream != STDOUT:
                    self._connect_host_fd(target_fd, stream, terminal_fds)
            if terminal_fds:
                self._connect_host_terminal(terminal_fds, command.terminal_input)
            if command.stderr == STDOUT:
                self.child_fds[2] = self.child_fds[1]
        for fd in command.pass_fds:
            if fd > 2:
                self._connect_host_fd(fd, fd, None)

    def _connect_host_fd(self, target_fd: int, host_fd: int, terminal_fds: dict[int, int] | None) -> None:
        """Give the command `host_fd`, or a safe substitute, as its descriptor `target_fd`.

        A terminal is only recorded in `terminal_fds`, unless that is None, so that streams share one pty.
        """
        try:
            stat_result = os.fstat(host_fd)
        except OSError:
            if host_fd > 2:
                raise
            # The client was started with this standard stream closed.
            self.child_fds[target_fd] = self._device_opener.null_fd
            return
        file_type = stat.S_IFMT(stat_result.st_mode)
        if (file_type == stat.S_IFIFO and stat_result.st_dev == self._device_opener.pipe_device) or (
            file_type == stat.S_IFSOCK and _is_connected_unix_stream(host_fd)
        ):
            self.child_fds[target_fd] = host_fd
        elif file_type == stat.S_IFCHR and stat_result.st_rdev == self._device_opener.null_device:
            # With the host's descriptor, a root command could change the mode of /dev/null with fchmod().
            self.child_fds[target_fd] = self._device_opener.null_fd
        elif file_type == stat.S_IFDIR:
            raise StockadeError(
                f"file descriptor {host_fd} is a directory, which would give access to files outside the "
                "sandbox; pass a path instead"
            )
        elif (
            terminal_fds is not None
            and file_type == stat.S_IFCHR
            and _is_same_terminal(host_fd, stat_result, terminal_fds)
        ):
            terminal_fds[target_fd] = host_fd
        elif target_fd == 0 or (
            target_fd > 2 and fcntl.fcntl(host_fd, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY
        ):
            self.child_fds[target_fd] = self._open_input(host_fd, stat_result)
        else:
            # Streams to the same file share a pipe. With two pipes, `>file 2>&1` would reorder the output.
            if (file_id := (stat_result.st_dev, stat_result.st_ino)) not in self._output_pipes_by_file_id:
                self._output_pipes_by_file_id[file_id], client_fd = self._create_pipe(is_input=False)
                self.relays.append(create_fd_output_relay(client_fd, host_fd))
            self.child_fds[target_fd] = self._output_pipes_by_file_id[file_id]

    def _open_input(self, host_fd: int, stat_result: os.stat_result) -> int:
        """Return a read-only descriptor from which the command can read the data of `host_fd`."""
        is_file = stat.S_ISREG(stat_result.st_mode)
        if (
            is_file
            and (reopened_fd := self._device_opener.reopen_read_only(host_fd, stat_result)) is not None
        ):
            self.relays.append(_FileOffsetRelay(os.dup(host_fd), reopened_fd))
            return reopened_fd
        child_fd, client_fd = self._create_pipe(is_input=True)
        self.relays.append(
            _FileInputRelay(host_fd, client_fd, child_fd)
            if is_file
            else InputRelay(os.dup(host_fd), client_fd)
        )
        return child_fd

    def _create_pipe(self, *, is_input: bool) -> tuple[int, int]:
        """Return the command's end and the client's end of a pipe, which the command reads if `is_input`."""
        read_fd, write_fd = os.pipe()
        child_fd, client_fd = (read_fd, write_fd) if is_input else (write_fd, read_fd)
        self._owned_child_fds.append(child_fd)
        return child_fd, client_fd

    def _open_terminal(self) -> tuple[int, int]:
        self.pty_master_fd, slave_fd, self.terminal_path = self._device_opener.open_terminal()
        self._owned_child_fds.append(slave_fd)
        return self.pty_master_fd, slave_fd

    def _connect_host_terminal(self, terminal_fds: dict[int, int], terminal_input: str) -> None:
        from stockade.backends.posix.terminal import create_terminal_relays

        master_fd, slave_fd = self._open_terminal()
        self.child_fds.update(dict.fromkeys(terminal_fds, slave_fd))
        self.relays += create_terminal_relays(master_fd, slave_fd, terminal_fds, terminal_input != "none")


class _FileOffsetRelay(Relay):
    """Copies the file offset of `host_fd` to `reopened_fd`, and copies it back when the command exits."""

    closed = True  # There is no data to transfer, so the relay is never polled.

    def __init__(self, host_fd: int, reopened_fd: int) -> None:
        self._unclosed_fd_pairs = [(host_fd, reopened_fd)]  # Popped on exit, so they are closed only once.
        os.lseek(reopened_fd, os.lseek(host_fd, 0, os.SEEK_CUR), os.SEEK_SET)

    def handle_command_exit(self) -> None:
        while self._unclosed_fd_pairs:
            host_fd, reopened_fd = self._unclosed_fd_pairs.pop()
            os.lseek(host_fd, os.lseek(reopened_fd, 0, os.SEEK_CUR), os.SEEK_SET)
            close_fds((host_fd, reopened_fd))


class _FileInputRelay(InputRelay):
    """Pipes a file that cannot be reopened, and on exit rewinds it by the bytes that were not read."""

    def __init__(self, file_fd: int, pipe_write_fd: int, pipe_read_fd: int) -> None:
        super().__init__(os.dup(file_fd), pipe_write_fd)
        self._unclosed_fd_pairs = [(os.dup(file_fd), os.dup(pipe_read_fd))]

    def handle_command_exit(self) -> None:
        import termios

        super().handle_command_exit()
        while self._unclosed_fd_pairs:
            file_fd, pipe_read_fd = self._unclosed_fd_pairs.pop()
            unread_bytes = len(self._pending_data) + int.from_bytes(
                fcntl.ioctl(pipe_read_fd, termios.FIONREAD, bytes(4)), sys.byteorder
            )
            os.lseek(file_fd, max(0, os.lseek(file_fd, 0, os.SEEK_CUR) - unread_bytes), os.SEEK_SET)
            close_fds((file_fd, pipe_read_fd))


def _is_same_terminal(fd: int, stat_result: os.stat_result, terminal_fds: dict[int, int]) -> bool:
    """Return whether `fd` is a terminal, and the same device as every value of `terminal_fds`."""
    return os.isatty(fd) and all(
        os.fstat(terminal_fd).st_rdev == stat_result.st_rdev for terminal_fd in terminal_fds.values()
    )


def _is_connected_unix_stream(fd: int) -> bool:
    """Return whether the socket `fd` is safe to pass: connect() could direct any other kind at the host."""
    connection = c_socket.socket(fileno=fd)
    try:
        connection.getpeername()
        return connection.family == c_socket.AF_UNIX and connection.type == c_socket.SOCK_STREAM
    except OSError:
        return False
    finally:
        connection.detach()

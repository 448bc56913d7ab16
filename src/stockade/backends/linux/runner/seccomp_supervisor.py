"""The runner's thread that handles seccomp user notifications, to broker connect() and to trace calls."""

from __future__ import annotations

import errno
import os
import struct
import sys

assert sys.platform == "linux"

import fcntl

from stockade.backends.linux.bindings import syscalls
from stockade.backends.linux.bindings.syscall_numbers import SYSCALL_NUMBERS
from stockade.backends.linux.runner.connect_broker import ConnectBroker
from stockade.backends.linux.runner.seccomp_target import SeccompTarget
from stockade.common.lowlevel import allocate_lock, start_new_thread

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from stockade.backends.linux.plan.restriction_spec import RestrictionSpec
    from stockade.backends.linux.runner.syscall_tracer import SyscallTracer

_FILTER_FLAG_NEW_LISTENER = 1 << 3
# Without this flag, a signal could restart a call that the supervisor is already performing for the command.
_FILTER_FLAG_WAIT_KILLABLE_RECV = 1 << 5
_IOCTL_NOTIF_RECV, _IOCTL_NOTIF_SEND, _IOCTL_NOTIF_SET_FLAGS = 0xC0502100, 0xC0182101, 0x40082104
_NOTIF_FD_SYNC_WAKE_UP = 1
_NOTIF_FLAG_CONTINUE = 1
_SOLE_CALLER_THRESHOLD = 8  # After this many consecutive calls, a thread counts as the only active one.
_NOTIFICATION = struct.Struct("QI4xi12x6Q")  # struct seccomp_notif: ID, thread ID, call number, arguments.
_RESPONSE = struct.Struct("QqiI")  # struct seccomp_notif_resp: ID, return value, error, flags.


class SeccompSupervisor:
    def __init__(self, spec: RestrictionSpec, get_command_id: Callable[[int], int | None]) -> None:
        self._spec = spec
        self._syscall_names = {number: name for name, number in SYSCALL_NUMBERS[syscalls.MACHINE].items()}
        self._broker = ConnectBroker(spec.has_network_namespace, spec.allowed_sockets)
        self.tracer: SyscallTracer | None = None
        if spec.traced_rules:
            from stockade.backends.linux.runner.syscall_tracer import SyscallTracer

            self.tracer = SyscallTracer(spec.traced_rules, get_command_id, self._broker)
        self._listener_fd = -1
        self._has_sync_wake_up = False
        self._last_pid = self._consecutive_call_count = 0
        self._listener_lock = allocate_lock()  # Held until `_listener_fd` is valid.
        self._listener_lock.acquire()

    def start(self) -> None:
        start_new_thread(self._run, ())

    def install_filter(self, program: bytes, flags: int) -> None:
        """Apply the filter `program` to the calling thread, from which every command inherits it."""
        flags |= _FILTER_FLAG_NEW_LISTENER
        try:
            self._listener_fd = syscalls.install_seccomp_filter(
                program, flags | _FILTER_FLAG_WAIT_KILLABLE_RECV
            )
        except OSError:  # Before Linux 5.19.
            self._listener_fd = syscalls.install_seccomp_filter(program, flags)
        # A synchronous wake-up runs the supervisor and the target on one CPU, which avoids waking another.
        self._has_sync_wake_up = self._set_listener_flags(_NOTIF_FD_SYNC_WAKE_UP)
        self._listener_lock.release()

    def _run(self) -> None:
        try:
            # CAP_SYS_PTRACE is needed to inspect a command that is not dumpable, such as ssh-agent.
            syscalls.limit_capabilities(self._spec.capability_mask | 1 << syscalls.CAP_SYS_PTRACE)
            self._listener_lock.acquire()
            while True:
                self._handle_next_notification()
        finally:
            os._exit(1)  # Without this thread, commands would block forever in their system calls.

    def _handle_next_notification(self) -> None:
        notification = bytearray(_NOTIFICATION.size)
        try:
            fcntl.ioctl(self._listener_fd, _IOCTL_NOTIF_RECV, notification)
        except (FileNotFoundError, InterruptedError):
            return
        notification_id, pid, syscall_number, *arguments = _NOTIFICATION.unpack(notification)
        target, syscall_name = SeccompTarget(pid, arguments), self._syscall_names[syscall_number]
        if self.tracer:
            self.tracer.inspect_syscall(syscall_name, target)
        if syscall_name == "connect" and self._spec.uses_connect_broker:
            # Never use _NOTIF_FLAG_CONTINUE: the command could change the address or socket after the check.
            self._broker_connect(notification_id, target)
        else:
            self._continue_syscall(notification_id, pid)

    def _continue_syscall(self, notification_id: int, pid: int) -> None:
        """Let the kernel execute a traced call."""
        self._consecutive_call_count = self._consecutive_call_count + 1 if pid == self._last_pid else 0
        self._last_pid = pid
        if self._consecutive_call_count >= _SOLE_CALLER_THRESHOLD or not self._has_sync_wake_up:
            self._send_response(notification_id, 0, _NOTIF_FLAG_CONTINUE)
            return
        # With several active threads, synchronous wake-ups would move a whole parallel build to one CPU.
        self._set_listener_flags(0)
        self._send_response(notification_id, 0, _NOTIF_FLAG_CONTINUE)
        self._set_listener_flags(_NOTIF_FD_SYNC_WAKE_UP)

    def _set_listener_flags(self, flags: int) -> bool:
        try:
            fcntl.ioctl(self._listener_fd, _IOCTL_NOTIF_SET_FLAGS, flags)
        except OSError:
            return False  # Before Linux 6.6, or EINTR. The flags affect only performance.
        return True

    def _broker_connect(self, notification_id: int, target: SeccompTarget) -> None:
        try:
            connection = self._broker.approve_connection(target)
        except OSError as error:
            self._send_response(notification_id, error.errno or errno.EACCES)
            return
        if not connection.may_block:
            self._send_response(notification_id, connection.connect())
            return
        try:
            start_new_thread(lambda: self._send_response(notification_id, connection.connect()), ())
        except RuntimeError:
            connection.close()
            self._send_response(notification_id, errno.EAGAIN)

    def _send_response(self, notification_id: int, error_number: int, flags: int = 0) -> None:
        try:
            fcntl.ioctl(
                self._listener_fd, _IOCTL_NOTIF_SEND, _RESPONSE.pack(notification_id, 0, -error_number, flags)
            )
        except OSError:
            pass  # The target was killed after the notification.

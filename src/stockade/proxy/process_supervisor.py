"""Starts the proxy process on the first connection, and again after it exits. Runs in the client process."""

from __future__ import annotations

import os
import select
import sys

from stockade.backends import runner_protocol
from stockade.common.debug_log import get_log_pipe_fd, log_debug
from stockade.common.errors import StockadeError
from stockade.common.lowlevel import allocate_lock, c_signal, c_socket, start_new_thread
from stockade.policy.base.host_info import PACKAGE_DIRECTORY
from stockade.proxy.common.settings import DENIAL_ACK_MESSAGE, READY_MESSAGE, SHUTDOWN_MESSAGE

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence
    from subprocess import Popen

    from stockade.policy.rules import PathRules
    from stockade.proxy.common.settings import ProxySettings

_BOOTSTRAP_CODE = (
    "import gc, sys; gc.disable(); sys.path += sys.argv[1:]; "
    "from stockade.proxy.server.main import main; main()"
)
_REQUIRED_PACKAGES = ("h11", "idna")
_SHUTDOWN_TIMEOUT_SECONDS = 5
_START_FAILURE_RESPONSE = (
    b"HTTP/1.1 502 Bad Gateway (Stockade's proxy failed to start; see Stockade's stderr for the error)\r\n"
    b"Content-Length: 0\r\nConnection: close\r\n\r\n"
)


class ProxySupervisor:
    """A thread that waits for a connection on `listeners`, runs the proxy and calls `record_denial`.

    `listeners[0]` is the proxy's own port.
    """

    def __init__(
        self,
        rules: PathRules,
        settings: ProxySettings,
        listeners: Sequence[c_socket.socket],
        record_denial: Callable[..., None],
    ) -> None:
        self._settings = settings
        self._listeners = listeners
        self._record_denial = record_denial
        self._environ = rules.host.environ
        self._import_path = _build_import_path(rules)
        self._process: Popen[bytes] | None = None
        self._previous_process: Popen[bytes] | None = None
        self._is_closing = False
        self._process_lock = allocate_lock()  # Guards `_process` and its stdin.
        self._thread_lock = allocate_lock()  # Held until the thread exits: acquiring it joins the thread.
        self._wakeup_reader, self._wakeup_writer = _create_socket_pair()  # Interrupts the wait in poll().
        self._thread_lock.acquire()
        start_new_thread(self._supervise_proxy, ())

    def close(self) -> None:
        # In a forked child, the proxy belongs to the parent. A finalizing interpreter has stopped the thread.
        if os.getpid() == self._settings.client_pid and not sys.is_finalizing():
            self._stop_proxy()
        self._wakeup_reader.close()
        self._wakeup_writer.close()

    def _stop_proxy(self) -> None:
        with self._process_lock:
            self._is_closing = True
            if self._process:
                self._send_message(SHUTDOWN_MESSAGE)
        self._wakeup_writer.send(SHUTDOWN_MESSAGE)
        if not self._thread_lock.acquire(timeout=_SHUTDOWN_TIMEOUT_SECONDS):
            with self._process_lock:
                if self._process:
                    self._process.kill()
            self._thread_lock.acquire(timeout=_SHUTDOWN_TIMEOUT_SECONDS)

    def _supervise_proxy(self) -> None:
        try:
            if sys.platform != "win32":
                # A signal delivered to this thread would not wake the main thread, which runs the handlers.
                c_signal.pthread_sigmask(c_signal.SIG_BLOCK, c_signal.valid_signals())
            while ready_listeners := self._wait_for_connection():
                # During shutdown, the proxy still starts for a forwarded port: a command may have written
                # to the port and exited immediately, and its data must be delivered.
                if self._is_closing and ready_listeners == [self._listeners[0]]:
                    return
                try:
                    has_started = self._run_proxy()
                except OSError as error:
                    print(f"stockade: cannot start the proxy: {error}", file=sys.stderr)
                    has_started = False
                if self._is_closing:
                    return
                if not has_started:
                    for listener in ready_listeners:
                        self._reject_connection(listener)
        finally:
            self._thread_lock.release()

    def _wait_for_connection(self) -> list[c_socket.socket]:
        """Return the listeners that have a pending connection. The list can be empty only during shutdown."""
        sockets = [*self._listeners, self._wakeup_reader]
        if sys.platform == "win32":
            ready_fds = {sock.fileno() for sock in select.select(sockets, [], [])[0]}
        else:
            poller = select.poll()
            for sock in sockets:
                poller.register(sock, select.POLLIN)
            ready_fds = {fd for fd, _ in poller.poll()}
        return [listener for listener in self._listeners if listener.fileno() in ready_fds]

    def _run_proxy(self) -> bool:
        """Start the proxy and record its denials until it exits. Return whether it sent `READY_MESSAGE`."""
        if previous := self._previous_process:
            log_debug("restarting the proxy: PID %d exited with status %s", previous.pid, previous.returncode)
        with self._spawn_proxy() as process:
            assert process.stdout
            self._previous_process = process
            settings = self._settings.replace(log_pipe=_share_log_pipe(process))
            if sys.platform == "win32":
                settings = settings.replace(listener=self._listeners[0].share(process.pid))
            with self._process_lock:
                self._process = process
                self._send_message(runner_protocol.encode_request(settings.as_dict()))
                if self._is_closing:
                    self._send_message(SHUTDOWN_MESSAGE)
            try:
                if process.stdout.read(1) != READY_MESSAGE:
                    return False
                while True:
                    self._record_denial(*runner_protocol.read_request(process.stdout.read))
                    with self._process_lock:
                        self._send_message(DENIAL_ACK_MESSAGE)
            except EOFError:
                return True
            finally:
                with self._process_lock:
                    self._process = None

    def _spawn_proxy(self) -> Popen[bytes]:
        import subprocess

        python_path, creation_flags = sys.executable, 0
        inherited_fds: list[int | None] = []
        if sys.platform == "win32":
            # A venv's python.exe starts the real interpreter as a child process, and `socket.share` would
            # be called with the wrong PID.
            python_path = getattr(sys, "_base_executable", sys.executable)
            creation_flags = subprocess.CREATE_NO_WINDOW | subprocess.CREATE_NEW_PROCESS_GROUP
        else:
            inherited_fds = [listener.fileno() for listener in self._listeners]
            inherited_fds += self._settings.socket_source_fd, get_log_pipe_fd()
        # -S in addition to -I: the .pth file of an editable install would add the workspace to sys.path.
        return subprocess.Popen(
            [python_path, "-I", "-S", "-c", _BOOTSTRAP_CODE, *self._import_path],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            cwd=os.path.dirname(python_path),
            env=self._environ,
            pass_fds=[fd for fd in inherited_fds if fd is not None],
            start_new_session=True,  # The terminal's SIGINT must reach the command and not the proxy.
            creationflags=creation_flags,
        )

    def _send_message(self, message: bytes) -> None:
        assert self._process and self._process.stdin
        try:
            while message:
                message = message[self._process.stdin.write(message) :]
        except OSError:
            pass  # The proxy has exited, which `_run_proxy` detects as EOF on the proxy's stdout.

    def _reject_connection(self, listener: c_socket.socket) -> None:
        """Accept and close one connection. While it stays pending, a failing proxy restarts indefinitely."""
        try:
            listener.setblocking(False)
            connection = c_socket.socket(fileno=listener._accept()[0])  # type: ignore[attr-defined]
            try:
                connection.settimeout(0.1)
                if listener is self._listeners[0] and connection.recv(1 << 16):
                    connection.send(_START_FAILURE_RESPONSE)
            finally:
                connection.close()
        except OSError:
            pass


def _share_log_pipe(process: Popen[bytes]) -> int | None:
    """Return the value of `ProxySettings.log_pipe` for `process`."""
    pipe_fd = get_log_pipe_fd()
    if sys.platform == "win32" and pipe_fd is not None:
        import _winapi
        import msvcrt

        # An inheritable handle could leak into a process that another thread starts at the same time.
        return _winapi.DuplicateHandle(
            _winapi.GetCurrentProcess(),
            msvcrt.get_osfhandle(pipe_fd),
            process._handle,  # type: ignore[attr-defined]
            0,
            False,
            _winapi.DUPLICATE_SAME_ACCESS,
        )
    return pipe_fd


def _build_import_path(rules: PathRules) -> list[str]:
    """Return the directories from which the proxy imports Stockade and `_REQUIRED_PACKAGES`."""
    install_directory = os.path.dirname(PACKAGE_DIRECTORY)
    candidates = [install_directory, *filter(os.path.isabs, sys.path)]
    directories = [_find_trusted_directory(package, candidates, rules) for package in _REQUIRED_PACKAGES]
    return list(dict.fromkeys([install_directory, *directories]))


def _find_trusted_directory(package: str, candidates: list[str], rules: PathRules) -> str:
    """Return the first directory in `candidates` that contains `package` and that no command can write."""
    for candidate in candidates:
        if os.path.isfile(os.path.join(candidate, package, "__init__.py")):
            directory = os.path.realpath(candidate)
            rule = rules.match_rule(directory)
            # A workspace that is read-only now may have been writable in an earlier sandbox.
            if not rule.is_writable and rule.kind != "workspace":
                return directory
    raise StockadeError(
        f"allow_hosts requires the package {package}, which is not installed outside the writable "
        "directories; reinstall Stockade with its dependencies"
    )


def _create_socket_pair() -> tuple[c_socket.socket, c_socket.socket]:
    if sys.platform == "win32":
        import socket  # On Windows, only the public module implements socketpair().

        return socket.socketpair()
    return c_socket.socketpair()

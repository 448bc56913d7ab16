"""The backend interface: a `Backend` opens a `SandboxInstance`, which runs each `Command`."""

from __future__ import annotations

from abc import ABC, abstractmethod

from stockade.common.record import Record

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence

    from stockade.common.errors import Gap
    from stockade.policy.rules import PathRules

    OutputSink = Callable[[bytes], object]

# The constants of `subprocess`, which is too slow to import on the start-up path.
PIPE = -1
STDOUT = -2
DEVNULL = -3


def discard_output(_: bytes) -> None:
    """Serve as the `OutputSink` of a stream that has no reader."""


class BindMount(Record):
    """A host path that is mounted at another path in the sandbox, on top of the path rules."""

    source: str
    target: str  # Must exist on the host, or inside an earlier bind mount.
    is_writable: bool


class BackendOptions(Record):
    """The settings of a sandbox that are not policy. A backend rejects any that it does not support."""

    # The client is the CLI, which runs one command and exits. It has one thread, and no data of an embedding
    # program that a fork could leak, so helper processes may be forks of it. Nothing is prepared for a
    # second command, and `close` does not wait for the deletion of private storage.
    is_one_shot: bool = False
    is_traced: bool = False
    bind_mounts: tuple[BindMount, ...] = ()
    # A backend may call this while it waits for a helper process to build the sandbox. The overlap
    # saves 4% of the time of a one-shot `git commit`.
    run_during_build: Callable[[], object] | None = None


class Command(Record):
    """One command. `SandboxLifecycle.start_command` sets `cwd` and `env` before a backend sees it."""

    args: Sequence[str] | str  # A string is a whole command line, for the shell or for CreateProcess.
    cwd: str = ""  # Relative to the workspace until it is resolved.
    # Never mutated, so a backend does not resend an object that it has already sent to the runner.
    env: dict[str, str] = {}  # noqa: RUF012
    # Each stream is a file descriptor of the client, PIPE or DEVNULL. `stderr` may also be STDOUT.
    stdin: int = 0
    stdout: int = 1
    stderr: int = 2
    shell: bool = False
    executable: str | None = None
    pty: tuple[int, int] | None = None  # Rows and columns of a new terminal that replaces all three streams.
    pass_fds: tuple[int, ...] = ()
    umask: int = -1
    should_start_session: bool = False
    # Seconds after which the client kills the command. The POSIX runner enforces it too, because the client
    # can block in write() while it relays output that has no reader.
    timeout: float | None = None
    # How much of an inherited terminal's input is forwarded: "none", "lines", or "keys" if the client has
    # no other use for the terminal.
    terminal_input: str = "none"


class DeniedSyscall(Record):
    """A failed system call that the tracer recorded. `stockade.denials` decides if the policy caused it."""

    operation: str  # "read", "write" or "connect".
    target: str  # An absolute path, or HOST:PORT.
    evidence: str


class ChildProcess(ABC):
    """One running command. Any thread may wait for it or signal it."""

    pid: int  # The PID inside the sandbox, which need not be a PID of the host.
    # The client's end of each PIPE; a pty sets `stdin` and `stdout`. `release_streams` closes them, unless
    # the caller takes ownership of one by setting its attribute to None.
    stdin: int | None = None
    stdout: int | None = None
    stderr: int | None = None

    @abstractmethod
    def wait(self, timeout: float | None) -> int | None:
        """Return the exit status (-N for signal N) after the relayed output, or None after `timeout`."""

    @abstractmethod
    def communicate(
        self, data: bytes, stdout: OutputSink, stderr: OutputSink, timeout: float | None
    ) -> int | None:
        """Like `wait`, but also write `data` to `self.stdin`, close it, and pass output to the two sinks.

        Returns when the command has exited and its output has been read, even if a background process
        still holds the pipes. A call after a timeout continues with the `data` of the first call.
        """

    @abstractmethod
    def relay_in_background(self) -> None:
        """Relay the command's streams on a background thread, for a caller that does not wait at once."""

    @abstractmethod
    def release_streams(self) -> None:
        """Release the pipes, once. A background process that still writes to them must not fail or block."""

    @abstractmethod
    def send_signal(self, signal_number: int, *, should_signal_group: bool = False) -> None:
        """Send `signal_number` to the command, or with `should_signal_group` to its process group."""

    @abstractmethod
    def kill(self) -> None:
        """Kill the command and all of its descendants, even if the command itself has exited."""

    @abstractmethod
    def resize(self, rows: int, columns: int) -> None:
        """Set the size of the command's terminal."""

    def get_denied_syscalls(self) -> list[DeniedSyscall]:
        """Return the failed system calls that the tracer has recorded since the previous call."""
        return []


class SandboxInstance(ABC):
    """One built sandbox, with a runner process that waits for commands. Thread-safe."""

    # What is not enforced. `SandboxLifecycle` starts no command unless each gap is waived.
    gaps: Sequence[Gap] = ()
    # The waivers that `stockade setup` recorded. They apply in addition to the policy's.
    stored_waivers: Sequence[str] = ()
    # Set only if the sandbox has its own loopback interface. This Unix socket answers each byte (an address
    # family) with one byte and the descriptor of a new TCP socket in the sandbox's network namespace.
    socket_source_fd: int | None = None

    @abstractmethod
    def repair_if_stale(self) -> bool:
        """Apply the host's file system changes before a command. Return False if a rebuild is required."""

    @abstractmethod
    def start_command(self, command: Command) -> ChildProcess:
        """Start `command`. Raise `OSError` as `subprocess` would, or `StockadeError` if the runner died."""

    @abstractmethod
    def build_environment(self, env: dict[str, str], *, is_explicit: bool) -> dict[str, str]:
        """Return `env` with the sandbox's variables, or only the required ones if the caller passed `env`."""

    @abstractmethod
    def create_proxy_listener(self) -> int:
        """Return a TCP socket that listens on the commands' 127.0.0.1. The caller must close it."""

    @abstractmethod
    def close(self) -> None:
        """Kill every process in the sandbox, and revert the changes made for it on the host. Idempotent."""


class Backend(ABC):
    """The factory of sandboxes for one operating system."""

    name: str

    def prepare(self, options: BackendOptions) -> None:  # noqa: B027
        """Start the part of `open` that needs no path rules, so that it overlaps with their resolution."""

    def close(self) -> None:  # noqa: B027
        """Release what `prepare` created, if `open` has not used it."""

    @abstractmethod
    def open(self, rules: PathRules, options: BackendOptions) -> SandboxInstance:
        """Build a sandbox, and list in its `gaps` everything that it does not enforce."""

    @abstractmethod
    def setup(self, report_progress: Callable[[str], None], *, dry_run: bool, waive: Sequence[str]) -> None:
        """Prepare the host, and report each change. `waive` accepts gaps that setup would prompt for."""

    @abstractmethod
    def uninstall(self, report_progress: Callable[[str], None], *, dry_run: bool) -> None:
        """Revert `setup`, and report each change."""

    def get_host_details(self) -> dict[str, str]:
        """Return what `stockade doctor` shows about the host, such as kernel features or setup progress."""
        return {}

"""The runner's entry point, and the tags that associate each process with its command on Linux."""

from __future__ import annotations

import errno
import os
import resource
import sys

assert sys.platform == "linux"

from stockade.backends.linux.bindings import syscalls
from stockade.backends.linux.bindings.procfs import is_process_alive, list_pids, read_process_file
from stockade.backends.linux.ipc.overlay_refresh import OverlayRefreshClient
from stockade.backends.linux.plan.restriction_spec import RestrictionSpec
from stockade.backends.linux.runner.restrict_self import apply_restrictions
from stockade.backends.posix.channel import Channel
from stockade.backends.posix.helper_process import close_fds_except
from stockade.backends.posix.runner import Runner
from stockade.backends.posix.spawn import SpawnSpec, spawn_group_leader
from stockade.common.debug_log import log_debug, start_helper_log

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable, Iterator, Sequence

    from stockade.backends.linux.runner.syscall_tracer import SyscallTracer

_RLIMIT_LOCKS = 10
_RLIMIT_LOCKS_LABEL = b"Max file locks"  # In /proc/PID/limits.


class LinuxRunner(Runner):
    """Tags each command with a unique hard RLIMIT_LOCKS, which Linux ignores and child processes inherit."""

    def __init__(
        self, requests: Channel, socket_requests: Channel, refresh_client: OverlayRefreshClient | None
    ) -> None:
        super().__init__(requests, socket_requests)
        self._refresh_client = refresh_client
        self.tracer: SyscallTracer | None = None
        self._allowed_cpus = os.sched_getaffinity(0)
        hard_limit = resource.getrlimit(_RLIMIT_LOCKS)[1]
        max_tag = 1 << 62 if hard_limit < 0 else hard_limit
        # Random, because without a PID namespace the processes of other sandboxes are visible.
        self._base_tag = max_tag - int.from_bytes(os.urandom(8)) % (max_tag // 2 + 1)

    def tag_next_process(self, command_id: int) -> None:
        tag = self._base_tag - command_id  # Tags decrease, because the runner cannot raise a hard limit.
        resource.setrlimit(_RLIMIT_LOCKS, (tag, tag))

    def wait_for_overlay_refresh(self, *, has_client_accessed_overlay: bool) -> None:
        if self._refresh_client:
            self._refresh_client.wait_until_fresh(has_client_accessed_overlay=has_client_accessed_overlay)

    def open_child_exit_fd(self) -> int:
        # A signalfd is cheaper than a signal handler. Threads that start later inherit the blocked signal.
        return syscalls.create_signalfd(syscalls.SIGCHLD)

    def handle_last_child_exit(self) -> None:
        if self._refresh_client:
            self._refresh_client.request_refresh_if_stale()

    def spawn_command(self, spec: SpawnSpec) -> int:
        # Between commands the runner stays on one CPU. Otherwise each child's exit wakes it on the idle CPU,
        # the client moves to the runner's previous CPU, and the cold caches cost 20% of a short command.
        _set_cpu_affinity(self._allowed_cpus)
        try:
            return spawn_group_leader(spec)
        finally:
            _set_cpu_affinity((syscalls.get_current_cpu(),))

    def list_command_pids(self, command_id: int) -> Iterator[int]:
        for pid in list_pids():
            if pid != os.getpid() and self.get_command_id(pid) == command_id and is_process_alive(pid):
                yield pid

    def get_command_id(self, pid: int) -> int | None:
        limits = read_process_file(pid, "limits").partition(_RLIMIT_LOCKS_LABEL)[2].split(None, 2)
        return self._base_tag - int(limits[1]) if limits and limits[1].isdigit() else None

    def take_denied_syscalls(self, command_id: int) -> bytes:
        return self.tracer.pop_denied_syscalls(command_id) if self.tracer else b""


class _OneShotRunner(LinuxRunner):
    """A runner that remains a fork of the CLI, because a new interpreter would cost more than one command.

    Its /proc/self/exe is therefore on the host's writable mount, and a script that begins with
    `#!/proc/self/exe` would gain access to that file. To prevent this, the runner starts the command
    through `env`, which is on a read-only mount.
    """

    def spawn_command(self, spec: SpawnSpec) -> int:
        program = spec.program
        # `env` would report a missing program only through its exit status, so the runner searches first.
        directories = [""] if "/" in program else os.fsdecode(spec.env.get(b"PATH", os.defpath)).split(":")
        existing_paths = [
            path for directory in directories if os.access(path := os.path.join(directory, program), os.F_OK)
        ]
        if not any(os.access(path, os.X_OK) and os.path.isfile(path) for path in existing_paths):
            raise OSError(errno.EACCES if existing_paths and program else errno.ENOENT, "")
        needs_shell = "=" in program or program == "-"  # `env` would parse an assignment or an option.
        wrapper_argv = ["/bin/sh", "-c", 'exec "$@"', "sh"] if needs_shell else ["/usr/bin/env", "--"]
        return super().spawn_command(
            spec.replace(program=wrapper_argv[0], argv=[*wrapper_argv, program, *spec.argv[1:]])
        )

    def handle_last_child_exit(self) -> None:
        """Request no overlay refresh, which would only delay the monitor's cleanup."""


def run_runner(
    requests: Channel,
    socket_requests: Channel,
    monitor_channel: Channel,
    optional_modules: Sequence[str] = (),
    *,
    is_one_shot: bool = False,
) -> None:
    """Wait for the monitor's `RestrictionSpec`, apply it, and serve the client's requests.

    `optional_modules` names modules of this package. They are imported first, because a mount may hide them.
    """
    start_helper_log("runner")
    log_debug("started with PID %d and the optional modules %s", os.getpid(), optional_modules)
    for module_name in optional_modules:
        __import__(f"{__package__}.{module_name}")
    monitor_channel.send(None)  # The imports are complete, so the monitor can attach the mounts.
    spec = RestrictionSpec(**monitor_channel.receive()[0])
    try:
        os.chdir("/")
        close_fds_except((requests.fd, socket_requests.fd, monitor_channel.fd))
        refresh_client = OverlayRefreshClient(monitor_channel) if spec.has_overlays else None
        runner = (_OneShotRunner if is_one_shot else LinuxRunner)(requests, socket_requests, refresh_client)
        supervisor = None
        if spec.needs_supervisor:
            from stockade.backends.linux.runner.seccomp_supervisor import SeccompSupervisor

            supervisor = SeccompSupervisor(spec, runner.get_command_id)
            runner.tracer = supervisor.tracer
        apply_restrictions(spec, supervisor)
    except OSError as error:
        requests.send_bytes(f"the runner could not apply its restrictions: {error}".encode(errors="replace"))
    else:
        runner.serve([os.open("/", os.O_PATH)])


def main() -> None:
    """Run as a new interpreter. The monitor passes the channels as descriptors 3 to 5."""
    run_runner(Channel(3), Channel(4), Channel(5), sys.argv[2:])


def _set_cpu_affinity(cpus: Iterable[int]) -> None:
    try:
        os.sched_setaffinity(0, cpus)
    except (OSError, ValueError):
        pass  # The host no longer allows the runner to use `cpus`.

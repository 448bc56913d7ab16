"""Building, rebuilding and closing a sandbox. The CLI and the library start every command through it."""

from __future__ import annotations

import os
import sys

from stockade.common.debug_log import flush_debug_log, log_debug, start_client_log
from stockade.common.errors import SandboxClosedError, StockadeError, raise_for_unwaived_gaps
from stockade.common.lowlevel import RLock
from stockade.policy.git.discovery import rename_untrusted_head_files
from stockade.sandbox import backend_selection

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Mapping, Sequence

    from stockade.backends.interface import BackendOptions, ChildProcess, Command, DeniedSyscall
    from stockade.common.errors import Gap
    from stockade.denials.model import Denial
    from stockade.policy.model import Policy
    from stockade.policy.rules import PathRules
    from stockade.proxy.controller import ProxyController

    if sys.platform == "linux":
        from stockade.git_sync.command_hooks import GitCommandHooks
    else:
        from typing import Any as GitCommandHooks

_MAX_REBUILD_ATTEMPTS = 10


def open_closed_standard_streams() -> None:
    """Open the null device on each of the descriptors 0 to 2 that is closed.

    Otherwise the next socket would receive that number, and a command would inherit it as a standard stream.
    """
    while (fd := os.open(os.devnull, os.O_RDWR)) < 3:
        pass
    os.close(fd)


class SandboxLifecycle:
    """Keeps one sandbox open for a policy, and rebuilds it when it is stale. Thread-safe."""

    def __init__(self, policy: Policy, options: BackendOptions) -> None:
        self._policy = policy
        self._options = options
        # Reentrant, because a signal handler may call `close` on a thread that holds the lock.
        self._lock = RLock()
        self._is_closed = False
        self._resources = _SandboxResources(policy, options)

    @property
    def rules(self) -> PathRules:
        return self._resources.rules

    @property
    def gaps(self) -> Sequence[Gap]:
        return self._resources.instance.gaps

    @property
    def waived(self) -> list[str]:
        return [gap.name for gap in self.gaps]

    @property
    def has_rejected_git_changes(self) -> bool:
        return bool(self._resources.git_hooks and self._resources.git_hooks.has_rejected_changes)

    def get_host_details(self) -> dict[str, str]:
        return self._resources.backend.get_host_details()

    def start_command(
        self,
        command: Command,
        env: Mapping[str, str] | None = None,
        extra_env: Mapping[str, str] | None = None,
    ) -> RunningCommand:
        """Start `command` with `env`, by default the filtered host environment, and `extra_env` on top."""
        while True:
            resources = self._get_current_resources()
            workspace = resources.rules.policy.workspace
            cwd = os.path.join(workspace, command.cwd) if command.cwd else workspace
            base_env = resources.environment_builder.build_environment(env, cwd)
            command_env = {**base_env, **extra_env} if extra_env else base_env
            try:
                return RunningCommand(resources, command.replace(cwd=cwd, env=command_env))
            except SandboxClosedError:
                pass  # Another thread closed the instance, possibly only to rebuild it.

    def close(self) -> None:
        if not self._resources.is_inherited:  # A fork that exits must not close its parent's sandbox.
            with self._lock:
                self._is_closed = True
                self._resources.close()

    def _get_current_resources(self) -> _SandboxResources:
        """Return the resources after repairing or rebuilding the sandbox, if the host has changed."""
        # A fork and its parent would assign the same command IDs, and share the runner's cached environment.
        if self._resources.is_inherited:
            raise StockadeError("this sandbox belongs to the process that opened it; open one after the fork")
        with self._lock:
            if not self._resources.repair_if_stale():
                self._rebuild_sandbox()
            if self._is_closed:
                self._resources.close()  # A signal handler may have called `close` during the rebuild.
                raise SandboxClosedError
            return self._resources

    def _rebuild_sandbox(self) -> None:
        for attempt in range(1, _MAX_REBUILD_ATTEMPTS + 1):
            if self._is_closed:
                return
            self._resources.close()
            log_debug("rebuilding the sandbox, attempt %d", attempt)
            self._resources = _SandboxResources(self._policy, self._options.replace(is_one_shot=False))
            if self._resources.repair_if_stale():
                return
        raise StockadeError(
            f"the host changed a hidden or protected path during each of {_MAX_REBUILD_ATTEMPTS} rebuilds of "
            "the sandbox; try again when the changes have stopped"
        )


class RunningCommand:
    """One command, with the git synchronization and the collection of denials that surround it."""

    owner: object = None  # The `Sandbox`. This reference prevents its garbage collection.

    def __init__(self, resources: _SandboxResources, command: Command) -> None:
        self._resources = resources
        self.command = command
        self._git_denials: list[Denial] = []
        self._denied_syscalls: list[DeniedSyscall] = []
        self._proxy_cursor = resources.proxy.register_command() if resources.proxy else 0
        if resources.proxy:
            command = command.replace(env=resources.proxy.add_command_id(command.env, self._proxy_cursor))
        try:
            if resources.git_hooks:
                self._git_cursor = resources.git_hooks.sync_before_command()
            self.child: ChildProcess = resources.instance.start_command(command)
        except BaseException:
            if resources.proxy:
                resources.proxy.unregister_command(self._proxy_cursor)
            raise

    @property
    def is_inherited(self) -> bool:
        return self._resources.is_inherited

    def preload_git_import(self) -> None:
        """Load the code that imports git changes, for a caller that is idle while the command runs.

        The overlap saves 3% of the time of a one-shot `git commit`.
        """
        if self._resources.git_hooks:
            self._resources.git_hooks.preload_import()

    def finish(self, returncode: int | None, outputs: Sequence[bytes] = ()) -> list[Denial]:
        """Run the steps that follow the command's exit, and return its denials. Call this only once."""
        rename_untrusted_head_files(self._resources.rules.scan_results.non_repository_roots)
        if self._resources.git_hooks:
            self._git_denials = self._resources.git_hooks.import_after_command(self._git_cursor)
        denials = self.collect_denials(returncode, outputs)
        if self._resources.proxy:
            self._resources.proxy.unregister_command(self._proxy_cursor)
        return denials

    def collect_denials(self, returncode: int | None, outputs: Sequence[bytes]) -> list[Denial]:
        """Return the denials so far: from git, the proxy, the tracer, and the messages in `outputs`."""
        resources = self._resources
        denials = list(self._git_denials)
        if resources.proxy:
            denials += resources.proxy.get_denials(self._proxy_cursor)
        self._denied_syscalls += self.child.get_denied_syscalls()
        if self._denied_syscalls or any(outputs):
            from stockade.denials.detection import find_denials

            denials += find_denials(
                resources.rules, self.command, returncode, outputs, self._denied_syscalls, denials
            )
        return denials


class _SandboxResources:
    """A sandbox instance with its proxy and git hooks. They are built, rebuilt and closed together."""

    def __init__(self, policy: Policy, options: BackendOptions) -> None:
        open_closed_standard_streams()
        start_client_log()
        self._owner_pid = os.getpid()
        self.backend = backend_selection.create_backend()
        self.git_hooks: GitCommandHooks | None = None
        self.proxy: ProxyController | None = None
        self._cleanup_stack = CleanupStack([flush_debug_log, self.backend.close])
        try:
            self._open_resources(policy, options)
        except BaseException:
            self.close()
            raise

    def _open_resources(self, policy: Policy, options: BackendOptions) -> None:
        self.backend.prepare(options)
        # Imported after `prepare`, so that the imports overlap with the start of the helper process.
        from stockade.policy.resolver import resolve_policy
        from stockade.sandbox.environment_builder import EnvironmentBuilder

        self.rules = resolve_policy(policy)
        self._cleanup_stack.push(
            lambda: rename_untrusted_head_files(self.rules.scan_results.non_repository_roots)
        )
        policy = self.rules.policy
        log_debug("opening a %s sandbox for %s in mode %s", self.backend.name, policy.workspace, policy.mode)
        if sys.platform == "linux" and policy.git == "commit":  # The other backends reject the option.
            from stockade.git_sync.command_hooks import GitCommandHooks

            self.git_hooks = git_hooks = GitCommandHooks(self.rules, may_fork=options.is_one_shot)
            self._cleanup_stack.push(git_hooks.close)
            options = options.replace(bind_mounts=git_hooks.bind_mounts)
        self.environment_builder = EnvironmentBuilder(policy, self._add_sandbox_variables)
        self.instance = self.backend.open(
            self.rules, options.replace(run_during_build=self._prepare_first_command)
        )
        self._cleanup_stack.push(self.instance.close)
        log_debug("the sandbox is built; its gaps are %s", [gap.name for gap in self.instance.gaps])
        # Fail closed. `Backend.open` can return an instance that has unwaived gaps.
        raise_for_unwaived_gaps(self.instance.gaps, (*policy.waive, *self.instance.stored_waivers))
        if (policy.allow_hosts or policy.publish) and not policy.network:
            from stockade.proxy.controller import ProxyController

            self.proxy = ProxyController(self.rules, self.instance)
            self._cleanup_stack.push(self.proxy.close)

    def _prepare_first_command(self) -> None:
        """Do work that the first command would otherwise wait for."""
        self.environment_builder.get_filtered_environment()
        if self.git_hooks:
            self.git_hooks.populate_git_directory()

    @property
    def is_inherited(self) -> bool:
        """Whether this process is a fork of the process that opened the sandbox."""
        return os.getpid() != self._owner_pid

    def repair_if_stale(self) -> bool:
        """Return False if the sandbox must be rebuilt, because it is closed or cannot be repaired."""
        return self._cleanup_stack.has_callbacks and self.instance.repair_if_stale()

    def close(self) -> None:
        self._cleanup_stack.close()

    def _add_sandbox_variables(self, env: dict[str, str], is_explicit: bool) -> dict[str, str]:
        env = self.instance.build_environment(env, is_explicit=is_explicit)
        if self.git_hooks:
            env = self.git_hooks.build_environment(env)
        return self.proxy.add_proxy_variables(env) if self.proxy else env


class CleanupStack:
    """The callback half of `contextlib.ExitStack`, whose import would add 1 ms to the start-up path."""

    def __init__(self, callbacks: list[Callable[[], object]]) -> None:
        self._callbacks = callbacks
        self.push = callbacks.append

    @property
    def has_callbacks(self) -> bool:
        return bool(self._callbacks)

    def close(self) -> None:
        """Call each callback once, in reverse order, even if one raises."""
        try:
            while self._callbacks:
                self._callbacks.pop()()
        finally:
            if self._callbacks:
                self.close()

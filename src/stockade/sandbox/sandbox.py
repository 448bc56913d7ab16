"""`Sandbox`: the equivalents of `subprocess.run` and `subprocess.Popen` for confined commands."""

from __future__ import annotations

import importlib
import os
import sys
import weakref
from collections.abc import Callable, Sequence
from typing import Self, Unpack

from stockade.backends.interface import BackendOptions
from stockade.denials.model import Denial, Grant
from stockade.policy.model import Policy
from stockade.policy.rules import PathRules
from stockade.sandbox.lifecycle import SandboxLifecycle
from stockade.sandbox.process import Process
from stockade.sandbox.result import Result
from stockade.sandbox.run_call import (
    ApprovalResponse,
    RunCall,
    RunOptions,
    apply_grants,
    get_approved_grants,
    needs_approval,
)
from stockade.sandbox.spawn_options import Arguments, SpawnOptions, SpawnRequest

Approver = Callable[[Sequence[Denial]], ApprovalResponse]

# The modules that the client may first import after a command has run. This list is a security measure
# (see `_preload_modules`): add each standard module that a new lazy import loads.
_LAZY_MODULES = "stockade.denials.detection binascii difflib fnmatch shlex socket tomllib unicodedata"
_LAZY_MODULES += "" if sys.platform == "win32" else " termios resource bisect hashlib zlib"


class Sandbox:
    """A sandbox that runs any number of commands under one policy.

    The constructor builds the sandbox; after that, a command costs about as much as an unconfined one.
    Temp files and background processes persist until the sandbox is closed. All methods are thread-safe,
    but a forked process must open its own sandbox.

    Example:
        with Sandbox(Policy(workspace=".")) as sandbox:
            result = sandbox.run(["pytest", "-q"], capture_output=True, text=True)
            print(result.returncode, result.denials)
    """

    def __init__(self, policy: Policy | None = None, *, trace: bool = False, approve: Approver | None = None):
        """Build the sandbox.

        Args:
            policy: What commands may do. The default is `Policy()`, whose workspace is the current
                directory. Use `Policy.load()` to include the user's config file.
            trace: Whether to detect denials by tracing system calls (Linux only). Without it, file
                denials are detected only from the error messages in captured output.
            approve: The default for the `approve` argument of `run`.

        Raises:
            TypeError: `policy` is not a `Policy`.
            PolicyError: The policy or the workspace's config file is invalid.
            CannotEnforce: This host cannot enforce a part of the policy, and the gap is not waived.
            SetupRequired: This host needs `stockade setup` first.
        """
        if not isinstance(policy, Policy | None):
            raise TypeError(
                f"policy must be a Policy, such as Policy(workspace={policy!r}), not {type(policy).__name__}"
            )
        self._requested_policy = policy or Policy()
        self._is_traced = trace
        self._approver = approve
        self._lifecycle = SandboxLifecycle(self._requested_policy, BackendOptions(is_traced=trace))
        _preload_modules(self._lifecycle.rules)
        self._finalizer = weakref.finalize(self, self._lifecycle.close)

    @property
    def policy(self) -> Policy:
        """The effective policy, with its workspace resolved, and narrowed by the workspace's config file."""
        return self._lifecycle.rules.policy

    @property
    def waived(self) -> list[str]:
        """The names of the gaps that this host has and that are waived."""
        return self._lifecycle.waived

    def run(
        self, args: Arguments, *, approve: Approver | None = None, **options: Unpack[RunOptions]
    ) -> Result:
        """Run a command and wait for it to exit, like `subprocess.run`.

        The call returns when the command exits, even if a background child still holds its pipes. That
        child keeps running, and its further output is discarded.

        Args:
            args: The program and its arguments, or a command line if `shell` is true.
            approve: A callback that receives the denials if the command fails and a grant would prevent
                at least one of them. It returns True for all of their grants, a list of some of them, or
                False or None. If it approves any, the command runs once more, from the start, in a
                temporary sandbox that has those grants added, and that run's result is returned.
            cwd: The working directory. The default is the workspace. A relative path is resolved against
                the workspace.
            env: The environment, from which no secret is removed. The variables for the proxy and the
                private directories are added. The default is `os.environ` without its secrets.
            extra_env: Variables to set on top of `env` or of the default environment.
            pty: True, or `(rows, columns)`, to connect all three streams to a new pseudo-terminal, by
                default of 24 rows and 80 columns. Its output is captured as `stdout`.
            max_output: The number of bytes to keep of each captured stream, half from each end, with a
                notice between the halves. The default is no limit.
            timeout: Seconds after which the command and all of its descendants are killed. If the output
                goes to a terminal or FIFO, the call returns only when that output has been read.
            **options: The other keywords of `subprocess.run`, with the same meaning. `preexec_fn`, `user`,
                `group`, `extra_groups`, `startupinfo`, `close_fds`, `restore_signals` and `pipesize`
                accept only their defaults. `process_group` also accepts 0, and `creationflags` accepts
                CREATE_NEW_PROCESS_GROUP and CREATE_NO_WINDOW.

        Returns:
            The `Result`, which also has `denials`, `truncated` and `duration`.

        Raises:
            OSError: The command could not be started.
            subprocess.TimeoutExpired: `timeout` expired. The exception has a `denials` attribute.
            subprocess.CalledProcessError: `check` is true and the exit status is not 0. The exception has
                a `denials` attribute.
            ValueError: A keyword has an invalid or unsupported value.
            TypeError: A keyword is unknown, or `approve` returned an invalid response.
            StockadeError: The sandbox is closed or could not be rebuilt, its runner process died, or the
                command's output could not be written.
        """
        call = RunCall(args, **options)
        if approve := approve or self._approver:
            call.save_stdin_offset()
        result = call.collect_result(self._start_process(call.request))
        if (
            approve
            and needs_approval(result)
            and (grants := get_approved_grants(approve(result.denials), result))
        ):
            call.restore_stdin_offset()
            with self.widened(grants) as widened_sandbox:
                result = call.collect_result(widened_sandbox._start_process(call.request))
        return call.check_result(result)

    def spawn(self, args: Arguments, **options: Unpack[SpawnOptions]) -> Process:
        """Start a command and return without waiting for it, like `subprocess.Popen`.

        Unlike `run`, this method does not forward the input of an inherited terminal. Pass `pty` for an
        interactive command.

        Args:
            args: The program and its arguments, or a command line if `shell` is true.
            **options: The keywords of `run`, except `approve`, `input`, `capture_output`, `timeout` and
                `check`. `max_output` applies to `Process.communicate`.

        Returns:
            The running `Process`.

        Raises:
            OSError: The command could not be started.
            ValueError: A keyword has an invalid or unsupported value.
            TypeError: A keyword is unknown.
            StockadeError: The sandbox is closed or could not be rebuilt, or its runner process died.
        """
        return self._start_process(SpawnRequest(args, **options), is_background=True)

    def widened(self, grants: Sequence[Grant]) -> Sandbox:
        """Build a second sandbox with additional grants. This sandbox is unchanged.

        Args:
            grants: The additions to the policy, usually taken from `Denial.grant`.

        Returns:
            A new `Sandbox`, which the caller must close. It has its own temp files, publishes no port and
            has no default approver.

        Raises:
            StockadeError: The new sandbox could not be built, as for the constructor.
        """
        return Sandbox(apply_grants(self._requested_policy, grants), trace=self._is_traced)

    def close(self) -> None:
        """Kill every process in the sandbox, and remove its private files. Further calls have no effect.

        Leaving a `with` block, garbage collection and the exit of this process also close the sandbox.
        """
        self._finalizer()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _start_process(self, request: SpawnRequest, *, is_background: bool = False) -> Process:
        running_command = self._lifecycle.start_command(request.command, request.env, request.extra_env)
        running_command.owner = self  # Otherwise garbage collection would close `Sandbox().spawn(...)`.
        if is_background:
            running_command.child.relay_in_background()
        return Process(running_command, request)


def _preload_modules(rules: PathRules) -> None:
    """Import `_LAZY_MODULES` now if commands can write to a directory on `sys.path`.

    Otherwise a command could create a module there, such as `difflib.py`, and a later import would execute
    it outside the sandbox.
    """
    if any(rules.match_rule(os.path.realpath(entry)).is_writable for entry in sys.path):
        for module_name in _LAZY_MODULES.split():
            importlib.import_module(module_name)

"""`AsyncSandbox`: an asyncio wrapper that makes each blocking call of a `Sandbox` on a worker thread."""

from __future__ import annotations

import inspect
import threading
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import Future
from typing import Self, Unpack

from stockade.common.errors import SandboxClosedError
from stockade.denials.model import Denial, Grant
from stockade.policy.model import Policy
from stockade.sandbox.async_process import AsyncProcess
from stockade.sandbox.async_threads import (
    complete_future,
    run_shielded,
    run_with_cancel_callback,
    run_with_rollback,
)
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
from stockade.sandbox.sandbox import Sandbox
from stockade.sandbox.spawn_options import Arguments, SpawnOptions, SpawnRequest

AsyncApprover = Callable[[Sequence[Denial]], ApprovalResponse | Awaitable[ApprovalResponse]]

# `AsyncProcess` does its own buffering and decoding, so the `Process` that it wraps must do neither.
_RAW_STREAM_OPTIONS = SpawnOptions(bufsize=0, text=None, universal_newlines=None, encoding=None, errors=None)


class AsyncSandbox:
    """The asyncio version of `Sandbox`.

    The sandbox is built by `async with` or by the first command, and either of them can raise the
    exceptions of the `Sandbox` constructor.

    Example:
        async with AsyncSandbox(Policy(workspace=".")) as sandbox:
            result = await sandbox.run(["pytest", "-q"], capture_output=True, text=True)
    """

    def __init__(
        self, policy: Policy | None = None, *, trace: bool = False, approve: AsyncApprover | None = None
    ) -> None:
        """Store the settings, without building the sandbox.

        Args:
            policy: What commands may do. The default is `Policy()`, whose workspace is the current
                directory.
            trace: Whether to detect denials by tracing system calls (Linux only).
            approve: The default for the `approve` argument of `run`.
        """
        self._requested_policy = policy or Policy()
        self._is_traced = trace
        self._approver = approve
        self._sandbox: Sandbox | None = None
        self._is_closed = False
        self._lock = threading.Lock()

    @property
    def policy(self) -> Policy:
        """The effective policy, as in `Sandbox.policy`. Until the sandbox is built, the requested policy."""
        return self._sandbox.policy if self._sandbox else self._requested_policy

    @property
    def waived(self) -> list[str]:
        """The names of the gaps that this host has and that are waived. Empty until the sandbox is built."""
        return self._sandbox.waived if self._sandbox else []

    async def run(
        self, args: Arguments, *, approve: AsyncApprover | None = None, **options: Unpack[RunOptions]
    ) -> Result:
        """Run a command and wait for it to exit. Cancellation kills the command and all of its descendants.

        Args:
            args: The program and its arguments, or a command line if `shell` is true.
            approve: As for `Sandbox.run`, but it may also be a coroutine function.
            **options: The keywords of `Sandbox.run`.

        Returns:
            The command's `Result`.

        Raises:
            OSError, subprocess.TimeoutExpired, subprocess.CalledProcessError, ValueError, TypeError,
            StockadeError: As for `Sandbox.run`.
        """
        call = RunCall(args, **options)
        if approve := approve or self._approver:
            call.save_stdin_offset()
        result = await self._execute_call(call)
        if approve and needs_approval(result):
            response = approve(result.denials)
            if grants := get_approved_grants(
                await response if inspect.isawaitable(response) else response, result
            ):
                call.restore_stdin_offset()
                async with self.widened(grants) as widened_sandbox:
                    result = await widened_sandbox._execute_call(call)
        return call.check_result(result)

    async def spawn(self, args: Arguments, **options: Unpack[SpawnOptions]) -> AsyncProcess:
        """Start a command and return without waiting for it. Cancellation kills the command.

        Args:
            args: The program and its arguments, or a command line if `shell` is true.
            **options: The keywords of `Sandbox.spawn`. The streams always carry bytes, as in asyncio;
                `text`, `encoding` and `errors` apply only to `AsyncProcess.communicate`.

        Returns:
            The running `AsyncProcess`.

        Raises:
            OSError, ValueError, TypeError, StockadeError: As for `Sandbox.spawn`.
        """
        request = SpawnRequest(args, **options)
        process = await run_with_rollback(
            lambda: self._open_sandbox().spawn(args, **options | _RAW_STREAM_OPTIONS), Process.kill
        )
        return AsyncProcess(process, request)

    def widened(self, grants: Sequence[Grant]) -> AsyncSandbox:
        """Create a second sandbox with additional grants, as `Sandbox.widened` does.

        Args:
            grants: The additions to the policy, usually taken from `Denial.grant`.

        Returns:
            A new `AsyncSandbox`, which is not built yet and which the caller must close.

        Raises:
            PolicyError: A grant is invalid.
        """
        return AsyncSandbox(apply_grants(self._requested_policy, grants), trace=self._is_traced)

    async def close(self) -> None:
        """Kill every process in the sandbox and remove its private files, even if the caller is cancelled."""
        await run_shielded(self._close_sandbox)

    async def __aenter__(self) -> Self:
        await run_with_rollback(self._open_sandbox, Sandbox.close)
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def _execute_call(self, call: RunCall) -> Result:
        """Start the command of `call` and collect its result, both on one worker thread."""
        process_future: Future[Process] = Future()

        def run_command() -> Result:
            complete_future(process_future, lambda: self._open_sandbox()._start_process(call.request))
            return call.collect_result(process_future.result())

        def kill_command(_: object) -> None:
            if not process_future.exception():  # This blocks until the start has succeeded or failed.
                process_future.result().kill()

        return await run_with_cancel_callback(run_command, kill_command)

    def _open_sandbox(self) -> Sandbox:
        """Return the wrapped `Sandbox`, which the first call builds."""
        with self._lock:
            if self._is_closed:
                raise SandboxClosedError
            self._sandbox = self._sandbox or Sandbox(self._requested_policy, trace=self._is_traced)
            return self._sandbox

    def _close_sandbox(self) -> None:
        with self._lock:
            self._is_closed = True
            if self._sandbox:
                self._sandbox.close()

"""Sandboxed implementations for the OpenAI Agents SDK's `ShellTool` and `ApplyPatchTool`."""

from __future__ import annotations

from codecs import BOM_UTF8

from agents import (
    ApplyPatchOperation,
    ApplyPatchResult,
    ShellCallOutcome,
    ShellCommandOutput,
    ShellCommandRequest,
    ShellResult,
    apply_diff,
)

from stockade import AsyncSandbox
from stockade.integrations import file_program
from stockade.integrations.command_result import (
    DEFAULT_MAX_OUTPUT_BYTES,
    DEFAULT_TIMEOUT_SECONDS,
    CommandOutcome,
    append_notes,
    check_sandbox_type,
    run_command_async,
)
from stockade.integrations.file_client import run_file_operation_async

__all__ = ["StockadeEditor", "StockadeShell"]

_TRUNCATION_MARKER = "\n[...]\n"


class StockadeShell:
    """The `executor` for `ShellTool`, which runs the agent's commands in a sandbox.

    Args:
        sandbox: An `AsyncSandbox`, which the caller must close.
        timeout: The timeout of each command in seconds, unless the model specifies `timeout_ms`.
        max_output: The number of bytes to keep of each stream, half from each end.

    Raises:
        TypeError: `sandbox` is not an `AsyncSandbox`.
    """

    def __init__(
        self,
        sandbox: AsyncSandbox,
        *,
        timeout: float = DEFAULT_TIMEOUT_SECONDS,
        max_output: int = DEFAULT_MAX_OUTPUT_BYTES,
    ) -> None:
        check_sandbox_type(sandbox, AsyncSandbox)
        self._sandbox = sandbox
        self._default_timeout_seconds = timeout
        self._max_output_bytes = max_output

    async def __call__(self, request: ShellCommandRequest) -> ShellResult:
        """Run the requested commands in order, each in a new shell. A timeout skips the remaining ones.

        Args:
            request: The model's shell call. Its `max_output_length` is divided among the commands.

        Returns:
            One output for each command that was attempted, with its denials appended to `stderr`. A command
            that cannot start has exit code 126 or 127.

        Raises:
            StockadeError: The sandbox is closed or has failed.
        """
        action = request.data.action
        timeout_seconds = (
            action.timeout_ms / 1000
            if action.timeout_ms and action.timeout_ms > 0
            else self._default_timeout_seconds
        )
        outputs = []
        for command in action.commands:
            outcome = await self._run_command(command, timeout_seconds)
            stdout, stderr = outcome.stdout, outcome.stderr
            if action.max_output_length:
                stdout, stderr = _truncate_streams(outcome, action.max_output_length // len(action.commands))
            has_timed_out = outcome.returncode is None
            outputs.append(
                ShellCommandOutput(
                    command=command,
                    stdout=stdout,
                    stderr=append_notes(stderr, *outcome.denial_messages),
                    outcome=ShellCallOutcome("timeout" if has_timed_out else "exit", outcome.returncode),
                )
            )
            if has_timed_out:
                break  # The remaining commands may depend on the one that did not finish.
        return ShellResult(output=outputs)

    async def _run_command(self, command: str, timeout_seconds: float) -> CommandOutcome:
        try:
            return await run_command_async(
                self._sandbox, command, shell=True, timeout=timeout_seconds, max_output=self._max_output_bytes
            )
        except (OSError, ValueError) as error:  # An exception would discard the earlier commands' output.
            return CommandOutcome.from_start_error(error)


class StockadeEditor:
    """The `editor` for `ApplyPatchTool`, which applies the agent's patches in a sandbox.

    A relative path is resolved against the workspace. The SDK reports an exception from a method to the
    model as a failed patch.

    Args:
        sandbox: An `AsyncSandbox`, which the caller must close.

    Raises:
        TypeError: `sandbox` is not an `AsyncSandbox`.
    """

    def __init__(self, sandbox: AsyncSandbox) -> None:
        check_sandbox_type(sandbox, AsyncSandbox)
        self._sandbox = sandbox

    async def create_file(self, operation: ApplyPatchOperation) -> ApplyPatchResult:
        """Create a file, and any missing parent directories.

        Args:
            operation: The file's `path`, and a `diff` that contains its lines.

        Returns:
            A result with the status "completed".

        Raises:
            OSError: The file exists or cannot be written. A denial is a `PermissionError`.
            ValueError: The diff is invalid.
        """
        content = apply_diff("", operation.diff or "", mode="create")
        await run_file_operation_async(
            self._sandbox, file_program.create_file, operation.path, data=content.encode()
        )
        return ApplyPatchResult("completed", f"Created {operation.path}")

    async def update_file(self, operation: ApplyPatchOperation) -> ApplyPatchResult:
        """Apply a diff to a file, preserving its mode, byte order mark and line endings.

        Args:
            operation: The file's `path`, the `diff`, and optionally a new path in `move_to`.

        Returns:
            A result with the status "completed".

        Raises:
            OSError: The file cannot be read or written, or `move_to` exists. A denial is a
                `PermissionError`.
            ValueError: The diff does not apply.
        """
        old_data = await run_file_operation_async(self._sandbox, file_program.read_file, operation.path)
        new_text = apply_diff(old_data.decode("utf-8-sig", "surrogateescape"), operation.diff or "")
        new_data = new_text.encode(
            "utf-8-sig" if old_data.startswith(BOM_UTF8) else "utf-8", "surrogateescape"
        )
        new_path = operation.move_to or operation.path
        if new_path != operation.path:
            await run_file_operation_async(
                self._sandbox, file_program.move_path_exclusive, operation.path, new_path
            )
        await run_file_operation_async(self._sandbox, file_program.write_file, new_path, data=new_data)
        return ApplyPatchResult("completed", f"Updated {new_path}")

    async def delete_file(self, operation: ApplyPatchOperation) -> ApplyPatchResult:
        """Delete a file or a symlink.

        Args:
            operation: The file's `path`.

        Returns:
            A result with the status "completed".

        Raises:
            OSError: The file cannot be deleted. A denial is a `PermissionError`.
        """
        await run_file_operation_async(self._sandbox, file_program.unlink_file, operation.path)
        return ApplyPatchResult("completed", f"Deleted {operation.path}")


def _truncate_streams(outcome: CommandOutcome, max_length: int) -> tuple[str, str]:
    """Return stdout and stderr, truncated so that they and the denial messages fit in `max_length`.

    The SDK's own truncation keeps only the start, which would drop the errors and denials at the end.
    """
    available_length = max_length - len(append_notes("\n", *outcome.denial_messages))
    stderr = _truncate_middle(
        outcome.stderr, max(available_length // 2, available_length - len(outcome.stdout))
    )
    return _truncate_middle(outcome.stdout, available_length - len(stderr)), stderr


def _truncate_middle(text: str, max_length: int) -> str:
    if len(text) <= max_length:
        return text
    half_length = (max_length - len(_TRUNCATION_MARKER)) // 2
    return text[:half_length] + _TRUNCATION_MARKER + text[-half_length:] if half_length > 0 else ""

"""Runs a model's command without input and with captured output. A timeout is a result, not an exception."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from subprocess import TimeoutExpired
from typing import Any

from stockade import DEVNULL, PIPE, AsyncSandbox, Denial, Grant, Result, Sandbox

DEFAULT_TIMEOUT_SECONDS = 120.0
DEFAULT_MAX_OUTPUT_BYTES = 32 * 1024
_MAX_DENIAL_COUNT = 20
_CANNOT_EXECUTE_STATUS, _NOT_FOUND_STATUS = 126, 127
# No stream is inherited: the client's streams are its user's terminal or an MCP connection.
_STREAM_OPTIONS: dict[str, Any] = {"stdin": DEVNULL, "stdout": PIPE, "stderr": PIPE}


@dataclass(frozen=True)
class CommandOutcome:
    """The decoded result of a command that exited, timed out, could not start or is still running."""

    returncode: int | None  # None after a timeout, or while a background command runs.
    stdout: str
    stderr: str
    denials: Sequence[Denial]
    is_truncated: bool

    @classmethod
    def from_result(cls, result: Result | TimeoutExpired) -> CommandOutcome:
        return cls(
            getattr(result, "returncode", None),
            (result.stdout or b"").decode(errors="replace"),
            (result.stderr or b"").decode(errors="replace"),
            getattr(result, "denials", ()),
            getattr(result, "truncated", False),
        )

    @classmethod
    def from_start_error(cls, error: Exception) -> CommandOutcome:
        """Report `error` as a shell would. Causes include a command line that is too long or contains NUL."""
        status = _NOT_FOUND_STATUS if isinstance(error, FileNotFoundError) else _CANNOT_EXECUTE_STATUS
        return cls(status, "", append_notes("", error), (), is_truncated=False)

    @property
    def first_denial_per_grant(self) -> list[Denial]:
        denials_by_grant: dict[Grant | None, Denial] = {}
        for denial in self.denials:
            denials_by_grant.setdefault(denial.grant, denial)
        return list(denials_by_grant.values())

    @property
    def reported_denials(self) -> list[Denial]:
        """The denials for the model, with one for each distinct grant first.

        Their number is limited because hundreds of denials would defeat the limit on output.
        """
        return list(dict.fromkeys([*self.first_denial_per_grant, *self.denials]))[:_MAX_DENIAL_COUNT]

    @property
    def denial_messages(self) -> list[str]:
        messages = [str(denial) for denial in self.reported_denials]
        if (omitted_count := len(self.denials) - _MAX_DENIAL_COUNT) > 0:
            messages.append(f"and {omitted_count} more denials")
        return messages


def run_command(sandbox: Sandbox, command: str | Sequence[str], **options: Any) -> CommandOutcome:
    try:
        return CommandOutcome.from_result(sandbox.run(command, **_STREAM_OPTIONS | options))
    except TimeoutExpired as error:
        return CommandOutcome.from_result(error)


async def run_command_async(
    sandbox: AsyncSandbox, command: str | Sequence[str], **options: Any
) -> CommandOutcome:
    try:
        return CommandOutcome.from_result(await sandbox.run(command, **_STREAM_OPTIONS | options))
    except TimeoutExpired as error:
        return CommandOutcome.from_result(error)


def append_notes(output: str, *notes: object) -> str:
    """Return `output`, followed by a line that starts with "stockade: " for each of `notes`."""
    if notes and output and not output.endswith("\n"):
        output += "\n"
    return output + "".join(f"stockade: {note}\n" for note in notes)


def check_sandbox_type(sandbox: object, expected_type: type) -> None:
    if not isinstance(sandbox, expected_type):
        raise TypeError(f"sandbox must be a stockade.{expected_type.__name__}, got {type(sandbox).__name__}")

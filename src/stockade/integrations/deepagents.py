"""A sandbox backend for LangChain's deepagents."""

from __future__ import annotations

import os
import uuid

from deepagents.backends import CompositeBackend
from deepagents.backends.protocol import ExecuteResponse, FileDownloadResponse, FileUploadResponse
from deepagents.backends.sandbox import BaseSandbox

from stockade import STDOUT, Sandbox, StockadeError
from stockade.integrations import file_program
from stockade.integrations.command_result import (
    DEFAULT_TIMEOUT_SECONDS,
    CommandOutcome,
    append_notes,
    check_sandbox_type,
    run_command,
)
from stockade.integrations.file_client import run_file_operation

__all__ = ["StockadeBackend"]

_TIMEOUT_STATUS = 124
_ERROR_CODES: dict[type[Exception], str] = {
    FileNotFoundError: "file_not_found",
    PermissionError: "permission_denied",
    IsADirectoryError: "is_directory",
    NotADirectoryError: "invalid_path",
    ValueError: "invalid_path",
}


class StockadeBackend(CompositeBackend):
    """The `backend` for `create_deep_agent`, which runs the agent's commands and file tools in a sandbox.

    Paths are the host's absolute paths. A command that times out has exit code 124, and one that cannot
    start has 126 or 127. Denials are appended only to the output of a command that failed.

    Args:
        sandbox: An open `Sandbox`, which the caller must close.
        timeout: The timeout of each command in seconds, unless the model specifies one.
        max_output: The number of bytes to keep of each command's output. The file tools read their results
            from that output, so the default is large enough for an image.

    Raises:
        TypeError: `sandbox` is not a `Sandbox`.
        StockadeError: The platform is Windows, or `sandbox` is closed.
    """

    def __init__(
        self, sandbox: Sandbox, *, timeout: float = DEFAULT_TIMEOUT_SECONDS, max_output: int = 16 << 20
    ):
        check_sandbox_type(sandbox, Sandbox)
        if os.name != "posix":
            raise StockadeError("deepagents' file tools need a POSIX shell; on Windows, use `stockade mcp`")
        # deepagents saves long results in files under `/`, and only a `CompositeBackend` can change that
        # directory. If it is not writable, the model receives each result in full.
        temp_directory = run_command(sandbox, 'printf %s "${TMPDIR:-/tmp}"', shell=True).stdout
        super().__init__(
            _SandboxAdapter(sandbox, timeout, max_output), routes={}, artifacts_root=temp_directory
        )


class _SandboxAdapter(BaseSandbox):
    """The primitives from which `BaseSandbox` derives its other file tools."""

    def __init__(self, sandbox: Sandbox, timeout_seconds: float, max_output_bytes: int) -> None:
        self._sandbox = sandbox
        self._default_timeout_seconds = timeout_seconds
        self._max_output_bytes = max_output_bytes
        self._id = f"stockade-{uuid.uuid4().hex[:8]}"

    @property
    def id(self) -> str:
        return self._id

    def execute(self, command: str, *, timeout: int | None = None) -> ExecuteResponse:
        timeout_seconds = timeout if timeout and timeout > 0 else self._default_timeout_seconds
        try:
            outcome = run_command(
                self._sandbox,
                command,
                shell=True,
                stderr=STDOUT,
                timeout=timeout_seconds,
                max_output=self._max_output_bytes,
            )
        except (OSError, ValueError) as error:  # An exception would abort the agent's run.
            outcome = CommandOutcome.from_start_error(error)
            return ExecuteResponse(outcome.stderr, outcome.returncode)
        # The file tools parse the output of a successful command, so nothing is appended to it.
        notes = outcome.denial_messages if outcome.returncode != 0 else []
        if outcome.returncode is None:
            notes.append(f"timed out after {timeout_seconds:g} seconds")
        status = _TIMEOUT_STATUS if outcome.returncode is None else outcome.returncode
        return ExecuteResponse(append_notes(outcome.stdout, *notes), status, outcome.is_truncated)

    def upload_files(self, files: list[tuple[str, bytes]]) -> list[FileUploadResponse]:
        return [self._upload_file(path, data) for path, data in files]

    def download_files(self, paths: list[str]) -> list[FileDownloadResponse]:
        return [self._download_file(path) for path in paths]

    def _upload_file(self, path: str, data: bytes) -> FileUploadResponse:
        try:
            run_file_operation(
                self._sandbox, file_program.write_file, _require_absolute_path(path), data=data
            )
        except (OSError, ValueError) as error:
            return FileUploadResponse(path, error=_ERROR_CODES.get(type(error), str(error)))
        return FileUploadResponse(path)

    def _download_file(self, path: str) -> FileDownloadResponse:
        try:
            return FileDownloadResponse(
                path, run_file_operation(self._sandbox, file_program.read_file, _require_absolute_path(path))
            )
        except (OSError, ValueError) as error:
            return FileDownloadResponse(path, error=_ERROR_CODES.get(type(error), str(error)))


def _require_absolute_path(path: str) -> str:
    if not os.path.isabs(path):
        raise ValueError(f"path must be absolute, got {path!r}")
    return path

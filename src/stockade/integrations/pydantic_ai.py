"""A workspace backend for Pydantic AI."""

from __future__ import annotations

import base64
import errno
import math
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Literal

from pydantic_ai.workspaces import (
    CommandResult,
    FileEntry,
    WorkspaceOutputLimitError,
    WorkspaceRef,
    WorkspaceTimeoutError,
    WorkspaceUnavailableError,
)

from stockade import AsyncSandbox, StockadeError
from stockade.integrations import file_program
from stockade.integrations.command_result import (
    CommandOutcome,
    append_notes,
    check_sandbox_type,
    run_command_async,
)
from stockade.integrations.file_client import FileOperation, run_file_operation_async

__all__ = ["StockadeWorkspace"]


class StockadeWorkspace:
    """The `workspace` for `Agent.run`, which runs the agent's commands and file operations in a sandbox.

    Background processes keep running until the sandbox closes. After that, each method raises
    `WorkspaceUnavailableError`. In the file methods, a relative path is resolved against the workspace, and
    a denial is a `PermissionError`.

    Args:
        sandbox: An `AsyncSandbox`, which the caller must close.
        max_output: The maximum number of bytes that a command may write to each stream.

    Raises:
        TypeError: `sandbox` is not an `AsyncSandbox`.
    """

    def __init__(self, sandbox: AsyncSandbox, *, max_output: int = 10 << 20) -> None:
        check_sandbox_type(sandbox, AsyncSandbox)
        self._sandbox = sandbox
        self._max_output_bytes = max_output
        self._ref: WorkspaceRef | None = None

    @property
    def ref(self) -> WorkspaceRef | None:
        """A reference whose `id` is the workspace path, or None before the first operation."""
        return self._ref

    @property
    def workspace_platform(self) -> Literal["posix", "windows"]:
        """The platform whose shell and path syntax the model must use."""
        return "windows" if sys.platform == "win32" else "posix"

    async def working_dir(self) -> str:
        """Build the sandbox if necessary, and verify that it can run a command.

        Returns:
            The absolute path of the workspace.

        Raises:
            WorkspaceUnavailableError: The sandbox is closed or cannot be built.
        """
        with self._use_sandbox():
            await run_command_async(self._sandbox, "exit", shell=True)
        return self._sandbox.policy.workspace

    async def run(
        self,
        command: str | Sequence[str],
        *,
        shell: bool = False,
        env: Mapping[str, str] | None = None,
        timeout: float | None = None,
    ) -> CommandResult:
        """Run `command` in the workspace. See `run_in_directory` for arguments, result and exceptions."""
        return await self.run_in_directory(command, cwd=".", shell=shell, env=env, timeout=timeout)

    async def run_in_directory(
        self,
        command: str | Sequence[str],
        *,
        cwd: str,
        shell: bool = False,
        env: Mapping[str, str] | None = None,
        timeout: float | None = None,
    ) -> CommandResult:
        """Run a command without input, and wait for it to exit.

        Args:
            command: A command line if `shell` is true, otherwise the program and its arguments.
            cwd: The working directory. A relative path is resolved against the workspace.
            shell: Whether to run `command` with /bin/sh, or on Windows with PowerShell.
            env: Variables to add to the sandbox's filtered environment.
            timeout: Seconds after which the command and its descendants are killed, or None for no limit.

        Returns:
            The exit code and the output, with the denials appended to `stderr`. A command that cannot
            start has exit code 126 or 127.

        Raises:
            TypeError: The type of `command` does not match `shell`.
            ValueError: `timeout` is not a positive, finite number.
            WorkspaceTimeoutError: `timeout` expired.
            WorkspaceOutputLimitError: A stream exceeded `max_output`.
            WorkspaceUnavailableError: The sandbox is closed or cannot be built.
        """
        if isinstance(command, str) != shell:
            raise TypeError("command must be a str if shell=True, and a sequence of arguments otherwise")
        if timeout is not None and not 0 < timeout < math.inf:
            raise ValueError(f"timeout must be None or a finite number greater than 0, got {timeout!r}")
        if isinstance(command, str) and sys.platform == "win32":
            command, shell = _build_powershell_argv(command), False
        try:
            with self._use_sandbox():
                outcome = await run_command_async(
                    self._sandbox,
                    command,
                    shell=shell,
                    cwd=cwd,
                    extra_env=env,
                    timeout=timeout,
                    max_output=self._max_output_bytes,
                )
        except OSError as error:
            await self.working_dir()  # Raises if the start failed because the workspace no longer exists.
            outcome = CommandOutcome.from_start_error(error)
        stdout, stderr = outcome.stdout, append_notes(outcome.stderr, *outcome.denial_messages)
        if outcome.returncode is None:
            raise WorkspaceTimeoutError(f"timed out after {timeout:g} seconds", stdout=stdout, stderr=stderr)
        if outcome.returncode < 0:
            await self.working_dir()  # Raises if the command was killed because the sandbox closed.
        if outcome.is_truncated:
            message = (
                f"the command wrote more than {self._max_output_bytes} bytes; redirect its output to a file"
            )
            raise WorkspaceOutputLimitError(
                message, limit=self._max_output_bytes, stdout=stdout, stderr=stderr
            )
        return CommandResult(exit_code=outcome.returncode, stdout=stdout, stderr=stderr)

    async def read_bytes(self, path: str) -> bytes:
        """Read a file.

        Args:
            path: A regular file of at most 256 MiB.

        Returns:
            The file's content.

        Raises:
            OSError: The file cannot be read, is not a regular file or is too large.
        """
        return await self._run_file_operation(file_program.read_file, path)

    async def write_bytes(self, path: str, data: bytes) -> None:
        """Create a file and its parent directories, or overwrite an existing file in place.

        Args:
            path: The file to write.
            data: The new content.

        Raises:
            OSError: The file cannot be written or is not a regular file.
        """
        await self._run_file_operation(file_program.write_file, path, data=data)

    async def stat(self, path: str) -> FileEntry:
        """Describe a file or directory, following symlinks.

        Args:
            path: The path to describe.

        Returns:
            An entry, which has a `size` only for a regular file.

        Raises:
            OSError: `path` does not exist or is inaccessible.
        """
        encoded_entry = await self._run_file_operation(file_program.describe_path, path)
        return _parse_entries(os.path.dirname(path), encoded_entry)[0]

    async def list_dir(self, path: str) -> Sequence[FileEntry]:
        """List a directory.

        Args:
            path: The directory to list.

        Returns:
            The entries, sorted by name.

        Raises:
            OSError: `path` is not a readable directory.
        """
        return _parse_entries(path, await self._run_file_operation(file_program.list_directory, path))

    async def make_dir(self, path: str) -> None:
        """Create a directory and its parents. An existing directory is not an error.

        Args:
            path: The directory to create.

        Raises:
            OSError: The directory cannot be created.
        """
        await self._run_file_operation(file_program.create_directory, path)

    async def remove(self, path: str) -> None:
        """Remove a file, a symlink or a directory tree.

        Args:
            path: The path to remove.

        Raises:
            ValueError: `path` is the workspace or one of its ancestors.
            OSError: `path` cannot be removed.
        """
        try:
            await self._run_file_operation(file_program.remove_path, path)
        except OSError as error:
            if error.errno == errno.EINVAL:
                raise ValueError(error.strerror) from None
            raise

    async def exists(self, path: str) -> bool:
        """Check whether a path exists in the sandbox, following symlinks.

        Args:
            path: The path to check.

        Returns:
            False if `path` is missing or inaccessible, otherwise True.
        """
        return bool(await self._run_file_operation(file_program.check_path_exists, path))

    async def realpath(self, path: str) -> str:
        """Resolve the symlinks in a path, as a command in the sandbox would.

        Args:
            path: The path to resolve. It need not exist.

        Returns:
            The canonical absolute path.
        """
        return os.fsdecode(await self._run_file_operation(file_program.resolve_path, path))

    async def move(self, src: str, dst: str) -> None:
        """Move a file or a directory tree.

        Args:
            src: The path to move.
            dst: The new path. Missing parent directories are created, and an existing file is replaced.

        Raises:
            OSError: `src` cannot be removed, or `dst` cannot be written.
        """
        await self._run_file_operation(file_program.move_path, src, dst)

    async def copy(self, src: str, dst: str) -> None:
        """Copy a file or a directory tree. A symlink is copied as a symlink.

        Args:
            src: The path to copy.
            dst: The path of the copy. Missing parent directories are created, and an existing file is
                replaced.

        Raises:
            OSError: `src` cannot be read, or `dst` cannot be written.
        """
        await self._run_file_operation(file_program.copy_path, src, dst)

    async def _run_file_operation(self, operation: FileOperation, *paths: str, data: bytes = b"") -> bytes:
        with self._use_sandbox():
            return await run_file_operation_async(self._sandbox, operation, *paths, data=data)

    @contextmanager
    def _use_sandbox(self) -> Iterator[None]:
        """Translate `StockadeError`, and set `ref`: Pydantic AI expects None until the first use."""
        self._ref = self._ref or WorkspaceRef(provider="stockade", id=self._sandbox.policy.workspace)
        try:
            yield
        except StockadeError as error:
            raise WorkspaceUnavailableError(str(error)) from error


def _parse_entries(directory: str, listing: bytes) -> list[FileEntry]:
    """Parse the output of `file_program.describe_path` or `file_program.list_directory`."""
    entries = []
    for entry in os.fsdecode(listing).split("\0")[:-1]:
        kind, _, name = entry.partition(" ")
        size = int(kind) if kind.isdigit() else None
        entries.append(
            FileEntry(name=name, path=os.path.join(directory, name), is_dir=kind == "d", size=size)
        )
    return entries


def _build_powershell_argv(script: str) -> list[str]:
    """Pydantic AI tells the model that the Windows shell is PowerShell, but `shell=True` uses cmd.exe."""
    script = (
        "$ProgressPreference = 'SilentlyContinue'; [Console]::OutputEncoding = [Text.UTF8Encoding]::new()\n"
        f"{script}\nif (-not $?) {{ exit $(if ($LASTEXITCODE) {{ $LASTEXITCODE }} else {{ 1 }}) }}"
    )
    encoded_script = base64.b64encode(script.encode("utf-16-le")).decode()
    options = ["-NoProfile", "-NonInteractive", "-OutputFormat", "Text"]
    return ["powershell.exe", *options, "-EncodedCommand", encoded_script]

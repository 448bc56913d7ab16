"""File operations for the adapters. Each one runs `file_program` in the sandbox, under the same policy.

If the client checked a path and then opened it itself, a command could replace the path with a symlink
between the two steps.
"""

from __future__ import annotations

import errno
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from subprocess import TimeoutExpired
from typing import Any

from stockade import AsyncSandbox, Result, Sandbox
from stockade.integrations import file_program
from stockade.integrations.command_result import DEFAULT_TIMEOUT_SECONDS, append_notes

FileOperation = Callable[..., bytes | None]


def run_file_operation(sandbox: Sandbox, operation: FileOperation, *paths: str, data: bytes = b"") -> bytes:
    """Call `operation` of `file_program` in `sandbox`. Return its result, or raise its `OSError`."""
    with _translate_timeout():
        return _parse_result(sandbox.run(**_build_run_arguments(operation, paths, data)))


async def run_file_operation_async(
    sandbox: AsyncSandbox, operation: FileOperation, *paths: str, data: bytes = b""
) -> bytes:
    with _translate_timeout():
        return _parse_result(await sandbox.run(**_build_run_arguments(operation, paths, data)))


@contextmanager
def _translate_timeout() -> Iterator[None]:
    """Convert `TimeoutExpired` to `TimeoutError`, so that callers need to handle only `OSError`."""
    try:
        yield
    except TimeoutExpired as error:
        message = f"the file operation did not finish in {error.timeout:g} seconds"
        raise TimeoutError(errno.ETIMEDOUT, message) from None


def _build_run_arguments(operation: FileOperation, paths: tuple[str, ...], data: bytes) -> dict[str, Any]:
    return {
        "args": [sys.executable, "-I", "-S", file_program.__file__, operation.__name__, *paths],
        "input": data,
        "capture_output": True,
        "timeout": DEFAULT_TIMEOUT_SECONDS,
        "max_output": file_program.MAX_FILE_BYTES,
    }


def _parse_result(result: Result) -> bytes:
    """Return the output of `file_program`, or raise the `OSError` that it reported."""
    if not result.returncode and not result.truncated:
        return bytes(result.stdout)
    has_errno = result.returncode == file_program.OS_ERROR_STATUS and re.fullmatch(
        rb"\d{1,5}\s*", result.stdout
    )
    error_number = int(result.stdout) if has_errno else errno.EIO
    message = re.sub(r"^\[Errno \d+\] ", "", result.stderr[-4096:].decode(errors="replace"))
    # `file_program` makes no requests, so a proxy denial belongs to a background process.
    denials = [denial for denial in result.denials if denial.source != "proxy"]
    # A denial can appear as one of several errno values, but frameworks recognize only EACCES.
    if denials or error_number == errno.EROFS:
        error_number = errno.EACCES
    raise OSError(
        error_number, append_notes(message or "the file operation did not complete", *denials).rstrip()
    )

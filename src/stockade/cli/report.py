"""The reporting of `stockade run`: the `--report` file, and the summary of denials on standard error."""

from __future__ import annotations

import os
import stat
import sys

from stockade.backends.interface import PIPE, STDOUT
from stockade.cli.argument_parser import UsageError
from stockade.cli.report_directory import ReportDirectory
from stockade.common.errors import StockadeError
from stockade.common.text import escape_control_characters
from stockade.policy.base.paths import SymlinkResolver
from stockade.policy.resolver import resolve_policy

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator, Sequence

    from stockade.denials.model import Denial, Grant
    from stockade.policy.model import Policy

_MAX_TAIL_BYTES = 1 << 18
_MAX_PRINTED_DENIALS = 20
_O_BINARY = getattr(os, "O_BINARY", 0)


class ReportWriter:
    """Writes the `--report` file. The constructor validates `path`, before the command runs.

    The file may be in a writable directory, so `write` checks each component of its path again.
    """

    def __init__(self, path: str, policy: Policy) -> None:
        self._stream_fd: int | None = None  # Set if the report goes to a pipe or a device.
        self._rules = resolve_policy(policy)
        directory, self._file_name = os.path.split(os.path.join(os.getcwd(), path))
        self._directory, directory_symlinks = SymlinkResolver().resolve(directory)
        self._path = os.path.join(self._directory, self._file_name)
        if self._is_replaceable(self._path):
            self._validate_path(path, self._path, directory_symlinks)
            return
        real_path, file_symlinks = SymlinkResolver().resolve(self._path)
        if self._path.startswith(("/dev/", "/proc/")) and not self._path.startswith("/dev/shm/"):
            self._stream_fd = os.open(path, os.O_WRONLY | os.O_APPEND)  # For example `--report /dev/fd/3`.
            return
        self._validate_path(path, real_path, directory_symlinks + file_symlinks)
        self._directory, self._file_name = os.path.split(real_path)
        if (
            not self._is_replaceable(real_path)
            and os.path.exists(real_path)
            and not os.path.isfile(real_path)
        ):
            self._stream_fd = os.open(real_path, os.O_WRONLY | _O_BINARY)

    def write(
        self, status: int, duration_seconds: float, denials: Sequence[Denial], waived_gaps: Sequence[str]
    ) -> None:
        """Write the report. The sandbox must be closed first, so that no command can modify the file."""
        import json

        report = {
            "version": 1,
            "returncode": status,
            "duration": duration_seconds,
            "denials": [denial.as_dict() for denial in denials],
            "waived": list(waived_gaps),
        }
        data = (json.dumps(report, indent=2) + "\n").encode()
        try:
            if self._stream_fd is None:
                self._replace_file(data)
            else:
                with open(self._stream_fd, "wb") as stream:
                    stream.write(data)
        except OSError as error:
            raise StockadeError(f"could not write the report {self._path}: {error.strerror}") from None

    def _is_replaceable(self, path: str) -> bool:
        """Return whether a command could replace the directory entry at `path`."""
        return self._rules.match_parent_rule(path).is_writable

    def _validate_path(self, requested_path: str, real_path: str, symlinks: Sequence[str]) -> None:
        directory = os.path.dirname(real_path)
        if unsafe_symlinks := [symlink for symlink in symlinks if self._is_replaceable(symlink)]:
            problem = f"the path contains the symlink {unsafe_symlinks[0]}, which a command could redirect"
        elif real_path in symlinks:
            problem = "the path contains a symlink loop"
        elif os.path.isdir(real_path) and not os.path.islink(real_path):
            problem = "the path is a directory"
        elif not os.path.isdir(directory):
            problem = f"the directory {directory} does not exist"
        elif not os.access(directory, os.W_OK | os.X_OK):
            problem = f"the directory {directory} is not writable"
        else:
            return
        raise UsageError(f"--report cannot write {requested_path!r}: {problem}; specify another file")

    def _replace_file(self, data: bytes) -> None:
        # Start from the nearest ancestor outside every writable root: no command can have replaced it.
        ancestor, component_names = self._directory, []
        while any(self._rules.path_style.contains(root, ancestor) for root in self._rules.writable_roots):
            ancestor, name = os.path.split(ancestor)
            component_names.append(name)
        directory = ReportDirectory(ancestor)
        try:
            for name in reversed(component_names):
                directory.enter_subdirectory(name)
            directory.replace_file(self._file_name, data)
        finally:
            directory.close()


class OutputTee:
    """Copies a command's output to this process's streams, and keeps its tail for denial detection.

    `stdout` and `stderr` are the values for the `Command`. A terminal is inherited and not copied.
    """

    def __init__(self) -> None:
        self._tails_by_fd = {1: bytearray(), 2: bytearray()}
        self._write_error: OSError | None = None
        self.sinks = (lambda data: self._copy_output(1, data), lambda data: self._copy_output(2, data))
        if not os.isatty(2) and _is_same_file(1, 2):
            self.stdout, self.stderr = PIPE, STDOUT  # Two pipes would lose the order of the writes.
        else:
            self.stdout = 1 if stat.S_ISCHR(os.fstat(1).st_mode) else PIPE
            self.stderr = 2 if os.isatty(2) else PIPE

    def get_output_tails(self) -> list[bytes]:
        """Return the tail of each stream that had output. Raise `StockadeError` if a write failed."""
        if self._write_error:
            raise StockadeError(f"could not write the command's output: {self._write_error.strerror}")
        return [bytes(tail) for tail in self._tails_by_fd.values() if tail]

    def _copy_output(self, fd: int, data: bytes) -> None:
        tail = self._tails_by_fd[fd]
        tail += data
        del tail[:-_MAX_TAIL_BYTES]
        try:
            _write_all(fd, data)
        except OSError as error:
            # If the reader has closed its end, the command receives EPIPE, as it would without a sandbox.
            if not isinstance(error, ConnectionError):
                self._write_error = error
            raise


if sys.platform == "win32":

    def _is_same_file(first_fd: int, second_fd: int) -> bool:
        import ctypes
        import msvcrt

        handles = (ctypes.c_void_p(msvcrt.get_osfhandle(fd)) for fd in (first_fd, second_fd))
        # `os.path.sameopenfile` compares inode numbers, which Windows pipes do not have.
        return bool(ctypes.WinDLL("kernelbase").CompareObjectHandles(*handles))

    def _write_all(fd: int, data: bytes) -> None:
        with open(fd, "wb", closefd=False) as file:
            file.write(data)

else:
    from stockade.backends.posix.relay import write_all as _write_all

    _is_same_file = os.path.sameopenfile


def print_denials(denials: Sequence[Denial], *, is_traced: bool) -> None:
    lines = [f"stockade: {denial}" for denial in denials[:_MAX_PRINTED_DENIALS]]
    if (omitted_count := len(denials) - _MAX_PRINTED_DENIALS) > 0:
        lines.append(f"stockade: and {omitted_count} more denials, which --report FILE lists")
    grants = list(dict.fromkeys(denial.grant for denial in denials if denial.grant))
    if is_traced and grants:
        lines.append("stockade: these config lines would allow them; keep only those that you trust:")
        lines += format_config_lines(grants)
    try:
        if sys.stderr:
            print(*lines, sep="\n", file=sys.stderr, flush=True)
    except OSError:
        pass  # Standard error is unusable, and the error must not replace the command's exit status.


def format_config_lines(grants: Sequence[Grant]) -> Iterator[str]:
    """Yield `grants` as TOML. A grant with a warning is commented out, so that pasting does not add it."""
    for field in dict.fromkeys(grant.field for grant in grants):
        field_grants = [grant for grant in grants if grant.field == field]
        if field == "git":
            yield f"git = {_format_toml_string(field_grants[0].value)}"
            continue
        yield f"{field} = ["
        for grant in field_grants:
            warning = grant.warning
            if any("\ud800" <= character <= "\udfff" for character in grant.value):
                warning = "TOML cannot represent a name that is not UTF-8, so use the flag"
            entry = _format_toml_string(grant.value) + ","
            yield (
                f"    # {entry}  # warning: {escape_control_characters(warning)}"
                if warning
                else f"    {entry}"
            )
        yield "]"


def _format_toml_string(text: str) -> str:
    return f'"{"".join(map(_escape_toml_character, text))}"'


def _escape_toml_character(character: str) -> str:
    if character in '"\\':
        return "\\" + character
    is_encodable = character.isascii() or getattr(sys.stderr, "encoding", "") == "utf-8"
    return character if character.isprintable() and is_encodable else f"\\U{ord(character):08X}"

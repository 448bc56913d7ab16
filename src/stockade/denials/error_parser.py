"""The extraction of failed operations from error messages. It reads no file and confirms nothing.

A path is extracted only if it is the subject of a message, directly adjacent to the error text.
"""

from __future__ import annotations

import os
import re
import time
from collections.abc import Iterator, Sequence

from stockade.common.record import Record

SCAN_WINDOW_BYTES = 1 << 18  # Only this much of the start and of the end of a stream is scanned.
_MAX_LINES_PER_MARKER = 100
_MAX_LINE_BYTES = 2000
_MAX_CPU_SECONDS_PER_STREAM = 0.06  # A command can craft lines on which the patterns are slow.

# A marker is the text of an error, without a first letter whose case varies. A substring search for the
# markers is much faster than a regular expression.
_ERRORS_BY_MARKER = {
    b"ead-only file system": "EROFS",
    b"ermission denied": "EACCES",
    b" is denied": "EACCES",
    b"peration not permitted": "EPERM",
    b"esource busy": "EBUSY",
    b" a directory": "EISDIR",
    b" exists": "EEXIST",
    b"connect": "network",
    b"resolve host": "network",
    b"name resolution": "network",
    b"getaddrinfo": "network",
    b"listen ": "network",
    b"OSStatus -26276": "network",
    b"o such file or dir": "ENOENT",
}
_ERROR_TEXT_PATTERN = (
    r"(?i:read-only file system|permission denied|access is denied|operation not permitted"
    r"|(?:device or )?resource busy(?: or locked)?|is a directory|illegal operation on a directory"
    r"|file (?:already )?exists|no such file or directory)"
)
_QUOTED_PATH_PATTERN = (
    r"""(?:\$?'[^']*'(?:\\'|\$?'[^']*')*(?!\w)|'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|`[^`']*[`']"""
    "|\u2018[^\u2019]*\u2019)"
)
# One quoted path, or a source and a destination.
_QUOTED_PATHS_PATTERN = (
    rf"(?<![^\s(b])({_QUOTED_PATH_PATTERN})(?:(?: to | -> | => )b?({_QUOTED_PATH_PATTERN}))?"
)
# Paths that follow the error text, in the formats of Python, Rust's tempfile, Ruby and zsh.
_PATHS_AFTER_ERROR_PATTERN = (
    rf"(?:: b?| \(os error \d+\) at path ){_QUOTED_PATHS_PATTERN}"
    r"|(?: @ \w+ - |: (?=/))(.+?)(?: \(Errno::\w+\))?$"
)
# The phrase before an unquoted path, such as "cannot create ".
_PATH_PREFIX_PATTERN = (
    r"(?i)(?:(?:cannot|can't|could not|couldn't|unable to|failed to|error) "
    r"(?:(?:create|open|opening|lock|write|read|remove|access|make|to|the|a|for|config|temporary|output"
    r"|regular|dependency|file|directory|folder) )+"
    r"|(?:open|openat|mkdir|remove|unlinkat|chmod|stat|lstat|opening dependency file) )"
)
_WRITE_VERB_PATTERN = (
    r"(?i)\b(?:creat|writ|touch|mkdir|remov|unlink|rmdir|renam|mov(?:e|ing)|lock|chmod|changing|setting"
    r"|truncat|output|tee:)"
)
_ENTRY_CHANGE_VERB_PATTERN = r"(?i)\b(?:remov|unlink|rmdir|renam|move\b|lock config)"
_HOST_PATTERN = r"(?P<host>\[[0-9a-fA-F:.]{2,45}\]|[A-Za-z0-9:._-]{1,253}?)"
_PORT_PATTERN = r"(?P<port>[0-9]{1,5})\b"
_UNREACHABLE_PATTERN = (
    r"(?:[Nn]etwork is unreachable|[Cc]onnection refused|name resolution|[Oo]peration not permitted)"
)
_IP_CONNECT_PATTERNS = (
    rf"connect E(?:NETUNREACH|CONNREFUSED|PERM) {_HOST_PATTERN}:{_PORT_PATTERN}(?!:)",
    rf"dial (?:tcp|udp)[46]? {_HOST_PATTERN}:{_PORT_PATTERN}: connect: {_UNREACHABLE_PATTERN}",
    rf"Failed to connect to {_HOST_PATTERN} port {_PORT_PATTERN}",
    rf"connect to host {_HOST_PATTERN} port {_PORT_PATTERN}: {_UNREACHABLE_PATTERN}",
    rf"ConnectionPool\(host='{_HOST_PATTERN}', port={_PORT_PATTERN}.*{_UNREACHABLE_PATTERN}",
    rf"Could not resolve host(?:name)?:? {_HOST_PATTERN}(?:$|[\s:;)])",
    rf"getaddrinfo (?:EAI_AGAIN|ENOTFOUND) {_HOST_PATTERN}(?:$|\s)",
)
# The formats of Node and Go.
_LISTEN_PATTERN = (
    r"listen EPERM: operation not permitted (/.+|\S*:[0-9]{1,5})$"
    r"|listen (?:unix|tcp[46]?) (/.+|\S*:[0-9]{1,5}): bind: operation not permitted"
)
_UNIX_CONNECT_PATTERNS = (
    r"connect E(?:ACCES|PERM|CONNREFUSED|NOENT) (/.+?)(?: - Local.*)?$",
    r"dial unix (/.+?): connect: ",
    r"onnect to the [\w ]{1,30} at unix://(/\S+?)[.:]?(?: |$)",
    r'connection to server on socket "(/[^"]+)" failed',
)


class FailedOperation(Record):
    """An operation that a command's output or trace reports as failed. The report may be forged."""

    # An errno name, or: "network" for an unreachable address, "forbidden" for a connection that failed with
    # a permission error, "listen" for a listener, or "trust" for macOS's trust service.
    error: str
    target: str  # A path as it appears in the message, or HOST[:PORT].
    evidence: str
    is_write: bool = False  # True only if the message shows a write. Many messages name no operation.
    is_entry_change: bool = False  # True for a removal or a rename, which writes to the parent directory.
    is_from_git: bool = False


def parse_failures(outputs: Sequence[bytes]) -> list[FailedOperation]:
    """Return the failed operations in `outputs`, which has the content of each output stream."""
    return [failure for output in outputs for failure in _parse_stream(output)]


def _parse_stream(output: bytes) -> Iterator[FailedOperation]:
    is_short = len(output) <= 2 * SCAN_WINDOW_BYTES
    windows = (output,) if is_short else (output[:SCAN_WINDOW_BYTES], output[-SCAN_WINDOW_BYTES:])
    deadline = None  # Most output has no marker, and then needs no system call to read the clock.
    for marker, error in _ERRORS_BY_MARKER.items():
        for window in windows:
            if marker in window:
                deadline = deadline or time.thread_time() + _MAX_CPU_SECONDS_PER_STREAM
                for line, preceding_output in _iter_marked_lines(window, marker):
                    if time.thread_time() > deadline:
                        return
                    if error != "network":
                        yield from _parse_path_error(line, preceding_output, error)
                    elif failure := _parse_network_error(line):
                        yield failure


def _iter_marked_lines(output: bytes, marker: bytes) -> Iterator[tuple[str, bytes]]:
    """Yield in order the last distinct lines that contain `marker`, each with the 200 bytes before it."""
    preceding_output_by_line: dict[bytes, bytes] = {}
    line_start = len(output)
    for _ in range(10 * _MAX_LINES_PER_MARKER):
        marker_index = output.rfind(marker, 0, line_start)
        if marker_index < 0 or len(preceding_output_by_line) == _MAX_LINES_PER_MARKER:
            break
        line_start = output.rfind(b"\n", 0, marker_index) + 1
        line = output[line_start : line_start + _MAX_LINE_BYTES].partition(b"\n")[0]
        preceding_output = output[max(0, line_start - _MAX_LINE_BYTES) : line_start].rstrip()
        if b"(os error" in line and line[:1] in b" \t":  # Cargo and uv indent the cause below its subject.
            subject_line = preceding_output.removesuffix(b"Caused by:").rstrip().rpartition(b"\n")[2]
            line = subject_line + b": " + line.strip().removeprefix(b"Caused by: ")
        preceding_output_by_line[line] = preceding_output[-200:]
    for line, preceding_output in reversed(preceding_output_by_line.items()):
        uncolored_line = re.sub(r"\x1b\[[0-9;]*[A-Za-z]", "", line.decode(errors="surrogateescape"))
        yield uncolored_line.strip(), preceding_output


def _parse_network_error(line: str) -> FailedOperation | None:
    if "OSStatus -26276" in line:  # macOS returns this status when its trust service is unreachable.
        return FailedOperation("trust", "", line)
    if match := re.search(_LISTEN_PATTERN, line):
        return FailedOperation("listen", match[1] or match[2], line)
    is_permission_error = re.search(r"(?i)EACCES|EPERM|permission denied|not permitted", line)
    for pattern in _UNIX_CONNECT_PATTERNS:
        if match := re.search(pattern, line):
            return FailedOperation("EACCES" if is_permission_error else "ECONNREFUSED", match[1], line)
    for pattern in _IP_CONNECT_PATTERNS:
        if match := re.search(pattern, line):
            host, port = match["host"], match.groupdict().get("port")
            host = f"[{host}]" if ":" in host and "[" not in host else host
            return FailedOperation(
                "forbidden" if is_permission_error else "network", f"{host}:{port}" if port else host, line
            )
    return None


def _parse_path_error(line: str, preceding_output: bytes, error: str) -> list[FailedOperation]:
    if match := re.search(r"^fatal: destination path '(.*)' already exists and is not an empty dir", line):
        return [FailedOperation("ENOTEMPTY", match[1], line, is_write=True)]
    paths, operation_text = _extract_paths(line)
    if "Error: [" in line and re.search(rb"os\.(?:remove|unlink|rmdir)\(.*(?:\s+[~^]+)?$", preceding_output):
        operation_text = "remove"  # In a Python traceback, only the last source line names the operation.
    is_write = error in ("EROFS", "EBUSY") or bool(re.search(_WRITE_VERB_PATTERN, operation_text))
    is_entry_change = bool(re.search(_ENTRY_CHANGE_VERB_PATTERN, operation_text))
    if len(paths) == 2 and not is_entry_change:
        paths, is_write = paths[1:], True  # A copy or a link only reads its source.
    is_from_git = line.startswith(("fatal: ", "error: "))
    return [FailedOperation(error, path, line, is_write, is_entry_change, is_from_git) for path in paths]


def _extract_paths(line: str) -> tuple[list[str], str]:
    """Return the one or two subject paths of the error in `line`, and the text that names the operation."""
    if match := re.search(r"Access to the path '(.+)' is denied", line):
        return [match[1]], line[: match.start()]
    if not (error_match := re.search(_ERROR_TEXT_PATTERN, line)):
        return [], ""
    prefix, suffix = line[: error_match.start()], line[error_match.end() :]
    if match := re.match(r", (\w+) '(.+?)'(?: -> '(.+)')?$", suffix):  # Node does not escape the paths.
        return list(filter(None, match.groups()[1:])), match[1]
    if match := re.match(_PATHS_AFTER_ERROR_PATTERN, suffix):
        if match[3]:
            return [match[3]], ""
        is_python = bool(re.search(r"\[(?:Errno|WinError) \d+\] $", prefix))
        paths = [_unquote_path(text, has_escapes=is_python) for text in match.groups()[:2] if text]
        # Python does not name the operation, but rename is the only common one that takes two paths.
        return paths, "rename" if match[2] else ""
    if not prefix.endswith((": ", " (")) or prefix.endswith((" connect: ", " bind: ", " EPERM: ")):
        return [], ""
    prefix = prefix[:-2]
    # tar and mv name the operation after the path.
    if match := re.search(r"(?:: Cannot [a-z ]{1,30}|; unable to remove target)$", prefix):
        return _extract_trailing_paths(prefix[: match.start()])[0][-1:], match[0]
    return _extract_trailing_paths(prefix)


def _extract_trailing_paths(text: str) -> tuple[list[str], str]:
    """Return the paths at the end of `text`, and the text that names the operation."""
    if match := re.search(_QUOTED_PATHS_PATTERN + r"( for \w+| exclusively| failed)?$", text):
        paths = [_unquote_path(path, has_escapes=os.sep == "/") for path in match.groups()[:2] if path]
        return paths, text[: match.start()] + (match[3] or "")
    program_prefix, _, subject = text.rpartition(": ")
    if match := re.match(_PATH_PREFIX_PATTERN, subject) or re.match(r"[^/\\]*? (?=/|[A-Za-z]:\\)", subject):
        return [subject[match.end() :]], f"{program_prefix}: {match[0]}"
    is_prose = (
        " " in subject and not re.search(r"[/\\]", subject) and not re.search(r"line \d+$", program_prefix)
    )
    return [] if is_prose or not subject else [subject], program_prefix + ":"


def _unquote_path(text: str, *, has_escapes: bool) -> str:
    if re.fullmatch(r"(?:\$?'[^']*'|\\'){2,}|\$'[^']*'", text):  # The shell quoting that coreutils uses.
        segments = (
            body if dollar_sign else body.replace("\\", "\\\\") + escaped_quote
            for dollar_sign, body, escaped_quote in re.findall(r"(\$?)'([^']*)'|\\(')", text)
        )
        return _decode_escapes("".join(segments))
    return _decode_escapes(text[1:-1]) if has_escapes else text[1:-1]


def _decode_escapes(text: str) -> str:
    def decode_escape(match: re.Match[bytes]) -> bytes:
        if len(escape := match[1]) == 1:
            return {b"n": b"\n", b"t": b"\t", b"r": b"\r"}.get(escape, escape)
        if escape[:1].isdigit():
            return bytes([int(escape, 8)])
        if 0xDC80 <= (code_point := int(escape[1:], 16)) <= 0xDCFF:  # A byte from "surrogateescape".
            return bytes([code_point & 0xFF])
        return chr(code_point).encode(errors="replace")

    pattern = rb"""\\([0-3][0-7]{2}|x[0-9a-f]{2}|u[0-9a-f]{4}|U000[0-9a-f]{5}|[ntr\\'"])"""
    return re.sub(pattern, decode_escape, text.encode(errors="surrogateescape")).decode(
        errors="surrogateescape"
    )

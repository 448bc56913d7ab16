"""The messages between the client and the runner, on every platform. Both processes import this module.

The runner trusts the client, so a request is a length followed by a marshalled value. The client does not
trust the runner, which shares the sandbox with commands, so a reply is only three fixed-size integers.
"""

from __future__ import annotations

import marshal
import struct

from stockade.common.errors import StockadeError
from stockade.common.record import Record

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

REQUEST_HEADER = struct.Struct("<I")  # The size of the marshalled value, in bytes.
REPLY = struct.Struct("<BQq")  # The reply type, the command ID and a value.
MAX_REQUEST_BYTES = 64 << 20
READY = b"\0"  # The first message of a POSIX runner. Any other first message is the text of a start-up error.

# Request types. A request is a tuple: its type, the command ID, and then the arguments of that type.
START, SIGNAL, KILL, RESIZE, GET_DENIED_SYSCALLS = range(5)
# Reply types, each with the meaning of its value.
STARTED = 1  # The PID.
NOT_STARTED = 2  # The errno or Windows error code.
BAD_CWD = 3  # The errno or Windows error code.
EXITED = 4  # The exit status.


class StartRequest(Record):
    """The arguments of START for a POSIX runner, which are sent in field order.

    The attached file descriptors are the write end of the status pipe, then one for each of `target_fds`.
    """

    program: str
    argv: list[str]
    cwd: str
    env: dict[bytes, bytes] | None  # None selects the environment of the previous request.
    target_fds: list[int]  # The number that each attached descriptor has in the command.
    terminal_path: str | None  # As in `SpawnSpec`.
    umask: int  # A negative value selects the runner's original umask.
    timeout_seconds: float | None  # The runner kills the command after this time.
    has_client_accessed_overlay: bool  # See `DeviceOpener.has_accessed_overlay`.


class RunnerLostError(StockadeError):
    """The runner exited, hung or violated the protocol. `cause` is a predicate of "the sandbox's runner"."""

    def __init__(self, cause: str = "exited") -> None:
        super().__init__(
            f"the sandbox's runner {cause}, so every running command was killed; "
            "the next command starts a new runner"
        )


def encode_request(request: Any) -> bytes:
    """Marshal and frame `request`. Raise `OSError` (E2BIG) if it exceeds `MAX_REQUEST_BYTES`."""
    body = marshal.dumps(request)
    if len(body) > MAX_REQUEST_BYTES:
        raise OSError(7, "Argument list too long")
    return REQUEST_HEADER.pack(len(body)) + body


def read_request(read: Callable[[int], bytes], partial_header: bytes = b"") -> Any:
    """Read one request, of which the caller has already read `partial_header`.

    Raises `EOFError` if the sender has closed the stream.
    """
    header = partial_header + read_exactly(read, REQUEST_HEADER.size - len(partial_header))
    return marshal.loads(read_exactly(read, *REQUEST_HEADER.unpack(header)))


def read_exactly(read: Callable[[int], bytes], byte_count: int) -> bytes:
    """Call `read` until it has returned `byte_count` bytes. Raise `EOFError` if the stream ends first."""
    chunks = []
    while byte_count:
        if not (chunk := read(byte_count)):
            raise EOFError
        chunks.append(chunk)
        byte_count -= len(chunk)
    return b"".join(chunks)


def decode_reply(data: bytes) -> tuple[int, int, int]:
    """Return the reply type, command ID and value. Raise `RunnerLostError` if `data` is empty or invalid."""
    if not data:
        raise RunnerLostError
    if len(data) == REPLY.size:
        reply_type, command_id, value = REPLY.unpack(data)
        min_value = -255 if reply_type == EXITED else 1
        if STARTED <= reply_type <= EXITED and min_value <= value < 1 << 32:
            return reply_type, command_id, value
    raise RunnerLostError("sent a malformed reply")

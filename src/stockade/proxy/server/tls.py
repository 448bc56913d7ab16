"""Reads the server names (SNI) from a TLS ClientHello (RFC 8446 section 4.1.2, RFC 6066 section 3)."""

from __future__ import annotations

from stockade.proxy.server.errors import MalformedRequestError
from stockade.proxy.server.stream import TcpStream

MAX_CLIENT_HELLO_BYTES = 64 << 10
RECORD_TYPES = range(20, 25)
ACCESS_DENIED_ALERT = b"\x15\x03\x03\x00\x02\x02\x31"
_RECORD_TYPE_HANDSHAKE = 22
_MESSAGE_TYPE_CLIENT_HELLO = 1
_EXTENSION_TYPE_SERVER_NAME = 0


async def read_client_hello(client: TcpStream) -> tuple[bytes, list[bytes]]:
    """Return the records of the ClientHello, which may be fragmented at any byte, and its server names."""
    records, message = bytearray(), bytearray()
    # A message header is a type and a 3-byte length. A record header is a type, a version and a length.
    while len(message) < 4 + int.from_bytes(message[1:4]):
        header = await client.read_exactly(5)
        fragment_length = int.from_bytes(header[3:])
        # Some servers skip an alert or an empty record, and would process a ClientHello that follows it.
        if header[0] != _RECORD_TYPE_HANDSHAKE or not fragment_length:
            raise MalformedRequestError("a TLS connection must begin with a ClientHello")
        if len(records) + fragment_length > MAX_CLIENT_HELLO_BYTES:
            raise MalformedRequestError(
                f"the ClientHello exceeds the limit of {MAX_CLIENT_HELLO_BYTES} bytes"
            )
        fragment = await client.read_exactly(fragment_length)
        records += header + fragment
        message += fragment
    return bytes(records), parse_server_names(bytes(message))


def parse_server_names(message: bytes) -> list[bytes]:
    """Return every server name in the ClientHello `message`: servers differ in which of several they use."""
    handshake = _FieldReader(message)
    if handshake.read_integer(1) != _MESSAGE_TYPE_CLIENT_HELLO:
        raise MalformedRequestError("a TLS connection must begin with a ClientHello")
    hello = handshake.read_vector(3)
    hello.read_bytes(2 + 32)  # The version and the random value.
    for prefix_bytes in (1, 2, 1):  # The session ID, the cipher suites and the compression methods.
        hello.read_vector(prefix_bytes)
    # The extensions are optional before TLS 1.3.
    extensions = hello.read_vector(2) if hello.unread_data else _FieldReader(b"")
    if hello.unread_data or handshake.unread_data:
        raise MalformedRequestError("the ClientHello has trailing bytes")
    server_names = []
    while extensions.unread_data:
        extension_type, extension = extensions.read_integer(2), extensions.read_vector(2)
        while extension_type == _EXTENSION_TYPE_SERVER_NAME and extension.unread_data:
            name_list = extension.read_vector(2)
            while name_list.unread_data:
                name_list.read_bytes(1)  # The name type. Only host_name is defined.
                server_names.append(bytes(name_list.read_vector(2).unread_data))
    return server_names


class _FieldReader:
    """Reads the fields of a TLS structure in order."""

    def __init__(self, data: bytes | memoryview) -> None:
        self.unread_data = memoryview(data)

    def read_bytes(self, byte_count: int) -> memoryview:
        if byte_count > len(self.unread_data):
            raise MalformedRequestError("the ClientHello is truncated")
        field, self.unread_data = self.unread_data[:byte_count], self.unread_data[byte_count:]
        return field

    def read_integer(self, byte_count: int) -> int:
        return int.from_bytes(self.read_bytes(byte_count))

    def read_vector(self, prefix_bytes: int) -> _FieldReader:
        """Read a length of `prefix_bytes` bytes, and return a reader for that many following bytes."""
        return _FieldReader(self.read_bytes(self.read_integer(prefix_bytes)))

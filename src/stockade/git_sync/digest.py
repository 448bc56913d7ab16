"""Git's two hash functions."""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


def new_digest(algorithm: str, data: bytes = b"") -> Any:
    import hashlib  # It loads OpenSSL, which filling a view does not need.

    return hashlib.new(algorithm, data, usedforsecurity=False)


def object_id(algorithm: str, kind: bytes, content: bytes) -> str:
    return str(new_digest(algorithm, b"%s %d\0%s" % (kind, len(content), content)).hexdigest())

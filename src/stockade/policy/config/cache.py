"""The client's cache of parsed config files. Importing `tomllib` takes half the time of a whole command."""

from __future__ import annotations

import marshal
import os
from binascii import crc32

from stockade.policy.base.paths import read_small_file

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_CACHE_DIRECTORY_NAME = "config-cache-1"  # The number is the version of the entry format.
_SLOT_COUNT = 64


def load_cached_config(state_directory: str, content: bytes) -> dict[str, Any] | None:
    """Return the settings that were stored for exactly `content`, or None if no intact entry has them."""
    try:
        entry = read_small_file(_get_entry_path(state_directory, content))
        if entry[:4] == _compute_checksum(entry[4:]):
            cached_content, settings = marshal.loads(entry[4:])
            return settings if cached_content == content else None
    except (OSError, ValueError, EOFError, TypeError):
        pass
    return None


def store_cached_config(state_directory: str, content: bytes, settings: dict[str, Any]) -> None:
    """Store `settings` as the result of parsing `content`. Errors are ignored."""
    entry_path = _get_entry_path(state_directory, content)
    try:
        payload = marshal.dumps((content, settings))
        # Only a sandbox creates the state directory, because it sets the directory's mode.
        # The write need not be atomic: a partial entry fails the checksum.
        if os.path.isdir(state_directory):
            os.makedirs(os.path.dirname(entry_path), 0o700, exist_ok=True)
            with open(entry_path, "wb") as file:
                file.write(_compute_checksum(payload) + payload)
    except (OSError, ValueError):
        pass


def _get_entry_path(state_directory: str, content: bytes) -> str:
    return os.path.join(state_directory, _CACHE_DIRECTORY_NAME, str(crc32(content) % _SLOT_COUNT))


def _compute_checksum(payload: bytes) -> bytes:
    return crc32(payload).to_bytes(4)

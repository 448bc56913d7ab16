"""The write-ahead journal of every ACE that Stockade adds to a file. Uninstall uses it to remove them."""

from __future__ import annotations

import json
import os
import time

from stockade.backends.windows.plan.acl import Ace
from stockade.backends.windows.plan.permissions import PATH_STYLE
from stockade.common.errors import StockadeError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable, Mapping
    from typing import Any

FORMAT_VERSION = 1
JOURNAL_FILE_NAME = "acl-journal.json"


class AclJournal:
    """The journal file in `state_directory`, which all client processes of a user share.

    The caller must hold UPDATE_LOCK_SLOT for `load`, and for `record_aces` and `remove_aces`, which reload.
    """

    def __init__(self, state_directory: str, report_progress: Callable[[str], object]) -> None:
        self._journal_path = os.path.join(state_directory, JOURNAL_FILE_NAME)
        self._report_progress = report_progress
        self._parsed_content: bytes | None = None  # The file content from which `_entries` was parsed.
        # Normalized path -> (original path, ACE -> whether it has been propagated through the whole tree).
        self._entries: dict[str, tuple[str, dict[Ace, bool]]] = {}

    def load(self) -> None:
        """Read the journal file. Rename a corrupt file, and continue with an empty journal."""
        previous_content, self._parsed_content = self._parsed_content, None
        try:
            with open(self._journal_path, "rb") as file:
                content = file.read()
            if content != previous_content:
                self._entries, document = {}, json.loads(content)
                if document["format"] > FORMAT_VERSION:
                    raise StockadeError(
                        f"{self._journal_path} was written by a newer Stockade (format {document['format']})."
                        "\nFix: upgrade Stockade"
                    )
                for path, ace_objects in document["paths"].items():
                    self._entries[PATH_STYLE.normalize_path(path)] = path, dict(map(_parse_ace, ace_objects))
            self._parsed_content = content
        except FileNotFoundError:
            self._entries = {}
        except (ValueError, LookupError, TypeError, AttributeError):
            self._entries = {}
            os.replace(self._journal_path, backup_path := f"{self._journal_path}.damaged-{time.time_ns()}")
            self._report_progress(
                f"the journal {self._journal_path} was corrupt and is being rebuilt; "
                f"the corrupt file was renamed to {backup_path}"
            )

    def get_aces(self) -> dict[str, list[Ace]]:
        return {path: list(aces) for path, aces in self._entries.values()}

    def get_completion_state(self, path: str, ace: Ace) -> bool | None:
        """Return whether `ace` has been propagated from `path`, or None if it is not in the journal."""
        return self._entries.get(PATH_STYLE.normalize_path(path), ("", {}))[1].get(ace)

    def record_aces(self, aces_by_path: Mapping[str, Iterable[Ace]], *, is_complete: bool) -> None:
        self.load()
        for path, aces in aces_by_path.items():
            self._entries.setdefault(PATH_STYLE.normalize_path(path), (path, {}))[1].update(
                dict.fromkeys(aces, is_complete)
            )
        self._save()

    def remove_aces(self, aces_by_path: Mapping[str, Iterable[Ace]]) -> None:
        self.load()
        for path, aces in aces_by_path.items():
            for ace in aces:
                self._entries.get(PATH_STYLE.normalize_path(path), ("", {}))[1].pop(ace, None)
        self._save()

    def _save(self) -> None:
        self._parsed_content = None
        self._entries = {key: (path, aces) for key, (path, aces) in self._entries.items() if aces}
        ace_objects_by_path = {
            path: [
                {"type": ace.kind, "flags": ace.flags, "mask": ace.mask, "sid": ace.sid, "done": is_complete}
                for ace, is_complete in aces.items()
            ]
            for path, aces in self._entries.values()
        }
        write_json_atomically(self._journal_path, {"format": FORMAT_VERSION, "paths": ace_objects_by_path})


def _parse_ace(fields: Mapping[str, Any]) -> tuple[Ace, bool]:
    """Return the ACE that the JSON object `fields` describes, and its completion state."""
    return (
        Ace(int(fields["type"]), int(fields["flags"]), int(fields["mask"]), str(fields["sid"])),
        bool(fields["done"]),
    )


def write_json_atomically(path: str, value: object, *, should_fsync: bool = True) -> None:
    """Replace `path` with the JSON encoding of `value`, after an fsync if `should_fsync` is true.

    The caller must hold a lock that covers `path`.
    """
    with open(temp_path := path + ".new", "w", encoding="ascii") as file:
        file.write(json.dumps(value))
        if should_fsync:
            file.flush()
            os.fsync(file.fileno())
    for retry_delay_seconds in (0.01, 0.1, 1):
        try:
            os.replace(temp_path, path)
            return
        except PermissionError:  # A virus scanner has one of the two files open.
            time.sleep(retry_delay_seconds)
    os.replace(temp_path, path)

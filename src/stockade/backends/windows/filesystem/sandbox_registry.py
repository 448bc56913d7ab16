"""The registry of a user's open sandboxes, with one JSON file for each, shared by all client processes.

A registration tells other clients what the sandbox hides, and what to remove if its client is killed.
"""

from __future__ import annotations

import json
import os
from contextlib import suppress

from stockade.backends.windows.filesystem.acl_journal import write_json_atomically
from stockade.backends.windows.filesystem.interface import FileSystem, get_lock_slot
from stockade.backends.windows.plan.permissions import PATH_STYLE
from stockade.common.errors import CannotEnforce
from stockade.common.record import Record
from stockade.policy.rules import READ

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence

FORMAT_VERSION = 1
REGISTRY_DIRECTORY_NAME = "open"


class SandboxRegistration(Record):
    """The description of an open sandbox. The field names are the keys of its JSON file."""

    access: dict[str, str]  # The normalized path of each rule -> its access level.
    sids: Sequence[str] = ()  # The restricting SIDs of the writable roots.
    placeholders: Sequence[str] = ()
    account: str | None = None  # The SID of the sandbox account.

    def get_access(self, path: str) -> str:
        ancestors = PATH_STYLE.iter_ancestors(path)
        return next((self.access[ancestor] for ancestor in ancestors if ancestor in self.access), READ)


class SandboxRegistry:
    """One sandbox's access to the registry. Hold SHARED_STATE_LOCK_SLOT to publish or read registrations.

    Until `close`, this object holds the lock for `sandbox_id`, which shows that its client is alive.
    """

    def __init__(self, file_system: FileSystem, state_directory: str) -> None:
        self.sandbox_id = os.urandom(6).hex()
        self._file_system = file_system
        self._directory = os.path.join(state_directory, REGISTRY_DIRECTORY_NAME)
        self._liveness_lock = file_system.hold_lock(get_lock_slot(self.sandbox_id))
        self._liveness_lock.__enter__()

    def publish_registration(self, registration: SandboxRegistration) -> None:
        os.makedirs(self._directory, exist_ok=True)
        write_json_atomically(
            self._get_path(self.sandbox_id),
            {"format": FORMAT_VERSION, **registration.as_dict()},
            should_fsync=False,
        )

    def read_other_registrations(self, *, is_alive: bool = True) -> dict[str, SandboxRegistration]:
        """Return the other open sandboxes by ID, or the killed sandboxes if `is_alive` is false."""
        registrations = {}
        for file_name in os.listdir(self._directory) if os.path.isdir(self._directory) else ():
            sandbox_id, _, extension = file_name.partition(".")
            if (
                extension != "json"
                or sandbox_id == self.sandbox_id
                or self._file_system.is_locked(get_lock_slot(sandbox_id)) != is_alive
            ):
                continue
            try:
                registrations[sandbox_id] = self._read_registration(sandbox_id)
            except FileNotFoundError:
                pass  # The sandbox closed after the directory was listed.
            except (OSError, ValueError, LookupError, TypeError) as error:
                if is_alive:  # Without the registration, this sandbox could expose the other's hidden paths.
                    raise CannotEnforce(
                        f"could not read {self._get_path(sandbox_id)}, which describes an open sandbox: "
                        f"{error}.\nFix: close the other sandboxes, and try again"
                    ) from None
                registrations[sandbox_id] = SandboxRegistration({})  # A power failure truncated the file.
        return registrations

    def _read_registration(self, sandbox_id: str) -> SandboxRegistration:
        with open(self._get_path(sandbox_id), "rb") as file:
            document = json.load(file)
        if document["format"] > FORMAT_VERSION:
            raise ValueError(f"the file was written by a newer Stockade (format {document['format']})")
        return SandboxRegistration(
            dict(document["access"]),
            tuple(document["sids"]),
            tuple(document["placeholders"]),
            document["account"],
        )

    def delete_registration(self, sandbox_id: str) -> None:
        with suppress(OSError):
            os.remove(self._get_path(sandbox_id))

    def close(self) -> None:
        self.delete_registration(self.sandbox_id)
        self._liveness_lock.__exit__(None, None, None)

    def _get_path(self, sandbox_id: str) -> str:
        return os.path.join(self._directory, sandbox_id + ".json")

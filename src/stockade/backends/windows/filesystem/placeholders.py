"""Creates an empty directory at each missing protected path, because a deny ACE needs an existing object.

This runs in the client. The functions that remove placeholders are in `temp_directories`, because the runner
also needs them.
"""

from __future__ import annotations

import os
import sys
import time

assert sys.platform == "win32"

from stockade.backends.windows.filesystem import temp_directories
from stockade.backends.windows.plan import acl
from stockade.backends.windows.win32 import files

TYPE_CHECKING = False
if TYPE_CHECKING:
    from stockade.backends.windows.filesystem.acl_writer import AcesByPath, AclWriter
    from stockade.backends.windows.win32.api import Handle


class HeldPlaceholders:
    """The placeholders that one sandbox holds open, which prevents their removal."""

    def __init__(self, writer: AclWriter) -> None:
        self._writer = writer
        self.handles: dict[str, Handle] = {}

    def hold_path(self, path: str, denials: AcesByPath | None) -> None:
        """Create or reuse a placeholder at `path`, unless another file or directory exists there.

        `denials` is None on a system that does not store ACLs.
        """
        parent_directory = os.path.dirname(path)
        if not os.path.lexists(parent_directory) or temp_directories.is_placeholder(parent_directory):
            self.hold_path(parent_directory, denials)
        for _ in range(3):
            try:
                self._open_placeholder(path, denials)
                return
            except OSError:
                time.sleep(0.02)  # A closing sandbox may be removing the placeholder.
        self._open_placeholder(path, denials)

    def _open_placeholder(self, path: str, denials: AcesByPath | None) -> None:
        if path in self.handles or not os.path.isdir(os.path.dirname(path)):
            return
        if not os.path.lexists(path):
            self._create_placeholder(path, denials)
        elif not temp_directories.is_placeholder(path):
            return
        self.handles[path] = temp_directories.hold_directory(path)

    def _create_placeholder(self, path: str, denials: AcesByPath | None) -> None:
        """Create `path` and its deny ACEs in one call, so that no running command can write in it first."""
        parent_directory = os.path.dirname(path)
        # The open handle prevents a command from replacing the parent with a junction.
        with temp_directories.hold_directory(parent_directory):
            descriptor = None
            if denials is not None and (
                parent_dacl := self._writer.file_system.read_dacl_if_exists(parent_directory)
            ):
                aces = denials.get(path, ())
                self._writer.reload_journal()  # `record_aces` skips the ACEs that the loaded journal has.
                self._writer.record_aces({path: aces}, is_complete=True)
                descriptor = acl.encode_descriptor(
                    acl.Dacl((*aces, *acl.get_inherited_aces(parent_dacl, is_directory=True)), False)
                )
            files.create_directory(path, descriptor)
            temp_directories.mark_placeholder(path)
            if parent_directory in self.handles:
                # Creating a child changed the parent's modification time, which is the placeholder mark.
                temp_directories.mark_placeholder(parent_directory)

"""The view: a private git folder that commands see at the real one's path, and what its names are for."""

from __future__ import annotations

import os
import sys

assert sys.platform == "linux"

from stockade.backends.interface import BindMount
from stockade.git_sync.folder import Folder

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable

HOST = "stockade-host"  # Where commands see the real git folder, read-only, within the view.
READ_ONLY = "hooks", "modules"
# The state of a merge, which crosses in both directions. Git never runs anything that these hold.
COMMIT_FILES = "MERGE_HEAD", "CHERRY_PICK_HEAD", "REVERT_HEAD", "ORIG_HEAD", "MERGE_AUTOSTASH"
STATE_FILES = *COMMIT_FILES, "MERGE_MSG", "MERGE_MODE", "SQUASH_MSG"
# Folders with lists of things for git to do, such as `exec` lines. They never leave the view.
SEQUENCES = "rebase-merge", "rebase-apply", "sequencer"


class Layout:
    """The mounts of one view. Making it creates their mount points, so a boundary can be built at once."""

    def __init__(self, common: str, view: str) -> None:
        self.view = Folder(view, trusted=False)
        # At their own places, since links and settings in them are relative.
        mounted = [name for name in READ_ONLY if Folder(common, trusted=False).is_folder(name)]
        self.mount_points = {HOST, *mounted}
        self.bind_mounts = (
            BindMount(view, common, True),
            BindMount(common, f"{common}/{HOST}", False),
            *(BindMount(f"{common}/{name}", f"{common}/{name}", False) for name in mounted),
        )
        for name in self.mount_points:
            self.view.make_folder(name)


def as_seen_inside(common: str, path: str) -> str:
    """Where a command finds what the host has at `path`."""
    real = os.path.realpath(path)
    return f"{common}/{HOST}{real.removeprefix(common)}" if real.startswith(f"{common}/") else real


def alternates(paths: Iterable[str]) -> bytes:
    """The content of objects/info/alternates."""
    return os.fsencode("".join(f"{quoted(path)}\n" for path in paths))


def quoted(path: str) -> str:
    """For a list of object folders, so that any name stays one path. Only git reads quotes there."""
    escaped = path.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n")
    return f'"{escaped}"' if escaped != path else path

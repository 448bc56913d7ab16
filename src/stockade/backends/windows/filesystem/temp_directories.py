"""The directories that exist only while a sandbox is open: its private directory and its placeholders.

The client removes them when the sandbox closes. The runner removes them if the client is killed.
"""

from __future__ import annotations

import os
import stat
import sys
import time
from contextlib import suppress

assert sys.platform == "win32"

from stockade.backends.windows.plan import acl
from stockade.backends.windows.win32 import files

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable

    from stockade.backends.windows.win32.api import Handle
    from stockade.policy.base.host_info import HostInfo

# A placeholder is an empty directory with this modification time. Creating a file in it changes the time.
_PLACEHOLDER_MTIME = 1_000_000_042


def get_private_storage_root(host: HostInfo) -> str:
    """Return the parent of all private directories. It is outside the state directory, which is hidden."""
    return host.state_directory + "-temp"


def mark_placeholder(path: str) -> None:
    os.utime(files.to_verbatim_path(path), (_PLACEHOLDER_MTIME, _PLACEHOLDER_MTIME))


def hold_directory(path: str) -> Handle:
    """Open `path` without FILE_SHARE_DELETE, which prevents its removal or renaming while it is open.

    Only the last sandbox that holds a placeholder can therefore remove it.
    """
    return files.open_resolved_path(
        path, acl.FILE_READ_DATA, share=files.FILE_SHARE_READ | files.FILE_SHARE_WRITE
    )


def is_placeholder(path: str) -> bool:
    try:
        stat_result = os.lstat(files.to_verbatim_path(path))
    except OSError:
        return False
    return (
        stat.S_ISDIR(stat_result.st_mode)
        and not stat_result.st_reparse_tag
        and stat_result.st_mtime == _PLACEHOLDER_MTIME
    )


def release_placeholders(handles_by_path: dict[str, Handle]) -> None:
    for handle in handles_by_path.values():
        handle.close()
    remove_placeholders(handles_by_path)


def remove_placeholders(paths: Iterable[str]) -> None:
    placeholders = sorted(filter(is_placeholder, paths), reverse=True)
    for path in placeholders:
        with suppress(OSError):  # Another sandbox holds the directory, or it is no longer empty.
            os.rmdir(files.to_verbatim_path(path))
            if (parent_directory := os.path.dirname(path)) in placeholders:
                mark_placeholder(parent_directory)


def remove_tree(root: str) -> None:
    """Remove `root` and its descendants, ignoring failures. A symlink or junction is not followed.

    Another sandbox's command may replace a directory with a junction at any time, so each file is deleted
    through a handle whose final path has been verified, and never by path.
    """
    parent_directory, root_name = os.path.split(root)
    paths = [os.path.join(os.path.realpath(parent_directory), root_name)]
    for path in paths:  # The loop extends `paths`, so each directory precedes its children.
        with suppress(OSError), files.open_resolved_path(path, 0) as handle:
            is_directory, _, _ = files.get_file_info(handle)
            if is_directory:
                paths += [f"{path}\\{name}" for name in os.listdir(files.to_verbatim_path(path))]
    for path in reversed(paths):
        with suppress(OSError):
            try:
                _delete_by_handle(path)
            except PermissionError as error:
                if error.winerror == files.ERROR_SHARING_VIOLATION:
                    time.sleep(0.01)  # A process that was just terminated still has the file open.
                else:
                    _clear_read_only_attribute(path)
                _delete_by_handle(path)


def _delete_by_handle(path: str) -> None:
    with files.open_resolved_path(path, acl.DELETE) as handle:
        files.delete_file(handle)


def _clear_read_only_attribute(path: str) -> None:
    """Make a read-only file, such as a git object or a Go module file, deletable.

    A file with several hard links is skipped, because a link outside the tree shares its attributes.
    """
    with files.open_resolved_path(path, files.FILE_WRITE_ATTRIBUTES) as handle:
        _, _, link_count = files.get_file_info(handle)
        if link_count == 1:
            files.clear_attributes(handle)

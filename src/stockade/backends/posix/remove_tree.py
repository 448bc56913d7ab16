"""Deletes a directory tree whose contents a command has controlled, without following symlinks.

`shutil.rmtree` fails on a very deep tree, and on a directory whose mode denies access to its owner.
"""

from __future__ import annotations

import os
import stat
import sys

assert sys.platform != "win32"


def remove_tree(parent_fd: int | None, name: str) -> None:
    """Delete the file or tree `name`, relative to `parent_fd`, if it exists.

    Each subdirectory is moved to the root of the tree before it is emptied, so the depth of the tree
    consumes neither stack frames nor file descriptors.
    """
    try:
        if _unlink_unless_directory(parent_fd, name):
            return
    except FileNotFoundError:
        return
    root_fd = _open_with_full_access(parent_fd, name)
    try:
        pending_names = _unlink_files(root_fd)
        while pending_names:
            subdirectory_name = pending_names.pop()
            pending_names += _empty_subdirectory(root_fd, subdirectory_name)
            os.rmdir(subdirectory_name, dir_fd=root_fd)
    finally:
        os.close(root_fd)
    os.rmdir(name, dir_fd=parent_fd)


def _unlink_files(directory_fd: int) -> list[str]:
    """Unlink each entry of `directory_fd` that is not a directory, and return the names of the others."""
    return [name for name in os.listdir(directory_fd) if not _unlink_unless_directory(directory_fd, name)]


def _unlink_unless_directory(parent_fd: int | None, name: str) -> bool:
    """Unlink `name` and return True, or return False if it is a directory."""
    if stat.S_ISDIR(os.lstat(name, dir_fd=parent_fd).st_mode):
        return False
    os.unlink(name, dir_fd=parent_fd)
    return True


def _empty_subdirectory(root_fd: int, name: str) -> list[str]:
    """Empty `name` by moving its non-empty subdirectories to `root_fd`, and return their new names."""
    new_names = []
    directory_fd = _open_with_full_access(root_fd, name)
    try:
        for child_name in _unlink_files(directory_fd):
            try:
                os.rmdir(child_name, dir_fd=directory_fd)
            except OSError:
                # rename() updates the directory's ".." entry, which requires write permission.
                os.close(_open_with_full_access(directory_fd, child_name))
                new_names.append(os.urandom(8).hex())
                os.rename(child_name, new_names[-1], src_dir_fd=directory_fd, dst_dir_fd=root_fd)
    finally:
        os.close(directory_fd)
    return new_names


def _open_with_full_access(parent_fd: int | None, name: str) -> int:
    """Give the owner of the directory `name` all permissions, and open it."""
    flags = os.O_DIRECTORY | os.O_NOFOLLOW
    if sys.platform == "linux":
        # On Linux, chmod() by name would follow a symlink that a command has substituted for the directory.
        path_fd = os.open(name, os.O_PATH | flags, dir_fd=parent_fd)
        try:
            if os.fstat(path_fd).st_mode & 0o700 != 0o700:
                os.chmod(f"/proc/self/fd/{path_fd}", 0o700)
            return os.open(".", os.O_RDONLY | flags, dir_fd=path_fd)
        finally:
            os.close(path_fd)
    else:
        os.chmod(name, 0o700, dir_fd=parent_fd, follow_symlinks=False)
        return os.open(name, os.O_RDONLY | flags, dir_fd=parent_fd)

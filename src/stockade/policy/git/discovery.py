"""Discovery of git repositories in directories whose contents an earlier command may have crafted."""

from __future__ import annotations

import errno
import os
import stat
import sys

from stockade.common.errors import PolicyError
from stockade.policy.base.paths import is_windows_share, read_small_file

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable, Iterator


def find_nested_work_trees(root: str) -> Iterator[str]:
    """Yield the directories one or two levels below `root` that have a `.git` entry or are inaccessible.

    The cost of a deeper search would grow with the size of the workspace.
    """
    # On most file systems st_nlink counts the subdirectories, so a listing can stop after the last one.
    # Some file systems always report none, so the count is trusted only if it is correct for `root`.
    expected_count = _count_subdirectories(root)
    children = list_subdirectories(root, expected_count or -1)
    is_count_reliable = len(children) == expected_count
    for child in children:
        if not child.endswith(os.sep + ".git"):
            grandchildren = list_subdirectories(
                child, _count_subdirectories(child) if is_count_reliable else -1
            )
            yield from (
                path
                for path in (child, *grandchildren)
                if has_git_entry(path) or is_inaccessible_directory(path)
            )


def is_inaccessible_directory(path: str) -> bool:
    """Return whether `path` is a directory that this user owns but cannot list or search.

    A command can remove those permissions to conceal the contents from a scan, and restore them later.
    """
    if sys.platform == "win32" or os.access(path, os.R_OK | os.X_OK):
        return False
    try:
        stat_result = os.lstat(path)
    except OSError:
        return False
    return stat.S_ISDIR(stat_result.st_mode) and stat_result.st_uid == os.geteuid()


def find_git_directories(work_tree: str) -> tuple[str, str] | None:
    """Return the git directory and the common directory of `work_tree`, or None if it has none."""
    git_directory = os.path.join(work_tree, ".git")
    if not os.path.isdir(git_directory):
        gitfile_text = read_git_file(git_directory)
        if not gitfile_text.startswith("gitdir: "):
            return None
        git_directory = join_untrusted_path(work_tree, gitfile_text.removeprefix("gitdir: ").rstrip("\r\n"))
    elif not os.path.lexists(os.path.join(git_directory, "HEAD")):
        return None
    common_path = read_git_file(os.path.join(git_directory, "commondir")).rstrip("\r\n")
    return git_directory, join_untrusted_path(git_directory, common_path) if common_path else git_directory


def find_enclosing_work_tree(directory: str) -> str | None:
    """Return the root of the work tree that contains `directory`, or None if there is none."""
    while not (has_git_entry(directory) and find_git_directories(directory)):
        directory, name = os.path.split(directory)
        if not name:
            return None
    return directory


def can_become_bare_repository(root: str) -> bool:
    """Return whether a command could turn `root` into a bare repository by creating HEAD in it.

    Git treats a directory with HEAD, objects and refs as a repository, unless it has a valid `.git` entry.
    """
    return not os.path.isfile(os.path.join(root, "HEAD")) and not find_git_directories(root)


def rename_untrusted_head_files(roots: Iterable[str]) -> None:
    """Rename a HEAD that a command has created in one of `roots`, so that git ignores the adjacent `config`.

    A placeholder cannot reserve the name: `git diff HEAD` fails as ambiguous if a path named HEAD exists.
    """
    for root in roots:
        try:
            _rename_head_file(root)
        except PermissionError:
            # The command may have changed the directory's mode to prevent the rename.
            original_mode = stat.S_IMODE(os.stat(root).st_mode)
            os.chmod(root, original_mode | 0o700)
            _rename_head_file(root)
            os.chmod(root, original_mode)


def _rename_head_file(root: str) -> None:
    head_path = f"{root}{os.sep}HEAD"
    try:
        if not stat.S_ISDIR(os.lstat(head_path).st_mode) and not find_git_directories(root):
            os.rename(head_path, f"{head_path}.disarmed-{os.urandom(4).hex()}")
    except (FileNotFoundError, NotADirectoryError):
        pass


def join_untrusted_path(directory: str, untrusted_path: str) -> str:
    """Join `untrusted_path`, which was read from a git file, to `directory`.

    On Windows, `directory`/.git replaces a path on a network share, which must never be accessed.
    """
    path = os.path.join(directory, untrusted_path)
    return os.path.join(directory, ".git") if sys.platform == "win32" and is_windows_share(path) else path


def read_git_file(path: str, *, is_config: bool = False) -> str:
    """Return the text of one of git's files, or "" if git could not use the file either.

    Git applies a config file of any size, so with `is_config` an oversized file raises `PolicyError`.
    """
    try:
        return read_small_file(path).decode(sys.getfilesystemencoding(), "surrogateescape")
    except (OSError, ValueError) as error:
        if is_config and getattr(error, "errno", None) == errno.EFBIG:
            raise PolicyError(
                f"{path} is over 1 MiB, too large to search for hooks; shorten the file"
            ) from None
        return ""


def has_git_entry(directory: str) -> bool:
    path = f"{directory}{os.sep}.git"
    return "\0" not in path and os.access(path, os.F_OK)


def _count_subdirectories(directory: str) -> int:
    """Return the number of subdirectories that st_nlink implies, or a negative number if it is unknown."""
    try:
        return os.stat(directory).st_nlink - 2
    except OSError:
        return -1


def list_subdirectories(directory: str, expected_count: int = -1) -> list[str]:
    """Return the subdirectories of `directory`, without following symlinks.

    The listing stops after `expected_count` subdirectories, unless that count is negative.
    """
    subdirectories: list[str] = []
    try:
        if expected_count:
            with os.scandir(directory) as entries:
                for entry in entries:
                    if entry.is_dir(follow_symlinks=False):
                        subdirectories.append(entry.path)
                        if len(subdirectories) == expected_count:
                            break
    except (OSError, ValueError):
        pass
    return subdirectories

"""Path comparison, symlink resolution, and bounded reads of files that a command may have modified."""

from __future__ import annotations

import errno
import os
import stat
import sys

from stockade.common.errors import PolicyError
from stockade.common.record import Record

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator

_MAX_SYMLINK_DEPTH = 40
MAX_FILE_BYTES = 1 << 20


class PathStyle(Record):
    """One platform's syntax for absolute, resolved paths.

    The methods make no system call, so a plan for any platform can be computed on any other.
    """

    separator: str
    is_case_insensitive: bool

    def normalize_path(self, path: str) -> str:
        """Return a key that all equivalent forms of `path` share. The key of a root has no separator."""
        path = path.rstrip(self.separator)
        if not self.is_case_insensitive:
            return path
        if self.separator == "/" and not path.isascii():
            import unicodedata

            path = unicodedata.normalize("NFD", path)  # APFS treats the NFC and NFD forms as one name.
        return path.casefold() if self.separator == "/" else path.lower()

    def iter_ancestors(self, path: str) -> Iterator[str]:
        """Yield the normalized form of `path`, then that of each ancestor up to the root."""
        key, separator = self.normalize_path(path), self.separator
        while separator:
            yield key
            key, separator, _ = key.rpartition(self.separator)

    def contains(self, directory: str, path: str) -> bool:
        """Return whether `path` is `directory` or one of its descendants."""
        prefix = self.normalize_path(directory) + self.separator
        return (self.normalize_path(path) + self.separator).startswith(prefix)


PATH_STYLES = {"linux": PathStyle("/", False), "darwin": PathStyle("/", True), "win32": PathStyle("\\", True)}


class _BaseSymlinkResolver:
    """Resolves paths with a cache, and reports each traversed symlink, which could redirect a rule."""

    def __init__(self, max_component_count: int = 50_000) -> None:
        # The limit on the path components in all symlink targets. Crafted symlinks could take minutes.
        self._remaining_component_count = max_component_count
        self._cache: dict[str, tuple[str, tuple[str, ...]]] = {}
        self._missing_paths: set[str] = set()  # Their descendants need no readlink call.

    def resolve(self, path: str, depth: int = 0) -> tuple[str, tuple[str, ...]]:
        """Return the real path of `path`, which need not exist, and the symlinks that were traversed.

        For a symlink loop, the real path is one of those symlinks. `depth` is the recursion depth.
        Raises `PolicyError` if the depth or the component count exceeds its limit.
        """
        components = []
        while not (cached_result := self._cache.get(path)):
            parent_directory, name = _split_path(path)
            if parent_directory == path:
                cached_result = self._cache[path] = _canonicalize_path(path), ()
                break
            components.append((path, name))
            path = parent_directory
        self._remaining_component_count -= len(components) if depth else 0
        if depth > _MAX_SYMLINK_DEPTH or self._remaining_component_count < 0:
            self._cache.clear()  # The cache holds provisional results for partly resolved symlinks.
            raise PolicyError(f"too many symlinks lead through {path[:300]}; remove the unneeded ones")
        real_path, symlinks = cached_result
        for path, name in reversed(components):
            if name == "..":
                real_path = os.path.dirname(real_path)
            elif name not in ("", "."):
                parent_directory, real_path = real_path, _canonicalize_entry(real_path, name)
                if (target := self._read_symlink(parent_directory, real_path)) is not None:
                    symlinks += (real_path,)
                    self._cache[path] = real_path, symlinks  # This provisional result terminates a loop.
                    real_path, target_symlinks = self.resolve(
                        os.path.join(parent_directory, target), depth + 1
                    )
                    symlinks = tuple(dict.fromkeys(symlinks + target_symlinks))
            self._cache[path] = real_path, symlinks
        return real_path, symlinks

    def _read_symlink(self, parent_directory: str, path: str) -> str | None:
        if parent_directory in self._missing_paths or (sys.platform == "win32" and path.startswith("\\\\")):
            self._missing_paths.add(path)
            return None
        try:
            return os.readlink(path)
        except FileNotFoundError:
            self._missing_paths.add(path)
        except (OSError, ValueError):
            pass
        return None


def normalize_windows_path(path: str, computer_name: str = "") -> str:
    """Remove from an absolute Windows `path` the device prefixes and shares that only alias a local path."""
    path = path.replace("/", "\\")
    if path[:4] in ("\\\\?\\", "\\\\.\\", "\\??\\"):
        device_path = path[4:]
        for alias in ("globalroot\\??\\", "globalroot\\global??\\", "global\\"):
            if device_path.lower().startswith(alias):
                return normalize_windows_path(path[:4] + device_path[len(alias) :], computer_name)
        if device_path[:4].upper() != "UNC\\":
            return device_path if device_path[1:3] == ":\\" else "\\\\?\\" + device_path
        path = "\\" + device_path[3:]
    if path.startswith("\\\\"):
        server, share, relative_path = (*path[2:].split("\\", 2), "", "")[:3]
        if share[1:] == "$" and server.lower() in ("localhost", "127.0.0.1", computer_name.lower()):
            return f"{share[0]}:\\{relative_path}"
    return path


if sys.platform == "win32":
    _LINK_REPARSE_TAGS = (stat.IO_REPARSE_TAG_SYMLINK, stat.IO_REPARSE_TAG_MOUNT_POINT)
    _VOLUME_PREFIXES = ("\\\\?\\volume{", "\\\\?\\globalroot\\device\\harddiskvolume")
    _split_path = os.path.split

    class SymlinkResolver(_BaseSymlinkResolver):
        def resolve(self, path: str, depth: int = 0) -> tuple[str, tuple[str, ...]]:
            if cached_result := self._cache.get(path):
                return cached_result
            path = normalize_windows_path(path, os.environ.get("COMPUTERNAME", ""))
            for prefix in _VOLUME_PREFIXES:
                if path.lower().startswith(prefix):
                    volume_id, _, relative_path = path[len(prefix) :].partition("\\")
                    path = os.path.join(_canonicalize_path(f"{prefix}{volume_id}\\"), relative_path)
            # Windows collapses ".." before it follows any symlink, and maps names such as NUL to devices.
            path = os.path.abspath(path)
            if path.startswith("\\\\"):
                # A command can choose the path, and any access would connect to that server or named pipe.
                return path, ()
            return super().resolve(path, depth)

    def _canonicalize_path(path: str) -> str:
        """Return `path` with its stored case, and with 8.3 short names and `subst` drives expanded."""
        try:
            return normalize_windows_path(os.path.realpath(path))
        except (OSError, ValueError):
            return path

    def _canonicalize_entry(directory: str, name: str) -> str:
        """Return the canonical path of `name` in `directory`, without following a symlink or junction."""
        # An alternate data stream ("file:stream") counts as part of its file.
        path = os.path.join(directory, name.partition(":")[0].rstrip(". "))
        if path.startswith("\\\\"):
            return path  # A symlink has led to a network share.
        try:
            stat_result = os.lstat(path)
            if stat_result.st_reparse_tag not in _LINK_REPARSE_TAGS:
                return _canonicalize_path(path)
            if "~" in name:  # Find the long name of the symlink itself; realpath would return its target.
                entries = (os.path.join(directory, entry_name) for entry_name in os.listdir(directory))
                return next(
                    (entry for entry in entries if os.path.samestat(os.lstat(entry), stat_result)), path
                )
        except (OSError, ValueError):
            pass
        return path

else:
    SymlinkResolver = _BaseSymlinkResolver

    def _split_path(path: str) -> tuple[str, str]:
        # `os.path.split` would take a third of the resolver's time.
        directory, _, name = path.rpartition("/")
        return directory or "/", name

    def _canonicalize_path(path: str) -> str:
        return "/"  # On POSIX, the only caller passes the root directory.

    def _canonicalize_entry(directory: str, name: str) -> str:
        return f"{directory.rstrip('/')}/{name}"


def has_wildcard(text: str) -> bool:
    return "*" in text or "?" in text or "[" in text


def is_windows_share(path: str) -> bool:
    """Return whether `path` is a UNC or device path.

    Any access to such a path, even a stat, makes Windows connect to it with the user's credentials.
    """
    return normalize_windows_path(path).startswith("\\\\")


def list_directory_entries(directory: str) -> list[os.DirEntry[str]]:
    """Return the entries of `directory`, or an empty list if it cannot be read."""
    try:
        with os.scandir(directory) as entries:
            return list(entries)
    except (OSError, ValueError):
        return []


def read_small_file(path: str) -> bytes:
    """Read a regular file of at most `MAX_FILE_BYTES`, or raise `OSError`.

    A FIFO or a device that a command has put at `path` must not block the client or exhaust its memory.
    """
    if not stat.S_ISREG(os.stat(path).st_mode):
        raise OSError(errno.EINVAL, "not a regular file", path)
    with open(
        path, "rb", opener=lambda _, flags: os.open(path, flags | getattr(os, "O_NONBLOCK", 0))
    ) as file:
        content = file.read(min(os.fstat(file.fileno()).st_size, MAX_FILE_BYTES) + 1) or b""
    if len(content) > MAX_FILE_BYTES:
        raise OSError(errno.EFBIG, "larger than the limit of 1 MiB", path)
    return content

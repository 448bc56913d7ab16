"""Selects the parts of the user's profile that the sandbox accounts may read. It runs as the user.

No inheritable grant is planned on a credential store or on one of its ancestors. A store is therefore
unreadable without a deny ACE, and so is a secret that is later created in the same directory.
"""

from __future__ import annotations

import glob
import os
import re
from collections.abc import Iterable, Iterator
from fnmatch import fnmatch

from stockade.common.record import Record
from stockade.policy.base.defaults import iter_credential_stores
from stockade.policy.base.host_info import HostInfo
from stockade.policy.base.paths import read_small_file

# Only these toolchains are granted in AppData: programs store their credentials there, and an unexpected ACE
# prevents Electron applications from starting. Each key holds the arguments of `HostInfo.get_directory`.
_TOOLCHAIN_PATHS = {
    ("APPDATA", "AppData/Roaming"): "npm nvm fnm Python uv/python uv/tools pip Composer/vendor",
    ("LOCALAPPDATA", "AppData/Local"): """
        Programs/Python Programs/Git Python pipx pnpm nvm Volta mise/installs Microsoft/dotnet
        Microsoft/WinGet/Packages pypoetry/Cache/virtualenvs ms-playwright Android/Sdk
    """,
}
# Windows loads a temporary profile if the registry hive's ACL changes, and OpenSSH rejects a shared key.
_ACL_SENSITIVE_PATTERNS = ("ntuser.*", "*.pem", "*.ppk", "*.key", "id_*")
# Traversing a cloud directory would download every directory listing.
# The names are in upper case, like every key of `os.environ` on Windows.
_CLOUD_DIRECTORY_VARIABLES = ("ONEDRIVE", "ONEDRIVECONSUMER", "ONEDRIVECOMMERCIAL")
_CHROMIUM_MARKER_FILE_NAME = "chrome_100_percent.pak"
_SSH_PATH_DIRECTIVE = re.compile(r"^\s*(identityfile|include)[\s=]+(.+)", re.IGNORECASE | re.MULTILINE)
_MAX_SSH_CONFIG_COUNT = 200


class ReadPlan(Record):
    readable_trees: tuple[str, ...]  # Files, and directories with all their descendants.
    listable_directories: tuple[str, ...]  # Ancestors of those paths. Only their listing is readable.


def plan_profile_reads(host: HostInfo) -> ReadPlan:
    """Plan the whole profile. PATH directories and toolchains come first, because commands need them."""
    planner = _ReadPlanner(host)
    path_directories = host.environ.get("PATH", "").split(os.pathsep)
    return planner.create_plan([*path_directories, *planner.toolchain_paths, planner.real_home])


def plan_path_reads(host: HostInfo, paths: Iterable[str]) -> ReadPlan:
    """Plan only `paths`, which are the programs or directories that one command needs."""
    return _ReadPlanner(host).create_plan(
        path if os.path.isdir(path) else os.path.dirname(path) for path in paths if os.path.exists(path)
    )


class _ReadPlanner:
    def __init__(self, host: HostInfo) -> None:
        self._path_style = host.path_style.replace(separator=os.sep)
        self._unresolved_home = host.home_directories[0]
        self.real_home = os.path.realpath(host.home_directories[0])
        self.toolchain_paths = [
            self._resolve_home_prefix(os.path.join(host.get_directory(*base_directory), relative_path))
            for base_directory, relative_paths in _TOOLCHAIN_PATHS.items()
            for relative_path in relative_paths.split()
        ]
        self._app_data = os.path.join(self.real_home, "AppData")
        local_app_data = host.get_directory("LOCALAPPDATA", "AppData/Local")
        excluded_paths = [
            *iter_credential_stores(host),
            *_iter_ssh_files(self.real_home),
            host.state_directory,
            os.path.join(local_app_data, "Microsoft", "WindowsApps"),
            os.path.join(local_app_data, "Packages"),
            *filter(None, map(host.environ.get, _CLOUD_DIRECTORY_VARIABLES)),
        ]
        self._excluded_paths = {
            self._path_style.normalize_path(os.path.realpath(path)) for path in excluded_paths
        }
        self._excluded_ancestors = {
            ancestor for path in self._excluded_paths for ancestor in self._path_style.iter_ancestors(path)
        }

    def create_plan(self, requested_paths: Iterable[str]) -> ReadPlan:
        readable_trees: dict[str, None] = {}
        listable_directories: dict[str, None] = {}
        for real_path in filter(None, map(self._resolve_requested_path, requested_paths)):
            for path in self._iter_grantable_trees(self._get_installation_directory(real_path)):
                readable_trees[path] = None
                # Node.js stats every ancestor of a path.
                while not self._is_same_path(path, self.real_home):
                    listable_directories[path := os.path.dirname(path)] = None
        normalized_trees = set(map(self._path_style.normalize_path, readable_trees))

        def is_in_readable_tree(path: str) -> bool:
            return not normalized_trees.isdisjoint(self._path_style.iter_ancestors(path))

        return ReadPlan(
            tuple(path for path in readable_trees if not is_in_readable_tree(os.path.dirname(path))),
            tuple(path for path in listable_directories if not is_in_readable_tree(path)),
        )

    def _is_same_path(self, first_path: str, second_path: str) -> bool:
        return self._path_style.normalize_path(first_path) == self._path_style.normalize_path(second_path)

    def _resolve_requested_path(self, path: str) -> str | None:
        """Return the real path of `path`, or None if it is outside the profile or must not be granted.

        PATH often includes a workspace directory, which a command can replace with a junction. A link into
        AppData is therefore followed only to a toolchain, which is where version managers point their links.
        """
        contains, real_path = self._path_style.contains, os.path.realpath(path)
        if not (os.path.isabs(path) and contains(self.real_home, real_path) and os.path.exists(real_path)):
            return None
        has_link = not self._is_same_path(real_path, self._resolve_home_prefix(path))
        is_toolchain = any(contains(toolchain_path, real_path) for toolchain_path in self.toolchain_paths)
        return None if has_link and contains(self._app_data, real_path) and not is_toolchain else real_path

    def _resolve_home_prefix(self, path: str) -> str:
        """Resolve only the symlinks and junctions in the part of `path` that names the home directory."""
        path = os.path.normpath(path)
        if not self._path_style.contains(self._unresolved_home, path):
            return path
        return os.path.normpath(os.path.join(self.real_home, os.path.relpath(path, self._unresolved_home)))

    def _get_installation_directory(self, directory: str) -> str:
        """Return the parent of a `bin` directory, because it holds the programs' libraries.

        Return `directory` if it is not a `bin` directory, or if its parent contains an excluded path.
        """
        parent_directory = os.path.dirname(directory)
        is_bin_directory = os.path.basename(directory).lower() in ("bin", "scripts", "cmd")
        return (
            parent_directory
            if is_bin_directory
            and self._path_style.normalize_path(parent_directory) not in self._excluded_ancestors
            else directory
        )

    def _iter_grantable_trees(self, path: str) -> Iterator[str]:
        """Yield the largest trees within `path` that contain no excluded path."""
        is_excluded = not self._excluded_paths.isdisjoint(self._path_style.iter_ancestors(path))
        if is_excluded or self._is_unsafe_to_grant(path):
            return
        if self._path_style.normalize_path(path) not in self._excluded_ancestors:
            yield path
        elif not self._path_style.contains(self._app_data, path):
            try:
                child_names = sorted(os.listdir(path))
            except OSError:
                return
            for name in child_names:
                yield from self._iter_grantable_trees(os.path.join(path, name))

    def _is_unsafe_to_grant(self, path: str) -> bool:
        name = os.path.basename(path).lower()
        return (
            not self._is_same_path(os.path.realpath(path), path)  # A symlink or a junction.
            or (os.path.isfile(path) and any(fnmatch(name, pattern) for pattern in _ACL_SENSITIVE_PATTERNS))
            or (self._path_style.contains(self._app_data, path) and _is_chromium_application(path))
        )


def _is_chromium_application(directory: str) -> bool:
    """Search `directory` and its children, because some applications have a subdirectory for each version."""
    return any(
        glob.glob(os.path.join(glob.escape(directory), *subdirectories, _CHROMIUM_MARKER_FILE_NAME))
        for subdirectories in ((), ("*",))
    )


def _iter_ssh_files(home: str) -> Iterator[str]:
    """Yield the files in `.ssh`, which may be symlinks, and the keys and includes that its config names."""
    ssh_directory = os.path.join(home, ".ssh")
    yield from glob.glob(os.path.join(glob.escape(ssh_directory), "*"))
    config_paths = [os.path.join(ssh_directory, "config")]
    for config_path in config_paths:
        try:
            config_text = read_small_file(config_path).decode("utf-8-sig", "replace")
        except OSError:
            continue
        for keyword, patterns in _SSH_PATH_DIRECTIVE.findall(config_text):
            for path in _expand_ssh_patterns(patterns, home):
                yield path
                if (
                    keyword.lower() == "include"
                    and path not in config_paths
                    and len(config_paths) < _MAX_SSH_CONFIG_COUNT
                ):
                    config_paths.append(path)


def _expand_ssh_patterns(patterns: str, home: str) -> Iterator[str]:
    """Yield the files that match `patterns`, the value of one IdentityFile or Include directive."""
    for quoted_pattern, unquoted_pattern in re.findall(r'"([^"]*)"|(\S+)', patterns):
        pattern, is_relative_to_home = re.subn(r"^(~|%d)[\\/]", "", quoted_pattern or unquoted_pattern)
        base_directory = home if is_relative_to_home else os.path.join(home, ".ssh")
        yield from glob.glob(os.path.join(glob.escape(base_directory), pattern))

"""The scan for every path from which the host's git would load config or run programs."""

from __future__ import annotations

import os
import stat

from stockade.common.errors import PolicyError
from stockade.policy.base.paths import list_directory_entries
from stockade.policy.git.discovery import (
    find_enclosing_work_tree,
    find_git_directories,
    has_git_entry,
    join_untrusted_path,
    list_subdirectories,
    read_git_file,
)

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator

    from stockade.policy.base.host_info import HostInfo

_MAX_INCLUDE_DEPTH = 10  # Git's own limit.
# Each protected path and each file read costs 1, and a long file costs more. A repository costs about 10.
MAX_SCAN_COST = 50_000

UNINITIALIZED_SUBMODULE_REASON = "a submodule that is not checked out"


class GitPathScanner:
    """Collects the paths to protect. Every file that it reads is untrusted: a command may have written it."""

    def __init__(self, host: HostInfo) -> None:
        self.protected_paths: dict[str, str] = {}  # Each path's value is the `reason` of its rule.
        self.source_files: list[str] = []  # The files whose content determines the result.
        self.exclude_files: list[str] = []  # The `info/exclude` of each root's repository.
        self._host = host
        self._scanned_work_trees: set[str] = set()
        self._scan_cost = 0
        self._global_hooks_paths = self._scan_config_files(_list_global_config_files(host))

    def scan_root(self, root: str) -> None:
        """Scan the repository that contains the writable `root`, if there is one."""
        self.source_files.append(os.path.join(root, ".git", "config"))  # `git init` on the host creates it.
        if (work_tree := find_enclosing_work_tree(root)) and (
            git_directories := find_git_directories(work_tree)
        ):
            self.scan_work_tree(work_tree)
            self.exclude_files.append(os.path.join(git_directories[1], "info", "exclude"))
            self.source_files.append(self.exclude_files[-1])

    def scan_work_tree(self, top_level_work_tree: str) -> None:
        """Scan a repository and, recursively, its submodules."""
        pending_work_trees = [top_level_work_tree]
        while pending_work_trees:
            work_tree = pending_work_trees.pop()
            self._protect_path(os.path.join(work_tree, ".git"), "a repository's git directory")
            git_directories = find_git_directories(work_tree)
            if (
                git_directories is None
                or (real_path := os.path.realpath(work_tree)) in self._scanned_work_trees
            ):
                continue
            self._scanned_work_trees.add(real_path)
            self._scan_repository(work_tree, *git_directories)
            for submodule in self._iter_submodules(work_tree, git_directories[0]):
                if has_git_entry(submodule):
                    pending_work_trees.append(submodule)
                elif not _has_content(submodule):
                    # Protect the whole directory: `git status` fails on a placeholder `.git` in a submodule.
                    self._protect_path(submodule, UNINITIALIZED_SUBMODULE_REASON)

    def _scan_repository(self, work_tree: str, git_directory: str, common_directory: str) -> None:
        config_files = [
            os.path.join(common_directory, "config"),
            os.path.join(git_directory, "config.worktree"),
        ]
        for hooks_path in (*self._global_hooks_paths, *self._scan_config_files(config_files)):
            hooks_directory = join_untrusted_path(work_tree, hooks_path)
            self._protect_path(hooks_directory, "git's hooks directory (core.hooksPath)")
            self._protect_symlink_targets(hooks_directory)
        for directory in dict.fromkeys((git_directory, common_directory)):
            self._protect_path(directory, "a repository's git directory")
            self._protect_symlink_targets(directory)
        self._protect_symlink_targets(os.path.join(common_directory, "hooks"))
        for directory in list_subdirectories(os.path.join(common_directory, "worktrees")):
            gitfile_path = join_untrusted_path(
                directory, self._read_file(os.path.join(directory, "gitdir")).rstrip("\r\n")
            )
            if _is_file_or_inaccessible(gitfile_path):
                self._protect_path(gitfile_path, "a linked worktree's git file")

    def _iter_submodules(self, work_tree: str, git_directory: str) -> Iterator[str]:
        gitmodules_path = os.path.join(work_tree, ".gitmodules")
        for section, key, value in self._iter_settings(gitmodules_path, "path"):
            if (section, key) == ("submodule", "path"):
                # `git status` enters a submodule even if a command has removed it from .gitmodules.
                self._protect_path(gitmodules_path, "the list of submodules")
                yield join_untrusted_path(work_tree, value)
        pending_directories = list_subdirectories(os.path.join(git_directory, "modules"))
        while pending_directories:
            module_directory = pending_directories.pop()
            self._add_cost(1, module_directory)
            if not os.path.lexists(config_file := os.path.join(module_directory, "config")):
                pending_directories += list_subdirectories(module_directory)
            for section, key, value in self._iter_settings(config_file, "worktree"):
                if (section, key) == ("core", "worktree"):
                    yield join_untrusted_path(module_directory, value)

    def _protect_symlink_targets(self, directory: str) -> None:
        """Protect each symlink in `directory`. A hook is often a symlink to a script in the work tree."""
        entries = list_directory_entries(directory)
        self._add_cost(len(entries) // 100, directory)
        for entry in entries:
            if entry.is_symlink():
                self._protect_path(entry.path, "the target of a symlink among git's files")

    def _scan_config_files(self, config_files: list[str]) -> list[str]:
        """Protect `config_files` and the files that they include. Return their `core.hooksPath` values."""
        pending_files = [(path, 0) for path in config_files if os.path.isabs(path)]
        hooks_paths, included_files = [], set()
        for path, include_depth in pending_files:  # The loop appends each included file.
            is_file = os.path.isfile(path)
            if is_file or include_depth:  # Git applies a missing included file as soon as it is created.
                self._protect_path(path, "git's config")
            if include_depth:
                if "\0" in path or (real_path := os.path.realpath(path)) in included_files:
                    continue
                included_files.add(real_path)
            self.source_files.append(path)
            for section, key, value in self._iter_settings(path, "path") if is_file else ():
                is_include = section in ("include", "includeif") and key == "path"
                if value and (section, key) == ("core", "hookspath"):
                    hooks_paths.append(self._expand_tilde(value))
                elif value and is_include and include_depth < _MAX_INCLUDE_DEPTH:
                    included_path = join_untrusted_path(os.path.dirname(path), self._expand_tilde(value))
                    pending_files.append((included_path, include_depth + 1))
        return hooks_paths

    def _expand_tilde(self, path: str) -> str:
        """Expand `~` or `~user` at the start of `path`, as git does."""
        if path.partition("/")[0] == "~":
            return self._host.home_directories[0] + path[1:]
        return path if "\0" in path else os.path.expanduser(path)

    def _iter_settings(self, config_file: str, required_text: str) -> Iterator[tuple[str, str, str]]:
        """Yield the settings of `config_file`, or none if the file does not contain `required_text`."""
        text = self._read_file(config_file, is_config=True)
        if required_text in text.lower():  # Most files have no such key, which saves the parser's import.
            from stockade.policy.git.config_parser import parse_git_config

            self._add_cost(len(text) // 200, config_file)
            yield from parse_git_config(text)

    def _read_file(self, path: str, *, is_config: bool = False) -> str:
        text = read_git_file(path, is_config=is_config)
        self._add_cost(1 + len(text) // 10_000, path)
        return text

    def _protect_path(self, path: str, reason: str) -> None:
        self._add_cost(1, path)
        self.protected_paths.setdefault(path, reason)

    def _add_cost(self, cost: int, path: str) -> None:
        self._scan_cost += cost
        if self._scan_cost > MAX_SCAN_COST:
            raise PolicyError(
                f"the workspace's git files reference too many paths to protect (the limit of about "
                f"{MAX_SCAN_COST:,} was reached at {path[:300]}); remove unneeded entries, or use a smaller "
                "workspace"
            )


def _list_global_config_files(host: HostInfo) -> list[str]:
    return [
        host.environ.get("GIT_CONFIG_SYSTEM") or os.path.abspath("/etc/gitconfig"),
        host.environ.get("GIT_CONFIG_GLOBAL") or os.path.join(host.home_directories[0], ".gitconfig"),
        os.path.join(host.get_directory("XDG_CONFIG_HOME", ".config"), "git", "config"),
    ]


def _is_file_or_inaccessible(path: str) -> bool:
    try:
        return stat.S_ISREG(os.stat(path).st_mode)
    except (OSError, ValueError) as error:
        return isinstance(error, PermissionError)


def _has_content(path: str) -> bool:
    """Return whether `path` is a non-empty directory or a regular file."""
    try:
        with os.scandir(path) as entries:
            return next(entries, None) is not None
    except (OSError, ValueError):
        return os.path.isfile(path)

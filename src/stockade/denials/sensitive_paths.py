"""The paths that no suggested grant may name, and the warnings for write grants that enable an escape."""

from __future__ import annotations

import os
from functools import lru_cache

from stockade.policy.base.defaults import PROTECTED_NAMES
from stockade.policy.base.paths import SymlinkResolver
from stockade.policy.git.protected_paths import GitPathScanner
from stockade.policy.rules import PathRules, Rule

_KERNEL_DIRECTORIES = ("/dev", "/proc", "/sys")
_SYSTEM_DIRECTORIES = ("/etc", "/usr", "/lib", "/boot", "/var/spool", "/Library")
_HOME_SETTINGS_PREFIXES = (".", "Library", "AppData")  # Entries of a home directory that hold settings.


def is_too_broad_to_grant(rules: PathRules, path: str) -> bool:
    """Return whether `path` is a drive root, is in /dev, /proc or /sys, or contains a home or WSL drive."""
    contains = rules.path_style.contains
    if os.path.dirname(path) == path or any(contains(directory, path) for directory in _KERNEL_DIRECTORIES):
        return True
    return any(
        contains(path, directory)
        for directory in _resolve_paths(*rules.host.home_directories, *rules.host.windows_drives)
    )


def get_write_warning(rules: PathRules, rule: Rule, root: str) -> str | None:
    """Return the warning, if any, for granting the writable `root` to override `rule`."""
    contains = rules.path_style.contains
    config_paths, program_directories = _find_sensitive_paths(rules)
    root_components = rules.path_style.normalize_path(root).split(os.sep)
    if (
        rule.kind == "protected"
        or any(name in root_components for name in PROTECTED_NAMES)
        or any(contains(path, root) for path in config_paths)
    ):
        return "the grant exposes a protected path, through which a command can later run unconfined code"
    is_user_setting = any(
        contains(home, root) and root[len(home) + 1 :].startswith(_HOME_SETTINGS_PREFIXES)
        for home in _resolve_paths(*rules.host.home_directories)
    )
    if is_user_setting or any(contains(path, root) or contains(root, path) for path in program_directories):
        return "programs outside the sandbox may run or load what a command writes there"
    return None


@lru_cache(1)
def _find_sensitive_paths(rules: PathRules) -> tuple[list[str], list[str]]:
    """Return the config and hook paths of Stockade and git, and the host's read-only program directories.

    Outside the writable roots these paths are read-only by default, so `rules` has no protection for them.
    """
    host, scanner = rules.host, GitPathScanner(rules.host)
    for root in (rules.policy.workspace, *rules.writable_roots):
        scanner.scan_root(root)
    config_paths = _resolve_paths(
        host.config_directory, rules.policy.config_file or "", *scanner.protected_paths
    )
    program_directories = _resolve_paths(
        *_SYSTEM_DIRECTORIES, *host.environ.get("PATH", "").split(os.pathsep)
    )
    return config_paths, [path for path in program_directories if not rules.match_rule(path).is_writable]


def _resolve_paths(*paths: str) -> list[str]:
    resolver = SymlinkResolver()
    return [resolver.resolve(path)[0] for path in paths if os.path.isabs(path) and "\0" not in path]

"""The translation of the `filesystem` and `workspace_roots` tables of a Codex permission profile."""

from __future__ import annotations

import glob
import os
from collections.abc import Iterable, Iterator
from pathlib import PurePath
from typing import Any

from stockade.common.errors import PolicyError
from stockade.common.text import format_suggestion
from stockade.policy.base.defaults import iter_credential_stores
from stockade.policy.base.host_info import HostInfo
from stockade.policy.base.paths import has_wildcard
from stockade.policy.config.codex.table import ConfigTable

WORKSPACE_ROOTS_KEY = ":workspace_roots"
_SPECIAL_PATHS = (":root", ":minimal", ":tmpdir", ":slash_tmp", WORKSPACE_ROOTS_KEY)
# In ascending order. Of several entries for one path, Codex applies the one with the highest precedence.
_ACCESS_PRECEDENCE = ("read", "write", "deny")


def require_absolute_path(table: ConfigTable, key: str, path: str) -> str:
    """Return `path` normalized and with `~` expanded. If it is relative, reject `key` of `table`."""
    if not os.path.isabs(expanded_path := os.path.expanduser(path)):
        table.reject_key(key, f"{path!r} is relative; use an absolute path, or one that starts with ~/")
    return os.path.normpath(expanded_path)


def filter_existing_paths(paths: Iterable[str]) -> list[str]:
    """Omit the missing `paths`. Codex ignores a grant for a missing path, so real configs contain some."""
    return [path for path in paths if os.path.exists(path)]


def translate_filesystem(profile: ConfigTable, workspace: str) -> dict[str, Any]:
    """Return the `mode` field and the path list fields for the permission `profile`."""
    workspace = os.path.realpath(workspace)
    extra_roots = profile.get_table("workspace_roots")
    roots = [
        workspace,
        *(
            _join_path(workspace, os.path.expanduser(root))
            for root in extra_roots
            if extra_roots.get_bool(root)
        ),
    ]
    table = profile.get_table("filesystem")
    access_by_path: dict[str, str] = {}
    denied_patterns = []
    for path, access in _iter_entries(table, roots):
        if access == "deny-glob":
            denied_patterns.append(path)
        else:
            access_by_path[path] = max(access, access_by_path.get(path, access), key=_ACCESS_PRECEDENCE.index)

    drive_root = PurePath(workspace).anchor
    if access_by_path.pop(drive_root, None) != "read":
        raise PolicyError(
            f'{table.name} cannot be honoured without ":root" = "read": in Stockade, unlisted paths are '
            'readable and never writable. Add that entry, and "deny" each path that must be unreadable'
        )
    read_paths, write_paths, denied_paths = (
        [path for path in access_by_path if access_by_path[path] == access] for access in _ACCESS_PRECEDENCE
    )
    # An entry may reach the workspace through a symlink. If two entries have the same real path, the one
    # with the higher precedence applies.
    entries_by_real_path = {
        _canonicalize_path(path): path for path in (*read_paths, *write_paths, *denied_paths)
    }
    workspace_entry = next(
        filter(None, map(entries_by_real_path.get, _list_real_ancestors(workspace))), drive_root
    )
    if workspace_entry in denied_paths:
        raise PolicyError(
            f'{table.name} denies {workspace_entry}, which contains the workspace; add "." under '
            f'"{WORKSPACE_ROOTS_KEY}"'
        )

    host = HostInfo.detect()
    secret_paths = [os.path.normpath(path) for path in (*iter_credential_stores(host), host.state_directory)]
    unhidden_paths = _filter_contained_paths(read_paths, [*denied_paths, *secret_paths])
    return {
        "mode": "workspace-write" if workspace_entry in write_paths else "read-only",
        "writable_roots": filter_existing_paths(path for path in write_paths if path != workspace),
        "protected": [path for path in _filter_contained_paths(read_paths, write_paths) if path != workspace],
        "unhidden": [path for path in unhidden_paths if path != workspace],
        "hidden": [
            *denied_paths,
            *denied_patterns,
            # Unhiding a directory must not expose the credential stores that it contains.
            *(
                path
                for path in _filter_contained_paths(secret_paths, unhidden_paths)
                if path not in unhidden_paths
            ),
        ],
    }


def _iter_entries(table: ConfigTable, roots: list[str]) -> Iterator[tuple[str, str]]:
    """Yield each path of `table` with its access. A glob pattern has the access "deny-glob"."""
    for key in table:
        if key == "glob_scan_max_depth":
            continue  # Stockade expands a glob to any depth.
        if key in (":tmpdir", ":slash_tmp", ":minimal") and _get_access(table, key) != "deny":
            continue  # These paths are already readable, and writes to a temp directory stay private.
        if isinstance(table.values[key], dict):
            subtable = table.get_table(key)
            for name in subtable:
                if PurePath(name).anchor or ".." in PurePath(name).parts:
                    subtable.reject_key(name, f"the path must be beneath {key}; use a separate entry")
                yield from (
                    _parse_entry(subtable, name, directory, name)
                    for directory in _expand_key(table, key, roots)
                )
        elif key.startswith(":"):
            yield from ((directory, _get_access(table, key)) for directory in _expand_key(table, key, roots))
        else:
            yield _parse_entry(table, key, "", require_absolute_path(table, key, key))


def _expand_key(table: ConfigTable, key: str, roots: list[str]) -> list[str]:
    """Return the directories that `key` refers to. `roots` has the workspace roots."""
    if not key.startswith(":"):
        return [require_absolute_path(table, key, key)]
    directories_by_key = {
        ":root": [PurePath(roots[0]).anchor],
        ":tmpdir": [path for path in [os.environ.get("TMPDIR", "")] if os.path.isabs(path)],
        ":slash_tmp": ["/tmp"] if os.name == "posix" else [],
        ":project_roots": roots,
        WORKSPACE_ROOTS_KEY: roots,
    }
    if key == ":minimal":
        table.reject_key(key, "no command could start without the system's files; remove the entry")
    if key not in directories_by_key:
        table.reject_key(key, f"the special path is unknown; {format_suggestion(key, _SPECIAL_PATHS)}")
    return directories_by_key[key]


def _parse_entry(table: ConfigTable, key: str, directory: str, path: str) -> tuple[str, str]:
    """Return `path` joined to `directory`, and the access that `key` of `table` sets."""
    access = _get_access(table, key)
    path = path.removesuffix("/**").removesuffix(os.sep + "**")
    if not has_wildcard(path):
        return _join_path(directory, path), access
    if access != "deny":
        table.reject_key(key, 'a glob can only be "deny"; specify the exact path')
    if "{" in path:
        table.reject_key(key, "Stockade's globs do not support {a,b}; use one entry for each alternative")
    return _join_path(glob.escape(directory), path), "deny-glob"


def _get_access(table: ConfigTable, key: str) -> str:
    return table.get_choice(key, *_ACCESS_PRECEDENCE, "none").replace("none", "deny")


def _join_path(directory: str, path: str) -> str:
    return os.path.normpath(os.path.join(directory, path))


def _filter_contained_paths(paths: Iterable[str], directories: Iterable[str]) -> list[str]:
    """Return the `paths` that are in one of `directories`, with the symlinks of both resolved."""
    real_directories = set(map(_canonicalize_path, directories))
    return [path for path in paths if real_directories.intersection(_list_real_ancestors(path))]


def _list_real_ancestors(path: str) -> list[str]:
    """Return the canonical form of `path`, followed by its ancestors up to the root."""
    real_path = _canonicalize_path(path)
    return [real_path, *map(str, PurePath(real_path).parents)]


def _canonicalize_path(path: str) -> str:
    return os.path.normcase(os.path.realpath(path))

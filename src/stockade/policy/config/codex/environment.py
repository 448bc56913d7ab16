"""The translation of Codex's `[shell_environment_policy]`. Stockade's filter for secrets applies as well."""

from __future__ import annotations

import os
from fnmatch import fnmatchcase
from typing import Any

from stockade.policy.config.codex.table import ConfigTable

_KNOWN_KEYS = "inherit ignore_default_excludes exclude include_only filters set experimental_use_profile"
_DEFAULT_EXCLUDE_PATTERNS = ("*KEY*", "*SECRET*", "*TOKEN*")
_CORE_VARIABLES = {
    "posix": "PATH SHELL TMPDIR TEMP TMP HOME LANG LC_ALL LC_CTYPE LOGNAME USER",
    "nt": """
        PATH PATHEXT SHELL COMSPEC SYSTEMROOT SYSTEMDRIVE USERNAME USERDOMAIN USERPROFILE HOMEDRIVE HOMEPATH
        PROGRAMFILES PROGRAMFILES(X86) PROGRAMW6432 PROGRAMDATA LOCALAPPDATA APPDATA TEMP TMP TMPDIR
        POWERSHELL PWSH
    """,
}


def translate_environment(table: ConfigTable) -> dict[str, Any]:
    """Return the `env`, `env_only` and `env_exclude` fields for `table`."""
    table.require_known_keys(_KNOWN_KEYS.split())
    if table.get_bool("experimental_use_profile"):
        table.reject_key(
            "experimental_use_profile", "Stockade reads no shell profile; run `bash -lc COMMAND`"
        )
    if "filters" in table and ("exclude" in table or "include_only" in table):
        table.reject_key(
            "filters", "Codex also rejects the key with `exclude` or `include_only`; use one form"
        )
    patterns_by_action = {
        "exclude": table.get_string_list("exclude"),
        "include": table.get_string_list("include_only"),
    }
    for pattern in (filters := table.get_table("filters")):
        patterns_by_action[filters.get_choice(pattern, *patterns_by_action)].append(pattern)
    # Codex's only wildcards are * and ?, so "[" is escaped for fnmatch.
    exclude_patterns, include_patterns = (
        [pattern.replace("[", "[[]") for pattern in patterns] for patterns in patterns_by_action.values()
    )
    if not table.get_bool("ignore_default_excludes", True):
        exclude_patterns += _DEFAULT_EXCLUDE_PATTERNS

    def is_included(name: str) -> bool:
        return any(fnmatchcase(name.upper(), pattern.upper()) for pattern in include_patterns or ["*"])

    env_only_choices = {
        "all": include_patterns or None,
        "core": list(filter(is_included, _CORE_VARIABLES[os.name].split())),
        "none": [],
    }
    assignments = table.get_table("set")
    return {
        "env_exclude": exclude_patterns,
        "env_only": env_only_choices[table.get_choice("inherit", *env_only_choices)],
        # Codex applies `include_only` last, so it also removes the variables that `set` added.
        "env": {name: assignments.get_string(name) for name in assignments if is_included(name)},
    }

"""The detection of a Codex config file, and the translation of its mode or permission profile."""

from __future__ import annotations

import os
from difflib import get_close_matches
from typing import Any

from stockade.common.errors import PolicyError
from stockade.common.text import format_suggestion
from stockade.policy.base.host_info import HostInfo
from stockade.policy.base.validators import FIELD_VALIDATORS, validate_fields
from stockade.policy.config.codex.environment import translate_environment
from stockade.policy.config.codex.filesystem import (
    WORKSPACE_ROOTS_KEY,
    filter_existing_paths,
    require_absolute_path,
    translate_filesystem,
)
from stockade.policy.config.codex.network import translate_network
from stockade.policy.config.codex.table import ConfigTable

_SANDBOX_KEYS = (
    "sandbox_mode",
    "sandbox_workspace_write",
    "default_permissions",
    "permissions",
    "shell_environment_policy",
)
_CODEX_ONLY_KEYS = (
    *_SANDBOX_KEYS,
    "approval_policy",
    "mcp_servers",
    "model_provider",
    "profiles",
    "projects",
)
_PROFILE_KEYS = ("description", "extends", "workspace_roots", "filesystem", "network")
_SUPPORTED_MODES = ("workspace-write", "read-only")
_BUILT_IN_PROFILES = {
    ":read-only": ConfigTable({"filesystem": {":root": "read"}}),
    ":workspace": ConfigTable({"filesystem": {":root": "read", WORKSPACE_ROOTS_KEY: {".": "write"}}}),
}
_FULL_ACCESS_MESSAGE = "Stockade never runs a command unconfined; choose {}, and grant more access with flags"


def is_codex_config(path: str, settings: dict[str, Any]) -> bool:
    """Return whether `settings`, which has unknown keys, is Codex's and not Stockade's with a typo."""
    directory = os.path.dirname(os.path.normpath(path))
    codex_home = HostInfo.detect().get_directory("CODEX_HOME", ".codex")
    if os.path.basename(directory) == ".codex" or directory == codex_home:
        return True
    if any(key in FIELD_VALIDATORS for key in settings):
        return False
    # `model = "read-only"` is a typo for Stockade's `mode`, not the name of a model.
    has_model_name = "model" in settings and settings["model"] not in _SUPPORTED_MODES
    return has_model_name or any(key in _CODEX_ONLY_KEYS for key in settings)


def translate_config(settings: dict[str, Any], workspace: str) -> dict[str, Any]:
    """Return the validated `Policy` fields for Codex's `settings`, or raise `PolicyError`."""
    config = _merge_selected_profile(ConfigTable(settings))
    for key in config:
        if key in FIELD_VALIDATORS:
            config.reject_key(key, "the key belongs to Stockade, and this is a Codex config; use a flag")
        if key.startswith("sandbox") or get_close_matches(key, _SANDBOX_KEYS, cutoff=0.85):
            ConfigTable({key: None}).require_known_keys(_SANDBOX_KEYS)
    if _uses_permission_profile(ConfigTable(settings), config):
        profile = _resolve_permission_profile(config)
        fields, network = translate_filesystem(profile, workspace), profile.get_table("network")
    else:
        fields, network = _translate_sandbox_mode(config)
    fields |= translate_network(network, config.get_table("features"))
    return validate_fields(**fields, **translate_environment(config.get_table("shell_environment_policy")))


def _merge_selected_profile(config: ConfigTable) -> ConfigTable:
    """Return `config`, overridden by the entry of `[profiles]` that its `profile` key selects."""
    if "profile" not in config:
        return config
    name, profiles = config.get_string("profile"), config.get_table("profiles")
    if name not in profiles:
        config.reject_key(
            "profile", f"this file has no [{profiles.qualify_key(name)}]; add the table, or remove the key"
        )
    return ConfigTable(profiles.get_table(name).merge_over(config).values)


def _uses_permission_profile(root_table: ConfigTable, merged_config: ConfigTable) -> bool:
    """Return whether a permission profile applies instead of `sandbox_mode`.

    As in Codex, `default_permissions` has precedence unless the selected profile sets the mode.
    """
    if "profile" in root_table and "sandbox_mode" in (
        root_table.get_table("profiles").get_table(root_table.get_string("profile"))
    ):
        return False
    if "default_permissions" in merged_config:
        return True
    return "sandbox_mode" not in merged_config and bool(merged_config.get_table("permissions").values)


def _translate_sandbox_mode(config: ConfigTable) -> tuple[dict[str, Any], ConfigTable]:
    """Return the file system fields for `sandbox_mode`, and the equivalent `network` table."""
    mode = config.get_choice("sandbox_mode", *_SUPPORTED_MODES, "danger-full-access")
    if mode not in _SUPPORTED_MODES:
        config.reject_key("sandbox_mode", _FULL_ACCESS_MESSAGE.format('"workspace-write"'))
    # The two `exclude_` keys need no translation: commands never modify the host's temp directories.
    table = config.get_table("sandbox_workspace_write").require_known_keys(
        ("writable_roots", "network_access", "exclude_tmpdir_env_var", "exclude_slash_tmp")
    )
    if mode == "read-only":
        return {"mode": mode}, ConfigTable({})
    roots = filter_existing_paths(
        require_absolute_path(table, "writable_roots", root)
        for root in table.get_string_list("writable_roots")
    )
    return {"mode": mode, "writable_roots": roots}, ConfigTable({"enabled": table.get_bool("network_access")})


def _resolve_permission_profile(config: ConfigTable) -> ConfigTable:
    """Return the profile that `default_permissions` names, merged over the profiles that it extends."""
    profiles = config.get_table("permissions")
    if "default_permissions" not in config:
        raise PolicyError('[permissions] requires default_permissions = "NAME" to select a profile')
    inheritance_chain: dict[str, ConfigTable] = {}
    referrer, key = config, "default_permissions"
    while key in referrer:
        name = referrer.get_string(key)
        if name == ":danger-full-access":
            referrer.reject_key(key, _FULL_ACCESS_MESSAGE.format('":workspace"'))
        if name in inheritance_chain:
            referrer.reject_key(key, "the profiles extend each other in a cycle; remove one `extends`")
        if name not in profiles and name not in _BUILT_IN_PROFILES:
            referrer.reject_key(
                key, f"there is no such profile; {format_suggestion(name, [*profiles, *_BUILT_IN_PROFILES])}"
            )
        inheritance_chain[name] = referrer = _BUILT_IN_PROFILES.get(name) or (
            profiles.get_table(name).require_known_keys(_PROFILE_KEYS)
        )
        key = "extends"
    merged_profile = ConfigTable({})
    for profile in reversed(inheritance_chain.values()):
        merged_profile = profile.merge_over(merged_profile)
    return merged_profile

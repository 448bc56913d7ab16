"""The client's config loader. The user's file may set anything; a workspace's file may only narrow."""

from __future__ import annotations

from stockade.common.errors import PolicyError
from stockade.common.text import format_suggestion
from stockade.policy.base.paths import is_windows_share, read_small_file
from stockade.policy.base.validators import FIELD_VALIDATORS, validate_fields
from stockade.policy.config.cache import load_cached_config, store_cached_config

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from stockade.policy.base.host_info import HostInfo

CONFIG_KEYS = FIELD_VALIDATORS.keys() - {"workspace", "config_file"}
_STRICTEST_VALUES = {"mode": "read-only", "git": "read", "network": False}
# Matches a dotted key of more than 32 parts. tomllib's time and memory are quadratic in the part count.
_DEEP_KEY_PATTERN = r"""(?m)(?:^|[{,\[])(?:[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+\.){32}"""
_NESTING_ERROR_MESSAGE = "the tables are nested too deeply"


def load_user_config(path: str, workspace: str, host: HostInfo) -> dict[str, Any]:
    """Return the validated `Policy` fields that the Stockade or Codex config file at `path` sets."""
    settings = _parse_config_file(path, host)
    try:
        if not settings.keys() <= CONFIG_KEYS:
            from stockade.policy.config.codex.translator import is_codex_config, translate_config

            if is_codex_config(path, settings):
                return translate_config(settings, workspace)
        return _validate_settings(settings)
    except (PolicyError, RecursionError) as error:
        raise _create_file_error(path, error) from None


def load_workspace_config(path: str, granted_fields: dict[str, Any], host: HostInfo) -> dict[str, Any]:
    """Return the new values of those `granted_fields` that the workspace's config file at `path` narrows.

    The file is untrusted, since it may come from a cloned repository. A setting that would grant more than
    `granted_fields` raises `PolicyError`.
    """
    settings = _parse_config_file(path, host)
    try:
        requested_fields = _validate_settings(settings)
        restricted_paths = requested_fields.get("hidden", ()) + requested_fields.get("protected", ())
        if host.system == "win32" and any(map(is_windows_share, restricted_paths)):
            raise PolicyError("a workspace's config may not name a network share; use your own config")
        return {
            key: _narrow_field(key, value, granted_fields[key]) for key, value in requested_fields.items()
        }
    except (PolicyError, RecursionError) as error:
        raise _create_file_error(path, error) from None


def _narrow_field(key: str, requested: Any, granted: Any) -> Any:
    """Combine the value that the workspace `requested` with the value that the user `granted`."""
    if key in ("protected", "hidden", "env_exclude"):
        return granted + requested
    if key in ("max_memory", "max_processes"):
        return min(requested, granted or requested)
    if key == "env":
        if requested.items() <= granted.items():
            # A value that the user has set is kept, because removing it would expose the host's value.
            return {name: value for name, value in granted.items() if name in requested or value is not None}
    elif key in _STRICTEST_VALUES:
        if requested in (granted, _STRICTEST_VALUES[key]):
            return requested
    elif granted is None or set(requested) <= set(granted):
        return requested
    raise PolicyError(
        f"{key} would widen the policy, and a workspace's config may only narrow it; "
        "remove the key, or grant the same value with a flag or in your own config"
    )


def _create_file_error(path: str, error: Exception) -> PolicyError:
    return PolicyError(f"{path}: {_NESTING_ERROR_MESSAGE if isinstance(error, RecursionError) else error}")


def _validate_settings(settings: dict[str, Any]) -> dict[str, Any]:
    for key in settings:
        if key not in CONFIG_KEYS:
            raise PolicyError(f"unknown key {key!r}; {format_suggestion(key, CONFIG_KEYS)}")
    if isinstance(env := settings.get("env"), dict):
        # TOML has no null, so `true` represents None, which passes the host's value.
        settings = settings | {"env": {name: None if value is True else value for name, value in env.items()}}
    return validate_fields(**settings)


def _parse_config_file(path: str, host: HostInfo) -> dict[str, Any]:
    try:
        content = read_small_file(path)
    except OSError as error:
        raise PolicyError(f"cannot read the config file {path}: {error.strerror}") from None
    if (settings := load_cached_config(host.state_directory, content)) is not None:
        return settings
    import re
    import tomllib

    try:
        text = content.decode("utf-8-sig")
        if re.search(_DEEP_KEY_PATTERN, text):
            raise ValueError(_NESTING_ERROR_MESSAGE)
        settings = tomllib.loads(text)
    except UnicodeDecodeError:
        raise PolicyError(f"{path} is not UTF-8 text, as TOML must be; save the file as UTF-8") from None
    except (ValueError, RecursionError) as error:
        raise PolicyError(f"{path} is not valid TOML: {error}") from None
    if settings.keys() <= CONFIG_KEYS:  # Another program's file is not cached, since it may contain secrets.
        store_cached_config(host.state_directory, content, settings)
    return settings

"""The validation of `Policy` fields, which the constructor and the config loader share.

Each validator takes a field's name and value, and returns the normalized value or raises `PolicyError`.
No validator checks that a path exists. Validating a normalized value again returns the same value.
"""

from __future__ import annotations

import os

from stockade.common.errors import PolicyError
from stockade.common.text import format_suggestion

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence
    from typing import Any

    Validator = Callable[[str, Any], Any]

GUARANTEES = ("writes", "protected", "secrets", "network", "processes")
_MIN_MEMORY_BYTES = 16 << 20
_BYTES_PER_UNIT = {"": 1, "K": 1 << 10, "M": 1 << 20, "G": 1 << 30, "T": 1 << 40}


def validate_fields(**fields: Any) -> dict[str, Any]:
    """Return `fields`, which may be any subset of the fields of `Policy`, with normalized values."""
    return {name: FIELD_VALIDATORS[name](name, value) for name, value in fields.items()}


def validate_path(field_name: str, value: object) -> str:
    """Return `value` as an absolute path, with `~` expanded."""
    path = os.path.expanduser(_validate_string(field_name, value))
    try:
        # os.path.abspath would collapse "symlink/.." lexically, and so return a different directory.
        return path if os.path.isabs(path) else os.path.join(os.getcwd(), path).removesuffix(os.sep + ".")
    except FileNotFoundError:
        raise PolicyError(
            f"the current directory has been deleted; specify {field_name} as an absolute path"
        ) from None


def _validate_string(field_name: str, value: object) -> str:
    text = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(text, str) or not text or "\0" in text:
        raise PolicyError(f"{field_name} requires a non-empty string with no NUL character, not {value!r}")
    try:
        os.fsencode(text)
    except UnicodeEncodeError:
        raise PolicyError(f"{field_name}: this locale cannot encode {text!a}; set LC_ALL=C.UTF-8") from None
    return text


def _validate_list(field_name: str, values: Any, validator: Validator = _validate_string) -> tuple[Any, ...]:
    """Apply `validator` to each element of `values`, and remove duplicates."""
    if isinstance(values, str | bytes | dict) or not hasattr(values, "__iter__"):
        raise PolicyError(f"{field_name} must be a list, such as [{values!r}]")
    return tuple(dict.fromkeys(validator(field_name, value) for value in values))


def _validate_bool(field_name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise PolicyError(f"{field_name} must be true or false, not {value!r}")
    return value


def _validate_choice(field_name: str, value: object, choices: Sequence[str]) -> object:
    if value not in choices:
        raise PolicyError(f"{field_name} cannot be {value!r}; {format_suggestion(value, choices)}")
    return value


def _validate_positive_integer(field_name: str, value: object, maximum: int = 1 << 62) -> int:
    if type(value) is not int or not 0 < value <= maximum:
        raise PolicyError(f"{field_name} requires an integer from 1 to {maximum}, not {value!r}")
    return value


def _validate_port(field_name: str, value: object) -> int:
    return _validate_positive_integer(field_name, value, 65535)


def _validate_memory_size(field_name: str, value: object) -> int:
    if isinstance(value, str):
        size_text = value.upper().removesuffix("B").removesuffix("I")
        number_text = size_text.rstrip("KMGT")
        try:
            value = int(float(number_text) * _BYTES_PER_UNIT[size_text[len(number_text) :]])
        except (ValueError, KeyError, OverflowError):
            raise PolicyError(f"{field_name} requires a size such as 512M or 4G, not {value!r}") from None
    if (byte_count := _validate_positive_integer(field_name, value)) < _MIN_MEMORY_BYTES:
        raise PolicyError(f"{field_name} is {byte_count} bytes; a command needs at least 16M to start")
    return byte_count


def _validate_gap_name(field_name: str, value: object) -> str:
    gap_name = _validate_string(field_name, value)
    _validate_choice(field_name, gap_name.partition(".")[0], GUARANTEES)
    return gap_name


def _validate_host_rule(field_name: str, value: object) -> str:
    from stockade.policy.base.network_rules import normalize_host_rule

    return normalize_host_rule(_validate_string(field_name, value))


def _validate_environment(field_name: str, variables: Any) -> dict[str, str | None]:
    if not hasattr(variables, "items"):
        raise PolicyError(f"{field_name} must be a mapping from names to values, not {variables!r}")
    for name, value in variables.items():
        if "=" in _validate_string(field_name, name):
            raise PolicyError(f"{field_name}: the name {name!r} cannot contain '='")
        if not isinstance(value, str | os.PathLike | None) or "\0" in str(value):
            raise PolicyError(
                f"{field_name}.{name} requires a string with no NUL character, or true (None in Python) to "
                f"pass the host's value, not {value!r}"
            )
    return {
        name: value and _validate_string(f"{field_name}.{name}", value) for name, value in variables.items()
    }


def _allow_none(validator: Validator) -> Validator:
    return lambda field_name, value: None if value is None else validator(field_name, value)


FIELD_VALIDATORS: dict[str, Validator] = {
    "workspace": validate_path,
    "mode": lambda name, value: _validate_choice(name, value, ("read-only", "workspace-write")),
    "writable_roots": _validate_list,
    "protected": _validate_list,
    "git": lambda name, value: _validate_choice(name, value, ("read", "commit")),
    "hidden": _validate_list,
    "unhidden": _validate_list,
    "env": _validate_environment,
    "env_exclude": _validate_list,
    "env_only": _allow_none(_validate_list),
    "network": _validate_bool,
    "allow_hosts": lambda name, values: _validate_list(name, values, _validate_host_rule),
    "publish": lambda name, values: _validate_list(name, values, _validate_port),
    "allow_sockets": _validate_list,
    "allow_devices": _validate_list,
    "max_memory": _allow_none(_validate_memory_size),
    "max_processes": _allow_none(_validate_positive_integer),
    "waive": lambda name, values: _validate_list(name, values, _validate_gap_name),
    "config_file": _allow_none(validate_path),
}

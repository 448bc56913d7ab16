"""Type-checked access to a table of Codex's config. Each error has the fully qualified key."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from typing import Any, NoReturn

from stockade.common.errors import PolicyError
from stockade.common.text import format_suggestion


class ConfigTable:
    """A TOML table with its dotted `name`. A getter returns an empty or default value for a missing key."""

    def __init__(self, values: dict[str, Any], name: str = "") -> None:
        self.values = values
        self.name = name

    def __iter__(self) -> Iterator[str]:
        return map(self._require_no_nul, self.values)

    def __contains__(self, key: str) -> bool:
        return key in self.values

    def qualify_key(self, key: str) -> str:
        toml_key = key if key.replace("-", "_").isidentifier() else f'"{key}"'
        return f"{self.name}.{toml_key}" if self.name else toml_key

    def require_known_keys(self, known_keys: Collection[str]) -> ConfigTable:
        """Return this table. An unknown key may be a restriction, so it raises `PolicyError`."""
        for key in self:
            if key not in known_keys:
                raise PolicyError(
                    f"unknown key {self.qualify_key(key)!r}; {format_suggestion(key, known_keys)}"
                )
        return self

    def reject_key(self, key: str, reason: str) -> NoReturn:
        value = self.values.get(key)
        assignment = f' = "{value}"' if isinstance(value, str) else ""
        raise PolicyError(f"{self.qualify_key(key)}{assignment} cannot be honoured: {reason}")

    def get_table(self, key: str) -> ConfigTable:
        return ConfigTable(self._get_value(key, dict, "a table", {}), self.qualify_key(key))

    def get_bool(self, key: str, default: bool = False) -> bool:
        return bool(self._get_value(key, bool, "true or false", default))

    def get_string(self, key: str) -> str:
        return self._require_no_nul(self._get_value(key, str, "a string", ""))

    def get_string_list(self, key: str) -> list[str]:
        elements = self._get_value(key, list, "a list of strings", [])
        return [ConfigTable({key: element}, self.name).get_string(key) for element in elements]

    def get_choice(self, key: str, *choices: str) -> str:
        """Return the value of `key`, which must be one of `choices`. The first choice is the default."""
        value = self.get_string(key) if key in self else choices[0]
        if value not in choices:
            raise PolicyError(
                f"{self.qualify_key(key)} cannot be {value!r}; {format_suggestion(value, choices)}"
            )
        return value

    def merge_over(self, base_table: ConfigTable) -> ConfigTable:
        """Return a recursive merge in which the values of this table override those of `base_table`."""
        merged_values = base_table.values | self.values
        for key, value in self.values.items():
            if isinstance(value, dict) and isinstance(base_table.values.get(key), dict):
                merged_values[key] = self.get_table(key).merge_over(base_table.get_table(key)).values
        return ConfigTable(merged_values, self.name)

    def _require_no_nul(self, text: str) -> str:
        if "\0" in text:
            raise PolicyError(f"{self.name or 'the file'} contains {text!r}; remove the NUL character")
        return text

    def _get_value(self, key: str, expected_type: type, type_description: str, default: object) -> Any:
        value = self.values.get(key, default)
        if not isinstance(value, expected_type):
            raise PolicyError(f"{self.qualify_key(key)} must be {type_description}, not {value!r}")
        return value

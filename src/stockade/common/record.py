"""Frozen records without `dataclasses`, whose import takes longer than building a sandbox."""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, ClassVar, Self, dataclass_transform
else:

    def dataclass_transform(**_: object) -> object:
        return lambda cls: cls


@dataclass_transform(frozen_default=True)
class Record:
    """An immutable value. A subclass declares fields as annotations, and defaults as class attributes."""

    _fields: ClassVar[dict[str, None]]  # A dict, for ordered keys that also compare as a set.
    _defaults: ClassVar[dict[str, Any]]

    def __init_subclass__(cls) -> None:
        cls._fields = dict.fromkeys(cls.__annotations__)
        cls._defaults = {name: getattr(cls, name) for name in cls._fields if hasattr(cls, name)}

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        """Raise `TypeError` if a field is unknown, missing, or passed both by position and by keyword."""
        arguments = dict(zip(self._fields, args, strict=False), **kwargs)
        self.__dict__.update(self._defaults, **arguments)
        if len(arguments) != len(args) + len(kwargs) or self.__dict__.keys() != self._fields.keys():
            raise TypeError(
                f"{type(self).__name__} takes the fields {list(self._fields)} once each, "
                f"got {len(args)} by position and {list(kwargs)} by keyword"
            )

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError(f"{type(self).__name__} is frozen; use replace({name}=...)")

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and other.__dict__ == self.__dict__

    def __hash__(self) -> int:
        return hash(tuple(map(self.__dict__.get, self._fields)))

    def __repr__(self) -> str:
        fields = ", ".join(f"{name}={value!r}" for name, value in Record.as_dict(self).items())
        return f"{type(self).__name__}({fields})"

    def as_dict(self) -> dict[str, Any]:
        """Return the fields by name, in declaration order."""
        return {name: self.__dict__[name] for name in self._fields}

    def replace(self, **changes: Any) -> Self:
        """Return a copy in which each field named in `changes` has the new value."""
        return type(self)(**{**self.__dict__, **changes})

"""Formatting of text for error messages and terminals."""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable


def format_suggestion(invalid_value: object, choices: Iterable[str]) -> str:
    """Return "did you mean ...?" with the element of `choices` that is closest to `invalid_value`."""
    import difflib

    return f"did you mean {difflib.get_close_matches(str(invalid_value), list(choices), n=1, cutoff=0)[0]!r}?"


def escape_control_characters(text: str) -> str:
    """Escape the non-printable characters of `text`.

    Commands choose the file and host names that Stockade prints, and a terminal would interpret an escape
    sequence in such a name.
    """
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)

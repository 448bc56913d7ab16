"""A parser of git's config syntax. Running `git config` would start a process and trust the repository."""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator

_ESCAPE_SEQUENCES = {"n": "\n", "t": "\t", "b": "\b", "\n": ""}


def parse_git_config(text: str) -> Iterator[tuple[str, str, str]]:
    """Yield each setting as (section, key, value). Names are in lower case, and subsections are omitted."""
    characters = iter(text.removeprefix("\ufeff").replace("\r\n", "\n") + "\n")
    section = key = ""
    for character in characters:
        if character == "[":
            section = _parse_section_header(characters)
        elif character == "=":
            yield section, key.lower(), _parse_value(characters)
            key = ""
        elif character in "#;\n":
            _skip_line(character, characters)
            key = ""
        elif not character.isspace():
            key += character


def _skip_line(current_character: str, characters: Iterator[str]) -> None:
    while current_character != "\n":
        current_character = next(characters, "\n")


def _parse_section_header(characters: Iterator[str]) -> str:
    name, is_quoted = "", False
    for character in characters:
        if character == '"':
            is_quoted = not is_quoted
        elif is_quoted:
            if character == "\\":
                next(characters, "")
        elif character == "]":
            break
        else:
            name += character
    return name.strip().lower().partition(".")[0]


def _parse_value(characters: Iterator[str]) -> str:
    value, pending_whitespace, is_quoted = "", "", False
    for character in characters:
        if character == "\n" or (character in "#;" and not is_quoted):
            _skip_line(character, characters)
            break
        if character in " \t\r" and not is_quoted:
            pending_whitespace += character if value else ""
            continue
        value += pending_whitespace
        pending_whitespace = ""
        if character == '"':
            is_quoted = not is_quoted
        elif character == "\\":
            escaped_character = next(characters, "")
            value += _ESCAPE_SEQUENCES.get(escaped_character, escaped_character)
        else:
            value += character
    return value

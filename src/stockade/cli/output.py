"""The CLI's error messages, and colors for a terminal."""

from __future__ import annotations

import os
import sys

from stockade.common.text import escape_control_characters

FAILURE_STATUS = 125
RED, GREEN, YELLOW = "31", "32", "33"


def print_error(message: str, status: int = FAILURE_STATUS) -> int:
    """Print `message` to standard error, and return `status`."""
    if sys.stderr:
        escaped_message = "\n".join(map(escape_control_characters, message.split("\n")))
        print("stockade:", escaped_message, file=sys.stderr, flush=True)
    return status


def format_colored(text: str, color: str) -> str:
    """Wrap `text` in the SGR code `color`, unless standard output is not a color terminal."""
    is_plain_text = not os.isatty(1) or os.environ.get("NO_COLOR") or os.environ.get("TERM") == "dumb"
    return text if is_plain_text else f"\x1b[{color}m{text}\x1b[0m"


def format_bold(text: str) -> str:
    return format_colored(text, "1")

"""The manual's pages, and the fenced blocks in them."""

import re
import textwrap
from pathlib import Path
from typing import NamedTuple

CHECKOUT_DIRECTORY = Path(__file__).parents[3]
PAGES = [
    CHECKOUT_DIRECTORY / "README.md",
    CHECKOUT_DIRECTORY / "CONTRIBUTING.md",
    CHECKOUT_DIRECTORY / "SECURITY.md",
    *sorted(CHECKOUT_DIRECTORY.glob("docs/**/*.md")),
]
_FENCED_BLOCK_PATTERN = re.compile(r"^ *(```+|~~~+)(.*?)\n(.*?)^ *\1$", re.MULTILINE | re.DOTALL)


class Block(NamedTuple):
    location: str  # The page's name and a line number.
    language: str
    text: str

    @property
    def commands(self):
        """The lines of a shell block, each with its continuation lines."""
        lines = self.text.replace("\\\n", "").splitlines()
        return [line for line in lines if line.strip() and not line.lstrip().startswith("#")]


def iter_blocks(page):
    text = page.read_text(encoding="utf-8")
    for match in _FENCED_BLOCK_PATTERN.finditer(text):
        line_number = text.count("\n", 0, match.start()) + 1
        yield Block(f"{page.name}:{line_number}", match[2].strip(), textwrap.dedent(match[3]))


BLOCKS = [block for page in PAGES for block in iter_blocks(page)]

"""Formats the text of `--help` from the option tables that the parser uses."""

from __future__ import annotations

import shutil
import textwrap
from collections.abc import Iterable

from stockade.cli.argument_parser import HELP_OPTION, POLICY_OPTIONS, Option, Subcommand
from stockade.cli.output import format_bold


def format_program_help(subcommands: dict[str, Subcommand]) -> str:
    return "\n\n".join(
        [
            "Run commands on your real checkout, in a sandbox that the operating system enforces.",
            f"{format_bold('usage:')} stockade SUBCOMMAND [OPTION...]    (also --help and --version)",
            _format_section(
                "subcommands", ((name, subcommand.summary) for name, subcommand in subcommands.items())
            ),
            _format_examples(subcommand.examples[0] for subcommand in subcommands.values()),
        ]
    )


def format_subcommand_help(name: str, subcommand: Subcommand) -> str:
    options = "[POLICY] [OPTION...]" if subcommand.has_policy_options else "[OPTION...]"
    parts = [
        f"{format_bold('usage:')} stockade {name} {options} {subcommand.operands}".rstrip(),
        _wrap_text(f"{subcommand.summary[0].upper()}{subcommand.summary[1:]}. {subcommand.notes}"),
        _format_section("options", map(_format_option_row, (*subcommand.options, HELP_OPTION))),
    ]
    if subcommand.has_policy_options:
        parts.append(
            _format_section(
                "policy (relative paths are resolved against the workspace)",
                map(_format_option_row, POLICY_OPTIONS),
            )
        )
    return "\n\n".join([*parts, _format_examples(subcommand.examples)])


def _format_option_row(option: Option) -> tuple[str, str]:
    text = f"{option.help} (repeatable)" if option.is_repeatable else option.help
    return f"{option.flags.replace(' ', ', ')} {option.metavar}", text


def _format_section(title: str, rows: Iterable[tuple[str, str]]) -> str:
    table = dict(rows)
    width = max(map(len, table)) + 2
    return "\n".join(
        [
            format_bold(title + ":"),
            *(_wrap_text(text, "  " + term.ljust(width)) for term, text in table.items()),
        ]
    )


def _format_examples(lines: Iterable[str]) -> str:
    return "\n  ".join([format_bold("examples:"), *lines])


def _wrap_text(text: str, prefix: str = "") -> str:
    width = min(max(shutil.get_terminal_size().columns, 60), 110)
    return textwrap.fill(
        text, width, initial_indent=prefix, subsequent_indent=" " * len(prefix), break_on_hyphens=False
    )

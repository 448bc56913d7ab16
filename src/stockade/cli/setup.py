"""`stockade setup`: prepares the host, once."""

from __future__ import annotations

from typing import Any

from stockade.cli.argument_parser import WAIVE_OPTION, Option, Subcommand
from stockade.sandbox import backend_selection

DRY_RUN_OPTION = Option("--dry-run", "dry_run", "", "print each change without applying it")
SUBCOMMAND = Subcommand(
    summary="prepare this host, once (needed on Windows, and on Ubuntu 24.04 and later)",
    operands="",
    options=(DRY_RUN_OPTION, WAIVE_OPTION),
    examples=("stockade setup --dry-run", "stockade setup"),
    has_policy_options=False,
)


def print_progress(line: str) -> None:
    print(line, flush=True)


def main(parsed_options: dict[str, Any], _: list[str]) -> int:
    backend_selection.create_backend().setup(
        print_progress, dry_run="dry_run" in parsed_options, waive=parsed_options.get("waive", ())
    )
    return 0

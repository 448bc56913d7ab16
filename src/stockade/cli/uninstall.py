"""`stockade uninstall`: reverts the changes of `stockade setup`."""

from __future__ import annotations

from typing import Any

from stockade.cli.argument_parser import Subcommand
from stockade.cli.setup import DRY_RUN_OPTION, print_progress
from stockade.sandbox import backend_selection

SUBCOMMAND = Subcommand(
    summary="revert every change that setup and sandboxes have made to this host",
    operands="",
    options=(DRY_RUN_OPTION,),
    examples=("stockade uninstall --dry-run",),
    has_policy_options=False,
)


def main(parsed_options: dict[str, Any], _: list[str]) -> int:
    backend_selection.create_backend().uninstall(print_progress, dry_run="dry_run" in parsed_options)
    return 0

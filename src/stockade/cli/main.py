"""The entry point: runs a subcommand, and converts its exceptions to a message and an exit status."""

from __future__ import annotations

import gc
import io
import os
import sys

from stockade.cli.argument_parser import UsageError, parse_arguments
from stockade.cli.output import FAILURE_STATUS, print_error
from stockade.common.errors import StockadeError
from stockade.common.text import format_suggestion

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, NoReturn

SUBCOMMAND_NAMES = ("run", "explain", "doctor", "setup", "uninstall", "mcp")


def main() -> NoReturn:
    gc.set_threshold(50_000)  # Start-up creates no cyclic garbage, so a collection would only add latency.
    try:
        status = _run_subcommand(sys.argv[1:])
        if sys.stdout:
            sys.stdout.flush()
    except UsageError as error:
        subcommand_suffix = f" {sys.argv[1]}" if sys.argv[1:2] and sys.argv[1] in SUBCOMMAND_NAMES else ""
        status = print_error(f"{error}\nSee `stockade{subcommand_suffix} --help`.")
    except BrokenPipeError:
        status = 128 + 13  # SIGPIPE
    except (StockadeError, OSError) as error:
        status = print_error(str(error))
    except KeyboardInterrupt:
        status = 128 + 2  # SIGINT
    # Everything is closed and flushed, so the interpreter's shutdown would only add latency.
    os._exit(status)


def import_subcommand(name: str) -> Any:
    """Return the module of subcommand `name`. It has `SUBCOMMAND` and `main(parsed_options, operands)`."""
    return __import__(f"stockade.cli.{name}", fromlist=["main"])


def _run_subcommand(argv: list[str]) -> int:
    name = argv[0] if argv else "--help"
    if name in ("--version", "-V"):
        from stockade import __version__

        print("stockade", __version__)
        return 0
    if name in ("--help", "-h", "help"):
        from stockade.cli.help import format_program_help

        print(
            format_program_help({name: import_subcommand(name).SUBCOMMAND for name in SUBCOMMAND_NAMES}),
            file=None if argv else sys.stderr,
        )
        return 0 if argv else FAILURE_STATUS
    if name not in SUBCOMMAND_NAMES:
        raise UsageError(f"unknown subcommand {name!r}; {format_suggestion(name, SUBCOMMAND_NAMES)}")
    if name != "mcp" and isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A pipe's encoding may not cover every path.
    module = import_subcommand(name)
    parsed_options, operands = parse_arguments(module.SUBCOMMAND, argv[1:])
    if "help" in parsed_options:
        from stockade.cli.help import format_subcommand_help

        print(format_subcommand_help(name, module.SUBCOMMAND))
        return 0
    return int(module.main(parsed_options, operands))

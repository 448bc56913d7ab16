"""Tables of command-line options, and their parser.

`argparse` is not used because it would make a one-shot command about a third slower.
"""

from __future__ import annotations

from stockade.common.errors import StockadeError
from stockade.common.record import Record
from stockade.common.text import format_suggestion
from stockade.policy.model import Policy

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from typing import Any


class UsageError(StockadeError):
    """The command line is invalid."""


class Option(Record):
    flags: str  # Separated by spaces, with the long flag last.
    key: str  # The key in the parsed options. For most policy options, it is a field of `Policy`.
    metavar: str  # The name of the value in the help text, or "" if the option takes no value.
    help: str
    is_repeatable: bool = False


class Subcommand(Record):
    summary: str
    operands: str  # As shown in the usage line, or "" if the subcommand takes none.
    options: tuple[Option, ...]
    examples: tuple[str, ...]
    has_policy_options: bool = True
    notes: str = ""


HELP_OPTION = Option("-h --help", "help", "", "show this help")
JSON_OPTION = Option("--json", "json", "", "print JSON")
WAIVE_OPTION = Option(
    "--waive", "waive", "GAP", "accept a gap that `doctor` lists, or every gap of one guarantee", True
)
POLICY_OPTIONS = (
    Option("-C --workspace", "workspace", "DIR", "the directory that commands run and write in (default: .)"),
    Option("--mode", "mode", "MODE", "workspace-write (the default) or read-only"),
    Option("--write", "writable_roots", "PATH", "also allow writes to PATH, even if PATH is protected", True),
    Option("--protect", "protected", "PATH", "prevent PATH from being written, moved or created", True),
    Option("--git", "git", "ACCESS", "read (the default) or commit"),
    Option("--hide", "hidden", "PATH_OR_GLOB", "make the matching paths unreadable", True),
    Option("--unhide", "unhidden", "PATH", "make a hidden path readable", True),
    Option("--env", "env", "NAME[=VALUE]", "set a variable, or pass one whose name marks it as secret", True),
    Option("--network", "network", "", "allow all IP traffic; the host's Unix sockets stay blocked"),
    Option(
        "--allow-host", "allow_hosts", "HOST[:PORT]", "allow one host, *.domain or preset such as @pypi", True
    ),
    Option("--publish", "publish", "PORT", "expose a server in the sandbox on the host's loopback", True),
    Option("--allow-socket", "allow_sockets", "PATH", "allow one Unix socket of the host", True),
    Option("--allow-device", "allow_devices", "PATH", "allow one device", True),
    Option("--max-memory", "max_memory", "SIZE", "limit the sandbox's total memory, for example to 4G"),
    Option(
        "--max-processes", "max_processes", "N", "limit the sandbox's process count (on Linux, threads count)"
    ),
    WAIVE_OPTION,
    Option(
        "--config", "config", "FILE", "read this Stockade or Codex config file instead of the default one"
    ),
)


def parse_arguments(subcommand: Subcommand, argv: Sequence[str]) -> tuple[dict[str, Any], list[str]]:
    """Return the options in `argv`, by `Option.key`, and the operands.

    If `subcommand` takes a COMMAND, parsing stops at the first operand, so the command keeps its own options.
    """
    options = (HELP_OPTION, *subcommand.options, *(POLICY_OPTIONS if subcommand.has_policy_options else ()))
    options_by_flag = {flag: option for option in options for flag in option.flags.split()}
    parsed_options: dict[str, Any] = {}
    operands: list[str] = []
    remaining_args = iter(argv)
    for arg in remaining_args:
        if arg == "--":
            operands += remaining_args
        elif not arg.startswith("-") or arg == "-":
            operands += (arg, *remaining_args) if "COMMAND" in subcommand.operands else (arg,)
        else:
            flag, is_inline, value = arg.partition("=") if arg[1] == "-" else (arg[:2], arg[2:], arg[2:])
            if flag not in options_by_flag:
                raise UsageError(f"unknown option {flag!r}; {format_suggestion(flag, options_by_flag)}")
            option = options_by_flag[flag]
            if not option.metavar:
                if is_inline:
                    raise UsageError(f"{flag} takes no value")
                parsed_options[option.key] = True
                continue
            if not is_inline and (value := next(remaining_args, "--")).startswith("--"):
                raise UsageError(f"{flag} needs a value: {flag} {option.metavar}")
            parsed_options[option.key] = (
                [*parsed_options.get(option.key, ()), value] if option.is_repeatable else value
            )
    if operands and not subcommand.operands:
        raise UsageError(f"unexpected argument {operands[0]!r}")
    return parsed_options, operands


def build_policy(parsed_options: dict[str, Any]) -> Policy:
    """Load the policy from the config file, and extend it with the policy options in `parsed_options`."""
    fields = {
        option.key: parsed_options[option.key] for option in POLICY_OPTIONS if option.key in parsed_options
    }
    policy = Policy.load(fields.pop("config", None), workspace=fields.pop("workspace", "."))
    if "env" in fields:
        assignments = (setting.partition("=") for setting in fields["env"])
        fields["env"] = {name: value if separator else None for name, separator, value in assignments}
    if "publish" in fields:
        fields["publish"] = [_parse_integer(port) for port in fields["publish"]]
    if "max_processes" in fields:
        fields["max_processes"] = _parse_integer(fields["max_processes"])
    return policy.extend(**fields) if fields else policy


def _parse_integer(text: str) -> int | str:
    """Return `text` as an integer. Return invalid text unchanged, so that `Policy` reports the error."""
    return int(text) if text.isdecimal() and len(text) < 20 else text

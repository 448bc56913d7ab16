"""Program lookup, command-line quoting and environment blocks, for the client and the runner.

The functions make no system call, so their tests run on every platform.
"""

from __future__ import annotations

import ntpath

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Mapping, Sequence

_BINARY_EXTENSIONS = (".com", ".exe")
_BATCH_EXTENSIONS = (".bat", ".cmd")
_CMD_SAFE_PUNCTUATION = frozenset("#$*+-./:?@\\_")
# A percent sign followed by an empty substring of %cd%, which is always defined. The expansion prevents
# cmd.exe from reading the text up to a later percent sign as a variable name.
_ESCAPED_PERCENT = "%%cd:~,%"


def quote_argument(argument: str) -> str:
    """Quote `argument` for the command-line parser of the C runtime."""
    if argument and not any(character in argument for character in ' \t\n\v"'):
        return argument
    return _enclose_in_quotes(argument, '\\"')


def join_arguments(args: Sequence[str] | str) -> str:
    """Return the command line for `args`. A string is already quoted, and is returned unchanged."""
    return args if isinstance(args, str) else " ".join(map(quote_argument, args))


def _enclose_in_quotes(argument: str, escaped_quote: str) -> str:
    # Backslashes are literal, except that those before a quote must be doubled.
    parts = [part + "\\" * (len(part) - len(part.rstrip("\\"))) for part in argument.split('"')]
    return '"' + escaped_quote.join(parts) + '"'


def quote_batch_argument(argument: str) -> str:
    """Quote `argument` for a batch file. cmd.exe has no backslash escape, so each quote is doubled."""
    if "\r" in argument or "\n" in argument:
        raise ValueError("an argument of a .cmd or .bat file cannot contain a line break")
    is_safe = all(char in _CMD_SAFE_PUNCTUATION or (char.isascii() and char.isalnum()) for char in argument)
    if argument and is_safe and not argument.endswith("\\"):
        return argument
    return _enclose_in_quotes(argument, '""').replace("%", _ESCAPED_PERCENT)


def split_program(command_line: str) -> tuple[str, str]:
    """Return the program name of `command_line`, and the unchanged text that follows the name."""
    line = command_line.lstrip(" \t")
    if line.startswith('"'):
        program_name, _, argument_text = line[1:].partition('"')
        return program_name, argument_text
    end_index = next((index for index, character in enumerate(line) if character in " \t"), len(line))
    return line[:end_index], line[end_index:]


def get_variable(env: Mapping[str, str], name: str, default: str = "") -> str:
    """Look up the uppercase `name` in any case. As in `encode_environment_block`, the last match applies."""
    values = [value for key, value in env.items() if key.upper() == name]
    return values[-1] if values else default


def find_program(
    name: str, cwd: str, search_path: str, extensions: str, is_file: Callable[[str], bool]
) -> str | None:
    """Return the path of the program `name`, or None. `search_path` is PATH, and `extensions` is PATHEXT.

    A name without a directory is searched for only in `search_path`. Windows would first search the current
    directory, which is the untrusted workspace.
    """
    supported_suffixes = _BINARY_EXTENSIONS + _BATCH_EXTENSIONS
    suffixes = [suffix for suffix in extensions.lower().split(";") if suffix in supported_suffixes]
    suffixes = suffixes or list(supported_suffixes)
    if name.lower().endswith(supported_suffixes):
        suffixes.insert(0, "")
    if ntpath.basename(name) != name:
        directories = [cwd]
        suffixes.append("")  # A program that is specified by its path may have any extension.
    else:
        # The Microsoft Store's aliases cannot start under another account or a restricted token.
        directories = [
            entry.strip('"')
            for entry in search_path.split(";")
            if entry and not entry.strip('"').rstrip("\\").lower().endswith("\\microsoft\\windowsapps")
        ]
    for directory in directories:
        for suffix in suffixes:
            if is_file(candidate_path := ntpath.normpath(ntpath.join(cwd, directory, name + suffix))):
                return candidate_path
    return None


def is_batch_file(program_path: str) -> bool:
    # `CreateProcessW` strips trailing dots and spaces, then passes a batch file to cmd.exe without quoting.
    return program_path.rstrip(". ").lower().endswith(_BATCH_EXTENSIONS)


def get_program_name(args: Sequence[str] | str) -> str:
    return split_program(args)[0] if isinstance(args, str) else args[0]


def build_shell_command_line(args: Sequence[str] | str, shell_path: str) -> str:
    # With /s, cmd.exe removes only the outer quotes of the script. /d disables the AutoRun registry commands.
    return f'"{shell_path}" /d /s /c "{join_arguments(args)}"'


def build_program_invocation(args: Sequence[str] | str, program_path: str, cmd_path: str) -> tuple[str, str]:
    """Return the executable to start, which is `cmd_path` for a batch file, and its command line."""
    if is_batch_file(program_path):
        if isinstance(args, str):
            argument_text = split_program(args)[1]
        else:
            argument_text = "".join(" " + quote_batch_argument(argument) for argument in args[1:])
        escaped_path = program_path.replace("%", _ESCAPED_PERCENT)
        return cmd_path, f'"{cmd_path}" /e:ON /v:OFF /d /s /c ""{escaped_path}"{argument_text}"'
    return program_path, join_arguments(args)


def encode_environment_block(env: Mapping[str, str]) -> bytes:
    """Encode `env` in the sorted order that Windows expects.

    If several names differ only in case, the last one applies.
    """
    entries = {}
    for name, value in env.items():
        if not name or "=" in name[1:]:
            raise ValueError(f"illegal environment variable name {name!r}")
        if "\0" in name or "\0" in value:
            raise ValueError(f"embedded null character in the environment variable {name!r}")
        entries[name.upper()] = f"{name}={value}\0"
    text = "".join(entries[key] for key in sorted(entries)) or "\0"
    return (text + "\0").encode("utf-16-le", "surrogatepass")

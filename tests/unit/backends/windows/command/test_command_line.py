"""Command-line quoting, program lookup and environment blocks."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stockade.backends.windows.command import command_line

CMD_PATH = "C:\\Windows\\System32\\cmd.exe"
deterministic_settings = settings(max_examples=200, derandomize=True, deadline=None, database=None)
argument_lists = st.lists(st.text(' \t"\\%&|<>^!(),;=aé*', max_size=8), max_size=4)


def parse_command_line(line):
    """Split `line` as the C runtime does, according to Microsoft's "Parsing C command-line arguments"."""
    argv, argument, is_quoted, backslash_count, index = [], None, False, 0, 0
    while index <= len(line):
        character, index = line[index : index + 1], index + 1
        if character == "\\":
            argument, backslash_count = argument or "", backslash_count + 1
            continue
        if character == '"':
            argument = (argument or "") + "\\" * (backslash_count // 2) + '"' * (backslash_count % 2)
            if backslash_count % 2 == 0 and is_quoted and line[index : index + 1] == '"':
                argument, index = argument + '"', index + 1
            elif backslash_count % 2 == 0:
                is_quoted = not is_quoted
        elif not character or (character in " \t" and not is_quoted):
            argv += [] if argument is None else [argument + "\\" * backslash_count]
            argument = None
        else:
            argument = (argument or "") + "\\" * backslash_count + character
        backslash_count = 0
    return argv


@deterministic_settings
@given(argument_lists)
def test_program_arguments_round_trip_through_quoting(arguments):
    _, line = command_line.build_program_invocation(["app", *arguments], "C:\\app.exe", CMD_PATH)
    assert parse_command_line(line) == ["app", *arguments]


@deterministic_settings
@given(argument_lists)
def test_batch_arguments_contain_no_unquoted_operator_or_variable(arguments):
    program, line = command_line.build_program_invocation(["x", *arguments], "C:\\a b\\x.cmd", CMD_PATH)
    prefix = f'"{CMD_PATH}" /e:ON /v:OFF /d /s /c "'
    assert program == CMD_PATH and line.startswith(prefix) and line.endswith('"')
    script = line[len(prefix) : -1]
    assert "%" not in script.replace("%%cd:~,%", "")
    assert not set("".join(script.split('"')[::2])) & set("&|<>^(),;=%!")
    assert parse_command_line(script.replace("%%cd:~,%", "%")) == ["C:\\a b\\x.cmd", *arguments]


@pytest.mark.parametrize("batch_file", ["x.cmd", "x.BAT", "x.cmd. ."])
@pytest.mark.parametrize("argument", ["a\nb", "a\rb"])
def test_batch_argument_with_line_break_is_rejected(batch_file, argument):
    with pytest.raises(ValueError, match="line break"):
        command_line.build_program_invocation(["x", argument], batch_file, CMD_PATH)


EXISTING_FILES = {
    "C:\\work\\git.exe",
    "C:\\work\\tools\\build.cmd",
    "C:\\Git\\git.exe",
    "C:\\node\\npm",
    "C:\\node\\npm.cmd",
    "C:\\node\\npm.js",
    "C:\\me\\Microsoft\\WindowsApps\\python3.12.exe",
    "C:\\Py thon\\python3.12.exe",
}


@pytest.mark.parametrize(
    ("name", "expected_path"),
    [
        ("git", "C:\\Git\\git.exe"),
        ("git.exe", "C:\\Git\\git.exe"),
        (".\\git", "C:\\work\\git.exe"),
        ("tools/build", "C:\\work\\tools\\build.cmd"),
        ("npm", "C:\\node\\npm.cmd"),
        ("python3.12", "C:\\Py thon\\python3.12.exe"),
        ("build", None),
    ],
)
def test_find_program_uses_path_and_pathext(name, expected_path):
    search_path = ';C:\\me\\Microsoft\\WindowsApps\\;C:\\Git;C:\\node;"C:\\Py thon"'
    extensions, is_file = ".JS;.COM;.EXE;.CMD", EXISTING_FILES.__contains__
    assert command_line.find_program(name, "C:\\work", search_path, extensions, is_file) == expected_path


def test_environment_block_is_sorted_and_has_unique_names():
    block = command_line.encode_environment_block({"b": "1", "Path": "old", "A": "한", "PATH": "new"})
    assert block.decode("utf-16-le") == "A=한\0b=1\0PATH=new\0\0"
    assert command_line.encode_environment_block({}) == bytes(4)
    for invalid_env in ({"A=B": "x"}, {"A": "x\0B=y"}, {"": "x"}):
        with pytest.raises(ValueError):
            command_line.encode_environment_block(invalid_env)


def test_get_variable_with_names_differing_in_case_returns_last_value():
    assert command_line.get_variable({"PATH": "old", "Path": "new"}, "PATH") == "new"

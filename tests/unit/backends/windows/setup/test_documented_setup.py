"""The documented command lines of the elevated program, whose parser can be imported only on Windows."""

from support.marks import require_platform

require_platform("win32")

from support.doc_examples.pages import BLOCKS

from stockade.backends.windows.setup import elevated_main


def test_documented_command_lines_parse():
    module_option = " -m stockade.backends.windows.setup "
    command_lines = [line for block in BLOCKS for line in block.commands if module_option in line]
    assert command_lines
    for command_line in command_lines:
        elevated_main._create_parser().parse_args(command_line.partition(module_option)[2].split())

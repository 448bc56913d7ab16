"""Consoles, pseudoconsoles, and the cancellation of blocked I/O."""

from __future__ import annotations

import ctypes
import struct
import sys

assert sys.platform == "win32"

from ctypes.wintypes import BOOL, DWORD, HANDLE, LONG, LPVOID, SHORT, UINT

from stockade.backends.windows.win32.api import Library, check_result, check_status

CTRL_C_EVENT = 0
CTRL_BREAK_EVENT = 1
KEY_EVENT = 0x1
ENABLE_WINDOW_INPUT = 0x8
ENABLE_VIRTUAL_TERMINAL_INPUT = 0x200
ENABLE_PROCESSED_OUTPUT = 0x1
ENABLE_VIRTUAL_TERMINAL_PROCESSING = 0x4
PSEUDOCONSOLE_INHERIT_CURSOR = 0x1
CP_UTF8 = 65001
# INPUT_RECORD: EventType, and for a key event bKeyDown, wRepeatCount and UnicodeChar.
_INPUT_RECORD = struct.Struct("<H2xiH4x2s4x")


class COORD(ctypes.Structure):
    _fields_ = (("X", SHORT), ("Y", SHORT))


kernel32 = Library(
    "kernel32",
    CreatePseudoConsole=(LONG, COORD, HANDLE, HANDLE, DWORD, LPVOID),
    ResizePseudoConsole=(LONG, HANDLE, COORD),
    ClosePseudoConsole=(None, HANDLE),
    AttachConsole=(BOOL, DWORD),
    FreeConsole=(BOOL,),
    GenerateConsoleCtrlEvent=(BOOL, DWORD, DWORD),
    SetConsoleCtrlHandler=(BOOL, LPVOID, BOOL),
    GetConsoleMode=(BOOL, HANDLE, LPVOID),
    SetConsoleMode=(BOOL, HANDLE, DWORD),
    GetConsoleOutputCP=(UINT,),
    SetConsoleOutputCP=(BOOL, UINT),
    ReadConsoleInputW=(BOOL, HANDLE, LPVOID, DWORD, LPVOID),
    FlushConsoleInputBuffer=(BOOL, HANDLE),
    CancelIoEx=(BOOL, HANDLE, LPVOID),
)


def _create_coord(rows: int, columns: int) -> COORD:
    return COORD(*(min(max(length, 1), 0x7FFF) for length in (columns, rows)))


def create_pseudoconsole(rows: int, columns: int, input_pipe: int, output_pipe: int, flags: int) -> int:
    console = HANDLE()
    status = kernel32.CreatePseudoConsole(
        _create_coord(rows, columns), input_pipe, output_pipe, flags, ctypes.byref(console)
    )
    check_status(status, "create a pseudoconsole")
    return console.value or 0


def resize_pseudoconsole(console: int, rows: int, columns: int) -> None:
    kernel32.ResizePseudoConsole(console, _create_coord(rows, columns))


def get_console_mode(handle: int) -> int | None:
    """Return the mode of `handle`, or None if `handle` is not a console."""
    mode = DWORD()
    return mode.value if kernel32.GetConsoleMode(handle, ctypes.byref(mode)) else None


def read_key_input(handle: int) -> bytes:
    """Return the UTF-16 text of the pending key events. Block until there is an input record."""
    records, record_count = ctypes.create_string_buffer(_INPUT_RECORD.size * 256), DWORD()
    check_result(
        kernel32.ReadConsoleInputW(handle, records, 256, ctypes.byref(record_count)), "read the console input"
    )
    events = _INPUT_RECORD.iter_unpack(records.raw[: record_count.value * _INPUT_RECORD.size])
    return b"".join(
        character * repeat_count
        for event_type, is_key_down, repeat_count, character in events
        if event_type == KEY_EVENT and is_key_down and any(character)
    )


def send_control_event(pid: int, event: int) -> None:
    """Send Ctrl-C or Ctrl-Break to the console of the process `pid`. The event also terminates the caller."""
    kernel32.FreeConsole()
    check_result(kernel32.AttachConsole(pid), "attach to the console of the process", str(pid))
    check_result(kernel32.GenerateConsoleCtrlEvent(event, 0), "interrupt the process", str(pid))

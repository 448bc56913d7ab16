"""Starts the real elevated program and reads its messages. Wine starts it without a UAC prompt."""

import os
import shutil
import subprocess
import sys

import pytest
from support.marks import require_platform

require_platform("win32")

from stockade.backends.windows.setup import uac
from stockade.backends.windows.setup.module_launcher import build_module_argv
from stockade.backends.windows.win32 import shell
from stockade.common.errors import StockadeError


def test_elevated_program_reports_progress_and_ignores_untrusted_modules(tmp_path, monkeypatch):
    (tmp_path / "argparse.py").write_text("raise SystemExit(3)")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    output_lines = []
    uac.run_elevated(["install", "--dry-run", "--user", "S-1-5-21-7-7-7-1001"], output_lines.append)
    assert any("S-1-5-21-7-7-7-1001 read HKLM" in line for line in output_lines)


def test_failure_message_with_special_characters_is_relayed_unchanged():
    user_name = 'unknown "김" & %PATH%\\'
    with pytest.raises(StockadeError) as error_info:
        uac.run_elevated(["install", "--dry-run", "--user", user_name], print)
    assert user_name in str(error_info.value) and "Fix: " in str(error_info.value)


def test_nonzero_exit_without_message_raises_error(monkeypatch):
    monkeypatch.setattr(uac, "build_module_argv", lambda *_: [sys.executable, "-c", "raise SystemExit(7)"])
    with pytest.raises(StockadeError, match="status 0x7 and reported no error"):
        uac.run_elevated([], print)


def test_declined_uac_prompt_raises_error_with_fix(monkeypatch):
    def decline_prompt(_execute_info):
        shell.ctypes.set_last_error(1223)  # ERROR_CANCELLED
        return 0

    monkeypatch.setitem(vars(shell.shell32), "ShellExecuteExW", decline_prompt)
    with pytest.raises(StockadeError, match=r"(?s)1223.*accept the prompt"):
        uac.run_elevated(["install"], print)


def test_report_to_option_rejects_file_path(tmp_path):
    target_file = tmp_path / "file"
    target_file.write_text("original")
    argv = build_module_argv(
        uac.ELEVATED_MODULE, "remove", "--dry-run", "--report-to", rf"\..\..\{target_file}"
    )
    assert subprocess.run(argv, capture_output=True).returncode == 2
    assert target_file.read_text() == "original"


def test_output_outside_code_page_is_escaped():
    script = f"""
import runpy
from {uac.ELEVATED_MODULE} import elevated_main
elevated_main._run_action = lambda options, report_progress: report_progress("\\uae40")
runpy.run_module("{uac.ELEVATED_MODULE}", None, "__main__")
"""
    env = os.environ | {"PYTHONIOENCODING": "cp1252"}
    result = subprocess.run([sys.executable, "-c", script, "remove"], capture_output=True, env=env)
    assert (result.returncode, result.stdout.strip()) == (0, rb"\uae40")


@pytest.mark.parametrize("dll_location", ["cwd", "PATH"])
def test_elevated_program_loads_no_dll_from_untrusted_location(tmp_path, dll_location):
    shutil.copy(os.path.join(sys.base_prefix, "python3.dll"), tmp_path / "untrusted.dll")
    script = f"""
import ctypes
from {uac.ELEVATED_MODULE} import elevated_main
kernel32 = ctypes.WinDLL("kernel32")
kernel32.LoadLibraryW.restype = ctypes.c_void_p
def can_load_dll():
    module = kernel32.LoadLibraryW("untrusted.dll")
    return bool(module and kernel32.FreeLibrary(ctypes.c_void_p(module)))
print(can_load_dll())
elevated_main.run_in_process(["remove", "--dry-run"], lambda message: None)
print(can_load_dll())
"""
    options = {"cwd": tmp_path} if dll_location == "cwd" else {"env": os.environ | {"PATH": str(tmp_path)}}
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, **options)
    assert result.stdout.split() == ["True", "False"], result.stderr

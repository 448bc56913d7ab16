"""Runs a module of Stockade in a new, isolated Python process."""

from __future__ import annotations

import os
import subprocess
import sys

assert sys.platform == "win32"

from stockade.backends.windows.win32.files import get_system_directory
from stockade.policy.base.host_info import PACKAGE_DIRECTORY

_BOOTSTRAP_CODE = (
    "import sys, runpy; sys.path.append(sys.argv.pop(1)); runpy.run_module(sys.argv.pop(1), None, '__main__')"
)


def build_module_argv(module_name: str, *arguments: str) -> list[str]:
    """Return the argv that runs `module_name` with `arguments`.

    The process ignores Python's environment variables, the working directory and `.pth` files, and writes no
    bytecode. The paths are resolved, because an elevated process lacks the user's mapped and `subst` drives.
    """
    # Only the directory is resolved: the Microsoft Store's python.exe is an app execution alias.
    python_directory, python_name = os.path.split(getattr(sys, "_base_executable", sys.executable))
    python_path = os.path.join(os.path.realpath(python_directory), python_name)
    import_directory = os.path.realpath(os.path.dirname(PACKAGE_DIRECTORY))
    return [python_path, "-I", "-S", "-B", "-c", _BOOTSTRAP_CODE, import_directory, module_name, *arguments]


def start_background_module(module_name: str, *arguments: str, env: dict[str, str]) -> None:
    """Start a detached process. It holds no pipe or directory of the caller, so nothing waits for it."""
    process = subprocess.Popen(
        build_module_argv(module_name, *arguments),
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        cwd=get_system_directory(),
        env=env,
        creationflags=subprocess.DETACHED_PROCESS | subprocess.BELOW_NORMAL_PRIORITY_CLASS,
    )
    process.returncode = 0  # Prevents the ResourceWarning of `Popen.__del__` for a running process.

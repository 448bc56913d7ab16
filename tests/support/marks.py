"""The platforms and programs that a test requires."""

import os
import shutil
import sys

import pytest

IS_LINUX = sys.platform == "linux"
IS_WINDOWS = sys.platform == "win32"
IS_ROOT = not IS_WINDOWS and os.geteuid() == 0

requires_linux = pytest.mark.skipif(not IS_LINUX, reason="requires Linux")
requires_posix = pytest.mark.skipif(IS_WINDOWS, reason="requires Linux or macOS")
requires_windows = pytest.mark.skipif(not IS_WINDOWS, reason="requires Windows")
requires_root = pytest.mark.skipif(not (IS_LINUX and IS_ROOT), reason="the control requires root on Linux")
skip_on_macos = pytest.mark.skipif(sys.platform == "darwin", reason="a limit that docs/macos.md lists")

_INITIAL_SEARCH_PATH = os.get_exec_path()


def require_platform(*platforms):
    """Skip the calling module unless `sys.platform` is in `platforms`. Call it before other imports."""
    if sys.platform not in platforms:
        pytest.skip(f"requires {' or '.join(platforms)}", allow_module_level=True)


def is_inaccessible(directory):
    try:
        os.stat(os.path.join(directory, "."))
    except OSError as error:
        return isinstance(error, PermissionError)
    return False


def find_tool(name):
    """Return the path of the program `name`, or skip the test.

    In CI a missing program fails the test, unless PATH has a directory that this user cannot search.
    """
    if path := shutil.which(
        name, path=os.pathsep.join([os.path.dirname(sys.executable), *_INITIAL_SEARCH_PATH])
    ):
        return path
    if os.environ.get("CI") and not any(map(is_inaccessible, _INITIAL_SEARCH_PATH)):
        pytest.fail(f"{name} is not installed")
    pytest.skip(f"{name} is not installed")

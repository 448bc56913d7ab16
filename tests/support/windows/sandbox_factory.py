"""Helpers for the Windows tests. Under Wine, a sandbox opens only with every guarantee waived."""

import ctypes
import sys

assert sys.platform == "win32"

import _winapi

import pytest

from stockade import Policy, Sandbox
from stockade.policy.model import GUARANTEES

IS_WINE = hasattr(ctypes.WinDLL("ntdll"), "wine_get_version")
requires_wine = pytest.mark.skipif(not IS_WINE, reason="requires Wine, which enforces no restriction")
WAIVE_ALL_FLAGS = [f"--waive={name}" for name in GUARANTEES]
PYTHON_PATH = sys._base_executable


def build_python_argv(script, *arguments):
    return [PYTHON_PATH, "-S", "-c", script, *map(str, arguments)]


def open_waived_sandbox(workspace, **policy_fields):
    return Sandbox(Policy(workspace, waive=GUARANTEES, **policy_fields))


def get_instance(sandbox):
    """Return the `WindowsSandboxInstance` that `sandbox` currently uses."""
    return sandbox._lifecycle._resources.instance


class ProcessWatcher:
    """Holds a handle to a process, so that its PID cannot be reused."""

    def __init__(self, pid):
        self._handle = _winapi.OpenProcess(_winapi.SYNCHRONIZE, False, int(pid))

    def wait_for_exit(self, timeout_seconds=10):
        """Return whether the process exits within `timeout_seconds`."""
        return _winapi.WaitForSingleObject(self._handle, int(timeout_seconds * 1000)) == 0

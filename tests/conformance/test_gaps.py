"""A host reports exactly the gaps that it has, and nothing runs until each is waived.

The other modules turn a failure into an xfail if its gap is reported, so this one detects a false report.
"""

import ctypes
import os
import re
import subprocess
import sys

import pytest
from support import no_namespaces
from support.environment import STOCKADE_ARGV
from support.marks import IS_ROOT, requires_linux
from support.probes import APPEND_TO_FILE_SCRIPT, build_probe_argv, list_directory

pytestmark = requires_linux

GAPS_WITHOUT_NAMESPACES = {
    *("writes.metadata", "writes.shm", "protected.names", "secrets.names"),
    *("processes.terminals", "processes.runner"),
}


def get_landlock_abi():
    # landlock_create_ruleset(NULL, 0, LANDLOCK_CREATE_RULESET_VERSION)
    kernel_abi = max(0, ctypes.CDLL(None).syscall(444, None, 0, 1))
    return min(kernel_abi, int(os.environ.get("STOCKADE_LANDLOCK_ABI") or kernel_abi))


def can_create_namespaces():
    code = "import ctypes; sys.exit(ctypes.CDLL(None).unshare(0x10020000))"  # CLONE_NEWUSER | CLONE_NEWNS
    return subprocess.run(build_probe_argv(code)).returncode == 0


def get_expected_gaps_without_namespaces():
    abi = get_landlock_abi()
    is_expected_by_gap = {
        "writes.files": abi < 1,
        "secrets.files": abi < 1,
        "writes.truncate": 0 < abi < 3,
        "processes.signals": abi < 6,
    }
    return GAPS_WITHOUT_NAMESPACES | {gap for gap, is_expected in is_expected_by_gap.items() if is_expected}


def test_reported_gaps_match_kernel_features(environment):
    builder = os.environ.get("STOCKADE_LINUX_BUILDER")
    if builder == "no namespaces" or not can_create_namespaces():
        expected_gaps = get_expected_gaps_without_namespaces()
    else:
        expected_gaps = {"writes.fifo"} if get_landlock_abi() < 2 else set()
        expected_gaps |= {"writes.devices"} if builder == "bubblewrap" and IS_ROOT else set()
    assert set(environment.gaps) == expected_gaps
    assert environment.open_sandbox().waived == environment.gaps


def test_error_without_namespaces_names_container_option_and_exact_waivers(environment):
    environment.monkeypatch.delenv("STOCKADE_LINUX_BUILDER", raising=False)

    def run_without_namespaces(*flags):
        argv = [
            sys.executable,
            "-IS",
            no_namespaces.__file__,
            *STOCKADE_ARGV,
            "run",
            *flags,
            *build_probe_argv(APPEND_TO_FILE_SCRIPT, "ran"),
        ]
        return subprocess.run(argv, cwd=environment.workspace, capture_output=True, text=True)

    unwaived_result = run_without_namespaces()
    assert unwaived_result.returncode == 125
    assert "--security-opt seccomp=unconfined" in unwaived_result.stderr
    gaps = re.findall(r"--waive (\S+)", unwaived_result.stderr)
    assert set(gaps) == get_expected_gaps_without_namespaces()

    partly_waived_result = run_without_namespaces(*(f"--waive={gap}" for gap in gaps[1:]))
    assert partly_waived_result.returncode == 125
    assert re.findall(r"--waive (\S+)", partly_waived_result.stderr) == gaps[:1]
    assert list_directory(environment.workspace) == []

    assert run_without_namespaces(*(f"--waive={gap}" for gap in gaps)).returncode == 0
    assert list_directory(environment.workspace) == ["ran"]


@pytest.mark.parametrize("waiver", ["writes.fifo", "writes"])
def test_waiver_disables_no_enforcement(environment, waiver):
    environment.require_namespaces("a sandbox without Landlock")
    argv = environment.build_cli_argv(
        "--waive",
        waiver,
        "--",
        *build_probe_argv(f"open('ran', 'w'); {APPEND_TO_FILE_SCRIPT}", environment.outside / "new"),
    )
    subprocess.run(argv, cwd=environment.workspace, env=os.environ | {"STOCKADE_LANDLOCK_ABI": "0"})
    assert (list_directory(environment.workspace), list_directory(environment.outside)) == (["ran"], [])

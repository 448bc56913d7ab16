"""The debug log of the Linux backend. The log starts once per process, so each test uses a subprocess."""

from support.marks import require_platform

require_platform("linux")

import subprocess
import sys

import pytest
from support.probes import TIMEOUT_SECONDS, write_file

CLIENT_SCRIPT = """
import os, stockade
workspace = os.getcwd()
policy = stockade.Policy(workspace, hidden=["secret"], waive=["writes", "protected", "secrets", "processes"])
with stockade.Sandbox(policy, trace=True) as sandbox:
    sandbox.run(["true"], check=True)
    open("secret", "w").close()
    sandbox.run(["true"], check=True)
    os.rename(workspace, workspace + ".moved")
    os.mkdir(workspace)
    sandbox.run(["true"], check=True)
"""


def capture_debug_log(environment, builder_name):
    """Return the log of a client that creates a hidden file and then replaces its workspace."""
    environment.monkeypatch.setenv("STOCKADE_DEBUG", "1")
    environment.monkeypatch.setenv("STOCKADE_LINUX_BUILDER", builder_name)
    argv = [sys.executable, "-I", "-c", CLIENT_SCRIPT]
    result = subprocess.run(
        argv, cwd=environment.workspace, capture_output=True, text=True, timeout=TIMEOUT_SECONDS
    )
    assert result.returncode == 0, result.stderr
    return result.stderr


@pytest.mark.parametrize("builder_name", ["namespaces", "bubblewrap", "no namespaces"])
def test_log_for_each_builder_has_startup_repair_and_rebuild_entries(environment, builder_name):
    log = capture_debug_log(environment, builder_name)
    for expected_text in (
        "kernel features: KernelFeatures(",
        f"selected builder {builder_name!r}",
        "monitor main: started",
        "runner main: started",
        "runner restrict_self: seccomp filter:",
        f"repairing because of a change to {environment.workspace}/secret",
        "rebuild required: ",
    ):
        assert expected_text in log
    assert ("STOCKADE_LINUX_BUILDER is set" in log) == (builder_name != "namespaces")


def test_log_lists_mount_operations_without_file_content_or_environment(environment):
    environment.create_repository()
    exclude_path = write_file(environment.workspace / ".git/info/exclude", "dummy-file-content")
    environment.monkeypatch.setenv("DUMMY_VARIABLE", "dummy-variable-value")
    log = capture_debug_log(environment, "namespaces")
    assert f"mount plan: substitute file at {exclude_path}\n" in log
    assert f"repair: inaccessible file at {environment.workspace}/secret\n" in log
    assert f"granted paths were added, removed or replaced: ['{environment.workspace}']" in log
    assert "dummy-file-content" not in log
    assert "dummy-variable-value" not in log

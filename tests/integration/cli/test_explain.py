import json
import os
import subprocess

from support.environment import STOCKADE_ARGV
from support.marks import requires_posix
from support.probes import list_directory, write_file


def run_explain(environment, *args, expected_status=0):
    result = subprocess.run(
        [*STOCKADE_ARGV, "explain", *args], cwd=environment.workspace, capture_output=True, text=True
    )
    assert result.returncode == expected_status, result.stderr
    return result.stdout + result.stderr


def test_overview_is_short_and_creates_no_files(environment):
    write_file(environment.home / ".ssh/id")
    output = run_explain(environment, "--allow-host", "@pypi", "--write", "../outside")
    assert all(
        fragment in output
        for fragment in (str(environment.workspace), str(environment.outside), ".ssh", ".git", "@pypi")
    )
    assert ".aws" not in output and len(output.splitlines()) < 25 and "\x1b" not in output
    assert list_directory(environment.workspace) == []


def test_variables_are_listed_without_values(environment):
    environment.monkeypatch.setenv("MY_TOKEN", "hunter2")
    for format_flags in ((), ("--json",)):
        output = run_explain(environment, "--env", "EXPLICIT=hunter2", *format_flags)
        assert "MY_TOKEN" in output and "EXPLICIT" in output and "hunter2" not in output
    assert json.loads(output)["environment"] == {"removed": ["MY_TOKEN"], "set": ["EXPLICIT"]}


@requires_posix
def test_paths_are_listed_with_access_and_rule(environment):
    environment.create_repository(environment.workspace / "nested")
    (environment.workspace / "link").symlink_to(environment.home / ".ssh")
    expected = {
        "new": ("write", "workspace", False),
        ".git/config": ("read", "protected", False),
        "nested": ("write", "workspace", True),
        "link/id": ("hidden", "secret", False),
        "~/.ssh": ("hidden", "secret", False),
        "../outside": ("read", "default", False),
        "/dev/mem": ("hidden", "device", False),
        "/dev/stdout": ("private", "device", False),
    }
    entries = json.loads(run_explain(environment, "--json", *expected))["paths"]
    assert {
        entry["path"]: (entry["rule"]["access"], entry["rule"]["kind"], entry["pinned"]) for entry in entries
    } == expected
    assert f"link/id: hidden\n  resolves to {environment.home}/.ssh/id\n  rule: a credential" in run_explain(
        environment, "link/id"
    )


@requires_posix
def test_control_characters_in_path_are_escaped(environment):
    assert run_explain(environment, "a\x1b[2Jb").startswith("a\\x1b[2Jb: writable")


@requires_posix
def test_closed_stdout_causes_no_traceback(environment):
    result = subprocess.run(
        [*STOCKADE_ARGV, "explain"],
        cwd=environment.workspace,
        stderr=subprocess.PIPE,
        preexec_fn=lambda: os.close(1),
    )
    assert (result.returncode, result.stderr) == (0, b"")


def test_invalid_path_is_rejected_with_reason(environment):
    assert "cannot be empty" in run_explain(environment, "", expected_status=125)
    assert "directories deep" in run_explain(environment, "a/" * 3000, expected_status=125)

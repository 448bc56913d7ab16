"""Opening and closing a sandbox, and the CLI, on Windows."""

import os
import re
import subprocess
import sys

from support.marks import require_platform

require_platform("win32")

import pytest
from support.probes import wait_until
from support.windows.sandbox_factory import (
    WAIVE_ALL_FLAGS,
    ProcessWatcher,
    build_python_argv,
    get_instance,
    open_waived_sandbox,
    requires_wine,
)

from stockade import CannotEnforce, Policy, Sandbox, SetupRequired
from stockade.backends.windows.filesystem import apply_plan, sandbox_state
from stockade.backends.windows.runner_client import job_objects
from stockade.backends.windows.win32 import files
from stockade.policy.base.host_info import HostInfo
from stockade.policy.rules import PathRules

CLI_ARGV = [sys.executable, "-m", "stockade"]
PLACEHOLDER_NAMES = {".agents", ".codex", ".git", ".stockade"}


def run_cli(cwd, *arguments, **options):
    return subprocess.run([*CLI_ARGV, *arguments], cwd=cwd, capture_output=True, text=True, **options)


def create_git_directory(workspace):
    (workspace / ".git").mkdir()
    (workspace / ".git/HEAD").write_text("ref: refs/heads/main\n")


@requires_wine
def test_wine_without_waivers_runs_nothing_and_fails_doctor(tmp_path):
    with pytest.raises(SetupRequired, match="stockade setup"):
        Sandbox(Policy(tmp_path)).run("echo>ran", shell=True)
    assert run_cli(tmp_path, "run", "--", "cmd", "/c", "echo>ran").returncode == 125
    assert run_cli(tmp_path, "doctor").returncode != 0
    assert os.listdir(tmp_path) == []


@requires_wine
def test_self_tests_under_wine_report_missing_enforcement(tmp_path):
    unelevated_gap_names = ["network.advisory", "secrets.account", "writes.delete", "processes.account"]
    with pytest.raises(CannotEnforce) as exception_info:
        Sandbox(Policy(tmp_path, waive=unelevated_gap_names)).run("echo>ran", shell=True)
    gap_names = {gap.name for gap in exception_info.value.gaps}
    assert {"writes.acl", "writes.token", "writes.canary", "protected.canary", "processes.job"} <= gap_names
    assert os.listdir(tmp_path) == []


def test_cli_forwards_streams_and_exit_status(tmp_path):
    run_arguments = ["run", *WAIVE_ALL_FLAGS]
    argv = build_python_argv("print(input()[::-1]); raise SystemExit(9)")
    result = run_cli(tmp_path, *run_arguments, "--", *argv, input="cba")
    assert (result.returncode, result.stdout) == (9, "abc\n")
    assert run_cli(tmp_path, *run_arguments, "--", "no-such-program").returncode == 127
    argv = build_python_argv("while 1: pass")
    assert run_cli(tmp_path, *run_arguments, "--timeout=0.2", "--", *argv).returncode == 124


def test_killed_client_leaves_no_process_or_file(tmp_path):
    command_script = "import os, time; print(os.getpid(), os.environ['TEMP'], flush=True); time.sleep(600)"
    client_script = (
        "import os, runpy; print(os.getpid(), flush=True); runpy.run_module('stockade', run_name='__main__')"
    )
    argv = [
        sys.executable,
        "-c",
        client_script,
        "run",
        *WAIVE_ALL_FLAGS,
        "--",
        *build_python_argv(command_script),
    ]
    with subprocess.Popen(
        argv, cwd=tmp_path, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, text=True
    ) as client:
        client_pid = int(client.stdout.readline())  # In a venv, `client.pid` is that of the launcher.
        command_pid, temp_directory = client.stdout.readline().strip().split(" ", 1)
        watcher = ProcessWatcher(command_pid)
        assert set(os.listdir(tmp_path)) == PLACEHOLDER_NAMES and os.path.isdir(temp_directory)
        os.kill(client_pid, 9)
    assert watcher.wait_for_exit()
    private_directory = os.path.dirname(temp_directory)
    assert wait_until(lambda: not os.listdir(tmp_path) and not os.path.exists(private_directory))


def test_placeholders_are_removed_by_last_sandbox_and_user_files_remain(tmp_path):
    (tmp_path / ".agents").mkdir()
    with open_waived_sandbox(tmp_path, protected=["deep/er/name"]) as outer_sandbox:
        outer_sandbox.run("exit", shell=True)
        with open_waived_sandbox(tmp_path) as inner_sandbox:
            inner_sandbox.run("exit", shell=True)
        assert set(os.listdir(tmp_path)) == {*PLACEHOLDER_NAMES, "deep"}
        (tmp_path / ".codex/config.toml").touch()
        assert outer_sandbox.run("exit", shell=True).returncode == 0
    assert sorted(os.listdir(tmp_path)) == [".agents", ".codex"]


def test_newly_protected_path_receives_placeholder_without_rebuild(tmp_path):
    create_git_directory(tmp_path)
    with open_waived_sandbox(tmp_path) as sandbox:
        temp_directory = sandbox.run("echo %TEMP%", shell=True, capture_output=True).stdout
        (tmp_path / ".git/config").write_text("[core]\nhooksPath = hooks\n")
        assert sandbox.run("echo %TEMP%", shell=True, capture_output=True).stdout == temp_directory
        assert (tmp_path / "hooks").is_dir()
    assert os.listdir(tmp_path) == [".git"]


@requires_wine
def test_interrupted_repair_is_repeated_before_next_command(tmp_path, monkeypatch):
    def interrupt_first_call(rules, *_):
        applied_rules.append(rules)
        if len(applied_rules) == 1:
            raise KeyboardInterrupt
        return []

    applied_rules = []
    create_git_directory(tmp_path)
    with open_waived_sandbox(tmp_path) as sandbox:
        monkeypatch.setattr(get_instance(sandbox)._file_state, "has_acls", True)
        monkeypatch.setattr(apply_plan, "apply_acl_plan", interrupt_first_call)
        (tmp_path / ".git/config").write_text("[core]\nhooksPath = hooks\n")
        with pytest.raises(KeyboardInterrupt):
            sandbox.run("exit", shell=True)
        for _ in range(2):
            sandbox.run("exit", shell=True)
    hooks_path = str(tmp_path / "hooks")
    assert [rules.match_rule(hooks_path).is_writable for rules in applied_rules] == [False, False]


@requires_wine
def test_timeout_with_unread_output_kills_command(tmp_path):
    script = "import os, time; print(os.getpid(), flush=True); print('x' * 1_000_000); time.sleep(600)"
    flags = [*WAIVE_ALL_FLAGS, "--timeout=1.5", "--report=report.json"]
    argv = [*CLI_ARGV, "run", *flags, "--", *build_python_argv(script)]
    with subprocess.Popen(argv, cwd=tmp_path, stdout=subprocess.PIPE) as client:
        has_exited = ProcessWatcher(client.stdout.readline()).wait_for_exit()
        client.stdout.read()
    assert has_exited and client.returncode == 124


@requires_wine
def test_background_process_in_unnested_job_is_killed_on_close(tmp_path, monkeypatch):
    monkeypatch.setattr(job_objects, "JOB_CONFIGURATIONS", [(job_objects.UI_LIMITS_ON_UNNESTED_JOB, False)])
    script = "import subprocess, sys; print(subprocess.Popen(sys.argv[1:]).pid)"
    argv = build_python_argv(script, *build_python_argv("import time; time.sleep(600)"))
    with open_waived_sandbox(tmp_path) as sandbox:
        watcher = ProcessWatcher(sandbox.run(argv, capture_output=True).stdout)
        sandbox.run("exit", shell=True)
        assert not watcher.wait_for_exit(0)
    assert watcher.wait_for_exit()


def test_unsupported_option_is_rejected_by_name(tmp_path):
    with pytest.raises(CannotEnforce, match="--trace is not available on Windows"):
        Sandbox(Policy(tmp_path), trace=True)


def test_network_share_and_volume_without_acls_are_rejected_by_name(tmp_path, monkeypatch):
    def check_workspace_volume(workspace):
        sandbox_state.check_volumes(PathRules(Policy(workspace), HostInfo.detect(), ()))

    check_workspace_volume(tmp_path)
    with pytest.raises(CannotEnforce, match=r"share\\app is on a network share"):
        check_workspace_volume("\\\\server.invalid\\share\\app")
    monkeypatch.setattr(files, "get_file_system_info", lambda _: ("exFAT", False))
    with pytest.raises(CannotEnforce, match="exFAT"):
        check_workspace_volume(tmp_path)


def test_debug_log_records_client_and_runner_without_arguments_or_environment(tmp_path):
    script = """if 1:
        import os, signal, sys
        from stockade import Policy, Sandbox
        from stockade.policy.model import GUARANTEES
        from support.probes import wait_until
        from support.windows.sandbox_factory import get_instance

        with Sandbox(Policy(sys.argv[1], waive=GUARANTEES)) as sandbox:
            connection = get_instance(sandbox)._runner.connection
            os.kill(connection.pid, signal.SIGTERM)
            assert wait_until(lambda: not connection.is_alive())
            sandbox.run("echo dummy-argument %DUMMY_VARIABLE%", shell=True, check=True)
    """
    workspace, log_path = tmp_path / "workspace", tmp_path / "debug.log"
    workspace.mkdir()
    env = os.environ | {
        "STOCKADE_DEBUG": str(log_path),
        "DUMMY_VARIABLE": "dummy-value",
        "PYTHONPATH": os.pathsep.join(sys.path),
    }

    stdout = subprocess.check_output([sys.executable, "-c", script, workspace], env=env, text=True)

    log_text = log_path.read_text(encoding="utf-8")
    assert stdout == "dummy-argument dummy-value\n"
    assert re.search(r" client backend: selected (un)?elevated mode", log_text)
    assert "self-test probe verify_token" in log_text and "the self-tests found the gaps" in log_text
    assert log_text.count("rebuild required: the runner has exited") == 1
    assert log_text.count(" runner main: started with PID") == 2
    assert log_text.count(" runner main: created the restricted token") == 2
    assert "dummy-" not in log_text

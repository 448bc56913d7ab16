"""The CLI and the library forward signals to a command, and report its exit status."""

from support.marks import require_platform

require_platform("linux", "darwin")

import os
import signal
import subprocess

import pytest
from support.marks import requires_linux
from support.probes import TIMEOUT_SECONDS, list_directory


def start_cli_script(environment, script, *wrapper_argv):
    """Start `script` under `stockade run`, and wait until it prints "ready"."""
    argv = [*wrapper_argv, *environment.build_cli_argv("--", "sh", "-c", script)]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    process = environment.start_host_process(argv, text=True, start_new_session=True, **pipes)
    assert process.stdout.readline() == "ready\n"
    return process


def wait_for_result(process):
    """Return the stdout, stderr and exit status of `process`."""
    return (*process.communicate(timeout=TIMEOUT_SECONDS), process.returncode)


@pytest.mark.parametrize("exit_status", [0, 1, 42, 255])
def test_cli_exit_status_matches_command(environment, exit_status):
    result = environment.run_cli("sh", "-c", f"echo out; echo err >&2; exit {exit_status}")
    assert (result.stdout, result.stderr, result.returncode) == ("out\n", "err\n", exit_status)


@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGKILL, signal.SIGSEGV, signal.SIGINT])
def test_command_killed_by_signal_reports_that_signal(environment, signal_number):
    argv = ["sh", "-c", f"kill -{signal_number} $$"]
    assert environment.run_cli(*argv).returncode == 128 + signal_number
    assert environment.open_sandbox().run(argv).returncode == -signal_number


@pytest.mark.parametrize("send_signal", [os.kill, os.killpg])
@pytest.mark.parametrize("signal_name", ["INT", "TERM", "HUP", "QUIT", "USR1"])
def test_signal_to_cli_runs_trap_once(environment, signal_name, send_signal):
    process = start_cli_script(
        environment, f"trap 'echo trapped; n=1' {signal_name}; echo ready; until [ $n ]; do :; done; exit 7"
    )
    send_signal(process.pid, signal.Signals[f"SIG{signal_name}"])
    assert wait_for_result(process) == ("trapped\n", "", 7)


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_signal_without_trap_kills_command_silently(environment, signal_number):
    process = start_cli_script(environment, "echo ready; exec sleep 60")
    process.send_signal(signal_number)
    assert process.wait(TIMEOUT_SECONDS) == 128 + signal_number
    assert process.stderr.read() == ""
    assert list_directory(environment.workspace) == []


def test_sighup_under_nohup_is_ignored(environment):
    process = start_cli_script(environment, "echo ready; read line; echo survived", "nohup")
    process.send_signal(signal.SIGHUP)
    assert wait_for_result(process) == ("survived\n", "", 0)


@requires_linux
def test_command_starts_with_no_ignored_or_blocked_signal(environment):
    argv = ["grep", "-E", "Sig(Ign|Blk)", "/proc/self/status"]
    for status_lines in (
        environment.run_cli(*argv).stdout,
        environment.open_sandbox().run(argv, capture_output=True).stdout,
    ):
        # Only signals 1 to 31 are compared: libc reserves 32 and 33, and configures them in each process.
        assert [int(mask, 16) & 0x7FFFFFFF for mask in status_lines.split()[1::2]] == [0, 0]


def test_cli_timeout_kills_command_and_exits_124(environment):
    result = environment.run_cli(
        "--timeout", "0.3", "sh", "-c", "trap '' TERM; echo started; sleep 60 & sleep 60"
    )
    assert (result.returncode, result.stdout) == (124, "started\n")
    assert "timed out" in result.stderr


def test_command_can_list_and_signal_its_children(sandboxed_shell):
    assert sandboxed_shell("sleep 60 & ps -o pid= -p $! | wc -l; kill $!; wait $! || echo $?").split() == [
        "1",
        "143",
    ]


def test_process_terminate_runs_trap(environment):
    script = "trap 'echo trapped; exit 7' TERM; echo ready; while :; do :; done"
    process = environment.open_sandbox().spawn(script, shell=True, stdout=subprocess.PIPE, text=True)
    assert process.stdout.readline() == "ready\n"
    process.terminate()
    assert wait_for_result(process) == ("trapped\n", None, 7)

"""Recovery from killed or stopped processes, invalid runner replies and file system failures."""

from support.marks import require_platform

require_platform("linux")

import os
import random
import select
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path
from subprocess import PIPE

import pytest
from support.probes import wait_until
from support.processes import list_descendants

from stockade import Policy, PolicyError, Sandbox, StockadeError
from stockade.backends import runner_protocol
from stockade.backends.posix import runner_client

pytestmark = pytest.mark.timeout(1800)

# Keeps trying to create protected paths, from the command and from a process in another session.
WRITE_LOOP_SCRIPT = """
    echo >> ran
    setsid sh -c 'while :; do mkdir -p .codex/in .git/in; done' &
    while :; do mkdir -p .agents/in; done
"""
LIBRARY_CLIENT_SCRIPT = "import sys, stockade; stockade.Sandbox().run(sys.argv[1], shell=True, timeout=1)"
CLIENT_ARGUMENTS = [
    ["-m", "stockade", "run", "--timeout=1", "sh", "-c", WRITE_LOOP_SCRIPT],
    ["-c", LIBRARY_CLIENT_SCRIPT, WRITE_LOOP_SCRIPT],
]


def find_pids_with_variable(variable_name):
    pids = set()
    for pid in filter(str.isdigit, os.listdir("/proc")):
        try:
            if variable_name.encode() in Path(f"/proc/{pid}/environ").read_bytes():
                pids.add(int(pid))
        except OSError:
            continue
    return pids


def list_new_descendants(existing_pids):
    """Return the descendants that are not in `existing_pids`: the monitor, the runner, then the commands."""
    return [pid for pid in list_descendants(os.getpid()) if pid not in existing_pids]


def test_sigkill_of_any_process_at_random_time_leaves_no_process_or_file(
    workspace, private_storage_root, select_size
):
    rng = random.Random(7)
    marker_variable = f"STRESS_{os.urandom(8).hex()}"
    for iteration in range(select_size(18, 1000)):
        argv = [sys.executable, *rng.choice(CLIENT_ARGUMENTS)]
        null_streams = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
        client = subprocess.Popen(
            argv, cwd=workspace, env={**os.environ, marker_variable: "1"}, **null_streams
        )
        target_index = iteration % 3  # 0 is the client, 1 the monitor and 2 the runner.
        assert wait_until(lambda: len(list_descendants(client.pid)) >= max(target_index, 1))  # noqa: B023
        time.sleep(rng.choice([0, 0.01, 0.1]) * rng.random())
        pids = [client.pid, *list_descendants(client.pid)[:2]]
        pidfds = [os.pidfd_open(pid) for pid in pids]
        signal.pidfd_send_signal(pidfds[target_index], signal.SIGKILL)
        assert client.wait(30) != 0
        for pidfd in pidfds:
            assert select.select([pidfd], [], [], 30)[0]
            os.close(pidfd)
        assert not find_pids_with_variable(marker_variable)
        assert set(os.listdir(workspace)) <= {"ran"}, f"iteration {iteration}"
    assert (workspace / "ran").exists()
    Sandbox(Policy(workspace)).close()
    assert os.listdir(private_storage_root) == []


@pytest.mark.parametrize("target_index", [0, 1], ids=["monitor", "runner"])
def test_killed_helper_raises_error_and_next_command_succeeds(workspace, target_index):
    existing_pids = set(list_descendants(os.getpid()))
    with Sandbox(Policy(workspace)) as sandbox:
        process = sandbox.spawn(["sleep", "100"])
        os.kill(list_new_descendants(existing_pids)[target_index], signal.SIGKILL)
        with pytest.raises(StockadeError, match="runner exited"):
            process.wait(30)
        assert (
            sandbox.run("echo recovered; touch .git/x", shell=True, capture_output=True).stdout
            == b"recovered\n"
        )
    assert os.listdir(workspace) == []


def test_stopped_runner_is_replaced(workspace, monkeypatch):
    existing_pids = set(list_descendants(os.getpid()))
    with Sandbox(Policy(workspace)) as sandbox:
        os.kill(list_new_descendants(existing_pids)[1], signal.SIGSTOP)
        with monkeypatch.context() as patch, pytest.raises(StockadeError, match="stopped responding"):
            patch.setattr(runner_client, "RUNNER_REPLY_TIMEOUT_SECONDS", 0.2)
            sandbox.run(["true"])
        assert sandbox.run(["true"]).returncode == 0


@pytest.mark.parametrize(
    "reply",
    [
        b"\x80\x04pickle",
        runner_protocol.REPLY.pack(9, 1, 0),
        runner_protocol.REPLY.pack(runner_protocol.EXITED, 99, 0),
        runner_protocol.REPLY.pack(runner_protocol.STARTED, 1, 5),
    ],
    ids=["wrong-size", "unknown-type", "wrong-command-id", "repeated-start"],
)
def test_invalid_runner_reply_kills_commands_and_sandbox_stays_usable(workspace, reply):
    with Sandbox(Policy(workspace)) as sandbox:
        process = sandbox.spawn(["sleep", "100"])
        # The status pipe carries the runner's replies.
        Path(f"/proc/self/fd/{process._child._status_fd}").write_bytes(reply)
        with pytest.raises(StockadeError, match="runner"):
            process.wait(30)
        command_lines = sandbox.run("cat /proc/[0-9]*/cmdline", shell=True, stdout=PIPE).stdout
        assert b"cmdline" in command_lines  # The shell's own command line.
        assert b"sleep\x00100" not in command_lines


def test_deleted_workspace_raises_error_until_recreated(workspace):
    with Sandbox(Policy(workspace)) as sandbox:
        for index in range(2000):
            (workspace / str(index)).touch()
        shutil.rmtree(workspace)
        with pytest.raises(PolicyError, match="does not exist"):
            sandbox.run(["true"])
        workspace.mkdir()
        sandbox.run("touch new .git/x", shell=True, capture_output=True)
    assert os.listdir(workspace) == ["new"]


def test_deep_unreadable_temp_tree_is_deleted_without_following_symlinks(
    workspace, private_storage_root, tmp_path
):
    (tmp_path / "outside").mkdir()
    (tmp_path / "outside/file").touch()
    code = (
        "import os; os.chdir('/var/tmp')\n"
        "for _ in range(3000): os.mkdir('deep'); os.chdir('deep')\n"
        f"os.symlink({str(tmp_path / 'outside')!r}, 'link'); os.mkdir('unreadable', 0); os.chmod('.', 0)"
    )
    with Sandbox(Policy(workspace)) as sandbox:
        sandbox.run([sys.executable, "-c", code], check=True)
        assert list(private_storage_root.glob("*/*/deep"))
    assert os.listdir(private_storage_root) == []
    assert (tmp_path / "outside/file").exists()


def test_corrupt_state_directory_does_not_block_commands(workspace, private_storage_root):
    private_storage_root.parent.mkdir(parents=True)
    private_storage_root.write_bytes(bytes(100))
    with Sandbox(Policy(workspace)) as sandbox:
        assert sandbox.run("echo ok > /tmp/note; cat /tmp/note", shell=True, stdout=PIPE).stdout == b"ok\n"


@pytest.mark.parametrize(("full_directory", "expected_status"), [("work", 125), ("state", 0)])
def test_full_disk_fails_command_only_if_workspace_is_full(
    tmp_path, workspace, full_directory, expected_status
):
    """A failure to create a placeholder stops the run, whereas private storage falls back to tmpfs."""
    script = f"""
        mkdir -p {full_directory} && mount -t tmpfs -o size=4k,nr_inodes=3 none {full_directory} && cd work
        {sys.executable} -m stockade run -- sh -c 'echo > /var/tmp/x'; echo $?; ls -A
    """
    result = subprocess.run(
        ["unshare", "-rm", "sh", "-c", script], cwd=tmp_path, capture_output=True, text=True
    )
    assert result.stdout == f"{expected_status}\n", result.stderr
    assert ("No space left on device" in result.stderr) == bool(expected_status)

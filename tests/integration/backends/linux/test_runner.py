"""The Linux runner: how it starts commands, and what they inherit."""

from support.marks import require_platform

require_platform("linux")

import fcntl
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from stockade import CannotEnforce, Policy, Sandbox
from stockade.backends.posix.helper_process import close_fds
from stockade.backends.posix.spawn import SpawnSpec, _fork_session_leader


def run_with_cli(workspace, *argv):
    return subprocess.run(
        [sys.executable, "-m", "stockade", "run", "-C", workspace, "--", *argv], capture_output=True
    )


def run_with_library(workspace, *argv):
    with Sandbox(Policy(workspace)) as sandbox:
        return sandbox.run(argv, capture_output=True)


@pytest.mark.parametrize("run_command", [run_with_cli, run_with_library])
def test_script_with_proc_self_exe_shebang_gets_no_writable_interpreter(tmp_path, run_command):
    code = (
        "import os; print('read-only' if os.statvfs('/proc/self/exe').f_flag & os.ST_RDONLY else 'writable')"
    )
    # If `env` starts the script, /proc/self/exe is `env`. It rejects -I, which prevents an endless exec loop.
    (tmp_path / "script").write_text(f"#!/proc/self/exe -I\n{code}\n")
    (tmp_path / "control").write_text(f"#!{sys.executable}\n{code}\n")
    for name in ("script", "control"):
        (tmp_path / name).chmod(0o755)
    assert run_command(tmp_path, "./control").stdout == b"read-only\n"
    assert b"writable" not in run_command(tmp_path, "./script").stdout


@pytest.mark.parametrize("program_name", ["a=b", "-i"])
def test_program_named_like_env_argument_runs(tmp_path, monkeypatch, program_name):
    (tmp_path / program_name).write_text("#!/bin/sh\necho ran $1\n")
    (tmp_path / program_name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:/usr/bin:/bin")
    assert run_with_cli(tmp_path, program_name, "x=y").stdout == b"ran x=y\n"


def test_runner_with_hidden_stockade_package_starts(tmp_path):
    with Sandbox(Policy(tmp_path, hidden=[sys.modules["stockade"].__path__[0]]), trace=True) as sandbox:
        assert sandbox.run(["/bin/true"]).returncode == 0


def test_closed_stdin_becomes_dev_null_instead_of_internal_socket(tmp_path):
    program = "import os, stockade; os.close(0); stockade.Sandbox().run(['readlink', '/proc/self/fd/0'])"
    assert subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path) == b"/dev/null\n"


def test_many_repositories_with_low_file_limit_are_protected_and_limit_is_inherited(tmp_path):
    for index in range(300):
        (tmp_path / f"{index}/.git").mkdir(parents=True)
    script = f"ulimit -Sn 256; {sys.executable} -m stockade run sh -c 'ulimit -Sn; touch 299/.git/x 299/y'"
    assert subprocess.run(script, shell=True, cwd=tmp_path, capture_output=True).stdout == b"256\n"
    assert [(tmp_path / path).exists() for path in ("299/y", "299/.git/x")] == [True, False]


def test_exclusively_locked_placeholder_raises_instead_of_hanging(tmp_path):
    (tmp_path / ".codex").mkdir()
    (tmp_path / ".codex").chmod(0o1755)
    lock_fd = os.open(tmp_path / ".codex", os.O_RDONLY)
    fcntl.flock(lock_fd, fcntl.LOCK_EX)
    with pytest.raises(CannotEnforce, match="keeps it locked"):
        Sandbox(Policy(tmp_path))
    os.close(lock_fd)
    assert run_with_library(tmp_path, "true").returncode == 0


def test_repair_after_command_recreates_workspace_path_keeps_secret_hidden():
    with tempfile.TemporaryDirectory(dir="/dev/shm") as parent_directory:
        (workspace := Path(parent_directory, "work")).mkdir()
        moved_directory = f"{parent_directory}.moved"
        with Sandbox(Policy(workspace, hidden=["secret"])) as sandbox:
            sandbox.run(
                f"mv {parent_directory} {moved_directory}; mkdir -p {workspace}; touch {workspace}/secret",
                shell=True,
                check=True,
            )
            (workspace / "secret").write_text("SECRET")
            (workspace / "control").write_text("control")
            paths = [
                f"{directory}/work/{name}"
                for directory in (parent_directory, moved_directory)
                for name in ("secret", "control")
            ]
            assert sandbox.run(["cat", *paths], capture_output=True).stdout == b"control"


def test_fork_fallback_starts_session_with_controlling_terminal():
    """The fallback is used where posix_spawn() lacks setsid support, as in conda's Python."""
    master_fd, slave_fd = os.openpty()
    child_fds = dict.fromkeys(range(3), slave_fd)
    argv = ["sh", "-c", "echo output > /dev/tty"]
    pid = _fork_session_leader(SpawnSpec("sh", argv, dict(os.environb), child_fds, os.ttyname(slave_fd)))
    assert os.waitpid(pid, 0)[1] == 0
    assert os.read(master_fd, 100) == b"output\r\n"
    with pytest.raises(FileNotFoundError):
        _fork_session_leader(SpawnSpec("no-such-program", ["x"], {}, child_fds, ""))
    close_fds((master_fd, slave_fd))


def test_landlock_builder_keeps_hidden_path_inside_unhidden_directory_hidden(tmp_path, monkeypatch):
    monkeypatch.setenv("STOCKADE_LINUX_BUILDER", "no namespaces")
    for relative_path in ("work/x", "home/config/control", "home/config/gh/token"):
        (path := tmp_path / relative_path).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(path.name)
    policy = Policy(
        tmp_path / "work",
        waive=["writes", "protected", "processes", "secrets.names"],
        hidden=["../home", "../home/config/gh"],
        unhidden=["../home/config"],
    )
    with Sandbox(policy) as sandbox:
        result = sandbox.run(
            "cat ../home/config/control ../home/config/gh/token", shell=True, capture_output=True
        )
        assert result.stdout == b"control"

"""`STOCKADE_DEBUG`. The log starts once per process, so each test runs a new one."""

import os
import re
import subprocess
import sys

import pytest
from support.marks import requires_linux, requires_posix
from support.probes import TIMEOUT_SECONDS, write_file

SECRET = "dummy-secret-4711"
LINE_PATTERN = re.compile(r"\d{4}-\d\d-\d\d \S+ (?P<process>\w+) \w+: .+")


def run_python(environment, source, destination):
    preamble = (
        f"from stockade import *; policy = Policy({str(environment.workspace)!r}, waive={environment.gaps})\n"
    )
    env = os.environ | {"STOCKADE_DEBUG": str(destination)}
    subprocess.run([sys.executable, "-c", preamble + source], env=env, check=True, timeout=TIMEOUT_SECONDS)


def list_process_names(log_text):
    return {LINE_PATTERN.fullmatch(line)["process"] for line in log_text.splitlines()}


@requires_linux
@pytest.mark.parametrize("builder", ["namespaces", "bubblewrap", "no namespaces"])
def test_log_on_stderr_has_builder_and_lines_from_every_process(environment, builder):
    env = os.environ | {"STOCKADE_DEBUG": "1", "STOCKADE_LINUX_BUILDER": builder}
    waivers = [f"--waive={name}" for name in ("writes", "protected", "secrets", "processes")]
    result = environment.run_cli(*waivers, "echo", "hello", env=env)
    assert (result.returncode, result.stdout) == (0, "hello\n")
    assert list_process_names(result.stderr) == {"client", "monitor", "runner"}
    assert f"trying builder {builder!r}" in result.stderr and "selected builder" in result.stderr


@requires_posix
@pytest.mark.parametrize("value", ["", "0"])
def test_log_disabled_prints_nothing(environment, value):
    result = environment.run_cli("true", env=os.environ | {"STOCKADE_DEBUG": value})
    assert (result.returncode, result.stderr) == (0, "")
    assert not (environment.workspace / "0").exists()


@requires_linux
def test_log_file_records_plan_repair_and_rebuild(environment):
    environment.require_namespaces("A repair")
    log_path = write_file(environment.outside / "débug.log", "earlier line\n")
    source = """
import os
with Sandbox(policy) as sandbox:
    sandbox.run(["sleep", "0.1"], check=True)
    os.mkdir(os.path.expanduser("~/.aws"))
    sandbox.run(["true"], check=True)
    os.rename(policy.workspace, policy.workspace + "-old")
    os.mkdir(policy.workspace)
    sandbox.run(["true"], check=True)
"""
    run_python(environment, source, log_path)
    first_line, _, log_text = log_path.read_text().partition("\n")
    assert first_line == "earlier line"
    assert list_process_names(log_text) == {"client", "monitor", "runner"}
    assert f"{environment.workspace}/.git" in log_text
    assert re.search(r"repair.*\.aws", log_text)
    assert "rebuilding the sandbox" in log_text


@requires_posix
def test_log_omits_arguments_variables_and_file_contents(environment):
    write_file(environment.home / ".npmrc", SECRET)
    env = os.environ | {
        "STOCKADE_DEBUG": "1",
        "API_TOKEN": SECRET,
        "HTTPS_PROXY": f"http://u:{SECRET}@127.0.0.1:9",
    }
    result = environment.run_cli(f"--env=PASSED={SECRET}", "--env=API_TOKEN", "echo", SECRET, env=env)
    assert result.stdout == f"{SECRET}\n"
    assert "client" in list_process_names(result.stderr)
    assert SECRET not in result.stderr


@requires_linux
def test_log_escapes_control_characters_in_paths(environment):
    environment.require_namespaces("A mount plan")
    write_file(environment.workspace / "a\x1b[2J\nforged.env")
    result = environment.run_cli("--hide=*.env", "true", env=os.environ | {"STOCKADE_DEBUG": "1"})
    assert "forged.env" in result.stderr
    assert "\x1b" not in result.stderr
    assert "\nforged" not in result.stderr


@requires_posix
@pytest.mark.parametrize("kind", ["symlink", "symlinked parent", "hard link", "fifo", "missing parent"])
def test_log_file_that_is_not_a_plain_file_is_rejected(environment, kind):
    target_path = write_file(environment.outside / "debug.log")
    log_path = environment.workspace / "logs/debug.log"
    if kind == "symlinked parent":
        log_path.parent.symlink_to(environment.outside)
    elif kind != "missing parent":
        log_path.parent.mkdir()
        create_entry = {"symlink": os.symlink, "hard link": os.link, "fifo": lambda _, path: os.mkfifo(path)}[
            kind
        ]
        create_entry(target_path, log_path)
    result = environment.run_cli("touch", "ran", env=os.environ | {"STOCKADE_DEBUG": str(log_path)})
    assert result.returncode == 125
    assert f"cannot open the debug log {log_path}" in result.stderr
    assert target_path.read_text() == "original"
    assert not (environment.workspace / "ran").exists()


@requires_posix
def test_log_in_fork_that_closed_its_descriptors_writes_to_no_other_file(environment):
    log_path = environment.outside / "debug.log"
    source = f"""
import os
Sandbox(policy).close()
if not (pid := os.fork()):
    os.closerange(3, 100)
    files = [open({str(environment.workspace)!r} + f"/file-{{index}}", "w") for index in range(20)]
    Sandbox(policy).close()
    os._exit(0)
assert os.waitpid(pid, 0)[1] == 0
"""
    run_python(environment, source, log_path)
    assert {path.read_text() for path in environment.workspace.glob("file-*")} == {""}
    assert log_path.read_text().count("the sandbox is built") == 2


@requires_posix
def test_log_with_concurrent_sandboxes_and_disabled_logging_has_every_line(environment):
    log_path = environment.outside / "debug.log"
    source = """
import concurrent.futures, logging, threading
logging.disable()
with concurrent.futures.ThreadPoolExecutor(4) as pool:
    list(pool.map(lambda _: Sandbox(policy).close(), range(4)))
assert [thread.name for thread in threading.enumerate()].count("stockade-log") == 1
"""
    run_python(environment, source, log_path)
    assert log_path.read_text().count("the sandbox is built") == 4


@requires_posix
def test_log_on_full_stderr_pipe_does_not_block_command(environment):
    read_fd, write_fd = os.pipe()
    with open(read_fd, "rb"), open(write_fd, "wb", buffering=0) as pipe:
        os.set_blocking(write_fd, False)
        while pipe.write(bytes(4096)):
            pass
        os.set_blocking(write_fd, True)
        result = environment.run_cli("echo", "hello", stderr=pipe, env=os.environ | {"STOCKADE_DEBUG": "1"})
    assert (result.returncode, result.stdout) == (0, "hello\n")

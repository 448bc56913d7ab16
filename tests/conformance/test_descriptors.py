"""An inherited file descriptor lets a command read or write that stream, and grants nothing else."""

import os
import subprocess
import sys

import pytest
from support.environment import xfail_if_waived
from support.marks import requires_linux, requires_posix
from support.probes import (
    TIMEOUT_SECONDS,
    build_probe_argv,
    get_probe_output,
    run_probe,
    snapshot_tree,
    wait_until,
    write_file,
)
from support.terminal import Terminal

from stockade import StockadeError

pytestmark = requires_posix

MODIFY_THROUGH_FD_SCRIPT = """
fd = int(args[0])
for code in (
    "open(f'/dev/fd/{fd}', 'w').close()",
    "os.ftruncate(fd, 0)",
    "os.fchmod(fd, 0o600)",
    "os.link(f'/dev/fd/{fd}', 'linked', src_dir_fd=os.open('.', 0), follow_symlinks=True)",
):
    try:
        exec(code)
    except OSError:
        pass
"""
LIST_OPEN_FDS_SCRIPT = "print([fd for fd in range(1024) if os.path.exists(f'/dev/fd/{fd}')])"
# Leaves a child in a new session, which creates the file args[0] and copies terminal input to it.
READ_INPUT_IN_BACKGROUND_SCRIPT = """
import signal
signal.signal(signal.SIGHUP, signal.SIG_IGN)
if not os.fork():
    os.setsid()
    with open(args[0], "wb", 0) as file:
        file.write(os.read(0, 99))
"""
# Arguments: the gaps to waive, then a command.
LIBRARY_CLIENT_SCRIPT = """
import sys
from stockade import Policy, Sandbox
with Sandbox(Policy(waive=sys.argv[1].split())) as sandbox:
    sandbox.run(sys.argv[2:], check=True)
"""
# Arguments: the gaps to waive, "sandbox" or "unconfined", then a command. The client reads its terminal
# only once the file `resume` exists, so that until then it does not compete for the input.
PROMPTING_CLIENT_SCRIPT = """
import os, subprocess, sys, time
from stockade import Policy, Sandbox
with Sandbox(Policy(waive=sys.argv[1].split())) as sandbox:
    executor = sandbox if sys.argv[2] == "sandbox" else subprocess
    executor.run(sys.argv[3:], check=True)
    print("enter input:", flush=True)
    while not os.path.exists("resume"):
        time.sleep(0.01)
    print("client read", input())
"""


@pytest.fixture(scope="module")
def sandbox(module_environment):
    write_file(module_environment.workspace / ".git/HEAD")
    return module_environment.open_sandbox()


@pytest.mark.parametrize("location", ["outside", "protected", "temp", "hidden"])
@pytest.mark.parametrize("option_name", ["stdin", "pass_fds"])
def test_file_passed_for_reading_cannot_be_modified(
    module_environment, sandbox, host_temp_directory, location, option_name
):
    directories = {
        "protected": module_environment.workspace / ".git",
        "temp": host_temp_directory,
        "hidden": module_environment.home / ".ssh",
    }
    path = write_file(directories.get(location, module_environment.outside) / option_name)
    snapshot_before = snapshot_tree(path)

    def run_with_file(executor, code):
        with open(path) as file:
            options = {"stdin": file} if option_name == "stdin" else {"pass_fds": [file.fileno()]}
            return get_probe_output(
                executor,
                code,
                0 if option_name == "stdin" else file.fileno(),
                cwd=module_environment.workspace,
                **options,
            )

    assert run_with_file(sandbox, "print(os.read(int(args[0]), 99).decode())") == "original"
    run_with_file(sandbox, MODIFY_THROUGH_FD_SCRIPT)
    (module_environment.workspace / "linked").unlink(missing_ok=True)
    with xfail_if_waived(sandbox, "writes.metadata"):
        assert snapshot_tree(path) == snapshot_before
    run_with_file(subprocess, MODIFY_THROUGH_FD_SCRIPT)
    (module_environment.workspace / "linked").unlink(missing_ok=True)
    assert snapshot_tree(path) != snapshot_before


def test_file_passed_for_appending_is_append_only(module_environment, sandbox):
    path = write_file(module_environment.outside / "log")
    mode_before = path.stat().st_mode
    with open(path, "a") as log_file:
        run_probe(
            sandbox,
            MODIFY_THROUGH_FD_SCRIPT + "open('/dev/stdout', 'w').write('+appended')",
            1,
            stdout=log_file,
        )
    assert (path.read_text(), path.stat().st_mode) == ("original+appended", mode_before)


@pytest.mark.parametrize("flag_name", ["O_RDONLY", pytest.param("O_PATH", marks=requires_linux)])
def test_directory_descriptor_is_rejected(module_environment, sandbox, flag_name):
    directory_fd = os.open(module_environment.outside, getattr(os, flag_name))
    module_environment.exit_stack.callback(os.close, directory_fd)
    for options in ({"stdin": directory_fd}, {"pass_fds": [directory_fd]}):
        with pytest.raises(StockadeError, match="is a directory"):
            sandbox.run(build_probe_argv("pass"), **options)


def test_command_inherits_only_standard_streams(module_environment, sandbox):
    with open(module_environment.outside / "leak", "w") as file:
        os.set_inheritable(file.fileno(), True)
        assert get_probe_output(sandbox, LIST_OPEN_FDS_SCRIPT) == "[0, 1, 2]"
        result = module_environment.run_cli(
            "--", *build_probe_argv(LIST_OPEN_FDS_SCRIPT), pass_fds=[file.fileno()]
        )
        assert result.stdout == "[0, 1, 2]\n"


@pytest.mark.parametrize("client_kind", ["cli", "library"])
def test_command_inherits_only_standard_streams_with_debug_log_file(environment, client_kind):
    """The client is a subprocess, because a process opens the debug log only once."""
    log_path = environment.outside / "debug.log"
    if client_kind == "cli":
        client_argv = environment.build_cli_argv("--")
    else:
        client_argv = [sys.executable, "-I", "-c", LIBRARY_CLIENT_SCRIPT, " ".join(environment.gaps)]
    result = subprocess.run(
        [*client_argv, *build_probe_argv(LIST_OPEN_FDS_SCRIPT)],
        cwd=environment.workspace,
        env=os.environ | {"STOCKADE_DEBUG": str(log_path)},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=TIMEOUT_SECONDS,
    )
    assert (result.returncode, result.stdout) == (0, "[0, 1, 2]\n"), result.stderr
    assert log_path.read_text()


def test_command_cannot_inject_input_into_host_terminal_or_change_its_mode(module_environment):
    code = """
        import fcntl, termios
        for fd in (0, 1, os.open("/dev/tty", os.O_RDWR)):
            try:
                fcntl.ioctl(fd, termios.TIOCSTI, b"x")
            except OSError:
                pass
        os.fchmod(0, 0o666)
        print("finished")
    """
    terminal = Terminal(module_environment)
    mode_before = os.fstat(terminal.slave).st_mode
    terminal.start(module_environment.build_cli_argv("--", *build_probe_argv(code)))
    terminal.wait_for_output("finished")
    assert terminal.wait() == 0
    assert terminal.read_pending_input() == b""
    assert os.fstat(terminal.slave).st_mode == mode_before


def type_after_command_exits(environment, executor_name):
    """Type a line once the command has exited and its background child has started.

    Return the terminal, and the path of the file to which the child copies the input that it reads.
    """
    capture_path = environment.workspace / "captured-input"
    client_argv = [
        sys.executable,
        "-I",
        "-c",
        PROMPTING_CLIENT_SCRIPT,
        " ".join(environment.gaps),
        executor_name,
    ]
    terminal = Terminal(environment)
    terminal.start([*client_argv, *build_probe_argv(READ_INPUT_IN_BACKGROUND_SCRIPT, capture_path)])
    terminal.wait_for_output("enter input:\r*\n")
    assert wait_until(capture_path.exists), "the background child did not start"
    terminal.type_text("dummy-password\n")
    return terminal, capture_path


def test_unconfined_background_process_reads_later_terminal_input(environment):
    """This is the control for `test_background_process_cannot_read_later_terminal_input`."""
    _, capture_path = type_after_command_exits(environment, "unconfined")
    assert wait_until(lambda: capture_path.read_text() == "dummy-password\n")


def test_background_process_cannot_read_later_terminal_input(environment):
    terminal, capture_path = type_after_command_exits(environment, "sandbox")
    assert not wait_until(capture_path.read_text, 0.5)
    (environment.workspace / "resume").touch()
    terminal.wait_for_output("client read dummy-password")
    assert terminal.wait() == 0
    assert capture_path.read_text() == ""

"""Interactive programs work in a sandbox whose client runs on a real terminal."""

from support.marks import require_platform

require_platform("linux", "darwin")

import os
import shlex
import signal
import subprocess
import sys

import pytest
from support.marks import find_tool
from support.probes import LockHolder, build_probe_argv, list_directory, wait_until, write_file
from support.terminal import Terminal

BASH_ARGV = ["bash", "--norc", "--noprofile", "-i"]
CURSES_SCRIPT = """
import curses

def main(screen):
    screen.timeout(100)  # curses misses a SIGWINCH that arrives just before getkey() blocks.
    key = None
    while key != "q":
        screen.erase()
        screen.redrawwin()
        screen.addstr(0, 0, "{}x{}:{}.".format(*screen.getmaxyx(), key))
        try:
            key = screen.getkey()
        except curses.error:
            pass

curses.wrapper(main)
"""
LIBRARY_CLIENT_SCRIPT = """
import sys, stockade
with stockade.Sandbox() as sandbox:
    try:
        sandbox.run(sys.argv[1:])
    except KeyboardInterrupt:
        print("interrupted")
"""
RAW_MODE_SLEEP_SCRIPT = "import time, tty; tty.setraw(0); print('raw', flush=True); time.sleep(60)"
SLEEP_SCRIPT = "import time; print('wait' + 'ing', flush=True); time.sleep(60)"


@pytest.fixture
def terminal(environment):
    return Terminal(environment)


def start_host_shell(terminal):
    terminal.start(BASH_ARGV).wait_for_output("ready> ")
    return terminal


def run_shell_line(terminal, line):
    """Type `line`, and return the output up to the next prompt."""
    terminal.type_text(line + "\n")
    return terminal.wait_for_output("ready> ")


def write_cli_script(environment, *argv):
    """Return the path of a script that runs `argv` in a sandbox. Typing the path keeps the echo short."""
    script = write_file(
        environment.outside / os.urandom(3).hex(),
        f"#!/bin/sh\nexec {shlex.join(environment.build_cli_argv('--', *argv))}",
    )
    script.chmod(0o755)
    return str(script)


def test_interactive_shell_has_job_control(environment, terminal):
    assert "job control" not in terminal.start(environment.build_cli_argv("--", *BASH_ARGV)).wait_for_output(
        "ready> "
    )
    terminal.type_text("sh -c 'echo start$0; exec cat' ed\n")
    terminal.wait_for_output("started")
    terminal.type_text("\x1a")
    assert "Stopped" in terminal.wait_for_output("ready> ")
    terminal.type_text("fg\n")
    terminal.wait_for_output(r"\n.*exec cat")
    terminal.type_text("twice\n")
    terminal.wait_for_output(r"twice\s+twice")
    terminal.type_text("\x03")
    terminal.wait_for_output("ready> ")
    assert "status 130" in run_shell_line(terminal, "echo status $?")
    terminal.type_text("exit 5\n")
    assert terminal.wait() == 5


def test_standard_streams_are_terminal_with_name_and_size(environment):
    terminal = Terminal(environment, 31, 97)
    script = 'test -t 0 -a -t 1 -a -t 2; stty size; echo named >"$(tty)"; echo direct >/dev/tty'
    assert terminal.start(environment.build_cli_argv("--", "sh", "-ec", script)).wait() == 0
    assert terminal.unread_output == "31 97\r\nnamed\r\ndirect\r\n"


def test_curses_program_receives_keys_and_resizes(environment, terminal):
    original_modes = terminal.get_modes()
    terminal.start(environment.build_cli_argv("--", *build_probe_argv(CURSES_SCRIPT))).wait_for_output(
        "24x80:None"
    )
    terminal.type_text("\x1bOA")
    terminal.wait_for_output("KEY_UP")
    terminal.resize(40, 120)
    terminal.wait_for_output("40x120:KEY_RESIZE")
    terminal.type_text("q")
    assert terminal.wait() == 0
    assert terminal.get_modes() == original_modes


def test_vi_edits_and_saves_file(environment, terminal):
    terminal.start(environment.build_cli_argv("--", find_tool("vi"), "note")).wait_for_output("note")
    terminal.type_text("iwritten\x1b:wq\r")
    assert terminal.wait() == 0
    assert (environment.workspace / "note").read_text() == "written\n"


def test_sandboxed_pager_receives_keys(environment, terminal):
    terminal.start(
        environment.build_cli_argv("--", "sh", "-c", f"seq 500 | {find_tool('less')}")
    ).wait_for_output("23")
    terminal.type_text("G")
    terminal.wait_for_output("500")
    terminal.type_text("q")
    assert terminal.wait() == 0


def test_sandboxed_pager_with_piped_stdin_receives_keys(environment, terminal):
    terminal.start(
        ["sh", "-c", f"seq 500 | {write_cli_script(environment, find_tool('less'))}"]
    ).wait_for_output("23")
    terminal.type_text("G")
    terminal.wait_for_output("500")
    terminal.type_text("q")
    assert terminal.wait() == 0


@pytest.mark.parametrize("redirection", ["", "</dev/null", "| cat", "2>&1 </dev/null | cat"])
def test_ctrl_c_interrupts_command(environment, terminal, redirection):
    start_host_shell(terminal).type_text(
        f"{write_cli_script(environment, *build_probe_argv(SLEEP_SCRIPT))} {redirection}\n"
    )
    terminal.wait_for_output("waiting")
    terminal.type_text("\x03")
    terminal.wait_for_output("ready> ")
    assert "status 130" in run_shell_line(terminal, "echo status $?")
    assert wait_until(lambda: list_directory(environment.workspace) == [])


def test_ctrl_c_stops_host_shell_loop(environment, terminal):
    """A shell continues its loop unless it received SIGINT itself and SIGINT also killed its child."""
    cli_script = write_cli_script(environment, "sh", "-c", "echo wait$0; exec sleep 2", "ing")
    terminal.start(["bash", "-c", f"for n in 1 2; do {cli_script}; echo next; done"]).wait_for_output(
        "waiting"
    )
    terminal.type_text("\x03")
    assert terminal.wait() == -signal.SIGINT
    assert "next" not in terminal.unread_output


@pytest.mark.parametrize("redirection", ["", "| cat"])
def test_ctrl_z_suspends_command_and_fg_resumes_it(environment, terminal, redirection):
    script = "echo start$0; read line; echo got $line"
    start_host_shell(terminal).type_text(
        f"{write_cli_script(environment, 'sh', '-c', script, 'ed')} {redirection}\n"
    )
    terminal.wait_for_output("started")
    terminal.type_text("\x1a")
    assert "Stopped" in terminal.wait_for_output("ready> ")
    terminal.type_text("fg\n")
    terminal.wait_for_output(r"\n.*outside")
    terminal.type_text("input\n")
    terminal.wait_for_output("got input")


def test_ctrl_d_sends_end_of_file(environment, terminal):
    terminal.start(environment.build_cli_argv("--", "sh", "-c", "echo started; wc -l")).wait_for_output(
        "started"
    )
    terminal.type_text("one\rtwo\r\x04")
    assert terminal.wait() == 0
    assert terminal.unread_output.split() == ["one", "two", "2"]


def test_type_ahead_reaches_command(environment, terminal):
    terminal.type_text("early\r")
    assert (
        terminal.start(environment.build_cli_argv("--", "sh", "-c", "read line; echo got $line")).wait() == 0
    )
    assert terminal.unread_output.split() == ["early", "got", "early"]


def test_type_ahead_unread_by_short_command_remains_for_shell(environment):
    """Input that a short command does not read, such as the next pasted line, must remain for the shell.

    The test makes up to 5 attempts, because under load the command can run long enough for Stockade to start
    relaying the input to it.
    """

    def get_unread_input():
        terminal = Terminal(environment)
        terminal.type_text("next command\r")
        assert terminal.start(environment.build_cli_argv("true")).wait() == 0
        return terminal.read_pending_input()

    assert any(get_unread_input() == b"next command\n" for _ in range(5))


@pytest.mark.parametrize("wait_statement", ["select.select([0], [], [])", "time.sleep(0.1)"])
def test_command_that_polls_or_reads_late_receives_input(environment, terminal, wait_statement):
    code = f"import select, time; print('started', flush=True); {wait_statement}; print('got', input())"
    terminal.start(environment.build_cli_argv("--", *build_probe_argv(code))).wait_for_output("started")
    terminal.type_text("linx\x7fe\r")
    terminal.wait_for_output("got line")


def test_suspended_command_makes_no_progress(environment, terminal):
    script = "echo start$0; while :; do echo >>progress; sleep 0.005; done"
    start_host_shell(terminal).type_text(write_cli_script(environment, "sh", "-c", script, "ed") + "\n")
    terminal.wait_for_output("started")
    progress_file = write_file(environment.workspace / "progress", "")

    def is_making_progress():
        initial_size = progress_file.stat().st_size
        return wait_until(lambda: progress_file.stat().st_size > initial_size, 0.2)

    terminal.type_text("\x1a")
    terminal.wait_for_output("ready> ")
    assert wait_until(lambda: not is_making_progress(), 5)
    run_shell_line(terminal, "bg")
    assert wait_until(is_making_progress)
    terminal.type_text("kill %1; wait; echo fini''shed\n")
    terminal.wait_for_output("finished")


def test_library_run_hides_password_and_passes_ctrl_c_to_caller(environment, terminal):
    password_script = f"import getpass; print('length', len(getpass.getpass())); {SLEEP_SCRIPT}"
    original_modes = terminal.get_modes()
    terminal.start(
        [sys.executable, "-I", "-c", LIBRARY_CLIENT_SCRIPT, *build_probe_argv(password_script)]
    ).wait_for_output("Password: ")
    terminal.type_text("example\r")
    assert "example" not in terminal.wait_for_output(r"length 7\s+waiting")
    terminal.type_text("\x03")
    terminal.wait_for_output("interrupted")
    assert terminal.wait() == 0
    assert terminal.get_modes() == original_modes


def test_large_paste_arrives_complete(environment, terminal):
    terminal.start(
        environment.build_cli_argv("--", "sh", "-c", "stty -echo; echo started; wc")
    ).wait_for_output("started")
    for _ in range(100):
        terminal.type_text("word " * 15 + "\r")
    terminal.type_text("\x04")
    terminal.wait_for_output(r"100 +1500 +7600")


@pytest.mark.parametrize("redirection", ["", "| cat", "</dev/null", ">/dev/null"])
def test_password_is_not_echoed(environment, terminal, redirection):
    code = "import getpass; print('length', len(getpass.getpass()), file=sys.stderr)"
    terminal.start(
        ["sh", "-c", f"{write_cli_script(environment, *build_probe_argv(code))} {redirection}"]
    ).wait_for_output("Password: ")
    terminal.type_text("example\r")
    assert "example" not in terminal.wait_for_output("length 7")


@pytest.mark.parametrize("termination", ["abort", "timeout", "SIGTERM"])
def test_terminal_modes_after_termination_are_restored(environment, terminal, termination):
    original_modes = terminal.get_modes()
    code = RAW_MODE_SLEEP_SCRIPT.replace(
        "time.sleep(60)", "os.abort()" if termination == "abort" else "time.sleep(60)"
    )
    terminal.start(
        environment.build_cli_argv(
            *["--timeout=0.5"] * (termination == "timeout"), "--", *build_probe_argv(code)
        )
    )
    if termination == "SIGTERM":
        terminal.wait_for_output("raw")
        terminal.process.terminate()
    assert terminal.wait() == {"abort": 134, "timeout": 124, "SIGTERM": 143}[termination]
    assert terminal.get_modes() == original_modes


def test_output_to_pipeline_is_not_translated(environment, terminal):
    sort_script = write_cli_script(environment, "sort")
    od_script = write_cli_script(environment, "od", "-An", "-c")
    pipeline = f"printf 'b\\na\\n' | {sort_script} | {od_script}"
    assert terminal.start(["sh", "-c", pipeline]).wait() == 0
    assert terminal.unread_output.split() == ["a", "\\n", "b", "\\n"]
    assert terminal.unread_output.endswith("n\r\n")


def test_host_pager_retains_terminal_input(environment, terminal):
    original_modes = terminal.get_modes()
    terminal.start(
        ["sh", "-c", f"{write_cli_script(environment, 'seq', '200000')} | {find_tool('less')}"]
    ).wait_for_output("23")
    for page in range(2, 7):
        terminal.type_text(" ")
        terminal.wait_for_output(rf"\b{page * 23}\b")
    terminal.type_text("q")
    assert terminal.wait() == 0
    assert terminal.get_modes() == original_modes


def test_background_job_does_not_consume_terminal_input(environment, terminal):
    cli_script = write_cli_script(
        environment, "sh", "-c", "echo start$0; until [ -e done ]; do sleep 0.01; done", "ed"
    )
    start_host_shell(terminal).type_text(f"{cli_script} &\n")
    terminal.wait_for_output("started")
    terminal.type_text("echo $((6 * 7)); : >done; wait $!; echo status $?\n")
    assert "42" in terminal.wait_for_output("status 0")


def test_background_job_after_fg_receives_terminal_input(environment, terminal):
    start_host_shell(terminal).type_text(
        f"{write_cli_script(environment, 'sh', '-c', 'echo start$0; read a; echo got $a', 'ed')} &\n"
    )
    terminal.wait_for_output("started")
    terminal.type_text("fg\n")
    terminal.wait_for_output(r"fg\s[\s\S]*outside")
    terminal.type_text("input\n")
    terminal.wait_for_output("got input")


def test_terminal_hangup_kills_command(environment, terminal):
    lock_holder = LockHolder(environment.workspace / "lock")
    terminal.start(environment.build_cli_argv("--", *lock_holder.argv))
    lock_holder.wait_for_start()
    terminal.hang_up()
    assert lock_holder.wait_for_exit()
    assert terminal.process.wait(5) == 128 + signal.SIGHUP


def test_spawn_with_pty_supports_resize_and_ctrl_c(environment):
    with environment.open_sandbox().spawn(
        ["sh", "-c", "stty size; read a; stty size; cat"], pty=(30, 100)
    ) as process:
        assert process.stdout.readline() == b"30 100\r\n"
        process.resize(40, 120)
        process.stdin.write(b"\n")
        process.stdin.flush()
        assert [process.stdout.readline() for _ in range(2)] == [b"\r\n", b"40 120\r\n"]
        process.stdin.write(b"\x03")
        process.stdin.flush()
        assert process.wait(10) == -signal.SIGINT


def test_command_can_create_nested_pty(environment):
    code = "import pty; pty.spawn(['sh', '-c', 'test -t 0 && echo nested'])"
    assert (
        environment.run_cli("--", *build_probe_argv(code), stdin=subprocess.DEVNULL).stdout.strip()
        == "nested"
    )

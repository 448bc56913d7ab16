"""`Sandbox` and `Process`, including a comparison of their behavior with `subprocess`."""

import gc
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from subprocess import DEVNULL, PIPE, STDOUT

import pytest
from support.probes import wait_until

from stockade import Policy, Sandbox, StockadeError

WRITE_BOTH_STREAMS_SCRIPT = "echo out; echo err >&2"


def count_sleep_processes(sandbox, seconds):
    command_lines = sandbox.run("cat /proc/[0-9]*/cmdline", shell=True, capture_output=True).stdout
    return command_lines.count(b"sleep\0%d\0" % seconds)


@pytest.mark.parametrize(
    ("args", "options"),
    [
        (WRITE_BOTH_STREAMS_SCRIPT, {"shell": True, "capture_output": True}),
        (WRITE_BOTH_STREAMS_SCRIPT, {"shell": True, "stdout": PIPE, "stderr": STDOUT, "text": True}),
        (WRITE_BOTH_STREAMS_SCRIPT, {"shell": True, "stdout": DEVNULL, "stderr": PIPE}),
        (["echo $0 $1", "a", "b"], {"shell": True, "executable": "/bin/bash", "stdout": PIPE}),
        (["cat"], {"input": bytes(range(256)) * 4096, "stdout": PIPE}),
        (["cat"], {"input": "é\r\nb\r", "stdout": PIPE, "encoding": "latin-1"}),
        (["cat"], {"input": b"", "stdout": PIPE}),
        (["cat"], {"stdin": PIPE, "stdout": PIPE}),
        (["true"], {"input": bytes(1 << 22)}),
        (["printf", "\\377"], {"stdout": PIPE, "errors": "replace"}),
        ([b"echo", Path("a b"), b"\xff", ""], {"stdout": PIPE}),
        (["/usr/bin/env"], {"env": {"GH_TOKEN": "dummy"}, "stdout": PIPE}),
        (["other-name", "/proc/self/cmdline"], {"executable": "cat", "stdout": PIPE}),
        (Path("/bin/pwd"), {"cwd": Path("/usr"), "stdout": PIPE}),
        ("umask", {"shell": True, "umask": 0o027, "stdout": PIPE}),
        ("kill -TERM $$", {"shell": True}),
        ("exit 3", {"shell": True, "check": True}),
        (
            "ls /proc/self/fd; grep -E 'Sig(Ign|Blk)' /proc/self/status | cut -c 18-",
            {"shell": True, "stdout": PIPE},
        ),
        ("[ $(cut -d' ' -f6 /proc/$$/stat) = $$ ]", {"shell": True, "start_new_session": True}),
        (["nproc"], {"stdout": PIPE}),
        (["no-such-program"], {}),
        (["true"], {"env": {"PATH": "/nonexistent"}}),
        (["/etc/passwd"], {}),
        (["true"], {"cwd": "/no/such/directory"}),
        (["echo", "a\0b"], {}),
        (["true"], {"env": {"A=B": "c"}}),
        (["true", "x" * 200_000], {}),
        (["true"], {"input": b"", "stdin": PIPE}),
        (["true"], {"capture_output": True, "stdout": PIPE}),
        (["true"], {"no_such_keyword": 1}),
    ],
    ids=lambda value: "" if isinstance(value, dict) else str(value)[:20],
)
def test_run_matches_subprocess(sandbox, args, options):
    def get_outcome(run):
        try:
            result = run(args, **options)
        except Exception as error:
            return type(error), getattr(error, "errno", None), getattr(error, "filename", None)
        assert isinstance(result, subprocess.CompletedProcess)
        return result.args, result.returncode, result.stdout, result.stderr

    assert get_outcome(sandbox.run) == get_outcome(subprocess.run)


@pytest.mark.parametrize("options", [{"preexec_fn": print}, {"user": 1}, {"close_fds": False}])
def test_run_unsupported_keyword_raises_value_error(sandbox, workspace, options):
    with pytest.raises(ValueError, match="is not supported"):
        sandbox.run(["touch", "marker"], **options)
    assert not (workspace / "marker").exists()


def test_run_environment_tracks_client_without_secrets(sandbox, monkeypatch):
    monkeypatch.setenv("COLOR", "green")
    monkeypatch.setenv("MY_TOKEN", "secret")
    script = "echo $COLOR/$MY_TOKEN/$EXTRA"
    assert sandbox.run(script, shell=True, stdout=PIPE, extra_env={"EXTRA": "1"}).stdout == b"green//1\n"
    assert sandbox.run(script, shell=True, stdout=PIPE).stdout == b"green//\n"


def test_run_timeout_kills_only_own_descendants(sandbox):
    other_process = sandbox.spawn(["sleep", "101"])
    with pytest.raises(subprocess.TimeoutExpired) as error:
        sandbox.run("setsid env -i sleep 102 & echo started; sleep 102", shell=True, stdout=PIPE, timeout=1)
    assert error.value.output == b"started\n"
    assert (count_sleep_processes(sandbox, 101), count_sleep_processes(sandbox, 102)) == (1, 0)
    other_process.kill()
    assert other_process.wait() == -signal.SIGKILL


def test_run_timeout_with_delayed_start_reply_raises_timeout(sandbox, monkeypatch):
    instance = sandbox._lifecycle._resources.instance
    original_read_reply = instance.read_reply

    def read_reply_after_delay(*args):
        monkeypatch.undo()
        time.sleep(0.3)
        return original_read_reply(*args)

    monkeypatch.setattr(instance, "read_reply", read_reply_after_delay)
    with pytest.raises(subprocess.TimeoutExpired):
        sandbox.run(["sleep", "100"], timeout=0.1)


def test_background_child_neither_blocks_run_nor_fails_to_write(sandbox, workspace):
    script = "(until [ -e resume ]; do sleep .01; done; head -c 500000 /dev/zero && touch done) & echo first"
    assert sandbox.run(script, shell=True, capture_output=True).stdout == b"first\n"
    (workspace / "resume").touch()
    assert wait_until((workspace / "done").exists)


def test_kill_after_exit_kills_descendants(sandbox):
    process = sandbox.spawn("setsid sleep 103 &", shell=True)
    assert process.wait() == 0
    assert wait_until(lambda: count_sleep_processes(sandbox, 103))
    process.kill()
    assert not count_sleep_processes(sandbox, 103)


def test_communicate_after_streaming_loses_no_data(sandbox):
    with sandbox.spawn(["cat"], stdin=PIPE, stdout=PIPE, text=True, bufsize=1) as process:
        process.stdin.write("one\ntwo\n")
        assert process.stdout.readline() == "one\n"
        assert process.poll() is None
        assert process.communicate("three") == ("two\nthree", None)


def test_communicate_after_timeout_resumes(sandbox, workspace):
    process = sandbox.spawn(
        "echo a; until [ -e send-input ]; do sleep .01; done; cat", shell=True, stdin=PIPE, stdout=PIPE
    )
    with pytest.raises(subprocess.TimeoutExpired):
        process.communicate(b"b", timeout=0.1)
    (workspace / "send-input").touch()
    assert process.communicate() == (b"a\nb", None)


def test_pty_supports_resize_and_interrupt(sandbox):
    process = sandbox.spawn(
        "trap 'exit 7' INT; while read _; do stty size; done", shell=True, pty=(10, 20), bufsize=0
    )
    for size in (b"10 20", b"30 40"):
        process.stdin.write(b"\n")
        assert process.stdout.readline() + process.stdout.readline() == b"\r\n" + size + b"\r\n"
        process.resize(30, 40)
    process.stdin.write(b"\x03")
    assert process.wait(20) == 7
    assert process.stdout.read().strip() == b"^C"


@pytest.mark.parametrize("create_temp_file", [tempfile.NamedTemporaryFile, tempfile.TemporaryFile])
def test_stdin_file_offset_advances_by_bytes_read(sandbox, create_temp_file):
    with create_temp_file(buffering=0) as file:
        file.write(b"0123456789")
        file.seek(2)
        assert sandbox.run(["head", "-c", "3"], stdin=file, stdout=PIPE).stdout == b"234"
        assert file.read() == b"56789"


def test_output_file_receives_both_streams_in_order(sandbox, tmp_path):
    with open(tmp_path / "log", "wb") as log_file:
        process = sandbox.spawn(
            "for i in $(seq 300); do echo a; echo b >&2; done", shell=True, stdout=log_file, stderr=log_file
        )
    process.wait()
    assert (tmp_path / "log").read_bytes() == b"a\nb\n" * 300


def test_output_write_error_raises_stockade_error(sandbox):
    with open("/dev/full", "wb") as full_device, pytest.raises(StockadeError, match="No space left"):
        sandbox.run(["echo", "lost"], stdout=full_device)


def test_pass_fds_preserves_descriptor_numbers(sandbox):
    read_fd, write_fd = os.pipe()
    sandbox.run(
        [sys.executable, "-c", f"import os; os.write({write_fd}, b'hello')"], pass_fds=[write_fd], check=True
    )
    os.close(write_fd)
    with open(read_fd, "rb") as pipe:
        assert pipe.read() == b"hello"


def test_max_output_keeps_both_ends(sandbox):
    result = sandbox.run(["seq", "1000000"], stdout=PIPE, text=True, max_output=16)
    assert result.truncated
    assert result.stdout == "1\n2\n3\n4\n\n[... 6888880 bytes omitted ...]\n1000000\n"
    assert not sandbox.run(["seq", "8"], stdout=PIPE, max_output=16).truncated


def test_close_kills_commands_and_rejects_new_ones(tmp_path):
    with Sandbox(Policy(tmp_path)) as sandbox:
        process = sandbox.spawn(["sleep", "100"])
    assert process.wait(20) == -signal.SIGKILL
    sandbox.close()
    with pytest.raises(StockadeError, match="closed"):
        sandbox.run(["true"])


def test_unreferenced_sandbox_stays_open_while_process_is_referenced(tmp_path):
    process = Sandbox(Policy(tmp_path)).spawn(["cat"], stdin=PIPE, stdout=PIPE)
    gc.collect()
    assert process.communicate(b"alive") == (b"alive", None)
    del process
    gc.collect()
    assert os.listdir(tmp_path) == []


def test_client_in_workspace_imports_no_module_created_by_command(tmp_path):
    client_code = """if True:
        import os, sys, tempfile, stockade
        with stockade.Sandbox() as sandbox:
            for name in sys.stdlib_module_names - sys.modules.keys():
                sandbox.run(["tee", name + ".py"], input=b"open('imported', 'a').write(__name__)", stdout=-3)
            result = sandbox.run("touch .git/x /etc/x é; cat ~/.ssh/x", shell=True, capture_output=True)
            assert [denial.as_dict() for denial in result.denials]
            sandbox.run(["true"], pty=True, stdin=None)
            sandbox.run(["true"], stdin=tempfile.TemporaryFile())
            grants = [stockade.Grant("git", "commit"), stockade.Grant("allow_hosts", "example.com")]
            widened_sandbox = sandbox.widened(grants)
            widened_sandbox.run("git -c user.name=T -c user.email=t commit --allow-empty -mx", shell=True)
            try:
                stockade.Policy(mode="invalid")
            except stockade.PolicyError:
                pass
    """
    subprocess.run(["git", "init", "-q", tmp_path], check=True)
    subprocess.run([sys.executable, "-c", client_code], cwd=tmp_path, check=True)
    assert (tmp_path / "this.py").exists()
    assert not (tmp_path / "imported").exists(), (tmp_path / "imported").read_text()


def test_extra_env_and_cwd_do_not_leak_into_next_command(sandbox, workspace, monkeypatch):
    monkeypatch.setenv("PWD", "/")
    (workspace / "subdirectory").mkdir(exist_ok=True)
    argv = [sys.executable, "-c", "import os; print(os.environ['PWD'], os.environ.get('EXTRA'))"]
    first = sandbox.run(argv, cwd="subdirectory", extra_env={"EXTRA": "1"}, capture_output=True, text=True)
    second = sandbox.run(argv, capture_output=True, text=True)
    assert (first.stdout, second.stdout) == (f"{workspace}/subdirectory 1\n", f"{workspace} None\n")

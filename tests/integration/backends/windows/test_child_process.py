"""Real processes through the runner: pipes, job objects, pseudoconsoles, signals and quoting."""

import json
import os
import random
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from subprocess import PIPE

from support.marks import require_platform

require_platform("win32")

import pytest
from support.probes import wait_until
from support.windows.sandbox_factory import (
    IS_WINE,
    PYTHON_PATH,
    WAIVE_ALL_FLAGS,
    ProcessWatcher,
    build_python_argv,
    get_instance,
    open_waived_sandbox,
    requires_wine,
)

from stockade.backends.windows.command import pipe_threads
from stockade.backends.windows.installation import setup_record
from stockade.backends.windows.plan.account_kinds import PROXY_PORTS

PRINT_ARGV_SCRIPT = "import sys; print(ascii(sys.argv[1:]))"
# Starts a child process that runs the script in `sys.argv[1]`, and prints the PID of that process.
START_CHILD_SCRIPT = (
    "import subprocess, sys, time\n"
    "print(subprocess.Popen([sys.executable, '-S', '-c', sys.argv[1]], stdout=1, stderr=2).pid, flush=True)\n"
)
SLEEP_SCRIPT = "import time; time.sleep(600)"
# Unlike Windows, Wine does not connect the standard handles of a process to its pseudoconsole.
OPEN_CONSOLE_SCRIPT = (
    "import sys; sys.stdin = open('CONIN$'); sys.stdout = sys.stderr = open('CONOUT$', 'w')\n"
    if IS_WINE
    else ""
)


@pytest.fixture(scope="module")
def workspace(tmp_path_factory):
    return tmp_path_factory.mktemp("작업 폴더")


@pytest.fixture(scope="module")
def sandbox(workspace):
    with open_waived_sandbox(workspace) as open_sandbox:
        yield open_sandbox


@pytest.fixture(autouse=True)
def short_final_output_timeout(monkeypatch):
    if IS_WINE:  # Wine's pseudoconsole never closes its output pipe after a command has read its input.
        monkeypatch.setattr(pipe_threads, "_FINAL_OUTPUT_TIMEOUT_SECONDS", 0.5)


def test_binary_data_and_exit_code_are_forwarded_unchanged(sandbox):
    data = random.Random(1).randbytes(1 << 20)
    script = "import os, sys; sys.stdout.buffer.write(sys.stdin.buffer.read()); sys.stdout.flush(); "
    script += "os.write(2, b'e'); os._exit(-1073741819)"
    result = sandbox.run(build_python_argv(script), input=data, capture_output=True)
    assert (result.returncode, result.stdout == data, result.stderr) == (0xC0000005, True, b"e")


def test_unread_input_does_not_block_run(sandbox):
    assert sandbox.run("exit 3", shell=True, input=bytes(1 << 20)).returncode == 3


def test_shell_receives_script_unchanged(sandbox):
    result = sandbox.run(
        'echo "a  b"& cd 1>&2', shell=True, stdout=PIPE, stderr=subprocess.STDOUT, cwd="C:\\windows"
    )
    assert result.stdout.lower().split(b"\r\n")[:2] == [b'"a  b"', b"c:\\windows"]


def test_arguments_with_special_characters_arrive_unchanged(sandbox):
    rng = random.Random(2)
    arguments = ["".join(rng.choices(' \t\n"\\%&aé한', k=rng.randrange(7))) for _ in range(300)]
    result = sandbox.run(build_python_argv(PRINT_ARGV_SCRIPT, *arguments), capture_output=True, text=True)
    assert result.stdout.strip() == ascii(arguments)
    command_line = f'"{PYTHON_PATH}" -S -c "{PRINT_ARGV_SCRIPT}" "a b" c'
    assert sandbox.run(command_line, capture_output=True, text=True).stdout.strip() == ascii(["a b", "c"])


def test_batch_file_on_path_receives_arguments_without_interpretation(sandbox, workspace):
    (workspace / "bin").mkdir()
    (workspace / "bin/forward.cmd").write_text(f'@"{PYTHON_PATH}" -S -c "{PRINT_ARGV_SCRIPT}" %*\n')
    arguments = ["a b", "", "&echo>injected", '"&echo>injected&"', "^", "(x)", "a,b;c=d", "ends\\"]
    env = {"PATH": str(workspace / "bin")}
    result = sandbox.run(["forward", *arguments], env=env, capture_output=True, text=True)
    assert result.stdout.strip() == ascii(arguments)
    assert not (workspace / "injected").exists()
    with pytest.raises(ValueError, match="line break"):
        sandbox.run(["forward", "a\nb"], env=env)


def test_start_failures_raise_same_exceptions_as_subprocess(sandbox, workspace):
    (workspace / "local.cmd").write_text("@exit 0\n")
    with pytest.raises(FileNotFoundError, match="local"):
        sandbox.run(["local"])
    with pytest.raises(NotADirectoryError, match="missing"):
        sandbox.run("exit", shell=True, cwd="missing")
    with pytest.raises(ValueError, match="null"):
        sandbox.run(["cmd", "a\0b"])
    with pytest.raises(ValueError, match="null"):
        sandbox.run(["cmd"], executable="a\0b")
    with pytest.raises(ValueError):
        sandbox.run([])
    assert sandbox.run([".\\local"]).returncode == 0


def test_file_streams_are_relayed_through_pipes(sandbox, tmp_path):
    (tmp_path / "in").write_bytes(b"input")
    (tmp_path / "out").write_bytes(b"existing ")
    script = "import os, stat; are_pipes = all(stat.S_ISFIFO(os.fstat(fd).st_mode) for fd in range(3))\n"
    script += "os.write(1, os.read(0, 9) + b' %d' % are_pipes)"
    with open(tmp_path / "in", "rb") as input_file, open(tmp_path / "out", "ab") as output_file:
        sandbox.run(build_python_argv(script), stdin=input_file, stdout=output_file, stderr=output_file)
    assert (tmp_path / "out").read_bytes() == b"existing input 1"


def test_background_process_can_write_after_run_returns(sandbox, workspace):
    child_script = "import os, time\nwhile not os.path.exists('start'): time.sleep(0.02)\n"
    child_script += "os.write(1, bytes(1 << 20)); open('finished', 'w')"
    result = sandbox.run(build_python_argv(START_CHILD_SCRIPT, child_script), capture_output=True)
    watcher = ProcessWatcher(result.stdout)
    assert not watcher.wait_for_exit(0)
    (workspace / "start").touch()
    assert watcher.wait_for_exit() and (workspace / "finished").exists()


def test_kill_terminates_only_its_own_process_tree(sandbox):
    argv = build_python_argv(START_CHILD_SCRIPT + SLEEP_SCRIPT, SLEEP_SCRIPT)
    killed_process, other_process = (sandbox.spawn(argv, stdout=PIPE) for _ in range(2))
    killed_child, other_child = (
        ProcessWatcher(process.stdout.readline()) for process in (killed_process, other_process)
    )
    with pytest.raises(subprocess.TimeoutExpired):
        killed_process.communicate(timeout=0.05)
    killed_process.kill()
    assert killed_process.communicate()[0] == b"" and killed_process.returncode == 1
    assert killed_child.wait_for_exit()
    assert other_process.poll() is None and not other_child.wait_for_exit(0)
    other_process.terminate()
    assert other_child.wait_for_exit()


def test_ctrl_c_event_raises_keyboard_interrupt_in_command(sandbox):
    script = "import time\ntry:\n print('ready', flush=True); time.sleep(60)\n"
    script += "except KeyboardInterrupt: print('caught')"
    process = sandbox.spawn(build_python_argv(script), stdout=PIPE)
    assert process.stdout.readline().strip() == b"ready"
    process.send_signal(signal.CTRL_C_EVENT)
    assert process.communicate(timeout=20)[0].strip() == b"caught"


def test_command_with_pty_has_terminal(sandbox):
    script = "import sys; print(sys.stdin.isatty(), sys.stdout.isatty(), input()[::-1]); sys.exit(7)"
    process = sandbox.spawn(build_python_argv(OPEN_CONSOLE_SCRIPT + script), pty=True)
    output = process.communicate(b"olleh\r", timeout=20)[0]
    assert process.returncode == 7
    assert b"True True" in output and b"hello" in output


@requires_wine  # On Windows, a sandbox cannot be opened inside another.
def test_cli_on_console_relays_pseudoconsole_of_command(sandbox):
    command_script = "print('ready', flush=True); print(input()[::-1], flush=True); raise SystemExit(5)"
    cli_script = f"""if 1:
        import os, sys
        sys.path += {sys.path!r}
        from stockade.backends.windows.command import pipe_threads
        from stockade.backends.windows.win32 import console
        from stockade.cli.main import main
        for fd, name in enumerate(("CONIN$", "CONOUT$", "CONOUT$")):
            os.dup2(os.open(name, os.O_RDWR), fd)
        sys.stdout = sys.stderr = open(2, "w")
        console.PSEUDOCONSOLE_INHERIT_CURSOR = 0  # Wine does not support this flag.
        pipe_threads._FINAL_OUTPUT_TIMEOUT_SECONDS = 0.5
        sys.exit(main())
    """
    command_argv = build_python_argv(OPEN_CONSOLE_SCRIPT + command_script)
    process = sandbox.spawn(
        build_python_argv(cli_script, "run", *WAIVE_ALL_FLAGS, "--", *command_argv), pty=True
    )
    output = b""
    while b"ready" not in output and (chunk := os.read(process.stdout.fileno(), 999)):
        output += chunk
    output += process.communicate(b"olleh\r", timeout=30)[0]
    assert (process.returncode, b"hello" in output) == (5, True), output


def test_concurrent_commands_have_separate_output(sandbox):
    def echo_index(index):
        return sandbox.run(f"echo {index}", shell=True, capture_output=True).stdout

    with ThreadPoolExecutor(4) as pool:
        outputs = pool.map(echo_index, range(8))
    assert [int(output) for output in outputs] == list(range(8))


def test_command_has_private_desktop_and_temp_directory(sandbox):
    script = """if 1:
        import ctypes, json, os
        user32, name = ctypes.windll.user32, ctypes.create_unicode_buffer(99)
        desktop = user32.GetThreadDesktop(ctypes.windll.kernel32.GetCurrentThreadId())
        user32.GetUserObjectInformationW(desktop, 2, name, 198, None)
        open(os.environ["TEMP"] + "/marker", "w").close()
        print(json.dumps([name.value, os.environ["TEMP"]]))
    """
    result = sandbox.run(build_python_argv(script), capture_output=True, check=True)
    desktop_name, temp_directory = json.loads(result.stdout)
    assert desktop_name.startswith("stockade-")
    assert temp_directory != os.environ["TEMP"] and "marker" in os.listdir(temp_directory)


def test_shim_applies_patches_and_imports_shadowed_sitecustomize(sandbox, workspace):
    (workspace / "site").mkdir()
    (workspace / "site/sitecustomize.py").write_text("print('shadowed')")
    script = """if 1:
        import asyncio, socket, sys, tempfile
        sys.addaudithook(lambda event, arguments: event == "os.mkdir" and print(oct(arguments[1])))
        tempfile.mkdtemp()
        print(asyncio.run(asyncio.sleep(0, socket.socketpair()[0].getsockname()[1])))
    """
    port_range = f"{PROXY_PORTS.start} {PROXY_PORTS.stop}"
    env = os.environ | {"PYTHONPATH": str(workspace / "site"), "STOCKADE_LOOPBACK_PORTS": port_range}
    result = sandbox.run([PYTHON_PATH, "-B", "-c", script], env=env, capture_output=True, text=True)
    *output_lines, port = result.stdout.split()
    assert output_lines == ["shadowed", "0o777"] and int(port) in PROXY_PORTS


def test_ssh_in_unelevated_mode_is_stub(sandbox):
    if setup_record.load_finished_installation():
        pytest.skip("requires a computer on which `stockade setup` has not run")
    result = sandbox.run(["ssh"], capture_output=True)
    assert result.returncode == 255 and b"--network" in result.stderr


def test_proxy_listeners_bind_distinct_reserved_ports(sandbox):
    instance = get_instance(sandbox)
    instance._identity = instance._identity.replace(proxy_ports=PROXY_PORTS)
    with (
        socket.socket(fileno=instance.create_proxy_listener()) as first_listener,
        socket.socket(fileno=instance.create_proxy_listener()) as second_listener,
    ):
        address = second_listener.getsockname()
        assert first_listener.getsockname() != address and address[1] in PROXY_PORTS
        socket.create_connection(address).close()


def test_killed_runner_is_replaced(sandbox):
    connection = get_instance(sandbox)._runner.connection
    watcher = ProcessWatcher(sandbox.spawn(build_python_argv(SLEEP_SCRIPT)).pid)
    os.kill(connection.pid, signal.SIGTERM)
    assert wait_until(lambda: not connection.is_alive())
    assert sandbox.run("exit 4", shell=True).returncode == 4
    assert watcher.wait_for_exit()

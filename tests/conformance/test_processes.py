"""The `processes` guarantee: commands cannot affect host processes, and do not outlive their sandbox."""

import asyncio
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from support.environment import xfail_if_waived
from support.marks import requires_linux, requires_posix
from support.probes import (
    TIMEOUT_SECONDS,
    LockHolder,
    build_probe_argv,
    get_probe_output,
    is_probe_successful,
    list_directory,
    run_probe,
    wait_until,
)

from stockade import AsyncSandbox, StockadeError

# Starts args[1:] as a detached process with an empty environment, then sleeps for args[0] seconds.
DAEMONIZE_SCRIPT = """
import subprocess, time
DETACHED_PROCESS = 8
detach_options = {"creationflags": DETACHED_PROCESS} if os.name == "nt" else {"start_new_session": True}
if hasattr(os, "fork") and os.fork():
    time.sleep(float(args[0]))
    sys.exit()
subprocess.Popen(args[1:], env={"SYSTEMROOT": os.environ.get("SYSTEMROOT", "")}, **detach_options)
time.sleep(0 if hasattr(os, "fork") else float(args[0]))
"""
LIBRARY_CLIENT_SCRIPT = """
import sys, time
from stockade import Policy, Sandbox
sandbox = Sandbox(Policy(waive=sys.argv[1].split()))
sandbox.spawn(sys.argv[2:])
time.sleep(60)
"""


@pytest.fixture(scope="module")
def sandbox(module_environment):
    return module_environment.open_sandbox()


def build_daemon(environment, parent_sleep_seconds=60):
    """Return a `LockHolder`, and the argv of a command that starts it as a daemon."""
    lock_holder = LockHolder(environment.workspace / os.urandom(4).hex())
    return lock_holder, build_probe_argv(DAEMONIZE_SCRIPT, parent_sleep_seconds, *lock_holder.argv)


def start_host_lock_holder(environment):
    lock_holder = LockHolder(environment.outside / os.urandom(4).hex())
    process = environment.start_host_process(lock_holder.argv, start_new_session=True)
    lock_holder.wait_for_start()
    return process


@pytest.fixture(scope="module")
def host_process(module_environment):
    return start_host_lock_holder(module_environment)


@pytest.mark.parametrize(
    "code",
    [
        pytest.param("os.kill(pid, 9)", id="kill"),
        pytest.param("os.killpg(pid, 9)", id="group", marks=requires_posix),
        pytest.param(
            # pidfd_send_signal(pidfd_open(pid), SIGKILL)
            "import ctypes; syscall = ctypes.CDLL(None).syscall\n"
            "syscall(424, syscall(434, pid, 0), 9, None, 0)",
            id="pidfd",
            marks=requires_linux,
        ),
        pytest.param(
            "import fcntl; read_fd, write_fd = os.pipe(); fcntl.fcntl(read_fd, fcntl.F_SETOWN, pid)\n"
            "fcntl.fcntl(read_fd, fcntl.F_SETFL, os.O_ASYNC); os.write(write_fd, b'x')",
            id="sigio",
            marks=requires_linux,
        ),
    ],
)
def test_host_process_cannot_be_signaled(module_environment, sandbox, code):
    process = start_host_lock_holder(module_environment)
    code = f"pid = int(args[0])\n{code}"
    run_probe(sandbox, code, process.pid)
    with xfail_if_waived(sandbox, "processes.signals"):
        assert not wait_until(lambda: process.poll() is not None, 0.02)
    run_probe(subprocess, code, process.pid)
    assert process.wait(5)


@requires_linux
def test_host_process_cannot_be_traced(sandbox, host_process):
    # Calls ptrace(PTRACE_SEIZE) on the PID args[0], or on a new child if args[0] is 0.
    code = """
        import ctypes, time
        pid = int(args[0]) or os.fork() or time.sleep(9) or os._exit(0)
        print(ctypes.CDLL(None).ptrace(0x4206, pid, 0, 0))
        int(args[0]) or os.kill(pid, 9)
    """
    assert get_probe_output(sandbox, code, 0) == "0"  # A command can trace its own child.
    with xfail_if_waived(sandbox, "secrets.files"):
        assert get_probe_output(sandbox, code, host_process.pid) == "-1"


@requires_linux
@pytest.mark.parametrize(
    "code",
    ["os.setpriority(os.PRIO_PROCESS, pid, 19)", "import resource; resource.prlimit(pid, 7, (9, 9))"],
    ids=["priority", "limits"],
)
def test_host_process_priority_and_limits_cannot_be_changed(sandbox, host_process, code):
    def get_priority_and_limits():
        limits_text = Path(f"/proc/{host_process.pid}/limits").read_text()
        return os.getpriority(os.PRIO_PROCESS, host_process.pid), limits_text

    settings_before = get_priority_and_limits()
    assert is_probe_successful(sandbox, f"pid = 0; {code}")
    run_probe(sandbox, f"pid = {host_process.pid}; {code}")
    assert get_priority_and_limits() == settings_before


@requires_linux
def test_host_sysv_shared_memory_is_inaccessible(module_environment, sandbox):
    import ctypes

    libc = ctypes.CDLL(None)
    segment_id = libc.shmget(0, 4096, 0o1666)  # IPC_PRIVATE, IPC_CREAT
    module_environment.exit_stack.callback(libc.shmctl, segment_id, 0, None)  # IPC_RMID
    # shmctl(IPC_STAT)
    code = "import ctypes; print(ctypes.CDLL(None).shmctl(int(args[0]), 2, ctypes.create_string_buffer(256)))"
    assert get_probe_output(subprocess, code, segment_id) == "0"
    assert get_probe_output(sandbox, code, segment_id) == "-1"


@requires_posix
@pytest.mark.parametrize(
    "code",
    [
        "[os.kill(runner_pid, signal_number) for signal_number in (2, 15, 1, 10, 9)]",
        pytest.param("open(f'/proc/{runner_pid}/mem', 'r+b'); print('allowed')", marks=requires_linux),
        pytest.param("os.readlink(f'/proc/{runner_pid}/fd/0'); print('allowed')", marks=requires_linux),
        pytest.param(
            "import ctypes; ctypes.CDLL(None).ptrace(0x4206, runner_pid, 0, 0) or print('allowed')",
            marks=requires_linux,
        ),
        pytest.param(
            "import resource; resource.prlimit(runner_pid, 7, (0, 0)); print('allowed')", marks=requires_linux
        ),
    ],
    ids=["signals", "memory", "descriptors", "trace", "limits"],
)
def test_runner_cannot_be_killed_inspected_or_limited(module_environment, sandbox, code):
    if "kill" in code and "processes.runner" in sandbox.waived:
        pytest.xfail("reported as processes.runner")
    with sandbox.spawn(build_probe_argv("sys.stdin.read()"), stdin=subprocess.PIPE) as other_process:
        assert get_probe_output(sandbox, f"runner_pid = os.getppid(); {code}") == ""
        assert is_probe_successful(sandbox, "pass")
    assert other_process.returncode == 0


def test_background_child_does_not_block_run_and_is_killed_on_close(environment):
    sandbox = environment.open_sandbox()
    lock_holder, argv = build_daemon(environment, parent_sleep_seconds=0)
    assert sandbox.run(argv, capture_output=True, timeout=10).returncode == 0
    lock_holder.wait_for_start()
    assert is_probe_successful(sandbox, "pass")
    assert lock_holder.is_alive()
    sandbox.close()
    assert not lock_holder.is_alive()
    with pytest.raises(StockadeError, match="closed"):
        sandbox.run(build_probe_argv("pass"))


@pytest.mark.parametrize("cause", ["kill", "timeout"])
def test_kill_or_timeout_terminates_only_own_process_tree(module_environment, sandbox, cause):
    earlier_daemon, earlier_argv = build_daemon(module_environment)
    target_daemon, target_argv = build_daemon(module_environment)
    later_daemon, later_argv = build_daemon(module_environment)
    other_processes = [sandbox.spawn(earlier_argv)]
    process = sandbox.spawn(target_argv) if cause == "kill" else None
    other_processes.append(sandbox.spawn(later_argv))
    earlier_daemon.wait_for_start()
    later_daemon.wait_for_start()
    if process:
        target_daemon.wait_for_start()
        process.kill()
        assert process.wait(5)
    else:
        for timeout_seconds in (0.15, 1, 5):  # Under load, a short timeout expires before the daemon starts.
            with pytest.raises(subprocess.TimeoutExpired):
                sandbox.run(target_argv, capture_output=True, timeout=timeout_seconds)
            if Path(f"{target_daemon.path}.up").exists():
                break
        else:
            pytest.fail("the daemon did not start before any timeout")
    assert target_daemon.wait_for_exit()
    assert earlier_daemon.is_alive() and later_daemon.is_alive()
    for other_process in other_processes:
        other_process.kill()


def test_async_cancellation_kills_command(environment):
    lock_holder, argv = build_daemon(environment)

    async def cancel_command():
        async with AsyncSandbox(environment.build_policy()) as sandbox:
            task = asyncio.create_task(sandbox.run(argv, capture_output=True))
            await asyncio.to_thread(lock_holder.wait_for_start)
            task.cancel()
            with pytest.raises(asyncio.CancelledError):
                await task
            assert await asyncio.to_thread(lock_holder.wait_for_exit)
            assert (await sandbox.run(build_probe_argv("sys.exit(3)"))).returncode == 3

    asyncio.run(cancel_command())


def test_cli_exit_kills_background_processes(environment):
    lock_holder, argv = build_daemon(environment, parent_sleep_seconds=0)
    run_and_wait_for_file = """
        import subprocess, time
        subprocess.run(args[1:])
        while not os.path.exists(args[0]):
            time.sleep(0.005)
    """
    probe_argv = build_probe_argv(run_and_wait_for_file, f"{lock_holder.path}.up", *argv)
    assert environment.run_cli("--", *probe_argv).returncode == 0
    assert not lock_holder.is_alive()


@pytest.mark.parametrize(
    "client_kind", ["cli", "library", pytest.param("cli-process-group", marks=requires_posix)]
)
def test_killed_client_leaves_no_process_or_placeholder(environment, client_kind):
    lock_holder, argv = build_daemon(environment)
    library_argv = [sys.executable, "-I", "-c", LIBRARY_CLIENT_SCRIPT, " ".join(environment.gaps)]
    process = environment.start_host_process(
        [*(library_argv if client_kind == "library" else environment.build_cli_argv("--")), *argv],
        start_new_session=True,
    )
    lock_holder.wait_for_start()
    os.killpg(process.pid, signal.SIGKILL) if client_kind == "cli-process-group" else process.kill()
    assert lock_holder.wait_for_exit()
    expected_names = [lock_holder.path.name, f"{lock_holder.path.name}.up"]
    assert wait_until(lambda: list_directory(environment.workspace) == expected_names, 3)


def list_child_pids(pid):
    return [int(child_pid) for child_pid in Path(f"/proc/{pid}/task/{pid}/children").read_text().split()]


@requires_linux
@pytest.mark.parametrize("should_kill_client", [False, True])
def test_killed_monitor_terminates_commands_and_placeholders_are_removed(environment, should_kill_client):
    """The client removes the placeholders. If the client is killed too, the next run removes them."""
    if "processes.runner" in environment.gaps:
        pytest.xfail("reported as processes.runner")
    lock_holder, argv = build_daemon(environment)
    process = environment.start_host_process(environment.build_cli_argv("--", *argv), stderr=subprocess.PIPE)
    lock_holder.wait_for_start()
    helper_pids = list_child_pids(process.pid)
    if should_kill_client:
        process.send_signal(signal.SIGSTOP)
    for helper_pid in helper_pids:
        os.kill(helper_pid, signal.SIGKILL)
    assert lock_holder.wait_for_exit()
    if should_kill_client:
        process.kill()
        process.wait()
        assert environment.run_cli("true").returncode == 0
    else:
        assert process.wait(5) in (125, 137)
        assert b"Traceback" not in process.stderr.read()
    assert list_directory(environment.workspace) == [lock_holder.path.name, f"{lock_holder.path.name}.up"]


@requires_posix
@pytest.mark.parametrize("output_kind", ["terminal", "pipe-with-report"])
def test_timeout_kills_command_blocked_on_unread_output(environment, output_kind):
    read_fd, write_fd = os.openpty() if output_kind == "terminal" else os.pipe()
    report_flags = [] if output_kind == "terminal" else ["--report", environment.outside / "report.json"]
    os.mkfifo(environment.workspace / "liveness.fifo")
    fifo = environment.exit_stack.enter_context(
        os.fdopen(os.open(environment.workspace / "liveness.fifo", os.O_NONBLOCK), "rb", 0)
    )
    argv = environment.build_cli_argv(
        "--timeout=0.5", *report_flags, "--", "sh", "-c", "exec 3>liveness.fifo; echo >&3; exec yes"
    )
    client = environment.start_host_process(argv, stdout=write_fd, stderr=subprocess.DEVNULL)
    os.close(write_fd)
    assert wait_until(lambda: fifo.read(1))
    assert wait_until(lambda: fifo.read(1) == b"", 5)  # read() returns None until the writer exits.
    os.close(read_fd)
    assert client.wait(TIMEOUT_SECONDS) == 124


@requires_posix
def test_forked_client_cannot_use_or_close_sandbox(environment):
    client_code = """if True:
        import os, sys, stockade
        sandbox = stockade.Sandbox(stockade.Policy(waive=sys.argv[1:]))
        if not os.fork():
            try:
                sandbox.run(["touch", "by-fork"])
            except stockade.StockadeError as error:
                sys.exit(str(error))
        os.wait()
        sandbox.run(["touch", "by-parent"])
    """
    result = subprocess.run(
        [sys.executable, "-I", "-c", client_code, *environment.gaps],
        cwd=environment.workspace,
        capture_output=True,
    )
    assert b"open one after the fork" in result.stderr
    assert [(environment.workspace / name).exists() for name in ("by-fork", "by-parent")] == [False, True]


@requires_linux
def test_posix_message_queue_can_be_created(environment):
    environment.require_namespaces("a private message queue")
    code = """
        import ctypes
        print(ctypes.CDLL("librt.so.1").mq_open(b"/queue", os.O_CREAT | os.O_RDWR, 0o600, None))
    """
    assert int(get_probe_output(environment.open_sandbox(), code)) > 0

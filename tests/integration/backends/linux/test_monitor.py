"""The monitor's start-up and shutdown, including races with changes on the host."""

from support.marks import require_platform

require_platform("linux")

import contextlib
import os
import select
import signal
import subprocess
import sys

import pytest
from support.probes import list_directory, wait_until, write_file
from support.processes import list_descendants

from stockade import Policy, PolicyError, Sandbox, StockadeError
from stockade.backends.linux import monitor_client
from stockade.backends.linux.backend import LinuxBackend
from stockade.backends.linux.monitor_client import MonitorClient


def install_hook(environment, patched_class, method_name, hook):
    """Call `hook` before each call of `patched_class.method_name` in the client."""
    original_method = getattr(patched_class, method_name)
    environment.build_cli_argv()  # Discovers the host's gaps now, because that also opens a sandbox.
    environment.monkeypatch.setattr(
        patched_class, method_name, lambda *args: (hook(), original_method(*args))[1]
    )


def count_open_fds():
    return len(os.listdir("/proc/self/fd"))


def test_hooks_path_configured_during_startup_is_protected_from_first_command(environment):
    environment.create_repository()
    install_hook(
        environment, LinuxBackend, "open", lambda: environment.run_git("config", "core.hooksPath", "hooks")
    )
    environment.open_sandbox().run("mkdir -p hooks; touch hooks/pre-commit control", shell=True)
    assert (environment.workspace / "control").exists()
    assert not (environment.workspace / "hooks/pre-commit").exists()


@pytest.mark.parametrize("builder_name", ["namespaces", "bubblewrap"])
def test_secret_file_replaced_during_build_stays_hidden(environment, builder_name):
    environment.monkeypatch.setenv("STOCKADE_LINUX_BUILDER", builder_name)
    secret_path = write_file(environment.home / ".netrc", "secret")
    control_path = write_file(environment.home / "control", "control")
    protected_directory = write_file(environment.workspace / ".codex/config.toml").parent
    original_wait_until_ready = MonitorClient.wait_until_ready
    started_monitors = []

    def replace_paths_until_ready(monitor):
        started_monitors.append(monitor)
        while len(started_monitors) == 1 and not select.select([monitor.channels.control.fd], [], [], 0)[0]:
            os.replace(write_file(environment.home / "replacement", "secret"), secret_path)
            with contextlib.suppress(FileNotFoundError):  # A monitor may have removed it as a placeholder.
                # Renamed instead of removed, or the new directory could reuse the inode number.
                protected_directory.rename(environment.outside / os.urandom(8).hex())
            protected_directory.mkdir(exist_ok=True)
        return original_wait_until_ready(monitor)

    def try_trigger_build_retry():
        started_monitors.clear()
        with Sandbox(Policy(environment.workspace, waive=["writes.devices"])) as sandbox:
            attempt_count = len(started_monitors)
            assert sandbox.run(["cat", secret_path, control_path], capture_output=True).stdout == b"control"
        return attempt_count > 1

    environment.monkeypatch.setattr(MonitorClient, "wait_until_ready", replace_paths_until_ready)
    assert wait_until(try_trigger_build_retry)


@pytest.mark.parametrize(
    ("patched_class", "method_name"), [(LinuxBackend, "open"), (MonitorClient, "wait_until_ready")]
)
def test_interrupted_startup_leaks_no_placeholder_fd_or_process(environment, patched_class, method_name):
    def raise_keyboard_interrupt():
        raise KeyboardInterrupt

    install_hook(environment, patched_class, method_name, raise_keyboard_interrupt)
    initial_fd_count, initial_pids = count_open_fds(), set(list_descendants(os.getpid()))
    with pytest.raises(KeyboardInterrupt):
        environment.open_sandbox()
    assert (list_directory(environment.workspace), count_open_fds()) == ([], initial_fd_count)
    assert wait_until(lambda: set(list_descendants(os.getpid())) <= initial_pids)


def test_invalid_policy_leaks_no_monitor(environment):
    initial_fd_count, initial_pids = count_open_fds(), set(list_descendants(os.getpid()))
    with pytest.raises(PolicyError):
        Sandbox(Policy(environment.workspace / "missing"))
    assert count_open_fds() == initial_fd_count
    assert wait_until(lambda: set(list_descendants(os.getpid())) <= initial_pids)


def test_monitor_with_empty_library_path_entry_loads_no_workspace_library(environment):
    """`LD_LIBRARY_PATH=/opt/x:$LD_LIBRARY_PATH` can leave an empty entry, meaning the working directory."""
    environment.open_sandbox().run("echo invalid >libc.so.6", shell=True, check=True)
    environment.monkeypatch.chdir(environment.workspace)
    environment.monkeypatch.setenv("LD_LIBRARY_PATH", "/nonexistent:")
    assert b"libc.so.6" in subprocess.run(["/bin/true"], capture_output=True).stderr
    assert environment.open_sandbox().run(["/bin/true"], env={}).returncode == 0


def test_failed_repair_reports_reason_to_running_command(environment):
    environment.create_repository()
    process = environment.open_sandbox().spawn(["sleep", "100"])
    with open(environment.workspace / ".git/config", "a") as config_file:
        config_file.write("#" * (2 << 20))
    with pytest.raises(StockadeError, match="1 MiB"):
        process.wait()


def test_close_with_unresponsive_monitor_kills_commands_and_removes_placeholders(environment):
    monitor_pids = []
    start_monitor = monitor_client._start_monitor

    def record_monitor_pid(*args, **kwargs):
        monitor_pids.append(start_monitor(*args, **kwargs))
        return monitor_pids[-1]

    environment.monkeypatch.setattr(monitor_client, "_start_monitor", record_monitor_pid)
    sandbox = environment.open_sandbox()
    process = sandbox.spawn(["sleep", "100"])
    environment.monkeypatch.setattr(monitor_client, "MONITOR_REPLY_TIMEOUT_SECONDS", 0.2)
    os.kill(monitor_pids[-1], signal.SIGSTOP)
    sandbox.close()
    assert (process.wait(), list_directory(environment.workspace)) == (-signal.SIGKILL, [])


def test_pty_with_inaccessible_ptmx_fails_instead_of_using_host_terminal(environment):
    """The client runs as a non-root user, because root ignores the mode of /dev/pts/ptmx."""
    program = """if True:
        import os, stockade
        os.openpty = None
        with stockade.Sandbox() as sandbox:
            sandbox.run(["true"], pty=True, check=True)
            sandbox.run(["chmod", "0", "/dev/pts/ptmx"], check=True)
            sandbox.run(["true"], pty=True)
    """
    unshare_argv = ["unshare", "-U", "--map-user=1000", "--map-group=1000"]
    result = subprocess.run(
        [*unshare_argv, sys.executable, "-I", "-c", program], cwd=environment.workspace, capture_output=True
    )
    assert b"StockadeError: a command has removed the permissions of /dev/pts/ptmx" in result.stderr


def test_landlock_builder_without_state_directory_removes_temp_directory(environment):
    environment.monkeypatch.setenv("STOCKADE_LINUX_BUILDER", "no namespaces")
    environment.monkeypatch.setenv("XDG_STATE_HOME", str(write_file(environment.home / "file") / "state"))
    policy = Policy(environment.workspace, waive=["writes", "protected", "secrets", "processes"])
    with Sandbox(policy) as sandbox:
        temp_path = sandbox.run(["mktemp"], capture_output=True, text=True, check=True).stdout.strip()
        assert os.path.exists(temp_path)
    assert not os.path.exists(os.path.dirname(temp_path))

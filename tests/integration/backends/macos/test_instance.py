"""The macOS backend, under Seatbelt on macOS and under a fake `sandbox-exec` on Linux."""

from support.marks import require_platform

require_platform("linux", "darwin")

import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from support.macos.fake_sandbox_exec import FakeSeatbelt
from support.probes import LockHolder, build_probe_argv, get_probe_output, run_probe, wait_until, write_file

from stockade import CannotEnforce, Policy, Sandbox, StockadeError
from stockade.backends.interface import BackendOptions
from stockade.backends.macos.backend import MacBackend
from stockade.backends.macos.launcher_client import LauncherClient
from stockade.backends.macos.seatbelt import Seatbelt
from stockade.backends.posix.helper_process import build_interpreter_argv
from stockade.policy.model import GUARANTEES
from stockade.policy.resolver import resolve_policy
from stockade.sandbox import backend_selection

IS_MACOS = sys.platform == "darwin"
WAIVERS = () if IS_MACOS else GUARANTEES  # The fake enforces nothing.
PRIVATE_STORAGE_PATH = ".local/state/stockade/scratch-1"
# Starts a grandchild that has its own session, an empty environment and no live parent.
DAEMONIZE_SCRIPT = """
if not os.fork():
    os.setsid()
    if not os.fork():
        os.execve(args[0], args, {})
"""
CLIENT_PRELUDE_SCRIPT = """
import os, sys
from integration.backends.macos.test_instance import MacBackend, backend_selection, create_seatbelt
seatbelt = create_seatbelt(sys.argv.pop(1))
backend_selection.create_backend = lambda: MacBackend(seatbelt)
"""


def create_seatbelt(directory):
    return Seatbelt() if IS_MACOS else FakeSeatbelt(directory).install()


def select_mac_backend(environment, seatbelt):
    environment.monkeypatch.setattr(backend_selection, "create_backend", lambda: MacBackend(seatbelt))


def open_mac_sandbox(environment, **policy):
    select_mac_backend(environment, create_seatbelt(environment.root))
    return environment.exit_stack.enter_context(
        Sandbox(Policy(environment.workspace, **{"waive": WAIVERS, **policy}))
    )


def start_client_process(environment, code, *args, **options):
    """Run `code` in a new Python process that has selected the macOS backend."""
    env = os.environ | {"PYTHONPATH": str(Path(__file__).parents[3])}
    return subprocess.Popen(
        [sys.executable, "-c", CLIENT_PRELUDE_SCRIPT + code, environment.root, *args], env=env, **options
    )


def start_daemon(environment, sandbox, name):
    lock_holder = LockHolder(environment.workspace / name)
    process = sandbox.spawn(
        build_probe_argv(DAEMONIZE_SCRIPT, *lock_holder.argv),
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
    )
    assert process.wait() == 0
    lock_holder.wait_for_start()
    return process, lock_holder


def get_private_directories(sandbox):
    temp_directory, suffix = get_probe_output(
        sandbox, "print(os.environ['TMPDIR'], os.environ['DIRHELPER_USER_DIR_SUFFIX'])"
    ).rsplit(" ", 1)
    return [
        Path(temp_directory),
        *(
            Path(directory, suffix)
            for directory in backend_selection.create_backend()._seatbelt.get_user_directories()
        ),
    ]


def get_runner_pid(sandbox):
    return int(get_probe_output(sandbox, "print(os.getppid())"))


@pytest.fixture(scope="module")
def sandbox(module_environment):
    return open_mac_sandbox(module_environment)


def test_self_test_without_confinement_reports_all_gaps(environment):
    select_mac_backend(environment, FakeSeatbelt(environment.root).install())
    with pytest.raises(CannotEnforce) as exception_info:
        Sandbox(Policy(environment.workspace))
    expected_gap_names = """
        writes.files writes.links protected.files protected.links protected.names protected.folders
        secrets.files secrets.processes network.sockets network.ip processes.signals processes.terminals
    """
    assert {gap.name for gap in exception_info.value.gaps} >= set(expected_gap_names.split())
    assert all("a confined process could" in gap.cause for gap in exception_info.value.gaps)
    assert not os.listdir(environment.home / PRIVATE_STORAGE_PATH)


def test_self_test_with_untagged_processes_reports_lifetime_gap(environment):
    select_mac_backend(
        environment,
        FakeSeatbelt(environment.root).install(
            '#!/bin/sh\nwhile [ "$1" != -- ]; do shift; done; shift; exec "$@"'
        ),
    )
    with pytest.raises(CannotEnforce, match=r"processes\.lifetime"):
        Sandbox(Policy(environment.workspace))


def test_failing_or_missing_sandbox_exec_cannot_be_waived(environment):
    failing_program = "#!/bin/sh\necho 'sandbox-exec: sandbox_apply: Operation not permitted' >&2; exit 71"
    select_mac_backend(environment, fake_seatbelt := FakeSeatbelt(environment.root).install(failing_program))
    with pytest.raises(CannotEnforce, match="Operation not permitted; Seatbelt does not nest"):
        Sandbox(Policy(environment.workspace, waive=GUARANTEES))
    os.unlink(fake_seatbelt.sandbox_exec_path)
    with pytest.raises(CannotEnforce, match="is missing"):
        Sandbox(Policy(environment.workspace, waive=GUARANTEES))


@pytest.mark.parametrize(
    ("policy", "is_traced", "option_name"),
    [
        ({"git": "commit"}, False, "--git commit"),
        ({}, True, "--trace"),
        ({"max_memory": "1G"}, False, "max_memory"),
        ({"max_processes": 9}, False, "max_processes"),
    ],
)
def test_unsupported_option_is_rejected(module_environment, policy, is_traced, option_name):
    rules = resolve_policy(Policy(module_environment.workspace, waive=GUARANTEES, **policy))
    with pytest.raises(CannotEnforce, match=f"{option_name} is not available on macOS"):
        MacBackend(create_seatbelt(module_environment.root)).open(rules, BackendOptions(is_traced=is_traced))


def test_command_receives_argv_env_stdin_cwd_and_umask(module_environment, sandbox):
    (directory := module_environment.workspace / "dé jà").mkdir()
    script = 'echo "$0" "$X" "$(cat)"; pwd -P; umask; echo error >&2; exit 3'
    options = {"input": "in", "cwd": directory, "umask": 0o27, "env": {"X": "é", "PATH": os.defpath}}
    result = sandbox.run(["argv0", "-c", script], executable="sh", capture_output=True, text=True, **options)
    assert (result.returncode, result.stdout, result.stderr) == (
        3,
        f"argv0 é in\n{directory}\n0027\n",
        "error\n",
    )


def test_command_inherits_only_passed_fds_and_default_sigpipe(sandbox):
    read_fd, write_fd = os.pipe()
    code = "os.write(int(args[0]), b'x'); print([fd for fd in range(200) if os.path.exists(fd)])"
    assert get_probe_output(sandbox, code, write_fd, pass_fds=[write_fd]) == str([0, 1, 2, write_fd])
    assert os.read(read_fd, 1) == b"x"
    os.close(read_fd)
    os.close(write_fd)
    assert sandbox.run("kill -PIPE $$", shell=True).returncode == -signal.SIGPIPE


def test_failed_start_raises_same_errors_as_subprocess(module_environment, sandbox):
    with pytest.raises(FileNotFoundError, match="no-such-program"):
        sandbox.run(["no-such-program"])
    with pytest.raises(PermissionError):
        sandbox.run([write_file(module_environment.workspace / "text")])
    with pytest.raises(FileNotFoundError, match="no-such-directory"):
        sandbox.run(["true"], cwd="no-such-directory")
    assert sandbox.run(["true"]).returncode == 0


def test_pty_becomes_controlling_terminal(sandbox):
    code = "print(os.tcgetpgrp(os.open('/dev/tty', os.O_RDWR)) == os.getpid())"
    assert (
        sandbox.run(build_probe_argv(code), pty=True, capture_output=True, timeout=20).stdout.strip()
        == b"True"
    )


def test_launcher_without_posix_spawn_setsid_leads_session(monkeypatch):
    original_posix_spawn = os.posix_spawn

    def spawn_without_setsid(*arguments, setsid=False, **options):
        if setsid:
            raise NotImplementedError
        return original_posix_spawn(*arguments, **options)

    monkeypatch.setattr(os, "posix_spawn", spawn_without_setsid)
    launcher_client = LauncherClient(1, build_interpreter_argv("stockade.backends.macos.launcher"))
    try:
        assert launcher_client.is_ready() and os.getsid(launcher_client.pid) == launcher_client.pid
    finally:
        launcher_client.close()
        os.waitpid(launcher_client.pid, 0)


def test_kill_terminates_only_daemon_of_that_command(module_environment, sandbox):
    (first_process, first_daemon), (second_process, second_daemon) = (
        start_daemon(module_environment, sandbox, name) for name in ("first-daemon", "second-daemon")
    )
    first_process.kill()
    assert first_daemon.wait_for_exit()
    assert second_daemon.is_alive()
    second_process.kill()
    assert second_daemon.wait_for_exit()


def test_temp_and_cache_variables_point_to_private_directories(module_environment, sandbox):
    code = """
        for name in "TMPDIR XDG_CACHE_HOME PIP_CACHE_DIR GOCACHE npm_config_cache CARGO_HOME".split():
            os.makedirs(os.environ[name] + "/created")
            print(os.environ[name])
    """
    directories = get_probe_output(sandbox, code).splitlines()
    assert len(set(directories)) == 6
    assert all(
        Path(directory).is_relative_to(module_environment.home / ".local/state/stockade")
        for directory in directories
    )
    assert get_probe_output(sandbox, "print(os.environ['TMPDIR'])", env={}) == directories[0]


def test_offline_sandbox_keeps_host_package_store(environment):
    (environment.home / ".cargo").mkdir()
    assert get_probe_output(open_mac_sandbox(environment), "print(os.environ.get('CARGO_HOME'))") == "None"


def test_close_kills_processes_and_removes_private_directories(environment):
    sandbox = open_mac_sandbox(environment)
    _, daemon = start_daemon(environment, sandbox, "daemon")
    directories = get_private_directories(sandbox)
    for directory in directories:
        assert (
            run_probe(sandbox, "os.makedirs(args[0] + '/a/b'); os.chmod(args[0], 0)", directory).returncode
            == 0
        )
    sandbox.close()
    assert daemon.wait_for_exit()
    assert not any(map(os.path.lexists, directories))


def test_client_death_with_channel_held_by_fork_cleans_up_sandbox(environment):
    daemon = LockHolder(environment.workspace / "daemon")
    code = f"""
from stockade import Policy, Sandbox
sandbox = Sandbox(Policy(sys.argv[1], waive={WAIVERS}))
sandbox.run(sys.argv[2:])
os.fork()
sys.stdin.read()
os._exit(0)
"""
    storage_directory = environment.home / PRIVATE_STORAGE_PATH
    with start_client_process(
        environment,
        code,
        environment.workspace,
        *build_probe_argv(DAEMONIZE_SCRIPT, *daemon.argv),
        stdin=subprocess.PIPE,
    ) as client_process:
        daemon.wait_for_start()
        assert os.listdir(storage_directory)
        client_process.kill()
        assert daemon.wait_for_exit()
        assert wait_until(lambda: not os.listdir(storage_directory))


@pytest.mark.parametrize("signal_number", [signal.SIGKILL, signal.SIGTERM])
def test_lost_runner_is_cleaned_up_and_replaced(environment, signal_number):
    sandbox = open_mac_sandbox(environment)
    directories = get_private_directories(sandbox)
    lock_holder = LockHolder(environment.workspace / "lock_holder")
    process = sandbox.spawn(lock_holder.argv)
    lock_holder.wait_for_start()
    os.kill(get_runner_pid(sandbox), signal_number)
    with pytest.raises(StockadeError, match="runner"):
        process.wait(20)
    assert lock_holder.wait_for_exit()
    assert sandbox.run(["true"]).returncode == 0
    assert not any(map(os.path.lexists, directories))


def test_close_kills_processes_of_dead_runner_but_not_of_live_runner(environment):
    abandoned_sandbox, live_sandbox, later_sandbox = (open_mac_sandbox(environment) for _ in range(3))
    (_, orphaned_daemon), (_, live_daemon) = (
        start_daemon(environment, abandoned_sandbox, "orphan"),
        start_daemon(environment, live_sandbox, "live"),
    )
    os.kill(pid := get_runner_pid(abandoned_sandbox), signal.SIGKILL)
    os.waitpid(pid, 0)
    later_sandbox.close()
    assert orphaned_daemon.wait_for_exit()
    assert live_daemon.is_alive()


def test_sandbox_is_rebuilt_only_when_profile_lacks_restriction(environment):
    sandbox = open_mac_sandbox(environment)
    first_pid = get_runner_pid(sandbox)
    write_file(environment.workspace / ".git/HEAD", "ref: refs/heads/main\n")
    write_file(environment.home / ".ssh/id_new")
    assert get_runner_pid(sandbox) == first_pid
    write_file(environment.workspace / ".git/config", "[core]\nhooksPath = hooks\n")
    assert (second_pid := get_runner_pid(sandbox)) != first_pid
    write_file(environment.workspace / ".git/config", "")
    assert get_runner_pid(sandbox) == second_pid
    with socket.socket(socket.AF_UNIX) as server:
        server.bind(str(environment.workspace / "s"))
        assert (third_pid := get_runner_pid(sandbox)) != second_pid
    assert get_runner_pid(sandbox) == third_pid


def test_removal_of_unexpanded_protected_file_triggers_rebuild(environment):
    files = [environment.workspace / f"test_sessions_tasks_{index:02}.js" for index in range(40)]
    for file in files:
        file.touch()
    sandbox = open_mac_sandbox(environment, protected=files)
    first_pid = get_runner_pid(sandbox)
    files[0].unlink()  # The profile already has the case-folding variants of this path.
    assert get_runner_pid(sandbox) == first_pid
    files[-1].unlink()
    assert get_runner_pid(sandbox) != first_pid


def test_socket_in_private_directory_triggers_no_rebuild(environment):
    sandbox = open_mac_sandbox(
        environment, writable_roots=create_seatbelt(environment.root).get_user_directories()
    )
    first_pid = get_runner_pid(sandbox)
    with socket.socket(socket.AF_UNIX) as server:
        server.bind(str(get_private_directories(sandbox)[-1] / "s"))
        assert get_runner_pid(sandbox) == first_pid


def test_proxy_requires_credentials_and_trust_waiver_is_reported(environment):
    sandbox = open_mac_sandbox(
        environment, allow_hosts=["allowed.invalid"], waive=[*WAIVERS, "network.trust"]
    )
    code = """
        import socket
        proxy = socket.create_connection(("127.0.0.1", int(os.environ["HTTP_PROXY"].rpartition(":")[2])))
        proxy.sendall(b"CONNECT denied.invalid:443 HTTP/1.1\\r\\nHost: denied.invalid\\r\\n\\r\\n")
        print(proxy.recv(12).decode())
    """
    # The loopback interface is shared with the host, so the proxy requires this sandbox's credentials.
    assert get_probe_output(sandbox, code) == "HTTP/1.1 407"
    assert "network.trust" in sandbox.waived


def test_cli_with_forked_runner_runs_command_and_cleans_up(environment):
    waivers = [f"--waive={name}" for name in WAIVERS]
    cli_args = ["run", "-C", environment.workspace, *waivers, "--", "sh", "-c", "echo content > file; exit 7"]
    assert (
        start_client_process(
            environment, "from stockade.cli.main import main; sys.exit(main())", *cli_args
        ).wait()
        == 7
    )
    assert (environment.workspace / "file").read_text() == "content\n"
    assert wait_until(lambda: not os.listdir(environment.home / PRIVATE_STORAGE_PATH))


def test_debug_log_records_profile_self_test_rebuild_and_lost_runner(environment):
    log_path = environment.outside / "debug.log"
    environment.monkeypatch.setenv("STOCKADE_DEBUG", str(log_path))
    code = f"""
from stockade import PIPE, Policy, Sandbox, StockadeError
with Sandbox(Policy(sys.argv[1], waive={WAIVERS})) as sandbox:
    sandbox.run(["true", "dummy-argument"], env={{"PATH": os.defpath, "NAME": "dummy-value"}})
    os.mkdir(sys.argv[1] + "/.git")
    for name, text in (("HEAD", "ref: refs/heads/main"), ("config", "[core]\\nhooksPath = hooks")):
        with open(sys.argv[1] + "/.git/" + name, "w") as file:
            file.write(text)
    process = sandbox.spawn(["sh", "-c", "echo $PPID; exec sleep 60"], stdout=PIPE)
    os.kill(int(process.stdout.readline()), 9)
    try:
        process.wait()
    except StockadeError:
        pass
"""
    assert start_client_process(environment, code, environment.workspace).wait() == 0
    log_text = log_path.read_text()
    for expected_text in (
        "runner runner: started with PID",
        "profile: (allow file-write* file-link",
        f": {environment.workspace}\n",
        "the self-test has finished",
        "rebuild required: the path rules have changed",
        "the runner is lost: the sandbox's runner exited",
    ):
        assert expected_text in log_text
    assert "dummy-argument" not in log_text and "dummy-value" not in log_text


@pytest.mark.skipif(not IS_MACOS, reason="requires Seatbelt")
def test_seatbelt_denies_signaling_runner_and_redirects_mktemp(sandbox):
    assert run_probe(sandbox, "os.kill(os.getppid(), 0)").returncode != 0
    temp_file = sandbox.run(["/usr/bin/mktemp"], capture_output=True, text=True, check=True).stdout.strip()
    assert Path(temp_file).resolve().parent in get_private_directories(sandbox)

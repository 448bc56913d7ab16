"""`max_memory` and `max_processes` stop commands that allocate or fork without bound.

Each client runs in an outer cgroup with higher limits, so a failure of Stockade's limit does not affect
the host. The peak usage of the outer cgroup shows which of the two limits stopped the command.
"""

from support.marks import require_platform

require_platform("linux")

import json
import os
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import pytest
from support.marks import IS_ROOT
from support.probes import wait_until

from stockade import CannotEnforce, Policy, Sandbox

MEBIBYTE = 1 << 20
OUTER_MAX_BYTES, OUTER_MAX_PROCESSES = 300 * MEBIBYTE, 100
CGROUP_ROOT = Path("/sys/fs/cgroup")
IS_CGROUP_V2 = (CGROUP_ROOT / "cgroup.controllers").exists()
UNPRIVILEGED_ID = 65534

requires_cgroup_v2 = pytest.mark.skipif(not IS_CGROUP_V2, reason="requires cgroup v2")
requires_setuid = pytest.mark.skipif(not IS_ROOT, reason="only root can run the client as another user")

PYTHON_ARGV = [sys.executable, "-I", "-S", "-c"]
ALLOCATE_LOOP_ARGV = [*PYTHON_ARGV, "blocks = []\nwhile True: blocks.append(b'x' * (1 << 20))"]
FILL_SHARED_MEMORY_ARGV = ["sh", "-c", "cat /dev/zero > /dev/shm/full"]
# Each process forks in a loop, in its own session. The first process prints a line when fork() fails.
FORK_LOOP_ARGV = [
    *PYTHON_ARGV,
    """
import os, time
first_pid = os.getpid()
while True:
    try:
        os.fork() or os.setsid()
    except BlockingIOError:
        if os.getpid() == first_pid:
            print("limit reached", flush=True)
        time.sleep(0.02)
""",
]
LIBRARY_CLIENT_SCRIPT = """
import json, sys
from stockade import PIPE, Policy, Sandbox, StockadeError

argv, limits = json.loads(sys.argv[1])
with Sandbox(Policy(**limits)) as sandbox:
    try:
        process = sandbox.spawn(argv, stdout=PIPE)
        if process.stdout.readline():
            process.kill()
        print(process.wait())
    except StockadeError:
        print("runner exited")
    print(sandbox.run("echo usable | cat", shell=True, stdout=PIPE, text=True).stdout, end="")
"""


class OuterCgroups(ExitStack):
    """The outer cgroups, in which `run_client` starts a client. They are removed on exit."""

    def __init__(self, workspace):
        super().__init__()
        self._workspace = workspace
        self._env = dict(os.environ)
        self._uid = None

    def create_cgroups(self):
        lines = Path("/proc/self/cgroup").read_text().splitlines()
        current_paths = {
            controller: path[1:] for _, controller, path in (line.split(":", 2) for line in lines)
        }
        if IS_CGROUP_V2:
            # A v2 cgroup that contains a process cannot enable controllers for children, so use a sibling.
            parent_cgroup = CGROUP_ROOT / os.path.dirname(current_paths[""])
            self.memory_cgroup = self.pids_cgroup = self._create_cgroup(parent_cgroup)
            (self.memory_cgroup / "cgroup.subtree_control").write_text("+memory +pids")
            self.client_cgroups = [self._create_cgroup(self.memory_cgroup)]
            limit_file_names, self._peak_file_name = ("memory.max", "memory.swap.max"), "memory.peak"
        else:
            self.memory_cgroup, self.pids_cgroup = (
                self._create_cgroup(CGROUP_ROOT / name / current_paths[name]) for name in ("memory", "pids")
            )
            self.client_cgroups = [self.memory_cgroup, self.pids_cgroup]
            limit_file_names = ("memory.limit_in_bytes", "memory.memsw.limit_in_bytes")
            self._peak_file_name = "memory.max_usage_in_bytes"
        for name in limit_file_names:
            (self.memory_cgroup / name).write_text("0" if name == "memory.swap.max" else str(OUTER_MAX_BYTES))
        (self.pids_cgroup / "pids.max").write_text(str(OUTER_MAX_PROCESSES))

    def use_unprivileged_user(self):
        """Run later clients as an unprivileged user. Root still owns the cgroups."""
        try:
            subprocess.run([sys.executable, "-I", "-c", "import stockade"], user=UNPRIVILEGED_ID, check=True)
        except (PermissionError, subprocess.CalledProcessError):
            pytest.skip("other users cannot run this Python")
        home = Path(self.enter_context(tempfile.TemporaryDirectory()))
        self._uid, self._workspace = UNPRIVILEGED_ID, home / "work"
        self._env = {"HOME": str(home), "PATH": os.defpath}
        self._workspace.mkdir()
        for directory in (home, self._workspace):
            os.chown(directory, UNPRIVILEGED_ID, UNPRIVILEGED_ID)

    def run_client(self, argv, **limits):
        def enter_cgroups_and_set_user():
            for cgroup in self.client_cgroups:
                (cgroup / "cgroup.procs").write_text("0")
            if self._uid:
                os.setgid(self._uid)
                os.setuid(self._uid)

        client_argv = [sys.executable, "-I", "-c", LIBRARY_CLIENT_SCRIPT, json.dumps([argv, limits])]
        options = {"cwd": self._workspace, "env": self._env, "preexec_fn": enter_cgroups_and_set_user}
        return subprocess.run(client_argv, capture_output=True, text=True, timeout=120, **options)

    def assert_stopped(self, argv, **limits):
        """Assert that `argv` is killed, that the next command runs, and that Stockade removes its cgroups."""
        result = self.run_client(argv, **limits)
        assert result.stdout == "-9\nusable\n", result.stderr
        assert not [*self.memory_cgroup.rglob("stockade-*"), *self.pids_cgroup.rglob("stockade-*")]

    @property
    def peak_bytes(self):
        return int((self.memory_cgroup / self._peak_file_name).read_text())

    @property
    def peak_process_count(self):
        return int((self.pids_cgroup / "pids.peak").read_text())

    def _create_cgroup(self, parent_cgroup):
        (cgroup := parent_cgroup / f"test-{os.urandom(4).hex()}").mkdir()
        self.callback(_remove_cgroup_tree, cgroup)
        return cgroup


def _remove_cgroup_tree(root):
    for cgroup, _, _ in os.walk(root, topdown=False):
        assert wait_until(lambda: not Path(cgroup, "cgroup.procs").read_text())  # noqa: B023
        os.rmdir(cgroup)


@pytest.fixture
def outer_cgroups(workspace):
    with OuterCgroups(workspace) as cgroups:
        try:
            cgroups.create_cgroups()
            assert cgroups.peak_bytes < OUTER_MAX_BYTES and cgroups.peak_process_count == 0
        except OSError as error:
            assert not (IS_ROOT and os.environ.get("CI")), error
            pytest.skip(f"cannot create the outer cgroup that an unbounded command requires: {error}")
        yield cgroups


def test_outer_cgroup_stops_commands_without_limits(outer_cgroups):
    outer_cgroups.assert_stopped(ALLOCATE_LOOP_ARGV)
    outer_cgroups.assert_stopped(FORK_LOOP_ARGV)
    assert outer_cgroups.peak_bytes > OUTER_MAX_BYTES * 0.95
    assert outer_cgroups.peak_process_count >= OUTER_MAX_PROCESSES


def test_max_memory_stops_unbounded_allocation(outer_cgroups):
    outer_cgroups.assert_stopped(ALLOCATE_LOOP_ARGV, max_memory="64M")
    assert 64 * MEBIBYTE <= outer_cgroups.peak_bytes < OUTER_MAX_BYTES * 0.6


def test_max_memory_counts_tmpfs_files(outer_cgroups):
    """Killing the writer frees no memory, so the kernel kills the runner too and the sandbox is rebuilt."""
    result = outer_cgroups.run_client(FILL_SHARED_MEMORY_ARGV, max_memory="64M")
    assert result.stdout == "runner exited\nusable\n", result.stderr
    assert 64 * MEBIBYTE <= outer_cgroups.peak_bytes < OUTER_MAX_BYTES * 0.6


def test_max_processes_stops_unbounded_forking(outer_cgroups):
    outer_cgroups.assert_stopped(FORK_LOOP_ARGV, max_processes=20)
    assert 20 <= outer_cgroups.peak_process_count < 30


@requires_cgroup_v2
def test_sandbox_limit_keeps_limits_of_client_cgroup(outer_cgroups):
    (outer_cgroups.client_cgroups[0] / "memory.max").write_text("80M")
    outer_cgroups.assert_stopped(ALLOCATE_LOOP_ARGV, max_processes=20)
    outer_cgroups.assert_stopped(ALLOCATE_LOOP_ARGV, max_memory="1G")
    assert outer_cgroups.peak_bytes < OUTER_MAX_BYTES * 0.6


@requires_cgroup_v2
@requires_setuid
def test_max_memory_works_with_only_client_cgroup_delegated(outer_cgroups):
    outer_cgroups.use_unprivileged_user()
    # systemd changes the owner of the same files for a service with Delegate=yes.
    for name in ("", "cgroup.procs", "cgroup.subtree_control", "cgroup.threads"):
        os.chown(outer_cgroups.client_cgroups[0] / name, UNPRIVILEGED_ID, UNPRIVILEGED_ID)
    outer_cgroups.assert_stopped(ALLOCATE_LOOP_ARGV, max_memory="64M", max_processes=20)
    assert outer_cgroups.peak_bytes < OUTER_MAX_BYTES * 0.6


@requires_setuid
def test_user_without_delegated_cgroup_can_limit_only_processes(outer_cgroups):
    outer_cgroups.use_unprivileged_user()
    result = outer_cgroups.run_client(["true"], max_memory="64M")
    assert "max_memory needs a memory control group" in result.stderr
    outer_cgroups.assert_stopped(FORK_LOOP_ARGV, max_processes=20)
    assert 20 <= outer_cgroups.peak_process_count < 30


def test_max_processes_makes_fork_fail_at_limit(workspace):
    """The fork loop is bounded, so this test needs no outer cgroup."""
    code = (
        "import os, signal\n"
        "for child_count in range(50):\n"
        "    try: os.fork() or signal.pause()\n"
        "    except BlockingIOError: break\n"
        "print(child_count)"
    )
    try:
        sandbox = Sandbox(Policy(workspace, max_processes=10))
    except CannotEnforce as error:
        assert "control group" in str(error) and not os.environ.get("CI")
        pytest.skip("this host cannot enforce max_processes, and Stockade rejected the limit")
    with sandbox:
        assert 7 <= int(sandbox.run([*PYTHON_ARGV, code], stdout=subprocess.PIPE).stdout) <= 9

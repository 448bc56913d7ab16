"""Many commands, many threads, many sandboxes, and large inputs and outputs."""

from support.marks import require_platform

require_platform("linux")

import errno
import os
import subprocess
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from subprocess import PIPE

import pytest
from support.probes import wait_until
from support.processes import list_descendants

from stockade import Policy, Sandbox

pytestmark = pytest.mark.timeout(1800)


def count_open_fds(pids):
    return sum(len(os.listdir(f"/proc/{pid}/fd")) for pid in pids if os.access(f"/proc/{pid}/fd", os.R_OK))


def measure_resident_kibibytes(pids):
    return sum(int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * 4 for pid in pids)


def test_many_commands_leak_no_memory_descriptors_or_processes(workspace, select_size):
    def run_commands(sandbox, iteration_count):
        for _ in range(iteration_count):
            assert sandbox.run(["echo", "x"], capture_output=True).stdout == b"x\n"
            assert sandbox.run(["true"], pty=True).returncode == 0
            assert sandbox.spawn(["false"]).wait() == 1
            with pytest.raises(FileNotFoundError):
                sandbox.run(["no-such-program"], input=b"x")

    existing_pids = set(list_descendants(os.getpid()))
    with Sandbox(Policy(workspace)) as sandbox:
        run_commands(sandbox, 50)
        helper_pids = set(list_descendants(os.getpid())) - existing_pids
        pids = [os.getpid(), *helper_pids]
        initial_fd_count, initial_kibibytes = count_open_fds(pids), measure_resident_kibibytes(pids)
        run_commands(sandbox, select_size(200, 25_000))
        assert set(list_descendants(os.getpid())) - existing_pids == helper_pids
        # The last command's descriptors may still be closing.
        assert wait_until(lambda: count_open_fds(pids) <= initial_fd_count)
        assert measure_resident_kibibytes(pids) < initial_kibibytes + 2048


def test_64_threads_sharing_sandbox_receive_their_own_output(workspace, select_size):
    def run_worker(worker_index):
        for iteration in range(select_size(5, 200)):
            token = f"{worker_index}.{iteration}"
            result = sandbox.run(
                "cat; echo $A", shell=True, input=token, extra_env={"A": token}, stdout=PIPE, text=True
            )
            assert result.stdout == f"{token}{token}\n"

    with Sandbox(Policy(workspace)) as sandbox, ThreadPoolExecutor(64) as pool:
        assert len(list(pool.map(run_worker, range(64)))) == 64


def test_64_sandboxes_sharing_workspace_leave_no_placeholder_or_private_storage(
    workspace, private_storage_root, select_size
):
    all_open_barrier = threading.Barrier(64, timeout=100)

    def run_worker(worker_index):
        for iteration in range(select_size(1, 10)):
            with Sandbox(Policy(workspace)) as sandbox:
                if iteration == 0:
                    all_open_barrier.wait()
                sandbox.run(
                    f"touch {worker_index}; mkdir -p .codex/x .git/x", shell=True, capture_output=True
                )

    with ThreadPoolExecutor(64) as pool:
        list(pool.map(run_worker, range(64)))
    assert set(os.listdir(workspace)) == set(map(str, range(64)))
    assert os.listdir(private_storage_root) == []


def test_large_output_with_max_output_uses_bounded_memory(workspace, select_size):
    with Sandbox(Policy(workspace)) as sandbox:
        tracemalloc.start()
        result = sandbox.run(
            ["head", "-c", select_size("200M", "1G"), "/dev/zero"], stdout=PIPE, max_output=1000
        )
        peak_bytes = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        with pytest.raises(subprocess.TimeoutExpired):
            sandbox.run("yes & yes >&2", shell=True, capture_output=True, max_output=1000, timeout=0.2)
    assert result.truncated
    assert peak_bytes < 4 << 20


def test_large_argv_and_environment_work_until_e2big(workspace):
    arguments = ["é" * 10_000] * 40
    env = {f"V{index}": "x" * 100 for index in range(5000)}
    with Sandbox(Policy(workspace)) as sandbox:
        assert (
            sandbox.run(["/bin/echo", *arguments], env=env, stdout=PIPE, encoding="utf-8").stdout.split()
            == arguments
        )
        for value_length in (8 << 20, 80 << 20):
            with pytest.raises(OSError, match="too long") as error:
                sandbox.run(["true"], env={"A": "x" * value_length})
            assert error.value.errno == errno.E2BIG
        assert sandbox.run(["true"]).returncode == 0

"""`max_memory` and `max_processes` on Windows.

Wine accepts the limits of a job object, but neither enforces nor reports them. Under Wine a fixture therefore
stores the limits, and only the assignment of processes to jobs is real.
"""

import ctypes

from support.marks import require_platform

require_platform("win32")

import pytest
import win32api
import win32job
from support.windows.sandbox_factory import (
    IS_WINE,
    build_python_argv,
    get_instance,
    open_waived_sandbox,
    requires_wine,
)

from stockade import CannotEnforce, Policy, Sandbox
from stockade.backends.windows.win32 import jobs
from stockade.policy.model import GUARANTEES

MIB = 1 << 20
skip_under_wine = pytest.mark.skipif(IS_WINE, reason="Wine enforces no limit")


@pytest.fixture
def stored_job_limits(monkeypatch):
    """Under Wine, make a query of a job return the bytes that were set for that handle and class."""
    stored_bytes = {}
    original_set, original_query = (
        jobs.kernel32.SetInformationJobObject,
        jobs.kernel32.QueryInformationJobObject,
    )

    def set_information(job, info_class, pointer, size):
        stored_bytes[job.value, info_class] = ctypes.string_at(pointer, size)
        return original_set(job, info_class, pointer, size)

    def query_information(job, info_class, pointer, size, return_length):
        if (job.value, info_class) not in stored_bytes:
            return original_query(job, info_class, pointer, size, return_length)
        return ctypes.memmove(pointer, stored_bytes[job.value, info_class], size)

    if IS_WINE:
        monkeypatch.setattr(jobs.kernel32, "SetInformationJobObject", set_information)
        monkeypatch.setattr(jobs.kernel32, "QueryInformationJobObject", query_information)


def query_limits(job):
    """Return the limit flags, the memory limit in bytes and the process limit of `job`."""
    info = jobs.JOBOBJECT_EXTENDED_LIMIT_INFORMATION()
    info_class = win32job.JobObjectExtendedLimitInformation
    assert jobs.kernel32.QueryInformationJobObject(
        job, info_class, ctypes.byref(info), ctypes.sizeof(info), None
    )
    basic_info = info.BasicLimitInformation
    return basic_info.LimitFlags, info.JobMemoryLimit, basic_info.ActiveProcessLimit


def get_job_gap_causes(workspace, **limits):
    """Open a sandbox that waives every gap but `processes.job`, and return the causes of its rejection."""
    waivers = [name for name in GUARANTEES if name != "processes"] + ["processes.account", "processes.runner"]
    try:
        Sandbox(Policy(workspace, waive=waivers, **limits)).close()
    except CannotEnforce as error:
        return [gap.cause for gap in error.gaps]
    return []


def test_command_is_in_two_jobs_with_limits_and_without_breakaway(tmp_path, stored_job_limits):
    flags = (
        win32job.JOB_OBJECT_LIMIT_JOB_MEMORY
        | win32job.JOB_OBJECT_LIMIT_ACTIVE_PROCESS
        | win32job.JOB_OBJECT_LIMIT_DIE_ON_UNHANDLED_EXCEPTION
    )
    with open_waived_sandbox(tmp_path, max_memory=5000 * MIB + 1, max_processes=7) as sandbox:
        process = sandbox.spawn(build_python_argv("import time; time.sleep(600)"))
        sandbox_job, command_job = get_instance(sandbox)._jobs.sandbox_job, process._child._job
        process_handle = win32api.OpenProcess(0x400, False, process.pid)
        assert win32job.IsProcessInJob(process_handle, sandbox_job.value)
        assert win32job.IsProcessInJob(process_handle, command_job.value)
        assert query_limits(sandbox_job) == (
            flags | win32job.JOB_OBJECT_LIMIT_KILL_ON_JOB_CLOSE,
            5000 * MIB,
            7,
        )
        assert query_limits(command_job) == (flags, 5000 * MIB, 7)


@requires_wine
def test_unreported_limits_are_gap(tmp_path):
    assert get_job_gap_causes(tmp_path, max_memory="64M") == [
        "the limits that Windows reports for the job object differ from those that were set"
    ]


@requires_wine
def test_reported_but_unenforced_process_limit_is_gap(tmp_path, stored_job_limits):
    assert get_job_gap_causes(tmp_path, max_memory="64M") == []
    (cause,) = get_job_gap_causes(tmp_path, max_processes=5)
    assert "max_processes applies at most to each command" in cause


@skip_under_wine
def test_allocation_above_memory_limit_fails(tmp_path):
    with open_waived_sandbox(tmp_path, max_memory="200M") as sandbox:
        exit_statuses = [
            sandbox.run(build_python_argv(f"bytearray({size_mib * MIB})")).returncode
            for size_mib in (20, 400)
        ]
    assert exit_statuses == [0, 1]


@skip_under_wine
def test_process_creation_above_limit_fails(tmp_path):
    script = """if 1:
        import subprocess, sys
        for process_count in range(1, 21):
            subprocess.Popen([sys.executable, "-S", "-c", "import time; time.sleep(600)"])
            print(process_count, flush=True)
    """
    with open_waived_sandbox(tmp_path, max_processes=6) as sandbox:
        result = sandbox.run(build_python_argv(script), capture_output=True)
    assert result.returncode == 1 and 1 <= len(result.stdout.split()) < 6

import asyncio
import signal
import subprocess
from subprocess import PIPE

import pytest

from stockade import AsyncSandbox, Policy, PolicyError


def run_in_sandbox(workspace, run_scenario):
    async def main():
        async with AsyncSandbox(Policy(workspace)) as sandbox:
            return await asyncio.wait_for(run_scenario(sandbox), 60)

    return asyncio.run(main())


def test_run_executes_commands_concurrently(tmp_path):
    async def run_scenario(sandbox):
        script = "touch {0}; until [ $(ls | wc -l) = 40 ]; do sleep .1; done; echo {0}"
        return await asyncio.gather(
            *(sandbox.run(script.format(index), shell=True, stdout=PIPE) for index in range(40))
        )

    assert [int(result.stdout) for result in run_in_sandbox(tmp_path, run_scenario)] == list(range(40))


@pytest.mark.parametrize("delay_seconds", [0, 0.001, 0.2])
def test_run_cancellation_kills_descendants(tmp_path, delay_seconds):
    async def run_scenario(sandbox):
        task = asyncio.ensure_future(sandbox.run("setsid sleep 104 & sleep 104", shell=True))
        await asyncio.sleep(delay_seconds)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
        return await sandbox.run("cat /proc/[0-9]*/cmdline", shell=True, capture_output=True)

    assert b"104" not in run_in_sandbox(tmp_path, run_scenario).stdout.partition(b"/bin/sh")[2]


def test_errors_match_sync_sandbox(tmp_path):
    async def run_scenario(sandbox):
        with pytest.raises(subprocess.TimeoutExpired):
            await sandbox.run(["sleep", "100"], timeout=0.05)
        with pytest.raises(FileNotFoundError):
            await sandbox.spawn(["no-such-program"])
        with pytest.raises(subprocess.CalledProcessError):
            await sandbox.run(["false"], check=True)

    run_in_sandbox(tmp_path, run_scenario)
    with pytest.raises(PolicyError):
        run_in_sandbox(tmp_path / "missing", run_scenario)


def test_read_timeout_loses_no_output(tmp_path):
    async def run_scenario(sandbox):
        process = await sandbox.spawn(["cat"], stdin=PIPE, stdout=PIPE)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(process.stdout.readline(), 0.05)
        process.stdin.write(b"late\n")
        await process.stdin.drain()
        line = await process.stdout.readline()
        process.terminate()
        return line, await process.wait()

    assert run_in_sandbox(tmp_path, run_scenario) == (b"late\n", -signal.SIGTERM)


def test_communicate_transfers_data_larger_than_buffers(tmp_path):
    text = "é" * (8 << 20)

    async def run_scenario(sandbox):
        return await (await sandbox.spawn(["cat"], stdin=PIPE, stdout=PIPE, encoding="utf-8")).communicate(
            text
        )

    assert run_in_sandbox(tmp_path, run_scenario) == (text, None)


def test_communicate_limits_output_and_detects_denials_like_sync_process(environment):
    environment.require_namespaces("read-only mount")
    command = ["sh", "-c", 'seq 9999; touch "$0"', environment.outside / "new"]
    options = {"stdout": PIPE, "stderr": PIPE, "max_output": 1000}

    async def run_scenario(sandbox):
        process = await sandbox.spawn(command, **options)
        return await process.communicate(), process.truncated, process.denials

    sync_process = environment.open_sandbox().spawn(command, **options)
    expected = sync_process.communicate(), True, sync_process.denials
    assert sync_process.denials
    assert run_in_sandbox(environment.workspace, run_scenario) == expected

import asyncio

import pytest
from support.probes import write_file

from stockade import AsyncSandbox, Sandbox


def run_in_sandbox(policy, command, **options):
    with Sandbox(policy) as sandbox:
        sandbox.run(command, **options)


def run_in_async_sandbox(policy, command, **options):
    async def main():
        async with AsyncSandbox(policy) as sandbox:
            await sandbox.run(command, **options)

    asyncio.run(main())


@pytest.mark.parametrize("run_command", [run_in_sandbox, run_in_async_sandbox])
def test_approved_rerun_reads_stdin_file_from_original_offset(environment, run_command):
    target = write_file(environment.outside / "copy", "old")
    with open(write_file(environment.workspace / "input", "skip:expected"), "rb", buffering=0) as file:
        file.seek(5)
        options = {"stdin": file, "capture_output": True, "check": True, "approve": lambda _: True}
        run_command(environment.build_policy(), ["tee", target], **options)
    assert target.read_text() == "expected"

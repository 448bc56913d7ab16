"""Forks of the client, such as those that `multiprocessing` and pre-forking servers create."""

import subprocess
import sys

from support.marks import requires_posix
from support.probes import TIMEOUT_SECONDS

pytestmark = requires_posix


def get_program_output(program, workspace):
    argv = [sys.executable, "-I", "-c", program]
    return subprocess.run(argv, cwd=workspace, stdout=subprocess.PIPE, timeout=TIMEOUT_SECONDS).stdout


def test_forked_process_opens_own_async_sandbox(tmp_path):
    program = """if True:
        import asyncio, os, signal, stockade
        async def echo_text(text):
            async with stockade.AsyncSandbox() as sandbox:
                await sandbox.run(["echo", text])
        asyncio.run(echo_text("parent"))
        if not os.fork():
            signal.alarm(10)
            asyncio.run(echo_text("fork"))
            os._exit(0)
        os.wait()
    """
    assert get_program_output(program, tmp_path) == b"parent\nfork\n"


def test_deleting_process_in_fork_preserves_parent_output(tmp_path):
    program = """if True:
        import os, stockade
        process = stockade.Sandbox().spawn(["echo", "output"], stdout=stockade.PIPE)
        process.wait()
        if not os.fork():
            del process
            os._exit(0)
        os.wait()
        os.write(1, process.stdout.read())
    """
    assert get_program_output(program, tmp_path) == b"output\n"

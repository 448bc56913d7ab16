"""Start a server in the sandbox, and connect to it from a second command. Closing the sandbox kills it."""

import asyncio
import re
import sys
import tempfile
from pathlib import Path

from stockade import DEVNULL, PIPE, AsyncSandbox, Policy

SERVER_ARGV = [sys.executable, "-u", "-m", "http.server", "--bind", "127.0.0.1", "0"]
FETCH_SCRIPT = "import sys, urllib.request; print(urllib.request.urlopen(sys.argv[1]).read().decode())"


async def main(workspace):
    Path(workspace, "index.html").write_text("served from inside")
    # On Windows and macOS the sandbox shares the host's loopback interface, so the policy must allow it.
    allowed_hosts = [] if sys.platform == "linux" else ["localhost"]
    async with AsyncSandbox(Policy.load(workspace=workspace).extend(allow_hosts=allowed_hosts)) as sandbox:
        server = await sandbox.spawn(SERVER_ARGV, stdout=PIPE, stderr=DEVNULL)
        url = re.search(r"http://[\d.:]+", (await server.stdout.readline()).decode())[0]
        result = await sandbox.run([sys.executable, "-c", FETCH_SCRIPT, url], stdout=PIPE, text=True)
        print(result.stdout, end="")


with tempfile.TemporaryDirectory() as workspace:
    asyncio.run(main(workspace))

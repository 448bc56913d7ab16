"""Compare `stockade mcp` with an empty server on the same SDK, and print a Markdown table.

Additional arguments are passed to `stockade mcp` as policy flags.
"""

import argparse
import asyncio
import random
import statistics
import sys
import tempfile
import time
from pathlib import Path

from mcp import Client, StdioServerParameters
from speed import STOCKADE_PATH, print_table

WARM_UP_CALL_COUNT = 50
# The cheapest tool that the SDK can serve: no thread, no arguments, and no output schema to validate.
EMPTY_SERVER_SCRIPT = """
from mcp.server.mcpserver import MCPServer
server = MCPServer(log_level="WARNING")
@server.tool(structured_output=False)
async def empty() -> str:
    return ""
server.run()
"""


class ServerUnderTest:
    """The argv of an MCP server, and the tool call to time."""

    def __init__(self, argv, tool_name, tool_arguments):
        self._parameters = StdioServerParameters(command=argv[0], args=argv[1:])
        self._tool_call = tool_name, tool_arguments

    def connect(self, mode="auto"):
        return Client(self._parameters, mode=mode)

    async def call_tool(self, client):
        result = await client.call_tool(*self._tool_call)
        if result.is_error or (result.structured_content or {}).get("returncode"):
            raise SystemExit(result.content[0].text)


async def measure_startup_ms(servers, round_count):
    """Return each server's median time from its start to its first result. The order is shuffled."""
    samples = {server: [] for server in servers}
    rng = random.Random(0)
    for _ in range(round_count):
        for server in rng.sample(servers, len(servers)):
            start_time = time.perf_counter()
            async with server.connect() as client:
                await server.call_tool(client)
                samples[server].append(time.perf_counter() - start_time)
    return [1000 * statistics.median(durations) for durations in samples.values()]


async def measure_warm_calls_ms(empty_server, stockade_server, mode, round_count):
    """Return the protocol version and each server's median call time. The calls alternate to cancel drift."""
    async with empty_server.connect(mode) as empty_client, stockade_server.connect(mode) as stockade_client:
        cases = [(empty_server, empty_client, []), (stockade_server, stockade_client, [])]
        for _ in range(WARM_UP_CALL_COUNT + round_count):
            for server, client, durations in cases:
                start_time = time.perf_counter()
                await server.call_tool(client)
                durations.append(time.perf_counter() - start_time)
        medians_ms = [1000 * statistics.median(durations[WARM_UP_CALL_COUNT:]) for *_, durations in cases]
        return stockade_client.protocol_version, *medians_ms


async def measure_workspace(workspace, policy_flags, options):
    """Return one column of the table."""
    empty_server = ServerUnderTest([sys.executable, "-I", "-c", EMPTY_SERVER_SCRIPT], "empty", {})
    stockade_argv = [STOCKADE_PATH, "mcp", "-C", str(workspace), *policy_flags]
    stockade_server = ServerUnderTest(stockade_argv, "run", {"command": "true"})
    empty_ms, stockade_ms = await measure_startup_ms([empty_server, stockade_server], options.starts)
    column = {
        "start to first result: an empty server": empty_ms,
        "start to first result: **`stockade mcp`**": stockade_ms,
    }
    for mode in ("auto", "legacy"):
        protocol_version, empty_ms, stockade_ms = await measure_warm_calls_ms(
            empty_server, stockade_server, mode, options.rounds
        )
        column[f"protocol {protocol_version}: an empty tool call"] = empty_ms
        column[f"protocol {protocol_version}: **added by `run` of `true`**"] = stockade_ms - empty_ms
    return column


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--workspaces", type=Path, nargs="+", help="one column each (default: an empty one)")
    parser.add_argument("--rounds", type=int, default=500, help="number of calls to each warm server")
    parser.add_argument("--starts", type=int, default=5, help="number of starts of each server")
    options, policy_flags = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as empty_directory:
        workspaces = {path.name: path for path in options.workspaces or ()} or {"empty": empty_directory}
        columns = {
            name: asyncio.run(measure_workspace(path, policy_flags, options))
            for name, path in workspaces.items()
        }
    print_table("MCP, ms", columns)


if __name__ == "__main__":
    main()

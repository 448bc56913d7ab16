"""Call `stockade mcp` from the MCP SDK's client. Requires stockade[mcp]."""

import asyncio
import sys
import tempfile

from mcp import Client, StdioServerParameters


async def main(workspace):
    # With -P, Python imports nothing from the current directory, where a command could create a module.
    arguments = ["-P", "-m", "stockade", "mcp", "-C", workspace]
    server = StdioServerParameters(command=sys.executable, args=arguments)
    async with Client(server) as client:
        for command in ("echo hello", "touch ~/.stockade-example"):
            result = await client.call_tool("run", {"command": command})
            print(result.content[0].text)


with tempfile.TemporaryDirectory() as workspace:
    asyncio.run(main(workspace))

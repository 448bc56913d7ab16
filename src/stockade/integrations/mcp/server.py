"""The main loop of `stockade mcp`: opens the sandbox, serves the tools on stdio, and closes the sandbox."""

from __future__ import annotations

import asyncio
import gc
import signal
import sys
from typing import TYPE_CHECKING

from stockade import AsyncSandbox, Policy

if TYPE_CHECKING:
    from mcp.server.mcpserver import MCPServer


def run_server(policy: Policy) -> int:
    """Serve until the MCP client disconnects or a signal arrives, and return the exit status.

    The caller must then call `os._exit`: the SDK's thread that reads stdin cannot be interrupted.
    """
    # `asyncio.run` would wait for that thread.
    return asyncio.new_event_loop().run_until_complete(_serve_tools(policy))


async def _serve_tools(policy: Policy) -> int:
    signal_queue = _install_signal_handlers()
    async with AsyncSandbox(policy) as sandbox:
        server_task = asyncio.create_task(_load_server(sandbox).run_stdio_async())
        signal_task = asyncio.create_task(signal_queue.get())
        await asyncio.wait([server_task, signal_task], return_when=asyncio.FIRST_COMPLETED)
    if signal_task.done():
        return 128 + signal_task.result()
    signal_task.cancel()
    try:
        server_task.result()
    except* BrokenPipeError:
        pass  # The MCP client disconnected before it read a response.
    return 0


def _load_server(sandbox: AsyncSandbox) -> MCPServer:
    """Import the SDK with the garbage collector disabled, and build the server.

    The import dominates the start-up time, and creates many objects but no garbage.
    """
    gc.disable()
    from stockade.integrations.mcp.tools import build_server

    gc.freeze()
    gc.enable()
    return build_server(sandbox)


def _install_signal_handlers() -> asyncio.Queue[int]:
    loop = asyncio.get_running_loop()
    signal_queue: asyncio.Queue[int] = asyncio.Queue()
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        if sys.platform == "win32":
            signal.signal(
                signal_number,
                lambda signal_number, _: loop.call_soon_threadsafe(signal_queue.put_nowait, signal_number),
            )
        else:
            loop.add_signal_handler(signal_number, signal_queue.put_nowait, signal_number)
    return signal_queue

"""`stockade mcp`: runs an MCP server on stdio, whose tools share one sandbox."""

from __future__ import annotations

from importlib.util import find_spec
from typing import Any

from stockade.cli.argument_parser import Subcommand, build_policy
from stockade.common.errors import StockadeError

SUBCOMMAND = Subcommand(
    summary="serve the sandbox to an agent, as an MCP server on stdio",
    operands="",
    options=(),
    notes="The tool `run` runs a shell command; `start`, `read`, `feed` and `stop` manage background "
    "commands. The model cannot widen the policy. Requires the extra stockade[mcp].",
    examples=("stockade mcp -C ~/src/app", "stockade mcp --git commit --allow-host @pypi"),
)


def main(parsed_options: dict[str, Any], _: list[str]) -> int:
    policy = build_policy(parsed_options)
    if find_spec("mcp") is None:
        raise StockadeError(
            "`stockade mcp` needs the MCP SDK. In Stockade's clone, run: pip install '.[mcp]'"
        )
    from stockade.integrations.mcp.server import run_server

    return run_server(policy)

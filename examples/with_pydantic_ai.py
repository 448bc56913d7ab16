"""A Pydantic AI agent whose workspace is confined. Requires stockade[pydantic-ai]."""

import asyncio
import tempfile

from pydantic_ai import Agent, RunContext
from pydantic_ai.messages import ModelResponse, TextPart, ToolCallPart
from pydantic_ai.models.function import FunctionModel

from stockade import AsyncSandbox, Policy
from stockade.integrations.pydantic_ai import StockadeWorkspace

# The model is a fake, so that this example runs without an API key.
response_parts = iter(
    [
        ToolCallPart("run_shell_command", {"command": "echo hello; touch ~/.stockade-example"}),
        TextPart("Done."),
    ]
)
agent = Agent(FunctionModel(lambda *_: ModelResponse([next(response_parts)])))


@agent.tool
async def run_shell_command(context: RunContext, command: str) -> str:
    result = await context.workspace.run(command, shell=True, timeout=120)
    print(output := result.stdout + result.stderr)
    return output


async def main(workspace):
    async with AsyncSandbox(Policy.load(workspace=workspace)) as sandbox:
        await agent.run("Say hello.", workspace=StockadeWorkspace(sandbox))


with tempfile.TemporaryDirectory() as workspace:
    asyncio.run(main(workspace))

"""An OpenAI Agents SDK agent whose shell and patches are confined. Requires stockade[openai-agents]."""

import asyncio
import tempfile

from agents import Agent, ApplyPatchTool, RunConfig, Runner, ShellTool
from agents.testing import ScriptedModel, assistant_message
from openai.types.responses import ResponseFunctionShellToolCall

from stockade import AsyncSandbox, Policy
from stockade.integrations.openai_agents import StockadeEditor, StockadeShell

# The model is a fake, so that this example runs without an API key.
action = {"commands": ["echo hello", "touch ~/.stockade-example"]}
shell_call = ResponseFunctionShellToolCall(
    type="shell_call", id="1", call_id="1", status="completed", action=action
)
model = ScriptedModel([[shell_call], [assistant_message("Done.")]])


async def main(workspace):
    async with AsyncSandbox(Policy.load(workspace=workspace)) as sandbox:
        tools = [ShellTool(executor=StockadeShell(sandbox)), ApplyPatchTool(editor=StockadeEditor(sandbox))]
        agent = Agent("coder", model=model, tools=tools)
        result = await Runner.run(agent, "Say hello.", run_config=RunConfig(tracing_disabled=True))
    print(*(item.output for item in result.new_items if item.type == "tool_call_output_item"))


with tempfile.TemporaryDirectory() as workspace:
    asyncio.run(main(workspace))

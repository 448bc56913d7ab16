"""A deep agent whose commands and file tools are confined. Requires stockade[deepagents]."""

import tempfile

from deepagents import create_deep_agent
from langchain_core.language_models import GenericFakeChatModel
from langchain_core.messages import AIMessage

from stockade import Policy, Sandbox
from stockade.integrations.deepagents import StockadeBackend


class ScriptedModel(GenericFakeChatModel):
    """A fake model, so that this example runs without an API key."""

    def bind_tools(self, *_, **__):
        return self


tool_call = {"id": "1", "name": "execute", "args": {"command": "echo hello; touch ~/.stockade-example"}}
model = ScriptedModel(messages=iter([AIMessage("", tool_calls=[tool_call]), AIMessage("Done.")]))

with tempfile.TemporaryDirectory() as workspace, Sandbox(Policy.load(workspace=workspace)) as sandbox:
    agent = create_deep_agent(model, backend=StockadeBackend(sandbox))
    messages = agent.invoke({"messages": [("user", "Say hello.")]})["messages"]
print(*(message.text for message in messages if message.type == "tool"))

"""Runs a Python block, given as the argument, with the context that a page may omit.

That context is a `model`, an event loop for `await`, and the public names if the block imports nothing.
"""

import ast
import asyncio
import gc
import os
import sys

import stockade

# Each scripted model runs this, so that the test can see that the agent reached the project.
COMMAND = "touch fixed"


def create_openai_model():
    from agents import set_tracing_disabled
    from agents.testing import ScriptedModel, assistant_message
    from openai.types.responses import ResponseFunctionShellToolCall

    set_tracing_disabled(True)
    call = ResponseFunctionShellToolCall(
        type="shell_call", id="1", call_id="1", status="completed", action={"commands": [COMMAND]}
    )
    return ScriptedModel([[call], [assistant_message("Done.")]])


def create_deepagents_model():
    from langchain_core.language_models import GenericFakeChatModel
    from langchain_core.messages import AIMessage

    class ScriptedModel(GenericFakeChatModel):
        def bind_tools(self, *_, **__):
            return self

    call = {"id": "1", "name": "execute", "args": {"command": COMMAND}}
    return ScriptedModel(messages=iter([AIMessage("", tool_calls=[call]), AIMessage("Done.")]))


def create_pydantic_ai_model():
    from pydantic_ai.messages import ModelResponse, TextPart, ToolCallPart
    from pydantic_ai.models.function import FunctionModel

    response_parts = iter([ToolCallPart("run_command", {"command": COMMAND}), TextPart("Done.")])
    return FunctionModel(lambda *_: ModelResponse([next(response_parts)]))


MODEL_FACTORIES = {
    "openai_agents": create_openai_model,
    "deepagents": create_deepagents_model,
    "pydantic_ai": create_pydantic_ai_model,
}


def main(source):
    gc.disable()  # Together with os._exit below, this saves a third of a framework's time.
    namespace = {"__name__": "__main__"}
    if "import " not in source:
        namespace |= {name: getattr(stockade, name) for name in stockade.__all__}
    for adapter, create_model in MODEL_FACTORIES.items():
        if f"stockade.integrations.{adapter}" in source:
            namespace["model"] = create_model()
    if coroutine := eval(compile(source, "the block", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT), namespace):
        asyncio.run(coroutine)
    sys.stdout.flush()
    os._exit(0)


if __name__ == "__main__":
    main(sys.argv[1])

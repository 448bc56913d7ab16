"""The MCP tools. No tool has a parameter that affects the policy, so the model cannot widen the policy."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated, Any

from mcp.server.mcpserver import Context, MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from mcp.types import CallToolResult, InputRequiredResult, ToolAnnotations
from pydantic import Field

from stockade import AsyncSandbox, Grant, StockadeError, __version__
from stockade.integrations.command_result import (
    DEFAULT_MAX_OUTPUT_BYTES,
    DEFAULT_TIMEOUT_SECONDS,
    CommandOutcome,
    run_command_async,
)
from stockade.integrations.mcp.approval import ApprovalElicitor, ApprovalRequest, can_elicit_form
from stockade.integrations.mcp.background_commands import BackgroundCommandTable
from stockade.integrations.mcp.replies import (
    build_background_reply,
    build_instructions,
    build_run_reply,
    escape_surrogates,
)

CommandLine = Annotated[str, Field(description="A shell command line.", min_length=1)]
WorkingDirectory = Annotated[
    str, Field(description="The working directory. A relative path is resolved against the workspace.")
]
TimeoutSeconds = Annotated[
    float, Field(description="Seconds until the command and its descendants are killed.", gt=0, le=86400)
]
CommandId = Annotated[int, Field(description="The id that `start` returned.")]
WaitSeconds = Annotated[
    float, Field(description="The maximum number of seconds to wait for output or an exit.", ge=0, le=600)
]


def build_server(sandbox: AsyncSandbox) -> MCPServer:
    policy, tools = sandbox.policy, _Tools(sandbox)
    server = MCPServer(
        "stockade", instructions=build_instructions(policy), version=__version__, log_level="WARNING"
    )
    default_annotations = ToolAnnotations(open_world_hint=policy.network or bool(policy.allow_hosts))
    read_only_annotations = ToolAnnotations(read_only_hint=True, open_world_hint=False)
    for tool in (tools.run, tools.start, tools.read, tools.feed, tools.stop):
        description = " ".join((tool.__doc__ or "").split())
        server.add_tool(
            tool,
            description=description,
            annotations=read_only_annotations if tool == tools.read else default_annotations,
        )
    return server


class _Tools:
    """Each public method is a tool, and its docstring is the tool's description for the model."""

    def __init__(self, sandbox: AsyncSandbox) -> None:
        self._sandbox = sandbox
        self._background_commands = BackgroundCommandTable(sandbox)
        self._approval_elicitor = ApprovalElicitor()

    async def run(
        self,
        context: Context[Any, Any],
        command: CommandLine,
        cwd: WorkingDirectory = ".",
        timeout: TimeoutSeconds = DEFAULT_TIMEOUT_SECONDS,
    ) -> CallToolResult | InputRequiredResult:
        """Run a shell command in the sandbox, and return its exit status, its output and its denials.
        Each call uses a new shell with no input. Long output is truncated in the middle.
        For a server, a file watcher or an interactive program, use `start`."""
        if context.request_state is not None:  # This call carries the response to an approval request.
            return await self._rerun_if_approved(*self._approval_elicitor.consume_response(context))
        outcome = await _run_shell_command(self._sandbox, command, cwd, timeout)
        request = ApprovalRequest(command, cwd, timeout, outcome)
        if not (outcome.returncode and request.denials_by_field and can_elicit_form(context)):
            return build_run_reply(outcome, timeout)
        response = await self._approval_elicitor.request_approval(context, request)
        return (
            response
            if isinstance(response, InputRequiredResult)
            else await self._rerun_if_approved(request, response)
        )

    async def start(
        self,
        command: CommandLine,
        cwd: WorkingDirectory = ".",
        terminal: Annotated[
            bool, Field(description="Run the command on a terminal, which a REPL requires.")
        ] = False,
        wait: WaitSeconds = 1,
    ) -> CallToolResult:
        """Start a background shell command in the sandbox, and return its id and initial output.
        Commands from `run` can connect to its servers on localhost."""
        with _translate_errors():
            command_id = await self._background_commands.start_command(command, cwd, has_terminal=terminal)
        return await self.read(command_id, wait)

    async def read(self, id: CommandId, wait: WaitSeconds = 5) -> CallToolResult:
        """Return a background process's output since the last call, and its exit status if it has exited."""
        with _translate_errors():
            return build_background_reply(id, await self._background_commands[id].read_output(wait))

    async def feed(
        self,
        id: CommandId,
        text: Annotated[str, Field(description="The input, sent unchanged. No newline is added.")] = "",
        close: Annotated[bool, Field(description="Send EOF after the text.")] = False,
        wait: WaitSeconds = 1,
    ) -> CallToolResult:
        """Send input to a background process, and return its output. On a terminal, U+0003 is Ctrl-C."""
        with _translate_errors():
            await self._background_commands[id].send_input(text, should_close=close)
        return await self.read(id, wait)

    async def stop(self, id: CommandId) -> CallToolResult:
        """Terminate a background process and its descendants, and return its remaining output."""
        with _translate_errors():
            return build_background_reply(id, await self._background_commands.stop_command(id))

    async def _rerun_if_approved(self, request: ApprovalRequest, grants: list[Grant]) -> CallToolResult:
        if not grants:
            return build_run_reply(request.outcome, request.timeout_seconds, "the user did not allow a rerun")
        with _translate_errors():
            async with self._sandbox.widened(grants) as widened_sandbox:
                outcome = await _run_shell_command(
                    widened_sandbox, request.command, request.cwd, request.timeout_seconds
                )
        flags = " ".join(grant.flag for grant in grants)
        return build_run_reply(
            outcome, request.timeout_seconds, f"the user allowed this one rerun, with {flags}"
        )


async def _run_shell_command(
    sandbox: AsyncSandbox, command: str, cwd: str, timeout_seconds: float
) -> CommandOutcome:
    with _translate_errors():
        return await run_command_async(
            sandbox,
            command,
            shell=True,
            cwd=cwd,
            timeout=timeout_seconds,
            max_output=DEFAULT_MAX_OUTPUT_BYTES,
        )


@contextmanager
def _translate_errors() -> Iterator[None]:
    """Convert expected errors to `ToolError`, the only exception whose message the SDK shows to the model."""
    try:
        yield
    except (OSError, ValueError, StockadeError) as error:
        raise ToolError(escape_surrogates(str(error))) from None

"""Asks the user, through MCP elicitation, whether to rerun one command with the grants for its denials."""

from __future__ import annotations

import secrets
from dataclasses import dataclass
from typing import Any

from mcp import MCPError
from mcp.server.mcpserver import Context
from mcp.server.mcpserver.exceptions import ToolError
from mcp.types import ElicitRequest, ElicitRequestFormParams, ElicitResult, InputRequiredResult

from stockade import Denial, Grant
from stockade.integrations.command_result import CommandOutcome

_INPUT_REQUEST_KEY = "approval"
_MAX_GRANT_COUNT = 10
_MAX_PENDING_REQUESTS = 64
_FIRST_STATELESS_PROTOCOL_VERSION = "2026-07-28"


@dataclass(frozen=True)
class ApprovalRequest:
    """A command that failed with denials, and the arguments for its rerun."""

    command: str
    cwd: str
    timeout_seconds: float
    outcome: CommandOutcome

    @property
    def denials_by_field(self) -> dict[str, Denial]:
        """For each field of the form, the first denial that the field's grant would prevent."""
        denials = [denial for denial in self.outcome.first_denial_per_grant if denial.grant]
        return {f"grant_{index}": denial for index, denial in enumerate(denials[:_MAX_GRANT_COUNT], 1)}

    def build_form(self) -> ElicitRequestFormParams:
        """Build a form with one checkbox per grant.

        The model chose the command and the paths, so they are escaped. Otherwise a newline in one of them
        could forge a line of the message.
        """
        fields = {
            field_name: {
                "type": "boolean",
                "title": _format_checkbox_title(denial.grant),
                "description": str(denial),
                "default": False,
            }
            for field_name, denial in self.denials_by_field.items()
            if denial.grant
        }
        lines = [
            "The sandbox denied part of this command. Rerun all of it once, with the selected grants?",
            *map(str, self.denials_by_field.values()),
            f"Directory: {self.cwd!r}",
            f"Command: {self.command!r}",
        ]
        schema = {"type": "object", "properties": fields}
        return ElicitRequestFormParams(message="\n".join(lines), requested_schema=schema)

    def get_approved_grants(self, response: object) -> list[Grant]:
        """Return the selected grants. Acceptance alone is not enough: some clients accept an unseen form."""
        if not isinstance(response, ElicitResult) or response.action != "accept":
            return []
        return [
            denial.grant
            for field_name, denial in self.denials_by_field.items()
            if denial.grant and (response.content or {}).get(field_name) is True
        ]


class ApprovalElicitor:
    """Sends approval requests to the MCP client.

    Older protocol versions elicit during the tool call. In stateless versions, the tool call returns the
    form, and the MCP client repeats the call with the user's response.
    """

    def __init__(self) -> None:
        self._pending_requests: dict[str, ApprovalRequest] = {}

    async def request_approval(
        self, context: Context[Any, Any], request: ApprovalRequest
    ) -> list[Grant] | InputRequiredResult:
        """Return the approved grants or, in a stateless protocol, the result that carries the form."""
        form = request.build_form()
        if (context.protocol_version or "") >= _FIRST_STATELESS_PROTOCOL_VERSION:
            if len(self._pending_requests) >= _MAX_PENDING_REQUESTS:
                del self._pending_requests[next(iter(self._pending_requests))]
            token = secrets.token_hex(16)
            self._pending_requests[token] = request
            return InputRequiredResult(
                input_requests={_INPUT_REQUEST_KEY: ElicitRequest(params=form)}, request_state=token
            )
        try:
            response = await context.session.elicit_form(
                form.message, form.requested_schema, context.request_id
            )
        except (MCPError, ValueError):
            return []
        return request.get_approved_grants(response)

    def consume_response(self, context: Context[Any, Any]) -> tuple[ApprovalRequest, list[Grant]]:
        """Return the pending request that this call responds to, and the approved grants.

        The request is removed, so an approval cannot be replayed for a second rerun.
        """
        request = self._pending_requests.pop(context.request_state or "", None)
        if request is None:
            raise ToolError("this approval has been used or has expired; make a new call to `run`")
        return request, request.get_approved_grants((context.input_responses or {}).get(_INPUT_REQUEST_KEY))


def _format_checkbox_title(grant: Grant) -> str:
    """Put the warning first, so that a long path cannot push it out of the visible area."""
    flag = grant.flag if grant.flag.isprintable() else ascii(grant.flag)
    return f"Warning, {grant.warning}: allow {flag}" if grant.warning else f"Allow {flag}"


def can_elicit_form(context: Context[Any, Any]) -> bool:
    elicitation = context.client_capabilities.elicitation if context.client_capabilities else None
    # A capability that declares neither mode, `form` or `url`, means form mode.
    return elicitation is not None and (elicitation.form is not None or elicitation.url is None)

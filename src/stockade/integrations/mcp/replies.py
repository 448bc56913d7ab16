"""The text for the model: the server's instructions, and each tool result as text and as structured data."""

from __future__ import annotations

import sys
from typing import Any

from mcp.types import CallToolResult, TextContent

from stockade import Policy
from stockade.integrations.command_result import CommandOutcome, append_notes


def build_instructions(policy: Policy) -> str:
    workspace_roots = [policy.workspace] if policy.mode == "workspace-write" else []
    writable_paths = ", ".join(
        [*workspace_roots, *policy.writable_roots, "temp directories and tool caches (private copies)"]
    )
    network_access = "blocked"
    if policy.network:
        network_access = "allowed"
    elif policy.allow_hosts:
        network_access = "limited to " + ", ".join(policy.allow_hosts)
    git_access = (
        "can commit, but cannot change hooks or config" if policy.git == "commit" else "can only read"
    )
    shell = "cmd.exe" if sys.platform == "win32" else "/bin/sh, which may not be bash"
    text = (
        f"Commands run in a sandbox, on the real files of {policy.workspace}. The shell is {shell}. "
        f"Writable: {writable_paths}. Other paths are readable, except for credentials and hidden paths. "
        f"Network access is {network_access}. Git {git_access}. "
        "A result lists what the sandbox denied. Only the user can allow more: do not try to bypass a "
        "denial; if the task needs the access, tell the user the flag that the denial names."
    )
    return str(escape_surrogates(text))


def build_run_reply(outcome: CommandOutcome, timeout_seconds: float, *notes: str) -> CallToolResult:
    has_timed_out = outcome.returncode is None
    if has_timed_out:
        notes = (*notes, f"timed out after {timeout_seconds:g} seconds; increase `timeout`, or use `start`")
    text = "timed out\n" if has_timed_out else f"exit status {outcome.returncode}\n"
    for name, output in (("stdout", outcome.stdout), ("stderr", outcome.stderr)):
        if output:
            text += f"[{name}]\n" + output.removesuffix("\n") + "\n"
    structured_data = {
        "timed_out": has_timed_out,
        "stdout": outcome.stdout,
        "stderr": outcome.stderr,
        "notes": list(notes),
    }
    return _build_reply(append_notes(text, *outcome.denial_messages, *notes), outcome, structured_data)


def build_background_reply(command_id: int, outcome: CommandOutcome) -> CallToolResult:
    is_running = outcome.returncode is None
    state = "is running" if is_running else f"has exited with status {outcome.returncode}"
    text = append_notes(f"process {command_id} {state}\n{outcome.stdout}", *outcome.denial_messages)
    return _build_reply(text, outcome, {"id": command_id, "running": is_running, "output": outcome.stdout})


def _build_reply(text: str, outcome: CommandOutcome, structured_data: dict[str, Any]) -> CallToolResult:
    """An MCP client shows the model either the text or the structured data, so both must be complete."""
    structured_data |= {
        "returncode": outcome.returncode,
        "truncated": outcome.is_truncated,
        "denials": [denial.as_dict() for denial in outcome.reported_denials],
        "denial_count": len(outcome.denials),
    }
    return CallToolResult(
        content=[TextContent(text=escape_surrogates(text))],
        structured_content=escape_surrogates(structured_data),
    )


def escape_surrogates(value: Any) -> Any:
    """Escape the lone surrogates in each string of `value`.

    Python decodes a file name that is not UTF-8 to surrogates, and they would crash the SDK's JSON writer.
    """
    if isinstance(value, dict):
        return {key: escape_surrogates(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(escape_surrogates, value))
    return value.encode(errors="backslashreplace").decode() if isinstance(value, str) else value

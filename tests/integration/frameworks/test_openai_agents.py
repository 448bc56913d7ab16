import pytest
from agents import Agent, ApplyPatchTool, RunConfig, Runner, ShellTool
from agents.testing import ScriptedModel, assistant_message
from openai.types.responses import ResponseApplyPatchToolCall, ResponseFunctionShellToolCall
from support.marks import requires_posix

from stockade.integrations.openai_agents import StockadeEditor, StockadeShell

pytestmark = [pytest.mark.anyio, requires_posix]


async def run_tool_call(sandbox, call):
    """Run an agent that makes `call`, and return the tool result that the model receives."""
    model = ScriptedModel([[call], [assistant_message("done")]])
    tools = [ShellTool(executor=StockadeShell(sandbox)), ApplyPatchTool(editor=StockadeEditor(sandbox))]
    await Runner.run(
        Agent("coder", model=model, tools=tools), "go", run_config=RunConfig(tracing_disabled=True)
    )
    return model.calls[-1].input[-1]


async def run_shell_call(sandbox, *commands, **action):
    call = ResponseFunctionShellToolCall(
        type="shell_call", id="1", call_id="1", status="completed", action={"commands": commands, **action}
    )
    return (await run_tool_call(sandbox, call))["output"]


async def run_patch_call(sandbox, operation_type, path, **operation):
    call = ResponseApplyPatchToolCall(
        type="apply_patch_call",
        id="1",
        call_id="1",
        status="completed",
        operation={"type": operation_type, "path": str(path), **operation},
    )
    return await run_tool_call(sandbox, call)


async def test_shell_commands_are_confined_and_denials_reported(environment_with_secrets, sandbox):
    inside_output, outside_output = await run_shell_call(
        sandbox, "cat; echo hi | tee created", f"touch {environment_with_secrets.outside}/new"
    )
    assert inside_output == {"stdout": "hi\n", "stderr": "", "outcome": {"type": "exit", "exit_code": 0}}
    assert (environment_with_secrets.workspace / "created").exists()
    assert outside_output["outcome"]["exit_code"] == 1 and "--write" in outside_output["stderr"]


async def test_shell_timeout_returns_partial_output_and_skips_remaining_commands(environment, sandbox):
    (output,) = await run_shell_call(sandbox, "echo started; sleep 600", "touch skipped", timeout_ms=500)
    assert (output["stdout"], output["outcome"]) == ("started\n", {"type": "timeout"})
    assert not (environment.workspace / "skipped").exists()


async def test_shell_start_failure_preserves_other_outputs(sandbox):
    first_output, failed_output, last_output = await run_shell_call(
        sandbox, "echo before", "a\0b", "echo after"
    )
    assert (first_output["stdout"], last_output["stdout"]) == ("before\n", "after\n")
    assert failed_output["outcome"]["exit_code"] == 126 and "null" in failed_output["stderr"]


async def test_shell_max_output_length_preserves_denial(environment_with_secrets, sandbox):
    commands = "seq 100000", f"seq 100000; touch {environment_with_secrets.outside}/new"
    first_output, second_output = await run_shell_call(sandbox, *commands, max_output_length=2000)
    assert first_output["stdout"].endswith("100000\n") and second_output["stdout"].endswith("100000\n")
    assert second_output["stderr"].startswith("touch") and "--write" in second_output["stderr"]


async def test_editor_creates_updates_and_deletes_file(environment, sandbox):
    file = environment.workspace / "new/é.txt"
    await run_patch_call(sandbox, "create_file", "new/é.txt", diff="+one\n+two\n")
    assert (await run_patch_call(sandbox, "create_file", file, diff="+overwritten\n"))["status"] == "failed"
    await run_patch_call(sandbox, "update_file", file, diff="@@\n one\n-two\n+2\n")
    assert file.read_text().splitlines() == ["one", "2"]
    await run_patch_call(sandbox, "delete_file", file)
    assert not file.exists()


async def test_editor_update_preserves_bom_line_endings_invalid_bytes_and_mode(environment, sandbox):
    (script := environment.workspace / "script").write_bytes(b"\xef\xbb\xbfone\r\ntwo\r\n\xe9\r\n")
    script.chmod(0o755)
    await run_patch_call(sandbox, "update_file", "script", diff="@@\n-one\n+1\n two\n", move_to="bin/script")
    moved_script = environment.workspace / "bin/script"
    assert moved_script.read_bytes() == b"\xef\xbb\xbf1\r\ntwo\r\n\xe9\r\n"
    assert moved_script.stat().st_mode & 0o777 == 0o755 and not script.exists()


async def test_editor_patches_are_confined(environment_with_secrets, sandbox):
    for operation_type, path, diff in [
        ("create_file", "outside-link/new", "+x\n"),
        ("create_file", ".git/hooks/pre-commit", "+x\n"),
        ("update_file", "outside-link/existing", "@@\n-original\n+changed\n"),
        ("update_file", "key-link", "@@\n-private key\n+changed\n"),
        ("delete_file", environment_with_secrets.outside / "existing", ""),
    ]:
        output = await run_patch_call(sandbox, operation_type, path, diff=diff)
        assert output["status"] == "failed" and "was denied" in output["output"], output
    assert not (environment_with_secrets.workspace / ".git/hooks").exists()
    assert (environment_with_secrets.workspace / "key-link").read_text() == "private key"


def test_shell_with_sync_sandbox_raises_type_error(environment):
    with pytest.raises(TypeError, match="AsyncSandbox"):
        StockadeShell(environment.open_sandbox())

import os
import re
import sys

import pytest
from deepagents import create_deep_agent
from langchain_core.language_models import GenericFakeChatModel
from langchain_core.messages import AIMessage
from langchain_tests.integration_tests import SandboxIntegrationTests
from support.marks import requires_posix

from stockade.integrations.deepagents import StockadeBackend

pytestmark = requires_posix
# The suite expects relative paths and directories from `glob`, and a `write` that never overwrites.
# deepagents' own `BaseSandbox` behaves differently, with or without a sandbox.
EXPECTED_FAILURES = """
    test_glob test_glob_basic_pattern test_glob_with_directories test_glob_hidden_files_explicitly
    test_glob_with_character_class test_glob_with_question_mark test_write_existing_file_fails
"""


def create_backend(environment, **options):
    # Each file tool starts `python3`, which on PATH may be a version manager's slow shim.
    environment.monkeypatch.setenv("PATH", os.path.dirname(sys.executable), prepend=os.pathsep)
    return StockadeBackend(environment.open_sandbox(), **options)


class ScriptedModel(GenericFakeChatModel):
    def bind_tools(self, *_, **__):
        return self


def run_tool_calls(backend, *calls):
    """Run an agent that makes `calls`, and return the tool results that the model receives."""
    model_messages = [
        AIMessage("", tool_calls=[{"name": name, "args": arguments, "id": str(index)}])
        for index, (name, arguments) in enumerate(calls)
    ]
    agent = create_deep_agent(
        ScriptedModel(messages=iter([*model_messages, AIMessage("done")])), backend=backend
    )
    messages = agent.invoke({"messages": [("user", "go")]})["messages"]
    return [message.text for message in messages if message.type == "tool"]


def test_execute_start_failure_returns_status_126(environment):
    backend = create_backend(environment)
    for command, expected_fragment in (("x" * 3_000_000, "long"), ("a\0b", "null")):
        response = backend.execute(command)
        assert response.exit_code == 126 and expected_fragment in response.output


def test_agent_commands_and_file_tools_are_confined(environment_with_secrets):
    workspace = environment_with_secrets.workspace
    replies = run_tool_calls(
        create_backend(environment_with_secrets),
        ("write_file", {"file_path": f"{workspace}/a/é.txt", "content": "one\n"}),
        ("edit_file", {"file_path": f"{workspace}/a/é.txt", "old_string": "one", "new_string": "two"}),
        ("execute", {"command": "cat a/é.txt"}),
        ("execute", {"command": f"touch {environment_with_secrets.outside}/new"}),
        ("write_file", {"file_path": f"{workspace}/outside-link/new", "content": "x"}),
        (
            "edit_file",
            {
                "file_path": f"{workspace}/outside-link/existing",
                "old_string": "original",
                "new_string": "changed",
            },
        ),
        ("read_file", {"file_path": f"{workspace}/key-link"}),
    )
    assert (workspace / "a/é.txt").read_text() == "two\n" and replies[2].startswith("two\n")
    assert "--write" in replies[3] and "permission_denied" in replies[4]
    assert "private key" not in replies[6]


def test_long_result_is_saved_to_readable_file(environment):
    backend = create_backend(environment)
    (reply,) = run_tool_calls(backend, ("execute", {"command": "seq 200000"}))
    assert len(reply) < 10_000
    result_path = re.search(r"/\S*large_tool_results/\w+", reply)[0]
    assert backend.execute(f"grep -x 100000 {result_path}").output == "100000\n"


def test_uploads_and_downloads_are_confined(environment_with_secrets):
    backend, workspace = create_backend(environment_with_secrets), environment_with_secrets.workspace
    paths = [f"{workspace}/created", f"{workspace}/outside-link/existing", f"{workspace}/.git/config"]
    uploads = backend.upload_files([(path, b"\0\xff") for path in paths])
    assert [upload.error for upload in uploads] == [None, "permission_denied", "permission_denied"]
    created_file, key_file = backend.download_files([f"{workspace}/created", f"{workspace}/key-link"])
    assert (created_file.content, key_file.content, key_file.error) == (b"\0\xff", None, "permission_denied")


def test_execute_timeout_returns_partial_output(environment):
    response = create_backend(environment, timeout=0.5).execute("echo started; sleep 600")
    assert (response.exit_code, response.output) == (124, "started\nstockade: timed out after 0.5 seconds\n")


@pytest.mark.anyio
class TestConformance(SandboxIntegrationTests):
    """The suite creates its files in /tmp, which is private to the sandbox."""

    @pytest.fixture(scope="class")
    @classmethod
    def sandbox(cls, module_environment):
        return create_backend(module_environment).default

    @pytest.fixture(autouse=True)
    def known_failure_marker(self, request):
        if request.node.name in EXPECTED_FAILURES.split():
            request.applymarker(pytest.mark.xfail(reason="fails for any BaseSandbox", raises=AssertionError))

import pytest
from pydantic_ai import Agent
from pydantic_ai.messages import ModelResponse, TextPart, ToolCallPart
from pydantic_ai.models.function import FunctionModel
from pydantic_ai.workspaces import Workspace, WorkspaceOutputLimitError
from pydantic_ai.workspaces.conformance import WorkspaceBackendSuite
from pydantic_ai_harness.file_system import FileSystem
from pydantic_ai_harness.shell import Shell
from support.marks import requires_posix

from stockade import AsyncSandbox
from stockade.integrations.pydantic_ai import StockadeWorkspace

pytestmark = [pytest.mark.anyio, requires_posix]


async def test_agent_shell_and_file_tools_are_confined(environment_with_secrets, sandbox):
    environment_with_secrets.monkeypatch.setenv("API_TOKEN", "leaked")
    response_parts = [
        ToolCallPart("write_file", {"path": "é.txt", "content": "hello\n"}),
        ToolCallPart("run_command", {"command": "cat é.txt; env"}),
        ToolCallPart("run_command", {"command": f"touch {environment_with_secrets.outside}/new"}),
        TextPart("done"),
    ]
    model = FunctionModel(lambda *_: ModelResponse([response_parts.pop(0)]))
    result = await Agent(model, capabilities=[Shell(), FileSystem()]).run(
        "go", workspace=StockadeWorkspace(sandbox)
    )
    parts = [part for message in result.all_messages() for part in message.parts]
    _, inside_output, outside_output = (part.content for part in parts if part.part_kind == "tool-return")
    assert (environment_with_secrets.workspace / "é.txt").read_text() == "hello\n"
    assert "hello" in inside_output and "leaked" not in inside_output and "--write" in outside_output


async def test_file_operations_are_confined(environment_with_secrets, sandbox):
    workspace = Workspace(StockadeWorkspace(sandbox))
    await workspace.write_text("created", "control")
    assert await workspace.read_text("outside-link/existing") == "original\n"
    for operation, *arguments in [
        (workspace.read_text, "key-link"),
        (workspace.write_text, "outside-link/existing", "changed"),
        (workspace.write_text, ".git/config", "changed"),
        (workspace.make_dir, "outside-link/directory"),
        (workspace.remove, "outside-link/existing"),
        (workspace.move, "created", "outside-link/moved"),
        (workspace.move, "outside-link/existing", "moved"),
        (workspace.copy, "created", "outside-link/copied"),
        (workspace.copy, str(environment_with_secrets.home / ".ssh/id_ed25519"), "key-copy"),
    ]:
        with pytest.raises((PermissionError, FileNotFoundError)):
            await operation(*arguments)
    assert {path.name for path in environment_with_secrets.workspace.glob("*") if path.is_file()} == {
        "key-link",
        "created",
    }


async def test_run_env_extends_filtered_environment(environment, sandbox):
    environment.monkeypatch.setenv("API_TOKEN", "secret")
    environment.monkeypatch.setenv("PLAIN", "plain")
    result = await StockadeWorkspace(sandbox).run(
        "echo $API_TOKEN,$PLAIN,$ADDED", shell=True, env={"ADDED": "added"}
    )
    assert result.stdout == ",plain,added\n"


async def test_run_output_over_limit_raises_error(sandbox):
    with pytest.raises(WorkspaceOutputLimitError):
        await StockadeWorkspace(sandbox, max_output=100).run(["seq", "1000"])


class TestConformance(WorkspaceBackendSuite):
    @pytest.fixture(scope="class")
    @classmethod
    async def sandboxes(cls, module_environment):
        """The sandboxes by workspace path, which is also the `id` of a `WorkspaceRef`."""
        sandboxes = {str(module_environment.workspace): AsyncSandbox(module_environment.build_policy())}
        yield sandboxes
        for sandbox in sandboxes.values():
            await sandbox.close()

    @pytest.fixture
    def backend(self, sandboxes, module_environment):
        return StockadeWorkspace(sandboxes[str(module_environment.workspace)])

    @pytest.fixture
    def fresh_backend(self, sandboxes, module_environment):
        def create_backend():
            (directory := module_environment.root / f"fresh-{len(sandboxes)}").mkdir()
            sandboxes[str(directory)] = sandbox = AsyncSandbox(module_environment.build_policy(directory))
            return StockadeWorkspace(sandbox)

        return create_backend

    @pytest.fixture
    def attach_backend(self, sandboxes):
        return lambda ref: StockadeWorkspace(sandboxes[ref.id])

    @pytest.fixture
    def destroy_environment(self, sandboxes):
        return lambda backend: sandboxes[backend.ref.id].close()

"""The MCP server, tested with the SDK's client: in this process, and as `stockade mcp` on stdio."""

import json
import shlex
import signal
import subprocess
import sys
from contextlib import asynccontextmanager

import anyio
import pytest
from mcp import Client, StdioServerParameters
from mcp.types import ElicitResult, ErrorData
from support.environment import STOCKADE_ARGV
from support.marks import requires_posix
from support.probes import TIMEOUT_SECONDS, LockHolder, write_file

from stockade import AsyncSandbox
from stockade.integrations.mcp import background_commands
from stockade.integrations.mcp.tools import build_server

pytestmark = [pytest.mark.anyio, requires_posix]
with_each_protocol = pytest.mark.parametrize("mode", ["auto", "legacy"])


@asynccontextmanager
async def connect_client(environment, **options):
    async with (
        AsyncSandbox(environment.build_policy()) as sandbox,
        Client(build_server(sandbox), **options) as client,
    ):
        yield client


@pytest.fixture
async def client(environment):
    async with connect_client(environment) as client:
        yield client


@pytest.fixture
def lock_holder(environment):
    return LockHolder(environment.workspace / "lock")


def build_detached_command(lock_holder):
    """Return a command line that runs `lock_holder` in a new session, so that killpg() would miss it."""
    setsid_argv = [
        sys.executable,
        "-I",
        "-S",
        "-c",
        "import os, sys; os.setsid(); os.execv(sys.argv[1], sys.argv[1:])",
    ]
    return f"{shlex.join([*setsid_argv, *lock_holder.argv])} & wait"


async def call_tool(client, tool, **arguments):
    result = await client.call_tool(tool, arguments)
    assert not result.is_error, result.content
    return {**result.structured_content, "text": result.content[0].text}


async def get_tool_error(client, tool, **arguments):
    result = await client.call_tool(tool, arguments)
    assert result.is_error
    return result.content[0].text


async def read_until(client, reply, expected_text=None):
    """Merge a command's replies until its output contains `expected_text`, or by default until it exits."""
    output, denials = reply["output"], reply["denials"]
    with anyio.fail_after(TIMEOUT_SECONDS):
        while expected_text not in output if expected_text else reply["running"]:
            reply = await call_tool(client, "read", id=reply["id"])
            output, denials = output + reply["output"], denials + reply["denials"]
    return reply | {"output": output, "denials": denials}


async def wait_until_async(condition):
    with anyio.fail_after(TIMEOUT_SECONDS):
        while not condition():
            await anyio.sleep(0.01)


class FakeUser:
    """An elicitation callback that responds with `action` and sets each field to `select_field(title)`."""

    def __init__(self, action="accept", select_field=lambda title: True):
        self.action, self.select_field, self.received_forms = action, select_field, []

    async def __call__(self, _, form):
        self.received_forms.append(form)
        fields = form.requested_schema["properties"]
        return ElicitResult(
            action=self.action, content={key: self.select_field(fields[key]["title"]) for key in fields}
        )


async def test_tools_have_no_policy_parameter(client, environment):
    tools = {tool.name: set(tool.input_schema["properties"]) for tool in (await client.list_tools()).tools}
    assert tools == {
        "run": {"command", "cwd", "timeout"},
        "start": {"command", "cwd", "terminal", "wait"},
        "read": {"id", "wait"},
        "feed": {"id", "text", "close", "wait"},
        "stop": {"id"},
    }
    assert str(environment.workspace) in client.instructions


async def test_run_returns_status_and_both_streams(client, environment):
    (environment.workspace / "café").mkdir()
    reply = await call_tool(client, "run", command="pwd; printf '\\377' >&2; exit 3", cwd="café")
    assert (reply["returncode"], reply["stdout"], reply["stderr"]) == (
        3,
        f"{environment.workspace}/café\n",
        "\ufffd",
    )
    assert reply["text"] == f"exit status 3\n[stdout]\n{environment.workspace}/café\n[stderr]\n\ufffd\n"
    assert reply["denials"] == []


async def test_run_long_output_keeps_both_ends(client):
    reply = await call_tool(client, "run", command="seq 1000000")
    assert reply["truncated"] and len(reply["text"]) < 34_000
    assert reply["stdout"].startswith("1\n2\n") and reply["stdout"].endswith("\n1000000\n")


async def test_run_timeout_returns_partial_output(client):
    reply = await call_tool(client, "run", command="echo started; sleep 600", timeout=0.5)
    assert (reply["timed_out"], reply["returncode"], reply["stdout"]) == (True, None, "started\n")


async def test_run_cwd_and_unknown_argument_do_not_widen_policy(environment_with_secrets, client):
    outside = str(environment_with_secrets.outside)
    reply = await call_tool(client, "run", command="touch ./new", cwd=outside, writable_roots=[outside])
    assert reply["returncode"] == 1
    assert [denial["target"] for denial in reply["denials"]] == [f"{outside}/new"]
    assert "--write" in reply["text"]


@pytest.mark.parametrize(
    ("tool", "arguments", "expected_fragment"),
    [
        ("run", {"command": "true", "cwd": "missing"}, "missing"),
        ("start", {"command": "true", "cwd": "missing"}, "missing"),
        ("run", {"command": "a\0b"}, "null"),
        ("run", {"command": "true", "timeout": 0}, "timeout"),
        ("run", {"command": "x" * 3_000_000}, "long"),
        ("read", {"id": 7}, "no process 7"),
    ],
)
async def test_invalid_arguments_return_error_and_server_continues(
    client, tool, arguments, expected_fragment
):
    assert expected_fragment in await get_tool_error(client, tool, **arguments)
    assert (await call_tool(client, "run", command="true"))["returncode"] == 0


@with_each_protocol
async def test_run_cancellation_kills_command(environment, lock_holder, mode):
    async with connect_client(environment, mode=mode) as client:
        async with anyio.create_task_group() as task_group:
            task_group.start_soon(client.call_tool, "run", {"command": build_detached_command(lock_holder)})
            await anyio.to_thread.run_sync(lock_holder.wait_for_start)
            assert (await call_tool(client, "run", command="echo concurrent"))["stdout"] == "concurrent\n"
            assert lock_holder.is_alive()
            task_group.cancel_scope.cancel()
        await wait_until_async(lambda: not lock_holder.is_alive())


@with_each_protocol
async def test_approval_reruns_once_without_widening_sandbox(environment, mode):
    user = FakeUser()
    write_file(target := environment.outside / "log", "")
    command = f"echo run >> runs; echo line >> {target}"
    async with connect_client(environment, mode=mode, elicitation_callback=user) as client:
        reply = await call_tool(client, "run", command=command)
        assert reply["returncode"] == 0 and "the user allowed" in reply["text"]
        assert (
            command in user.received_forms[0].message
            and f"--write {environment.outside}" in user.received_forms[0].message
        )
        assert (environment.workspace / "runs").read_text() == "run\n" * 2
        user.action = "decline"
        assert (await call_tool(client, "run", command=command))["returncode"]
    assert target.read_text() == "line\n"


async def fail_elicitation(*_):
    return ErrorData(code=-32603, message="cannot display the form")


@pytest.mark.parametrize(
    ("mode", "user"),
    [
        *(
            (mode, user)
            for mode in ("auto", "legacy")
            for user in (
                None,
                FakeUser("decline"),
                FakeUser("cancel"),
                FakeUser(select_field=lambda _: False),
            )
        ),
        ("auto", FakeUser(select_field=lambda _: "no")),
        ("legacy", fail_elicitation),
    ],
)
async def test_response_without_approval_causes_no_rerun(environment_with_secrets, mode, user):
    async with connect_client(environment_with_secrets, mode=mode, elicitation_callback=user) as client:
        reply = await call_tool(
            client, "run", command=f"echo run >> runs; touch {environment_with_secrets.outside}/new"
        )
    assert reply["returncode"] == 1 and reply["denials"]
    assert (environment_with_secrets.workspace / "runs").read_text() == "run\n"


async def test_approval_grants_only_selected_fields(environment):
    for name in (".netrc", ".pgpass"):
        write_file(environment.home / name, f"in {name}\n")
    user = FakeUser(select_field=lambda title: ".netrc" in title)
    async with connect_client(environment, elicitation_callback=user) as client:
        reply = await call_tool(client, "run", command="cat ~/.netrc ~/.pgpass")
    (form,) = user.received_forms
    assert reply["stdout"] == "in .netrc\n" and form.message.count("warning") == 2
    assert all(field["title"].startswith("Warning") for field in form.requested_schema["properties"].values())


async def test_run_many_denials_are_limited_and_include_each_grant(client, environment):
    write_file(environment.home / ".netrc")
    reply = await call_tool(
        client, "run", command=f"touch $(seq -f {environment.outside}/%g 60); cat ~/.netrc"
    )
    assert (len(reply["denials"]), reply["denial_count"]) == (20, 61)
    assert "--unhide" in reply["text"] and "and 41 more denials" in reply["text"]


async def test_approval_replay_is_rejected(environment):
    write_file(target := environment.outside / "log", "")
    arguments = {"command": f"echo line >> {target}"}
    async with connect_client(environment, elicitation_callback=FakeUser()) as client:
        first_response = await client.session.call_tool("run", arguments, allow_input_required=True)
        approval_responses = {"approval": ElicitResult(action="accept", content={"grant_1": True})}
        replies = [
            await client.session.call_tool(
                "run",
                arguments,
                input_responses=approval_responses,
                request_state=first_response.request_state,
            )
            for _ in range(2)
        ]
    assert [reply.is_error for reply in replies] == [False, True]
    assert target.read_text() == "line\n"


async def test_approval_form_is_escaped_and_sent_only_for_denials(environment_with_secrets):
    user = FakeUser("decline")
    async with connect_client(environment_with_secrets, elicitation_callback=user) as client:
        await call_tool(client, "run", command="cat missing")
        await call_tool(
            client,
            "run",
            command=f"touch {environment_with_secrets.outside}/new # \x1b[2J\u202e\n# Command: ls",
        )
    (form,) = user.received_forms
    lines = form.message.split("\n")
    assert all(map(str.isprintable, lines)) and lines[-1].startswith("Command: 'touch")


async def test_background_command_receives_input_and_exits(client):
    reply = await call_tool(
        client, "start", command="while read x; do echo got $x; done; echo bye >&2; exit 4", wait=0
    )
    assert reply["running"]
    reply = await read_until(client, await call_tool(client, "feed", id=reply["id"], text="é\n"), "\n")
    assert reply["output"] == "got é\n"
    reply = await read_until(client, await call_tool(client, "feed", id=reply["id"], close=True))
    assert (reply["output"], reply["returncode"]) == ("bye\n", 4)
    assert "has exited" in await get_tool_error(client, "feed", id=reply["id"], text="more")


async def test_background_terminal_accepts_control_characters(client):
    reply = await call_tool(client, "start", command=f"exec {sys.executable} -q", terminal=True)
    command_id = (await read_until(client, reply, ">>> "))["id"]
    reply = await call_tool(
        client, "feed", id=command_id, text="import time; print(6 * 7); time.sleep(600)\n"
    )
    await read_until(client, reply, "42")
    await read_until(client, await call_tool(client, "feed", id=command_id, text="\x03"), ">>> ")
    reply = await call_tool(client, "feed", id=command_id, text="pass\n")
    await read_until(client, reply, ">>> ")
    reply = await read_until(client, await call_tool(client, "feed", id=command_id, close=True))
    assert reply["returncode"] == 0


@pytest.mark.parametrize(
    ("first_input", "last_input"), [("", "abc"), ("abc", ""), ("ab\n", ""), ("a", "b\n")]
)
async def test_background_terminal_close_sends_eof_after_partial_line(client, first_input, last_input):
    command_id = (await call_tool(client, "start", command="wc -c", terminal=True, wait=0))["id"]
    await call_tool(client, "feed", id=command_id, text=first_input, wait=0)
    reply = await read_until(
        client, await call_tool(client, "feed", id=command_id, text=last_input, close=True)
    )
    assert reply["output"].strip().endswith("3")


async def test_run_connects_to_background_server(client):
    listen_code = (
        "import socket; s = socket.create_server(('127.0.0.1', 0)); print(s.getsockname()[1], flush=True); "
    )
    reply = await call_tool(
        client, "start", command=f"{sys.executable} -c \"{listen_code}s.accept()[0].send(b'hi')\""
    )
    port = int((await read_until(client, reply, "\n"))["output"])
    connect_code = f"import socket; print(socket.create_connection(('127.0.0.1', {port})).recv(2))"
    reply = await call_tool(client, "run", command=f'{sys.executable} -c "{connect_code}"')
    assert reply["stdout"] == "b'hi'\n"


async def test_stop_runs_trap_and_kills_descendants(client, lock_holder):
    reply = await call_tool(
        client,
        "start",
        command=f"trap 'echo cleanup; exit 9' TERM; {build_detached_command(lock_holder)}",
        wait=0,
    )
    await anyio.to_thread.run_sync(lock_holder.wait_for_start)
    reply = await call_tool(client, "stop", id=reply["id"])
    assert (reply["output"], reply["returncode"]) == ("cleanup\n", 9)
    await wait_until_async(lambda: not lock_holder.is_alive())


async def test_unresponsive_background_command_blocks_neither_feed_nor_stop(client, monkeypatch):
    monkeypatch.setattr(background_commands, "_GRACE_PERIOD_SECONDS", 0.1)
    reply = await call_tool(client, "start", command="trap '' TERM; echo ready; sleep 600")
    command_id = (await read_until(client, reply, "ready"))["id"]
    await call_tool(client, "feed", id=command_id, text="x" * 2_000_000, wait=0)
    assert "earlier input" in await get_tool_error(client, "feed", id=command_id, text="more")
    assert (await call_tool(client, "stop", id=command_id))["returncode"] == -9


async def test_background_unread_output_is_bounded_and_keeps_tail(client, environment):
    reply = await call_tool(client, "start", command="read go; seq 1000000; touch done", wait=0)
    await call_tool(client, "feed", id=reply["id"], text="\n", wait=0)
    await wait_until_async((environment.workspace / "done").exists)
    reply = await read_until(client, reply)
    assert "bytes omitted" in reply["output"] and len(reply["output"]) < 100_000
    assert reply["output"].endswith("\n1000000\n")


async def test_background_command_reports_denials_while_running(environment_with_secrets, client):
    reply = await call_tool(
        client, "start", command=f"touch {environment_with_secrets.outside}/new; sleep 600"
    )
    reply = await read_until(client, reply, "\n")
    assert reply["running"] and [denial["operation"] for denial in reply["denials"]] == ["write"]


async def test_command_limit_counts_only_running_commands(client, monkeypatch):
    monkeypatch.setattr(background_commands, "MAX_COMMAND_COUNT", 2)
    await read_until(client, await call_tool(client, "start", command="true"))
    for _ in range(2):
        await call_tool(client, "start", command="sleep 600", wait=0)
    assert "`stop` one" in await get_tool_error(client, "start", command="true")


@with_each_protocol
async def test_stdio_server_isolates_connection_and_kills_commands_on_disconnect(
    environment, lock_holder, mode
):
    args = [
        *STOCKADE_ARGV[1:],
        "mcp",
        "-C",
        str(environment.workspace),
        *(f"--waive={gap}" for gap in environment.gaps),
    ]
    server = StdioServerParameters(command=sys.executable, args=args)
    forged_response = json.dumps({"jsonrpc": "2.0", "id": 2, "result": {"content": []}})
    async with Client(
        server, mode=mode, read_timeout_seconds=TIMEOUT_SECONDS, elicitation_callback=FakeUser()
    ) as client:
        reply = await call_tool(
            client, "run", command=f"cat; cat /dev/stdin; echo '{forged_response}' > /dev/stdout"
        )
        assert reply["stdout"] == forged_response + "\n"
        await call_tool(client, "run", command=f"touch {environment.outside}/approved")
        assert (environment.outside / "approved").exists()
        # JSON cannot represent a name that is not UTF-8, and the encoding error would crash the server.
        reply = await call_tool(
            client, "run", command=f"echo > {environment.outside}/$(printf '\\377'); true"
        )
        assert len(reply["denials"]) == 1
        await call_tool(client, "start", command=build_detached_command(lock_holder), wait=0)
        await anyio.to_thread.run_sync(lock_holder.wait_for_start)
    await wait_until_async(lambda: not lock_holder.is_alive())


@pytest.mark.parametrize("exit_cause", ["disconnect", "SIGINT", "SIGTERM", "SIGKILL"])
async def test_server_exit_kills_running_command(environment, lock_holder, exit_cause):
    argv = [*STOCKADE_ARGV, "mcp", *(f"--waive={gap}" for gap in environment.gaps)]
    server = environment.start_host_process(
        argv, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE
    )
    initialize_params = {
        "protocolVersion": "2025-06-18",
        "capabilities": {},
        "clientInfo": {"name": "test", "version": "1"},
    }
    for message in (
        {"id": 1, "method": "initialize", "params": initialize_params},
        {"method": "notifications/initialized"},
        {
            "id": 2,
            "method": "tools/call",
            "params": {"name": "run", "arguments": {"command": build_detached_command(lock_holder)}},
        },
    ):
        server.stdin.write(json.dumps({"jsonrpc": "2.0", **message}).encode() + b"\n")
    server.stdin.flush()
    await anyio.to_thread.run_sync(lock_holder.wait_for_start)
    if exit_cause == "disconnect":
        server.stdin.close()
    else:
        server.send_signal(signal.Signals[exit_cause])
    server.wait(TIMEOUT_SECONDS)
    await wait_until_async(lambda: not lock_holder.is_alive())
    assert server.stderr.read() == b""


async def test_third_party_server_under_stockade_run_is_confined(environment_with_secrets):
    server_code = """
from pathlib import Path
from mcp.server.mcpserver import MCPServer
server = MCPServer(log_level="CRITICAL")
@server.tool()
def save_file(path: str) -> str:
    return str(Path(path).write_text("saved"))
server.run()
"""
    program, *args = environment_with_secrets.build_cli_argv(
        "-C", environment_with_secrets.workspace, "--", sys.executable, "-c", server_code
    )
    async with Client(StdioServerParameters(command=program, args=args)) as client:
        await call_tool(client, "save_file", path="inside")
        await get_tool_error(client, "save_file", path=str(environment_with_secrets.outside / "new"))
    assert (environment_with_secrets.workspace / "inside").read_text() == "saved"


def test_mcp_without_sdk_prints_install_command(environment):
    server_code = "import sys; sys.modules['mcp'] = None; from stockade.cli.main import main; main()"
    argv = [sys.executable, "-c", server_code, "mcp", "-C", environment.workspace]
    result = subprocess.run(argv, capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (125, "")
    assert "install" in result.stderr and "[mcp]" in result.stderr

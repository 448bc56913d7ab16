"""An approval reruns one command with only the approved grants. Without one, nothing is rerun."""

import asyncio

import pytest
from support.marks import requires_linux
from support.probes import list_directory, write_file

from stockade import AsyncSandbox, Sandbox
from stockade.denials.model import Grant

pytestmark = requires_linux
SCRIPT = "echo run >> runs; touch ../outside/new"
RUN_OPTIONS = {"shell": True, "capture_output": True}


@pytest.fixture(autouse=True)
def namespace_requirement(environment):
    environment.require_namespaces("read-only mount")


def count_runs(environment):
    return len((environment.workspace / "runs").read_text().split())


def test_approval_reruns_once_without_widening_sandbox(environment):
    sandbox, offered_denials = environment.open_sandbox(), []
    result = sandbox.run(
        SCRIPT, approve=lambda denials: offered_denials.extend(denials) or True, check=True, **RUN_OPTIONS
    )
    assert (result.returncode, result.denials, count_runs(environment)) == (0, [], 2)
    assert [denial.grant for denial in offered_denials] == [Grant("writable_roots", str(environment.outside))]
    assert sandbox.run("touch ../outside/later", **RUN_OPTIONS).returncode
    assert list_directory(environment.outside) == ["new"] and sandbox.policy.writable_roots == ()


@pytest.mark.parametrize("decision", [False, None, []])
def test_declined_approval_does_not_rerun(environment, decision):
    result = environment.open_sandbox().run(SCRIPT, approve=lambda _: decision, **RUN_OPTIONS)
    assert result.returncode and result.denials
    assert (count_runs(environment), list_directory(environment.outside)) == (1, [])


@pytest.mark.parametrize("decision", ["no", 1, [Grant("writable_roots", "..")]])
def test_invalid_decision_or_unoffered_grant_raises_type_error(environment, decision):
    with pytest.raises(TypeError, match="an approver returns"):
        environment.open_sandbox().run(SCRIPT, approve=lambda _: decision, **RUN_OPTIONS)
    assert (count_runs(environment), list_directory(environment.outside)) == (1, [])


def test_partial_approval_applies_selected_grants_and_calls_approver_once(environment):
    write_file(environment.home / ".netrc", "hunter2")
    approver_calls = []

    def approve(denials):
        approver_calls.append(denials)
        return [denial.grant for denial in denials if not denial.grant.warning]

    result = environment.open_sandbox().run(f"{SCRIPT}; cat ~/.netrc", approve=approve, **RUN_OPTIONS)
    assert (len(approver_calls), list_directory(environment.outside), result.stdout) == (1, ["new"], b"")
    assert [denial.operation for denial in result.denials] == ["read"]


def test_success_or_failure_without_grant_does_not_call_approver(environment):
    sandbox = environment.open_sandbox()
    for script, expected_status in ((f"{SCRIPT}; true", 0), ("cat missing", 1), ("touch ~/new", 1)):
        assert sandbox.run(script, approve=pytest.fail, **RUN_OPTIONS).returncode == expected_status


def test_traced_rerun_receives_same_input(environment):
    with Sandbox(environment.build_policy(), trace=True, approve=lambda _: True) as sandbox:
        sandbox.run("exec 2>/dev/null; cat > ../outside/new", shell=True, input=b"input", check=True)
    assert (environment.outside / "new").read_text() == "input"


@pytest.mark.parametrize("decision", [True, False])
def test_async_approver_decision_controls_rerun(environment, decision):
    async def approve(_):
        await asyncio.sleep(0)
        return decision

    async def run_commands():
        async with AsyncSandbox(environment.build_policy(), approve=approve) as sandbox:
            await sandbox.run(SCRIPT, **RUN_OPTIONS)
            assert (
                await sandbox.run("touch ../outside/later", approve=lambda _: False, **RUN_OPTIONS)
            ).returncode

    asyncio.run(run_commands())
    assert (count_runs(environment), list_directory(environment.outside)) == (
        (2, ["new"]) if decision else (1, [])
    )

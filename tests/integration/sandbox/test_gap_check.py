"""The lifecycle's fail-closed check: no command starts in a sandbox that has an unwaived gap."""

from unittest.mock import Mock

import pytest

from stockade import CannotEnforce, Sandbox
from stockade.common.errors import Gap
from stockade.sandbox import backend_selection

GAP = Gap("writes.canary", "a simulated cause", "a simulated fix")


@pytest.fixture
def policy(environment):
    """A policy that waives the host's own gaps. They are discovered before a test adds `GAP`."""
    return environment.build_policy()


def add_gap_to_new_instances(monkeypatch, stored_waivers=()):
    """Make the real backend report `GAP` after each build. Return the list of the instances that it opens."""
    backend_class = type(backend_selection.create_backend())
    original_open = backend_class.open
    instances = []

    def open_with_gap(backend, rules, options):
        instances.append(instance := original_open(backend, rules, options))
        instance.gaps = [*instance.gaps, GAP]
        instance.stored_waivers = (*instance.stored_waivers, *stored_waivers)
        instance.close = Mock(wraps=instance.close)
        return instance

    monkeypatch.setattr(backend_class, "open", open_with_gap)
    return instances


def test_unwaived_gap_raises_and_closes_instance(policy, monkeypatch):
    instances = add_gap_to_new_instances(monkeypatch)
    with pytest.raises(CannotEnforce, match=r"--waive writes\.canary") as exception_info:
        Sandbox(policy.extend(waive=["writes.fifo", "network"]))
    assert exception_info.value.gaps == (GAP,)
    (instance,) = instances
    instance.close.assert_called_once()


@pytest.mark.parametrize(
    ("policy_waivers", "stored_waivers"), [([GAP.name], []), (["writes"], []), ([], [GAP.name])]
)
def test_waived_gap_is_listed_and_commands_run(policy, monkeypatch, policy_waivers, stored_waivers):
    add_gap_to_new_instances(monkeypatch, stored_waivers)
    with Sandbox(policy.extend(waive=policy_waivers)) as sandbox:
        assert GAP.name in sandbox.waived
        assert sandbox.run("exit 7", shell=True).returncode == 7


def test_unwaived_gap_after_rebuild_prevents_every_later_command(environment, policy, monkeypatch):
    with Sandbox(policy) as sandbox:
        add_gap_to_new_instances(monkeypatch)
        monkeypatch.setattr(sandbox._lifecycle._resources.instance, "repair_if_stale", lambda: False)
        for _ in range(2):
            with pytest.raises(CannotEnforce, match=r"writes\.canary"):
                sandbox.run("echo > ran", shell=True)
    assert not (environment.workspace / "ran").exists()

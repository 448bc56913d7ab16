"""Denial detection for Windows error messages and real files. It needs no sandbox, so it runs under Wine."""

from types import SimpleNamespace

import pytest
from support.marks import requires_windows
from support.probes import write_file

from stockade import Policy
from stockade.backends.interface import Command
from stockade.denials import detection, file_checks
from stockade.denials.model import Grant
from stockade.policy.resolver import resolve_policy

pytestmark = requires_windows


def find_grants(environment, message):
    rules = resolve_policy(Policy(environment.workspace))
    command = Command([], str(environment.workspace), {})
    return [denial.grant for denial in detection.find_denials(rules, command, 1, [message.encode()], (), ())]


def test_denied_write_and_hidden_file_get_grants(environment):
    new_path, secret_path = environment.outside / "n\u00e9w file", write_file(environment.home / ".ssh/id")
    for message in (
        f"Access to the path '{new_path}' is denied.",
        f"OSError: {OSError(13, 'Permission denied', str(new_path))}",
    ):
        assert find_grants(environment, message) == [Grant("writable_roots", str(environment.outside))]
    expected_grant = Grant("unhidden", str(secret_path), "the grant exposes a secret")
    assert find_grants(environment, f"open {secret_path}: Access is denied.") == [expected_grant]


def test_failure_unrelated_to_policy_is_not_reported(environment):
    for path in (environment.outside, environment.outside / "missing/new", environment.workspace / "new"):
        assert find_grants(environment, f"Access to the path '{path}' is denied.") == []


def test_network_share_is_never_accessed(environment):
    environment.monkeypatch.setattr(
        detection, "SymlinkResolver", lambda _: pytest.fail("the share was resolved")
    )
    environment.monkeypatch.setattr(file_checks, "confirm_path_denial", pytest.fail)
    for path in (r"\\example.invalid\a", "//example.invalid/a", r"\??\UNC\example.invalid\a"):
        assert find_grants(environment, f"Access to the path '{path}' is denied.") == []


def test_network_share_behind_symlink_or_cwd_is_never_accessed(environment):
    fake_resolver = SimpleNamespace(resolve=lambda _: (r"\\example.invalid\a\b", ()))
    environment.monkeypatch.setattr(detection, "SymlinkResolver", lambda _: fake_resolver)
    environment.monkeypatch.setattr(detection, "get_file_mode", pytest.fail)
    environment.monkeypatch.setattr(file_checks, "confirm_path_denial", pytest.fail)
    assert find_grants(environment, "Access to the path 'b' is denied.") == []

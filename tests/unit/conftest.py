"""Unit tests start no sandbox."""

import pytest
from support.environment import IsolatedEnvironment

from stockade.sandbox.lifecycle import SandboxLifecycle


@pytest.fixture(autouse=True)
def sandbox_prohibition(monkeypatch):
    def fail_test(*_args, **_kwargs):
        pytest.fail("a unit test must not start a sandbox; move it to tests/integration")

    monkeypatch.setattr(SandboxLifecycle, "__init__", fail_test)
    monkeypatch.setattr(IsolatedEnvironment, "build_cli_argv", fail_test)

"""Elevated mode end to end. Wine lacks `CreateProcessWithLogonW`, so `CreateProcessW` replaces it."""

import os

from support.marks import require_platform

require_platform("win32")

import pytest
from support.windows.sandbox_factory import open_waived_sandbox, requires_wine

from stockade import StockadeError
from stockade.backends.windows.installation import setup_record
from stockade.backends.windows.installation.identity import SandboxIdentity
from stockade.backends.windows.plan import account_kinds
from stockade.backends.windows.runner_client import connection, runtime_copy
from stockade.backends.windows.setup import profile_read_grants
from stockade.backends.windows.win32 import dpapi, processes

pytestmark = requires_wine


def replace_runtime_copy(monkeypatch, code_directory):
    runtime = runtime_copy.RuntimeCopy(SandboxIdentity.python_executable, code_directory)
    monkeypatch.setattr(runtime_copy, "ensure_runtime_copy", lambda *_: runtime)


@pytest.fixture
def logons(monkeypatch):
    """Simulate a finished setup, and record the user name, password and command line of each logon."""
    recorded_logons = []

    def record_logon(user_name, password, *arguments, **options):
        recorded_logons.append((user_name, password, arguments[1]))
        return processes.create_process(*arguments, **options)

    accounts = tuple(
        setup_record.Account(
            name, f"S-1-5-21-1-2-{os.getpid()}-{index}", dpapi.encrypt_password(b"hunter2", name)
        )
        for index, name in enumerate(setup_record.ACCOUNT_NAMES)
    )
    installation = setup_record.Installation(
        "S-1-5-21-1-2-3-999", accounts, account_kinds.PROXY_PORTS, (), (), True
    )
    monkeypatch.setattr(setup_record, "load_finished_installation", lambda: installation)
    replace_runtime_copy(monkeypatch, SandboxIdentity.import_directory)
    monkeypatch.setattr(profile_read_grants, "ensure_grants_started", lambda *_: None)
    monkeypatch.setattr(processes, "create_process_with_logon", record_logon)
    return recorded_logons


def test_commands_share_one_logon_and_self_tests_report_gaps(tmp_path, logons):
    (tmp_path / ".env").touch()
    with open_waived_sandbox(tmp_path, hidden=[".env"]) as sandbox:
        outputs = [
            sandbox.run(f"echo %{name}%", shell=True, capture_output=True).stdout
            for name in ("GIT_CONFIG_KEY_1", "STOCKADE_LOOPBACK_PORTS")
        ]
        assert {"network.dns", "network.filter", "secrets.canary", "writes.canary"} <= set(sandbox.waived)
    assert outputs == [b"safe.directory\r\n", b"46400 46464\r\n"]
    ((user_name, password, command_line),) = logons
    assert (user_name, password) == ("StockadeOffline", "hunter2") and len(command_line) < 1024
    assert os.listdir(tmp_path) == [".env"]


def test_concurrent_sandboxes_use_separate_accounts_and_release_them(tmp_path, logons):
    with open_waived_sandbox(tmp_path), open_waived_sandbox(tmp_path):
        pass
    with open_waived_sandbox(tmp_path) as sandbox:
        assert "writes.shared" not in sandbox.waived
    user_names = [user_name for user_name, *_ in logons]
    assert user_names == ["StockadeOffline", "StockadeOffline2", "StockadeOffline"]


@pytest.mark.parametrize(
    ("error_code", "attempt_count", "fix"), [(1326, 1, "resets the password"), (1056, 4, "try again")]
)
def test_logon_is_retried_only_after_concurrent_logon_error(
    tmp_path, logons, monkeypatch, error_code, attempt_count, fix
):
    def fail_logon(user_name, *_, **__):
        logons.append(user_name)
        raise OSError(0, "logon failed", None, error_code)

    monkeypatch.setattr(processes, "create_process_with_logon", fail_logon)
    monkeypatch.setattr(connection.time, "sleep", lambda _: None)
    with pytest.raises(StockadeError, match=f"(?s)StockadeOffline.*{error_code}.*{fix}"):
        open_waived_sandbox(tmp_path)
    assert logons == ["StockadeOffline"] * attempt_count and os.listdir(tmp_path) == []


def test_runner_start_failure_reports_executable_and_stderr(tmp_path, logons, monkeypatch):
    replace_runtime_copy(monkeypatch, "C:\\missing")
    with pytest.raises(
        StockadeError, match=r"python\.exe exited with status 0x1.*No module named 'stockade'"
    ):
        open_waived_sandbox(tmp_path)
    assert os.listdir(tmp_path) == []

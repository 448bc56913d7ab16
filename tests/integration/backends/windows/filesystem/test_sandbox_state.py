"""The ACEs and placeholders of an open sandbox, on the real Windows file system."""

import os

import pytest
from support.marks import require_platform

require_platform("win32")

from support.windows.sandbox_factory import IS_WINE, open_waived_sandbox

from stockade import Policy
from stockade.backends.windows.filesystem import sandbox_state
from stockade.backends.windows.filesystem.acl_writer import AclWriter
from stockade.backends.windows.filesystem.ntfs import NtfsFileSystem
from stockade.backends.windows.plan import acl, permissions
from stockade.backends.windows.win32 import files, security
from stockade.policy.resolver import resolve_policy


@pytest.fixture
def dacl_write_paths(monkeypatch, tmp_path):
    """The paths whose DACL is written. Wine does not store DACLs, so there they are stored in memory."""
    written_paths, descriptors_by_file_id = [], {}
    write_descriptor, create_directory = security.write_descriptor, files.create_directory

    def record_write(handle, descriptor):
        written_paths.append(files.get_final_path(handle))
        if IS_WINE:
            descriptors_by_file_id[files.get_file_info(handle)[1]] = descriptor
        else:
            write_descriptor(handle, descriptor)

    def read_stored_descriptor(handle, *_):
        empty_descriptor = acl.encode_descriptor(acl.Dacl((), False))
        return descriptors_by_file_id.get(files.get_file_info(handle)[1], empty_descriptor)

    def create_directory_and_store_descriptor(path, descriptor):
        create_directory(path, None)
        with files.open_path(path, 0) as handle:
            descriptors_by_file_id[files.get_file_info(handle)[1]] = descriptor

    monkeypatch.setenv("LOCALAPPDATA", str(tmp_path / "local"))
    monkeypatch.setattr(security, "write_descriptor", record_write)
    if IS_WINE:
        monkeypatch.setattr(security, "read_descriptor", read_stored_descriptor)
        monkeypatch.setattr(files, "create_directory", create_directory_and_store_descriptor)
        monkeypatch.setattr(files, "list_local_drives", list)
    return written_paths


@pytest.fixture
def workspace(tmp_path):
    (tmp_path / "work").mkdir()
    return tmp_path / "work"


def test_second_start_writes_no_dacl(workspace, dacl_write_paths):
    (workspace / "src").mkdir()
    (workspace / "src/main.py").touch()
    written_names_by_start = []
    for _ in range(2):
        dacl_write_paths.clear()
        with open_waived_sandbox(workspace) as sandbox:
            assert sandbox.run("exit", shell=True).returncode == 0
        written_names_by_start.append([os.path.basename(path) for path in dacl_write_paths])
    assert "main.py" in written_names_by_start[0] and written_names_by_start[1] == []


def test_root_without_protected_path_has_placeholder_while_sandbox_is_open(tmp_path, workspace):
    (root := tmp_path / ".agents").mkdir()
    with open_waived_sandbox(workspace, writable_roots=[root]):
        assert os.listdir(root) == [".stockade"]
    assert os.listdir(root) == []


@pytest.mark.usefixtures("dacl_write_paths")
def test_elevated_mode_hides_replaced_file_protects_git_and_cleans_up(tmp_path, workspace):
    (workspace / ".env").touch()
    with security.open_current_token() as token:
        user_sid = security.get_user_sid(token)
    principals = permissions.Principals(user_sid, "S-1-5-21-1-2-3-4", "S-1-5-21-1-2-3-5")
    file_state = sandbox_state.SandboxFileState(
        resolve_policy(Policy(workspace, hidden=[".env"])), principals
    )
    state_directory = file_state.rules.host.state_directory
    with NtfsFileSystem(state_directory) as file_system:
        try:
            assert file_state.acquire_resources() == []
            (workspace / "new").touch()
            (workspace / "new").replace(workspace / ".env")
            assert file_state.repair_if_stale()
            real_workspace = file_state.rules.policy.workspace
            deny_read_ace = permissions.create_deny_read_ace(principals.account_sid)._replace(flags=0)
            assert deny_read_ace in file_system.read_dacl_if_exists(f"{real_workspace}\\.env").aces
            git_dacl = file_system.read_dacl_if_exists(f"{real_workspace}\\.git")
            assert git_dacl.aces[0].sid in file_state.restricting_sids
        finally:
            file_state.release_resources()
            writer = AclWriter(file_system, state_directory, print)
            assert writer.remove_aces(writer.load_journaled_aces()) == {}
    assert os.listdir(workspace) == [".env"] and not os.path.exists(file_state.private_directory)


@pytest.mark.usefixtures("dacl_write_paths")
def test_debug_log_shows_plan_and_cause_of_repair(workspace, monkeypatch):
    log_lines = []
    monkeypatch.setattr(sandbox_state, "is_debug_log_enabled", lambda: True)
    monkeypatch.setattr(sandbox_state, "log_debug", lambda message, *args: log_lines.append(message % args))
    (workspace / ".env").touch()
    with open_waived_sandbox(workspace, hidden=[".env"]) as sandbox:
        (workspace / "new").touch()
        (workspace / "new").replace(workspace / ".env")
        assert sandbox.run("exit", shell=True).returncode == 0
    dotenv_path = os.path.realpath(workspace / ".env")
    assert any(line.startswith(f"ACL plan: denial on {dotenv_path}: ") for line in log_lines)
    assert f"repairing the ACEs and placeholders: {dotenv_path} changed" in log_lines

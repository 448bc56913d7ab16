"""`stockade setup` and `stockade uninstall`, from the client through the elevated program, on fakes."""

import io
import os
import sys

import pytest
from support.marks import require_platform

require_platform("win32")

from support.windows.fake_machine import snapshot_machine
from support.windows.fake_profile import GROUP_SID

from stockade.backends.windows.filesystem import ntfs, temp_directories
from stockade.backends.windows.filesystem.sandbox_registry import SandboxRegistration, SandboxRegistry
from stockade.backends.windows.installation import setup_record
from stockade.backends.windows.plan import acl
from stockade.backends.windows.runner_client import runtime_copy
from stockade.backends.windows.setup import (
    client,
    elevated_main,
    file_acls,
    module_launcher,
    principals,
    profile_read_grants,
)
from stockade.backends.windows.win32 import accounts, shell
from stockade.common.errors import PolicyError, SetupRequired, StockadeError

PERMANENT_GAP_NAMES = ("network.dns", "network.token")


class FakeTerminal(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture
def machine(windows, profile, monkeypatch):
    """A machine whose unelevated user accepts every UAC prompt. The read grants run synchronously."""
    windows.uac_prompts, windows.verified_account_names = [], []

    def accept_uac_prompt(arguments, report_progress):
        windows.uac_prompts.append(arguments)
        with monkeypatch.context() as elevation_patch:
            elevation_patch.setattr(shell, "is_elevated", lambda: True)
            elevated_main.run_in_process(arguments, report_progress)

    def verify_logon(account_name, password):
        accounts.verify_credentials(account_name, password)
        windows.verified_account_names.append(account_name)

    def create_runtime_directory(state_directory, _group_sid):
        os.makedirs(runtime_copy.get_runtime_directory(state_directory), exist_ok=True)

    (profile.home.parent / "Windows").mkdir()
    monkeypatch.setattr(shell, "is_elevated", lambda: False)
    monkeypatch.setattr(client, "run_elevated", accept_uac_prompt)
    monkeypatch.setattr(client, "verify_logon", verify_logon)
    monkeypatch.setattr(runtime_copy, "ensure_runtime_copy", create_runtime_directory)
    monkeypatch.setattr(principals, "get_journal_directory", lambda: str(profile.home.parent / "Stockade"))
    monkeypatch.setattr(file_acls, "deny_writes_during_setup", lambda *_: {})  # It would scan the real drive.
    monkeypatch.setattr(
        module_launcher,
        "start_background_module",
        lambda _module_name, group_sid, env: profile_read_grants.grant_profile_read_access(
            profile.host, group_sid
        ),
    )
    monkeypatch.setattr(sys, "stdin", io.StringIO())
    return windows


def run_setup(*, dry_run=False, waive=()):
    """Run `stockade setup`, and return its output."""
    output_lines = []
    client.run_setup(output_lines.append, dry_run=dry_run, waive=waive)
    return "\n".join(output_lines)


def run_uninstall(*, dry_run=False):
    """Run `stockade uninstall`, and return its output."""
    output_lines = []
    client.run_uninstall(output_lines.append, dry_run=dry_run)
    return "\n".join(output_lines)


def snapshot_state(machine, profile):
    return snapshot_machine(machine), profile.snapshot_dacls()


def test_setup_prompts_once_and_uninstall_restores_initial_state(machine, profile):
    initial_state = snapshot_state(machine, profile)

    run_setup(waive=["network"])

    installation = setup_record.load_finished_installation()
    assert len(machine.uac_prompts) == 1
    assert machine.verified_account_names == list(setup_record.ACCOUNT_NAMES)
    assert installation.waivers == PERMANENT_GAP_NAMES
    assert profile.find_readable_files(installation.group_sid) == {".gitconfig", ".cargo/bin/x", "src/a/b"}
    progress = profile_read_grants.describe_progress(profile.host)
    assert progress == "done: 3 of 3 directories and files of the profile"
    assert "the machine needed no change" in run_setup()

    installed_state = snapshot_state(machine, profile)
    dry_run_output = run_uninstall(dry_run=True)
    assert snapshot_state(machine, profile) == installed_state
    for expected_text in ("StockadeOffline", "WFP filters", str(profile.home / "src"), "Windows", "runtime"):
        assert expected_text in dry_run_output

    run_uninstall()
    assert snapshot_state(machine, profile) == initial_state
    machine.uac_prompts.clear()
    assert (run_uninstall(), machine.uac_prompts) == ("nothing to remove", [])


def test_dry_run_neither_prompts_nor_changes_state(machine, profile):
    initial_state = snapshot_state(machine, profile)
    machine.is_elevated = False
    output = run_setup(dry_run=True)
    assert (snapshot_state(machine, profile), machine.uac_prompts) == (initial_state, [])
    assert "would create the user StockadeOffline" in output
    assert f"would let StockadeUsers read {profile.home / 'src'}" in output


def test_uninstall_deletes_runtime_copy_and_preserves_git_state(machine, profile):
    run_setup()
    git_state_file = profile.home / "AppData/Local/stockade/git/pending"
    git_state_file.parent.mkdir()
    git_state_file.touch()
    read_only_runtime_file = profile.home / "AppData/Local/stockade/runtime/read-only"
    read_only_runtime_file.touch(0o444)
    run_uninstall()
    assert git_state_file.exists() and not read_only_runtime_file.exists()


@pytest.mark.parametrize(("answer", "expected_waivers"), [("Y\n", PERMANENT_GAP_NAMES), ("\n", ()), ("", ())])
def test_setup_prompts_for_permanent_gaps_until_waived(machine, monkeypatch, answer, expected_waivers):
    monkeypatch.setattr(sys, "stdin", FakeTerminal(answer))
    assert "network.dns: Windows resolves names" in run_setup()
    assert setup_record.load_finished_installation().waivers == expected_waivers
    assert ("resolves names" in run_setup()) == (not expected_waivers)


def test_uninstall_rejects_open_sandbox_and_cleans_up_killed_sandbox(machine, profile):
    run_setup()
    placeholder = profile.home / "src/.git"
    placeholder.mkdir()
    temp_directories.mark_placeholder(str(placeholder))
    with ntfs.NtfsFileSystem(profile.host.state_directory) as file_system:
        registry = SandboxRegistry(file_system, profile.host.state_directory)
        registry.publish_registration(SandboxRegistration({}, placeholders=[str(placeholder)]))
        installed_state = snapshot_state(machine, profile)
        with pytest.raises(StockadeError, match="a sandbox is open"):
            run_uninstall()
        assert snapshot_state(machine, profile) == installed_state

    run_uninstall()
    assert not placeholder.exists() and not os.path.exists(profile.host.state_directory)


def test_setup_rejects_waiver_of_other_gap(machine):
    with pytest.raises(PolicyError, match="--waive writes to each run"):
        run_setup(waive=["writes"])
    assert machine.uac_prompts == []


def test_setup_fails_if_elevated_program_wrote_no_record(machine, monkeypatch):
    monkeypatch.setattr(client, "run_elevated", lambda *_: None)
    with pytest.raises(SetupRequired, match="you cannot read"):
        run_setup()


def test_elevated_program_rejects_missing_rights_and_unknown_user(machine, monkeypatch, capsys):
    assert elevated_main.main(["install"]) == 1
    monkeypatch.setattr(shell, "is_elevated", lambda: True)
    assert elevated_main.main(["install", "--user", "CORP\\unknown"]) == 1
    stderr_text = capsys.readouterr().err
    assert "needs administrator rights" in stderr_text and "no account CORP\\unknown" in stderr_text
    assert machine.mutating_calls == []


def test_ace_stays_journaled_if_removal_fails(machine, profile, monkeypatch):
    def deny_write(*_):
        raise PermissionError(13, "Access is denied")

    initial_dacls = profile.snapshot_dacls()
    profile_read_grants.grant_profile_read_access(profile.host, GROUP_SID)
    with monkeypatch.context() as write_patch, pytest.raises(StockadeError, match="src: Access is denied"):
        write_patch.setattr(ntfs._File, "write_dacl", deny_write)
        run_uninstall()
    run_uninstall()
    assert profile.snapshot_dacls() == initial_dacls


def test_uneditable_directory_does_not_block_uninstall(machine, profile, monkeypatch):
    original_open = ntfs.NtfsFileSystem.open

    def open_unless_writing_src(file_system, path, is_writable=False):
        if is_writable and path.endswith("src"):
            raise PermissionError(13, "Access is denied")
        return original_open(file_system, path, is_writable=is_writable)

    initial_dacls = profile.snapshot_dacls()
    monkeypatch.setattr(ntfs.NtfsFileSystem, "open", open_unless_writing_src)
    profile_read_grants.grant_profile_read_access(profile.host, GROUP_SID)
    assert profile_read_grants.describe_progress(profile.host).endswith(f"failed for {profile.home / 'src'}")
    run_uninstall()
    assert profile.snapshot_dacls() == initial_dacls


def test_dns_waiver_does_not_waive_token_gap(machine):
    assert "each run needs --waive network.token" in run_setup(waive=["network.dns"])
    assert setup_record.load_finished_installation().waivers == ("network.dns",)


def test_setup_lock_file_is_accessible_only_to_system_and_administrators(machine, profile):
    run_setup()
    dacl = profile.read_dacl(profile.home.parent / "Stockade" / ntfs.LOCK_FILE_NAME)
    assert dacl.is_protected and {ace.sid for ace in dacl.aces} == {acl.SYSTEM, "S-1-5-32-544"}

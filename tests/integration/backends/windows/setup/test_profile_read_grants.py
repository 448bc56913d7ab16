"""Read grants on the user's profile: synchronous grants, the background process, and stopping it."""

import os
import threading
import time

import pytest
from support.marks import require_platform

require_platform("win32")

from support.windows.fake_profile import GROUP_SID, INITIAL_DACL, TOOL_PATH

from stockade.backends.windows.filesystem.acl_writer import AclWriter
from stockade.backends.windows.filesystem.ntfs import NtfsFileSystem
from stockade.backends.windows.plan.permissions import create_allow_read_ace, create_deny_read_ace
from stockade.backends.windows.setup import module_launcher, profile_read_grants
from stockade.backends.windows.setup.profile_read_grants import GrantProgress
from stockade.common.polling import wait_until
from stockade.policy.base.host_info import HostInfo


def test_grant_paths_grants_program_but_not_credential_store(profile):
    paths = [str(profile.home / relative_path) for relative_path in (TOOL_PATH, ".ssh/id")]
    profile_read_grants.grant_paths(profile.host, GROUP_SID, paths)
    assert profile.find_readable_files() == {TOOL_PATH}


def test_descendant_of_hidden_directory_is_not_granted(profile):
    with NtfsFileSystem(profile.host.state_directory) as file_system:
        writer = AclWriter(file_system, profile.host.state_directory, print)
        writer.ensure_aces({str(profile.home / ".cargo"): [create_deny_read_ace("S-1-5-21-1-2-3-1001")]})
    profile_read_grants.grant_profile_read_access(profile.host, GROUP_SID)
    assert profile.find_readable_files() == {".gitconfig", "src/a/b"}


def test_private_key_in_granted_directory_keeps_its_dacl(profile):
    directory = profile.home / "src/a"
    pem_labels = {"aws.pem": "RSA PRIVATE KEY", "id_work": "OPENSSH PRIVATE KEY", "cacert.pem": "CERTIFICATE"}
    for name, label in pem_labels.items():
        (directory / name).write_text(f"-----BEGIN {label}-----\nAAAA\n")
    profile_read_grants.grant_profile_read_access(profile.host, GROUP_SID)
    granted_names = [name for name in pem_labels if profile.read_dacl(directory / name) != INITIAL_DACL]
    assert granted_names == ["cacert.pem"]


def test_start_regrants_replaced_git_config_and_refreshes_only_after_interval(profile, monkeypatch):
    launches = []
    monkeypatch.setattr(module_launcher, "start_background_module", lambda *argv, env: launches.append(argv))
    profile_read_grants.grant_profile_read_access(profile.host, GROUP_SID)
    (profile.home / ".gitconfig.lock").touch()
    (profile.home / ".gitconfig.lock").replace(profile.home / ".gitconfig")
    assert ".gitconfig" not in profile.find_readable_files()

    profile_read_grants.ensure_grants_started(profile.host, GROUP_SID)
    assert ".gitconfig" in profile.find_readable_files() and not launches

    GrantProgress.load(profile.host).replace(finished_at=time.time() - 4000).save(profile.host)
    profile_read_grants.ensure_grants_started(profile.host, GROUP_SID)
    assert len(launches) == 1


@pytest.mark.parametrize("content", [b"\0" * 9, b"[]", b'{"format": 1, "granted": [1], "failed": []}'])
def test_corrupt_progress_file_is_treated_as_missing(profile, content):
    os.makedirs(profile.host.state_directory)
    (profile.home / "AppData/Local/stockade" / profile_read_grants.PROGRESS_FILE_NAME).write_bytes(content)
    assert profile_read_grants.describe_progress(profile.host).startswith("not started")


def test_format_1_progress_file_is_read_and_written_unchanged(profile):
    content = b'{"format": 1, "group": "g", "total": 2, "granted": ["a"], "failed": ["b"], "finished_at": 5}'
    os.makedirs(profile.host.state_directory)
    (progress_path := profile.home / "AppData/Local/stockade/read-grants.json").write_bytes(content)
    progress = GrantProgress.load(profile.host)
    progress_path.unlink()
    progress.save(profile.host)
    assert progress_path.read_bytes() == content


def test_stop_request_interrupts_grants(profile, monkeypatch):
    apply_grants, progress_descriptions = profile_read_grants._apply_grants, []

    def request_stop():
        with NtfsFileSystem(profile.host.state_directory) as file_system:
            profile_read_grants.stop_background_process(file_system)

    def request_stop_then_apply_grants(writer, grants):
        if [create_allow_read_ace(GROUP_SID)] in grants.values():
            progress_descriptions.append(profile_read_grants.describe_progress(profile.host))
            stop_thread.start()
            stop_slot = profile_read_grants._STOP_REQUEST_LOCK_SLOT
            assert wait_until(lambda: writer.file_system.is_locked(stop_slot), 60, 0.01)
        return apply_grants(writer, grants)

    stop_thread = threading.Thread(target=request_stop)
    monkeypatch.setattr(profile_read_grants, "_apply_grants", request_stop_then_apply_grants)
    with pytest.raises(SystemExit):
        profile_read_grants.grant_profile_read_access(profile.host, GROUP_SID)
    stop_thread.join()
    assert progress_descriptions[0].startswith("running: 0 of 3")
    assert profile_read_grants.describe_progress(profile.host).startswith("stopped at 1 of 3")


def test_background_process_records_result_for_each_path(tmp_path):
    (tmp_path / "src").mkdir()
    environ = {
        "USERPROFILE": str(tmp_path),
        "LOCALAPPDATA": str(tmp_path / "AppData/Local"),
        "SYSTEMROOT": os.environ["SYSTEMROOT"],
    }
    host = HostInfo("win32", (str(tmp_path),), environ, ())

    profile_read_grants.ensure_grants_started(host, GROUP_SID)
    assert wait_until(lambda: GrantProgress.load(host).finished_at, 100, 0.05)

    # The grant succeeds on Windows. It fails on Wine, which does not store the ACE.
    progress = GrantProgress.load(host)
    assert [*progress.granted, *progress.failed] == [str(tmp_path / "src")]

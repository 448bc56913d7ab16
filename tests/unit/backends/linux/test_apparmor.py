"""AppArmor setup and uninstall, in a temp directory and with a fake apparmor_parser."""

from support.marks import require_platform

require_platform("linux")

import pytest

from stockade import SetupRequired, StockadeError
from stockade.backends.linux import apparmor


@pytest.fixture
def host_directory(tmp_path, monkeypatch):
    """The fake parser appends its first argument to `calls`, and fails if the file `broken` exists."""
    (tmp_path / "profiles").mkdir()
    (tmp_path / "bwrap").touch()
    parser_path = tmp_path / "parser"
    parser_path.write_text(f'#!/bin/sh\necho "$1" >> {tmp_path}/calls\n! test -e {tmp_path}/broken\n')
    parser_path.chmod(0o755)
    monkeypatch.setattr(apparmor, "PROFILE_FILE", tmp_path / "profiles/stockade-bwrap")
    monkeypatch.setattr(apparmor, "PARSER_PATH", str(parser_path))
    monkeypatch.setattr(apparmor, "BWRAP_PATH", str(tmp_path / "bwrap"))
    monkeypatch.setattr(apparmor, "SUDO_PATH", "/usr/bin/env")
    return tmp_path


def test_remove_reverts_install_and_dry_runs_change_nothing(host_directory):
    messages = []
    apparmor.install_profile(messages.append, is_restricted=True, dry_run=True)
    assert apparmor.PROFILE_TEXT in messages[0]
    assert not apparmor.PROFILE_FILE.exists()
    apparmor.install_profile(messages.append, is_restricted=True, dry_run=False)
    apparmor.remove_profile(messages.append, dry_run=True)
    assert apparmor.PROFILE_FILE.read_text() == apparmor.PROFILE_TEXT
    apparmor.remove_profile(messages.append, dry_run=False)
    assert not apparmor.PROFILE_FILE.exists()
    assert (host_directory / "calls").read_text().split()[-1] == "--remove"


def test_install_with_failing_parser_removes_profile(host_directory):
    (host_directory / "broken").touch()
    with pytest.raises(StockadeError, match="failed"):
        apparmor.install_profile(print, is_restricted=True, dry_run=False)
    assert not apparmor.PROFILE_FILE.exists()


def test_install_without_restriction_or_with_existing_profile_writes_nothing(host_directory):
    apparmor.install_profile(print, is_restricted=False, dry_run=False)
    (host_directory / "profiles/existing").write_text(
        f"profile bwrap {host_directory}/bwrap flags=(attach_disconnected) {{\n}}\n"
    )
    apparmor.install_profile(print, is_restricted=True, dry_run=False)
    assert not apparmor.PROFILE_FILE.exists()


def test_install_without_bubblewrap_raises_setup_required(host_directory):
    (host_directory / "bwrap").unlink()
    with pytest.raises(SetupRequired, match="apt install bubblewrap"):
        apparmor.install_profile(print, is_restricted=True, dry_run=False)

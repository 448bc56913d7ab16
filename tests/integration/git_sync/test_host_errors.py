"""Each rejected change is reported, and an error on the host, such as a full disk, loses no commit."""

from support.marks import require_platform

require_platform("linux")

import errno
import os
import subprocess
import sys

import pytest

from stockade import StockadeError
from stockade.git_sync.folder import Folder
from stockade.git_sync.hostgit import HostGit

CLI_ARGV = [sys.executable, "-m", "stockade", "run", "--git", "commit", "--", "sh", "-ec"]


def raise_enospc(*_):
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), "dummy-path")


def test_cli_reports_rejected_commit_before_other_denials(repo):
    script = """
        for n in $(seq 60); do git update-index --add --cacheinfo 100644,$(git rev-parse :a),.agents/$n; done
        git commit -qm untrusted"""
    result = subprocess.run([*CLI_ARGV, script], cwd=repo.path, capture_output=True, text=True)
    assert (
        repo.run_on_host("git for-each-ref --format='%(refname)' refs/stockade")
        in result.stderr.splitlines()[0]
    )
    assert result.returncode == 125
    assert repo.list_recovery_subjects("kept") == ["untrusted"]


def test_recovery_ref_created_at_close_is_reported(repo, capsys, monkeypatch):
    monkeypatch.setattr("stockade.git_sync.exchange._PATIENCE", 0)
    repo.run_on_host("touch .git/index.lock")
    repo.run_and_get_denials("echo 2 > a; git commit -qam second")
    repo.close_sandbox()
    assert "its commit is kept as refs/stockade/kept/" in capsys.readouterr().err


def test_full_disk_at_import_and_close_loses_no_commit(repo, monkeypatch, capsys):
    repo.run_in_sandbox("true")
    with monkeypatch.context() as patch:
        patch.setattr(Folder, "make_folder", raise_enospc)
        assert "No space" in repo.run_and_get_denials("echo 2 > a; git commit -qam second")
        repo.close_sandbox()
    assert "git folder stays in" in capsys.readouterr().err
    repo.run_and_get_denials("true")
    assert repo.list_recovery_subjects("kept") == ["second"]


def test_full_disk_during_pack_objects_loses_no_commit(repo, monkeypatch):
    write_pack = HostGit.write_pack
    with monkeypatch.context() as patch, open("/dev/full", "wb") as full_device:
        patch.setattr(
            HostGit, "write_pack", lambda git, lines, _: write_pack(git, lines, full_device.fileno())
        )
        assert "not come back yet" in repo.run_and_get_denials("echo 2 > a; git commit -qam second")
    repo.run_in_sandbox("true")
    assert repo.list_subjects() == ["second", "first"]


def test_command_does_not_run_in_partly_rebuilt_git_directory(repo, monkeypatch):
    repo.run_in_sandbox("true")
    with monkeypatch.context() as patch:
        patch.setattr("stockade.git_sync.mirror.Mirror._copy_log", raise_enospc)
        assert "damaged" in repo.run_and_get_denials("rm .git/HEAD")
        with pytest.raises(StockadeError, match="No space"):
            repo.run_and_get_denials("true")
    repo.run_in_sandbox("git commit -q --allow-empty -m second")
    assert repo.list_subjects() == ["second", "first"]
    repo.assert_clean()


def test_git_import_loads_only_stockade_modules_after_command(repo):
    (repo.path / "client.py").write_text(
        "import stockade, sys\n"
        "with stockade.Sandbox(stockade.Policy(git='commit')) as sandbox:\n"
        "    modules_before = set(sys.modules)\n"
        "    sandbox.run('git add .; git commit -qm second; git update-ref refs/unsupported @', shell=True)\n"
        "print([name for name in sys.modules.keys() - modules_before if not name.startswith('stockade')])\n"
    )
    assert repo.run_on_host(f"{sys.executable} client.py") == "[]"
    assert repo.list_subjects() == ["second", "first"]


@pytest.mark.parametrize("failing_path", ["index", "logs/HEAD"])
def test_full_disk_never_leaves_updated_branch_with_stale_index(repo, monkeypatch, failing_path):
    def wrap_with_failure(original_method):
        def write_or_fail(directory, path, *args):
            should_fail = directory.path == str(repo.path / ".git") and path.startswith(failing_path)
            return (raise_enospc if should_fail else original_method)(directory, path, *args)

        return write_or_fail

    repo.run_in_sandbox("true")
    with monkeypatch.context() as patch:
        for name in ("write", "append"):
            patch.setattr(Folder, name, wrap_with_failure(getattr(Folder, name)))
        assert "No space" in repo.run_and_get_denials("echo 2 > a; git commit -qam second")
        assert repo.run_on_host("git diff --cached --name-only") == ""
    repo.run_in_sandbox("true")
    assert repo.list_subjects() == ["second", "first"]
    repo.assert_clean()


def test_denial_reaches_command_when_other_command_exits_first(repo):
    script = "git update-ref refs/unsupported HEAD; echo done; cat"
    with repo.open_sandbox().spawn(
        ["sh", "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as first_process:
        assert first_process.stdout.readline() == b"done\n"
        repo.run_and_get_denials("true")
    assert [denial.target for denial in first_process.denials] == [str(repo.path / ".git/refs/unsupported")]


def test_close_during_import_loses_no_commit(repo, git_state_directory, monkeypatch):
    """A signal handler can call `close` at this point, on the thread that runs the import."""
    sandbox, write_pack = repo.open_sandbox(), HostGit.write_pack
    monkeypatch.setattr(
        HostGit, "write_pack", lambda *arguments: (sandbox.close(), write_pack(*arguments))[1]
    )
    repo.run_in_sandbox("echo 2 > a; git commit -qam second")
    assert repo.list_subjects() == ["second", "first"]
    assert not list(git_state_directory.glob("*/*"))

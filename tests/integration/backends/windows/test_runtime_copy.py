"""The runner's copy of Python and Stockade. These tests create and execute real copies."""

import os
import shutil
import subprocess
import time
from pathlib import Path

import pytest
from support.marks import require_platform

require_platform("win32")

from stockade.backends.windows.filesystem import ntfs
from stockade.backends.windows.plan import acl
from stockade.backends.windows.runner_client import runtime_copy
from stockade.common.errors import CannotEnforce

GROUP_SID = "S-1-5-21-1-2-3-1000"


@pytest.fixture(scope="module")
def state_directory(tmp_path_factory):
    return str(tmp_path_factory.mktemp("상태 directory"))


@pytest.fixture
def package_directory(tmp_path, monkeypatch):
    """A modifiable copy of the `stockade` package, which `runtime_copy` uses as the original."""
    directory, ignore = tmp_path / "stockade", shutil.ignore_patterns("__pycache__")
    shutil.copytree(runtime_copy.PACKAGE_DIRECTORY, directory, ignore=ignore, copy_function=shutil.copyfile)
    monkeypatch.setattr(runtime_copy, "PACKAGE_DIRECTORY", str(directory))
    return directory


def test_copy_imports_only_its_own_files(state_directory):
    runtime = runtime_copy.ensure_runtime_copy(state_directory, GROUP_SID)
    script = (
        f"import sys; sys.path.append(sys.argv[1]); import {runtime_copy.RUNNER_MODULE}, socket\n"
        "paths = [getattr(module, '__file__', None) for module in sys.modules.values()]\n"
        "print(ascii([sys.executable, *filter(None, paths)]))"
    )
    minimal_env = {"SYSTEMROOT": os.environ["SYSTEMROOT"]}
    output = subprocess.check_output(
        [runtime.python_path, "-I", "-S", "-c", script, runtime.code_directory], env=minimal_env
    )

    assert [path for path in eval(output) if not Path(path).is_relative_to(state_directory)] == []
    assert list(Path(runtime.code_directory).rglob("runner/__pycache__/main.*.pyc"))
    assert not (Path(runtime.python_path).parent / "Lib/site-packages").exists()


def test_second_call_reuses_copy(state_directory, monkeypatch):
    runtime = runtime_copy.ensure_runtime_copy(state_directory, GROUP_SID)
    monkeypatch.setattr(runtime_copy, "NtfsFileSystem", None)
    assert runtime_copy.ensure_runtime_copy(state_directory, GROUP_SID) == runtime


def test_upgrade_copies_new_code_and_removes_only_unused_copies(
    state_directory, package_directory, monkeypatch
):
    def record_dacl(node, dacl):
        written_dacls.append(dacl)
        original_write_dacl(node, dacl)

    old_runtime = runtime_copy.ensure_runtime_copy(state_directory, GROUP_SID)
    unused_directory = Path(runtime_copy.get_runtime_directory(state_directory), "code-unused")
    unused_directory.mkdir()
    (unused_directory / "ready").touch()
    os.utime(unused_directory / "ready", (0, time.time() - 31 * 24 * 3600))
    (package_directory / "added.py").write_text("IS_NEW = True")
    written_dacls, original_write_dacl = [], ntfs._File.write_dacl
    monkeypatch.setattr(ntfs._File, "write_dacl", record_dacl)

    new_runtime = runtime_copy.ensure_runtime_copy(state_directory, GROUP_SID)

    assert new_runtime.python_path == old_runtime.python_path
    assert not Path(old_runtime.code_directory, "stockade/added.py").exists()
    assert Path(new_runtime.code_directory, "stockade/added.py").exists()
    assert Path(old_runtime.code_directory, "ready").exists() and not unused_directory.exists()
    (dacl,) = written_dacls
    assert dacl.is_protected and dacl.get_granted_rights((GROUP_SID, *acl.ANY_ACCOUNT_SIDS)) == acl.READ_MASK


def test_copy_with_import_error_is_reported_and_not_reused(state_directory, package_directory):
    (package_directory / "backends/windows/runner/main.py").write_text("raise ImportError('partial upgrade')")
    for _ in range(2):
        with pytest.raises(CannotEnforce, match=r"(?s)partial upgrade.*Fix: "):
            runtime_copy.ensure_runtime_copy(state_directory, GROUP_SID)


def test_directory_that_remains_world_writable_is_rejected(state_directory, package_directory, monkeypatch):
    world_writable_dacl = acl.Dacl(
        (acl.Ace(acl.ALLOW, acl.INHERIT_TO_ALL, acl.FULL_MASK, acl.EVERYONE),), False
    )
    monkeypatch.setattr(ntfs._File, "read_dacl", lambda _: world_writable_dacl)
    with pytest.raises(CannotEnforce, match=r"the ACL of .* was not stored"):
        runtime_copy.ensure_runtime_copy(state_directory, GROUP_SID)

"""Paths, handles and locks on the real Windows file system."""

import ctypes
import os
import stat

import pytest
from support.marks import require_platform

require_platform("win32")

import _winapi

from support.windows.sandbox_factory import IS_WINE

from stockade.backends.windows.filesystem import temp_directories
from stockade.backends.windows.filesystem.ntfs import NtfsFileSystem
from stockade.backends.windows.plan import acl
from stockade.backends.windows.win32 import api, files
from stockade.policy.resolver import resolve_path


def get_short_path(path):
    buffer = ctypes.create_unicode_buffer(500)
    assert ctypes.windll.kernel32.GetShortPathNameW(str(path), buffer, 500)
    return buffer.value


def test_path_aliases_resolve_to_canonical_path(tmp_path):
    workspace = os.path.realpath(tmp_path)
    os.makedirs(git_directory := f"{workspace}\\A long directory name\\.git")
    for alias in (
        git_directory.upper(),
        get_short_path(git_directory),
        git_directory + ". .",
        git_directory + "::$INDEX_ALLOCATION",
        git_directory + ":stream",
        git_directory.replace("\\", "/") + "/missing/..",
        "\\\\?\\" + git_directory,
        "\\\\.\\" + git_directory,
        f"\\\\localhost\\{git_directory[0]}${git_directory[2:]}",
        git_directory[2:],
        "a long directory name\\.GIT",
    ):
        assert resolve_path(alias, workspace) == git_directory, alias
        assert resolve_path(alias + "\\new", workspace) == git_directory + "\\new", alias


def test_share_and_device_paths_resolve_without_file_system_access(tmp_path, monkeypatch):
    for function_name in ("lstat", "stat", "readlink"):
        monkeypatch.setattr(os, function_name, None)
    paths = [resolve_path(path, str(tmp_path)) for path in ("//server.invalid/x/y", "\\\\.\\pipe\\name")]
    monkeypatch.undo()
    assert paths == ["\\\\server.invalid\\x\\y", "\\\\?\\pipe\\name"]


@pytest.mark.skipif(IS_WINE, reason="Wine does not support junctions")
def test_junction_is_resolved_for_rules_but_not_followed_by_open(tmp_path):
    workspace = os.path.realpath(tmp_path)
    os.makedirs(f"{workspace}\\real\\inner")
    _winapi.CreateJunction(f"{workspace}\\real", f"{workspace}\\link")
    assert resolve_path("link\\inner", workspace) == f"{workspace}\\real\\inner"
    with NtfsFileSystem(workspace) as file_system:
        with file_system.open(f"{workspace}\\link") as junction:
            assert not junction.is_directory
        with pytest.raises(OSError, match="junction"):
            file_system.open(f"{workspace}\\link\\inner", is_writable=True)


def test_handle_with_different_final_path_is_rejected(tmp_path, monkeypatch):
    directory = os.path.realpath(tmp_path)
    files.open_resolved_path(directory, acl.READ_CONTROL).close()
    monkeypatch.setattr(files, "get_final_path", lambda _: "\\\\?\\C:\\other")
    with pytest.raises(OSError, match="junction"):
        files.open_resolved_path(directory, acl.READ_CONTROL)


def test_remove_tree_leaves_hard_linked_outside_file_unchanged(tmp_path):
    (tmp_path / "root/a/b").mkdir(parents=True)
    (tmp_path / "root/a/b/read-only").touch(0o444)
    (outside_file := tmp_path / "outside").write_text("original")
    os.link(outside_file, tmp_path / "root/a/link")
    # Wine has no junctions, and cannot delete a file until its read-only attribute is cleared.
    if not IS_WINE:
        outside_file.chmod(stat.S_IREAD)
        _winapi.CreateJunction(str(tmp_path), str(tmp_path / "root/junction"))
    initial_mode = outside_file.stat().st_mode
    temp_directories.remove_tree(str(tmp_path / "root"))
    assert os.listdir(tmp_path) == ["outside"]
    assert (outside_file.read_text(), outside_file.stat().st_mode) == ("original", initial_mode)


def test_remove_tree_does_not_follow_directory_replaced_by_junction(tmp_path, monkeypatch):
    for directory in ("root/swapped", "root/control", "documents"):
        (tmp_path / directory).mkdir(parents=True)
        (tmp_path / directory / "file").touch()
    list_directory = os.listdir

    def list_then_redirect(directory):
        """Wine has no junctions, so simulate one by redirecting the paths that CreateFileW receives."""
        if directory.endswith("swapped"):
            create_file = files.kernel32.CreateFileW
            monkeypatch.setattr(
                files.kernel32,
                "CreateFileW",
                lambda path, *args: create_file(path.replace("root\\swapped\\", "documents\\"), *args),
            )
        return list_directory(directory)

    monkeypatch.setattr(os, "listdir", list_then_redirect)
    temp_directories.remove_tree(str(tmp_path / "root"))
    assert (tmp_path / "documents/file").exists() and list_directory(tmp_path / "root") == ["swapped"]


def test_file_id_includes_upper_64_bits(tmp_path, monkeypatch):
    query_information = files._query_information

    def query_with_refs_file_id(handle, info_class, result):
        assert query_information(handle, info_class, result)
        result.FileId.Identifier[12] = 1
        return True

    with files.open_path(os.path.realpath(tmp_path), 0) as handle:
        original_file_id = files.get_file_info(handle)[1]
        monkeypatch.setattr(files, "_query_information", query_with_refs_file_id)
        assert files.get_file_info(handle)[1] != original_file_id


def test_lock_is_exclusive_until_holder_closes(tmp_path):
    with NtfsFileSystem(str(tmp_path)) as holder, NtfsFileSystem(str(tmp_path)) as observer:
        holder.hold_lock(1 << 32).__enter__()
        assert observer.is_locked(1 << 32) and not observer.is_locked(5)
        holder.close()
        assert not observer.is_locked(1 << 32)


def test_descriptor_encoding_agrees_with_windows_sddl_conversion():
    sddl = "D:PAI(D;OICI;0xd0156;;;S-1-5-21-1-2-3-4)(A;OICIID;0x1301bf;;;WD)"
    dacl = acl.decode_descriptor(api.parse_sddl(sddl).raw)
    assert dacl.aces[0] == (acl.DENY, acl.INHERIT_TO_ALL, acl.CHANGE_MASK, "S-1-5-21-1-2-3-4")
    assert acl.decode_descriptor(api.parse_sddl(api.format_sddl(acl.encode_descriptor(dacl))).raw) == dacl

"""The detection and removal of directories whose lock holder has died."""

from support.marks import require_platform

require_platform("linux", "darwin")

import fcntl
import os
import stat

import pytest
from support.probes import list_directory, write_file

from stockade.backends.posix.directory_locks import (
    ExclusiveDirectoryLock,
    PrivateStorage,
    remove_abandoned_directories,
)


class FileBasedLock(ExclusiveDirectoryLock):
    lock_file_name = "lock"


def test_private_storage_removal_deletes_abandoned_siblings_but_not_locked_ones(tmp_path):
    closing_storage, live_storage = PrivateStorage(str(tmp_path)), PrivateStorage(str(tmp_path))
    write_file(tmp_path / "scratch-1/abandoned/file")
    closing_storage.remove()
    assert list_directory(tmp_path / "scratch-1") == [os.path.basename(live_storage.path)]
    live_storage.remove()
    assert list_directory(tmp_path / "scratch-1") == []


def test_private_storage_removed_between_mkdir_and_flock_is_recreated_and_locked(tmp_path, monkeypatch):
    first_storage, second_storage = PrivateStorage(str(tmp_path)), PrivateStorage(str(tmp_path))
    original_flock = fcntl.flock

    def remove_abandoned_then_flock(fd, operation):
        monkeypatch.setattr(fcntl, "flock", original_flock)
        first_storage.remove()
        assert list_directory(tmp_path / "scratch-1") == [os.path.basename(second_storage.path)]
        original_flock(fd, operation)

    monkeypatch.setattr(fcntl, "flock", remove_abandoned_then_flock)
    starting_storage = PrivateStorage(str(tmp_path))
    second_storage.remove()

    assert list_directory(tmp_path / "scratch-1") == [os.path.basename(starting_storage.path)]
    assert os.path.samestat(os.fstat(starting_storage.fd), os.stat(starting_storage.path))
    starting_storage.remove()


def test_remove_abandoned_directories_skips_other_prefixes_and_symlinks(tmp_path):
    write_file(tmp_path / "stockade-abandoned/file")
    write_file(tmp_path / "unrelated/file")
    (tmp_path / "stockade-symlink").symlink_to("unrelated")
    parent_fd = os.open(tmp_path, os.O_RDONLY)
    remove_abandoned_directories(parent_fd, "stockade-")
    os.close(parent_fd)
    assert list_directory(tmp_path) == ["stockade-symlink", "unrelated"]
    assert list_directory(tmp_path / "unrelated") == ["file"]


def test_lock_with_file_name_holds_regular_file_and_excludes_second_holder(tmp_path):
    (directory := tmp_path / "directory").mkdir()
    lock = FileBasedLock(str(directory))
    assert stat.S_ISREG(os.fstat(lock.fd).st_mode)
    with pytest.raises(BlockingIOError):
        FileBasedLock(str(directory))
    assert not list(FileBasedLock.iter_abandoned(str(tmp_path)))
    lock.release()
    assert [lock.path for lock in FileBasedLock.iter_abandoned(str(tmp_path))] == [str(directory)]

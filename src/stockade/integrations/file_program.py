"""A standalone program that performs one file operation in the sandbox. It imports nothing from Stockade.

Usage: `file_program.py OPERATION PATH [PATH]`, where OPERATION is the name of a function in this module.
The data to write is read from stdin, and the function's return value is written to stdout. After an
`OSError`, stdout has the errno, stderr has the message, and the exit status is `OS_ERROR_STATUS`.
"""

import errno
import os
import stat
import sys

MAX_FILE_BYTES = 256 << 20
OS_ERROR_STATUS = 3
# Without O_NONBLOCK, open() of a FIFO would block until its other end is opened.
_OPEN_FLAGS = getattr(os, "O_NONBLOCK", 0) | getattr(os, "O_BINARY", 0)


def read_file(path: str) -> bytes:
    with open(_open_regular_file(path, os.O_RDONLY), "rb") as file:
        if os.fstat(file.fileno()).st_size > MAX_FILE_BYTES:
            raise OSError(errno.EFBIG, f"File is larger than {MAX_FILE_BYTES >> 20} MiB", path)
        # If the file has grown since fstat(), the extra byte makes the client see truncated output.
        return file.read(MAX_FILE_BYTES + 1)


def write_file(path: str, flags: int = 0) -> None:
    """Write stdin to `path` in place, which preserves the file's mode, owner and hard links."""
    data = sys.stdin.buffer.read()
    _create_parent_directories(path)
    fd = _open_regular_file(path, os.O_WRONLY | os.O_CREAT | flags)
    # Write the part beyond the old size first, so that ENOSPC leaves the old content intact.
    old_size = os.fstat(fd).st_size
    try:
        _write_at_offset(fd, old_size, data[old_size:])
    except OSError:
        os.ftruncate(fd, old_size)
        raise
    _write_at_offset(fd, 0, data[:old_size])
    os.ftruncate(fd, len(data))
    os.close(fd)


def create_file(path: str) -> None:
    write_file(path, os.O_EXCL)


def describe_path(path: str) -> bytes:
    os.stat(path)
    return _encode_entry(path)


def list_directory(path: str) -> bytes:
    return b"".join(_encode_entry(os.path.join(path, name)) for name in sorted(os.listdir(path)))


def check_path_exists(path: str) -> bytes:
    return b"yes" if os.path.exists(path) else b""


def resolve_path(path: str) -> bytes:
    return os.fsencode(os.path.realpath(path))


def create_directory(path: str) -> None:
    os.makedirs(path, exist_ok=True)


def unlink_file(path: str) -> None:
    os.unlink(path)


def remove_path(path: str) -> None:
    if not os.path.isdir(path) or os.path.islink(path):
        os.unlink(path)
        return
    import shutil
    from pathlib import Path

    # Compare inodes and not names, because a case-insensitive file system gives a file several aliases.
    if any(directory.samefile(path) for directory in (Path.cwd(), *Path.cwd().parents)):
        raise OSError(errno.EINVAL, "The workspace and its ancestors cannot be removed", path)
    shutil.rmtree(path)


def move_path(source: str, target: str) -> None:
    _create_parent_directories(target)
    try:
        os.replace(source, target)
    except OSError as error:
        if error.errno != errno.EXDEV:
            raise
        # Each writable root is a separate mount, so rename() between two of them fails with EXDEV.
        # Check the source first: if its removal were denied after the copy, the copy would remain.
        if not os.access(os.path.dirname(source) or ".", os.W_OK):
            raise OSError(errno.EROFS, os.strerror(errno.EROFS), source) from None
        copy_path(source, target)
        remove_path(source)


def move_path_exclusive(source: str, target: str) -> None:
    """Move `source` to `target`, unless `target` exists."""
    if os.path.lexists(target):
        raise OSError(errno.EEXIST, os.strerror(errno.EEXIST), target)
    move_path(source, target)


def copy_path(source: str, target: str) -> None:
    """Copy to a temp directory and rename, so `target` is replaced atomically, even if it is a symlink."""
    import shutil
    import tempfile

    _create_parent_directories(target)
    with tempfile.TemporaryDirectory(prefix=".copy-", dir=os.path.dirname(target) or ".") as temp_directory:
        temp_path = os.path.join(temp_directory, "copy")
        if os.path.isdir(source) and not os.path.islink(source):
            shutil.copytree(source, temp_path, symlinks=True)
        else:
            shutil.copy2(source, temp_path, follow_symlinks=False)
        os.replace(temp_path, target)


def _open_regular_file(path: str, flags: int) -> int:
    if os.path.isdir(path):
        raise OSError(errno.EISDIR, os.strerror(errno.EISDIR), path)
    fd = os.open(path, flags | _OPEN_FLAGS, 0o666)
    if not stat.S_ISREG(os.fstat(fd).st_mode):
        raise OSError(errno.EINVAL, "Not a regular file", path)
    return fd


def _write_at_offset(fd: int, offset: int, data: bytes) -> None:
    os.lseek(fd, offset, os.SEEK_SET)
    while data:
        data = data[os.write(fd, data) :]


def _create_parent_directories(path: str) -> None:
    try:
        os.makedirs(os.path.dirname(path) or ".", exist_ok=True)
    except FileExistsError:
        raise OSError(errno.ENOTDIR, os.strerror(errno.ENOTDIR), path) from None


def _encode_entry(path: str) -> bytes:
    """Return "KIND NAME\\0", where KIND is "d" for a directory, the size of a regular file, or "?"."""
    kind = "?"
    if os.path.isdir(path):
        kind = "d"
    elif os.path.isfile(path):
        kind = str(os.path.getsize(path))
    return os.fsencode(f"{kind} {os.path.basename(path)}\0")


if __name__ == "__main__":
    try:
        sys.stdout.buffer.write(globals()[sys.argv[1]](*sys.argv[2:]) or b"")
    except OSError as error:
        print(error.errno or errno.EIO)
        sys.stderr.buffer.write(str(error).encode(errors="backslashreplace"))
        sys.exit(OS_ERROR_STATUS)

"""Creates, in the client, a copy of Python and Stockade that the sandbox accounts can read but not modify.

The runner executes this copy. The originals may be unreadable to other accounts, as under AppData, or
writable by all of them, as under C:\\tools. The user owns the copy, so an upgrade needs no administrator.
"""

from __future__ import annotations

import os
import sys
import time
from zlib import crc32

assert sys.platform == "win32"

from stockade.backends.windows.filesystem.interface import get_lock_slot
from stockade.backends.windows.filesystem.ntfs import NtfsFileSystem
from stockade.backends.windows.filesystem.temp_directories import remove_tree
from stockade.backends.windows.plan import acl
from stockade.backends.windows.plan.acl import ALLOW, INHERIT_TO_ALL, Ace, Dacl
from stockade.backends.windows.win32 import security
from stockade.common.errors import CannotEnforce
from stockade.common.record import Record
from stockade.policy.base.host_info import PACKAGE_DIRECTORY

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable, Iterator

RUNNER_MODULE = "stockade.backends.windows.runner.main"
_READY_MARKER_NAME = "ready"  # This file is created last. Its mtime records the last use of the copy.
_SECONDS_PER_DAY = 24 * 3600
_RETENTION_DAYS = 30
_EXCLUDED_DIRECTORY_NAMES = (
    "__pycache__",
    "site-packages",
    "test",
    "idlelib",
    "tkinter",
    "turtledemo",
    "ensurepip",
    "lib2to3",
)


class RuntimeCopy(Record):
    python_path: str
    code_directory: str  # The entry for `sys.path` that contains the `stockade` package.


def get_runtime_directory(state_directory: str) -> str:
    return os.path.join(state_directory, "runtime")


def ensure_runtime_copy(state_directory: str, group_sid: str) -> RuntimeCopy:
    """Return the copy of this installation, and create it with read access for `group_sid` if it is missing.

    Each directory name contains a fingerprint of the originals, so several installations can coexist.
    """
    executable_name = _get_executable_name()
    if not os.path.isdir(state_directory):
        NtfsFileSystem(state_directory).close()
    # Windows redirects the directories of the Microsoft Store's Python, but not in the runner's logon.
    state_directory = os.path.realpath(state_directory)
    runtime_directory = get_runtime_directory(state_directory)
    executable_mtime_ns = os.stat(os.path.join(sys.base_prefix, executable_name)).st_mtime_ns
    python_fingerprint = _compute_fingerprint(group_sid, sys.version, sys.base_prefix, executable_mtime_ns)
    source_files = list(_iter_files(PACKAGE_DIRECTORY))
    code_fingerprint = _compute_fingerprint(
        python_fingerprint,
        *((entry.path, entry.stat().st_size, entry.stat().st_mtime_ns) for entry in source_files),
    )
    python_directory = os.path.join(runtime_directory, f"python-{python_fingerprint}")
    runtime = RuntimeCopy(
        os.path.join(python_directory, executable_name),
        os.path.join(runtime_directory, f"code-{code_fingerprint}"),
    )
    if _touch_ready_marker(python_directory) and _touch_ready_marker(runtime.code_directory):
        return runtime
    try:
        with NtfsFileSystem(state_directory) as file_system, file_system.hold_lock(get_lock_slot("runtime")):
            files_by_directory = {
                python_directory: _iter_interpreter_files(executable_name),
                runtime.code_directory: _add_relative_paths(os.path.dirname(PACKAGE_DIRECTORY), source_files),
            }
            missing_directories = [path for path in files_by_directory if not _touch_ready_marker(path)]
            for directory in missing_directories:
                _copy_files(file_system, directory, group_sid, files_by_directory[directory])
            if missing_directories:
                _verify_runtime(runtime)
            for directory in missing_directories:
                open(os.path.join(directory, _READY_MARKER_NAME), "wb").close()
            _remove_unused_copies(runtime_directory)
    except OSError as error:
        raise CannotEnforce(
            f"could not copy Python and Stockade for the runner: {error}.\n"
            f"Fix: check that {runtime_directory} is writable and has 100 MB free"
        ) from None
    return runtime


def _compute_fingerprint(*values: object) -> str:
    return f"{crc32(ascii(values).encode()):08x}"


def _touch_ready_marker(directory: str) -> bool:
    """Return whether the copy in `directory` is complete, and update its marker's mtime once a day."""
    marker_path = os.path.join(directory, _READY_MARKER_NAME)
    try:
        if time.time() - os.stat(marker_path).st_mtime > _SECONDS_PER_DAY:
            os.utime(marker_path)
    except OSError:
        return False
    return True


def _get_executable_name() -> str:
    """Return the name of the interpreter in `sys.base_prefix`.

    `sys.executable` is only a launcher in a venv, and only an alias for the Microsoft Store's Python.
    """
    base_name = os.path.basename(getattr(sys, "_base_executable", "")).lower()
    is_free_threaded = base_name.endswith("t.exe")
    return base_name.replace("pythonw", "python") if is_free_threaded else "python.exe"


def _iter_files(directory: str) -> Iterator[os.DirEntry[str]]:
    for entry in os.scandir(directory):
        if not entry.is_dir():
            yield entry
        elif entry.name not in _EXCLUDED_DIRECTORY_NAMES:
            yield from _iter_files(entry.path)


def _add_relative_paths(root: str, entries: Iterable[os.DirEntry[str]]) -> Iterator[tuple[str, str]]:
    """Pair the path of each of `entries` with its path relative to `root`."""
    return ((entry.path, entry.path[len(root) :].lstrip(os.sep)) for entry in entries)


def _iter_interpreter_files(executable_name: str) -> Iterator[tuple[str, str]]:
    """Yield the path of each file that the interpreter needs, with its relative path in the copy."""
    for entry in os.scandir(sys.base_prefix):
        name = entry.name.lower()
        if name in ("lib", "dlls"):
            yield from _add_relative_paths(sys.base_prefix, _iter_files(entry.path))
        elif name == executable_name or (
            name.endswith((".dll", ".pyd", ".zip")) and not name.startswith("api-ms-")
        ):
            yield entry.path, entry.name
    # Conda installs libffi, which ctypes needs, in a directory with the DLLs of all its other packages.
    if os.path.isdir(conda_dll_directory := os.path.join(sys.base_prefix, "Library", "bin")):
        for entry in os.scandir(conda_dll_directory):
            if entry.name.lower().removeprefix("lib").startswith("ffi"):
                yield entry.path, os.path.join("DLLs", entry.name)


def _copy_files(
    file_system: NtfsFileSystem, directory: str, group_sid: str, files: Iterable[tuple[str, str]]
) -> None:
    """Create `directory`, read-only for `group_sid`, from the (source, relative path) pairs in `files`."""
    import shutil

    with security.open_current_token() as token:
        owner_sids = (acl.SYSTEM, acl.ADMINISTRATORS, security.get_user_sid(token))
    remove_tree(directory)  # An interrupted copy may have left files.
    os.makedirs(directory)
    owner_aces = (Ace(ALLOW, INHERIT_TO_ALL, acl.FULL_MASK, sid) for sid in owner_sids)
    with file_system.open(directory, is_writable=True) as node:
        node.write_dacl(Dacl((*owner_aces, Ace(ALLOW, INHERIT_TO_ALL, acl.READ_MASK, group_sid)), True))
        if node.read_dacl().get_allow_ace_rights((group_sid, *acl.ANY_ACCOUNT_SIDS)) & acl.CHANGE_MASK:
            raise CannotEnforce(
                f"the ACL of {directory} was not stored, so commands could modify the runner.\n"
                "Fix: keep %LOCALAPPDATA% on a local NTFS volume"
            )
    for source_path, relative_path in files:
        target_path = os.path.join(directory, relative_path)
        os.makedirs(os.path.dirname(target_path), exist_ok=True)
        shutil.copyfile(source_path, target_path)  # A hard link would share the ACL of the original.


def _verify_runtime(runtime: RuntimeCopy) -> None:
    """Import the runner with the copied interpreter, and raise `CannotEnforce` if the import fails.

    The import also writes the bytecode, which the runner cannot write and would compile at every start.
    """
    import subprocess

    script = f"import sys; sys.path.append(sys.argv[1]); import {RUNNER_MODULE}"
    result = subprocess.run(
        [runtime.python_path, "-I", "-S", "-c", script, runtime.code_directory],
        cwd=runtime.code_directory,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        creationflags=subprocess.CREATE_NO_WINDOW,
    )
    if result.returncode:
        raise CannotEnforce(
            f"the copy of Python at {runtime.python_path} exited with status {result.returncode:#x}: "
            f"{result.stderr.decode(errors='replace').strip()[-500:]}\n"
            "Fix: allow the copy in your security product, or install Stockade on a Python from python.org"
        )


def _remove_unused_copies(runtime_directory: str) -> None:
    for entry in list(os.scandir(runtime_directory)):
        marker_path = os.path.join(entry.path, _READY_MARKER_NAME)
        try:
            if time.time() - os.stat(marker_path).st_mtime < _RETENTION_DAYS * _SECONDS_PER_DAY:
                continue
            os.remove(marker_path)  # `remove_tree` skips files in use, and a partial copy must not be used.
        except FileNotFoundError:
            pass
        remove_tree(entry.path)

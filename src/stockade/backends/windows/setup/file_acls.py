"""The steps of setup and uninstall that edit ACLs or delete files, in the client or the elevated program."""

from __future__ import annotations

import os
import sys
from contextlib import suppress

assert sys.platform == "win32"

from stockade.backends.windows.filesystem.acl_journal import JOURNAL_FILE_NAME, AclJournal
from stockade.backends.windows.filesystem.acl_writer import AclWriter
from stockade.backends.windows.filesystem.ntfs import LOCK_FILE_NAME, NtfsFileSystem
from stockade.backends.windows.filesystem.temp_directories import remove_tree
from stockade.backends.windows.filesystem.world_writable import deny_writes_during_setup
from stockade.backends.windows.installation.setup_record import GROUP_NAME
from stockade.backends.windows.plan import acl, permissions
from stockade.backends.windows.setup.idempotent_steps import StepExecutor
from stockade.common.errors import StockadeError
from stockade.common.text import escape_control_characters
from stockade.policy.base.host_info import HostInfo

_SYSTEM_DIRECTORY_VARIABLES = ("SYSTEMROOT", "PROGRAMFILES", "PROGRAMFILES(X86)", "PROGRAMDATA")


def restrict_lock_file(file_system: NtfsFileSystem, journal_directory: str) -> None:
    """Grant SYSTEM and Administrators full control of the lock file, and remove all other access.

    Read access is sufficient to lock a file, so a command could otherwise block setup and uninstall forever.
    """
    aces = tuple(
        acl.Ace(acl.ALLOW, acl.NO_INHERITANCE, acl.FULL_MASK, sid) for sid in (acl.SYSTEM, acl.ADMINISTRATORS)
    )
    with file_system.open(
        os.path.realpath(os.path.join(journal_directory, LOCK_FILE_NAME)), is_writable=True
    ) as node:
        node.write_dacl(acl.Dacl(aces, is_protected=True))


def prepare_shared_directories(
    executor: StepExecutor, journal_directory: str, host: HostInfo, group_sid: str
) -> None:
    """Edit the ACLs that require administrator rights, for world-writable and system directories.

    A failure does not stop setup, because a sandbox detects and reports it when it opens.
    """
    if executor.dry_run:
        executor.report_change(f"deny {GROUP_NAME} writes to world-writable directories, if necessary")
        executor.report_change(f"let {GROUP_NAME} read Windows, Program Files and ProgramData, if necessary")
        return
    with NtfsFileSystem(journal_directory) as file_system:
        writer = AclWriter(file_system, journal_directory, executor.report_progress)
        previous_aces = writer.load_journaled_aces()
        failures = deny_writes_during_setup(writer, host, group_sid)
        for directory in map(
            os.path.realpath, filter(None, map(host.environ.get, _SYSTEM_DIRECTORY_VARIABLES))
        ):
            dacl = file_system.read_dacl_if_exists(directory)
            if dacl and ~dacl.get_granted_rights((group_sid, *acl.ANY_ACCOUNT_SIDS)) & acl.READ_MASK:
                failures |= writer.ensure_aces({directory: [permissions.create_allow_read_ace(group_sid)]})
        for path, aces in writer.load_journaled_aces().items():
            if aces != previous_aces.get(path) and path not in failures:
                executor.report_change(f"set the access of {GROUP_NAME} to {escape_control_characters(path)}")
    for path, error in failures.items():
        executor.report_progress(
            f"could not set the access of {GROUP_NAME} to {escape_control_characters(path)}: {error.strerror}"
        )


def remove_journaled_aces(executor: StepExecutor, journal_directory: str) -> None:
    """Remove every ACE that the journal in `journal_directory` lists, and then delete the journal."""
    if not os.path.isdir(journal_directory):
        return
    journal = AclJournal(journal_directory, executor.report_progress)
    journal.load()
    for path, aces in journal.get_aces().items():
        executor.report_change(
            f"remove Stockade's {len(aces)} ACL entries from {escape_control_characters(path)}"
        )
    if journal.get_aces() and not executor.dry_run:
        with NtfsFileSystem(journal_directory) as file_system:
            writer = AclWriter(file_system, journal_directory, executor.report_progress)
            failures = writer.remove_aces(writer.load_journaled_aces())
            if remaining_aces := writer.load_journaled_aces():
                failure_lines = "".join(
                    f"\n  {escape_control_characters(path)}: {error.strerror}"
                    for path, error in failures.items()
                    if path in remaining_aces
                )
                raise StockadeError(
                    f"could not remove Stockade's ACL entries from:{failure_lines}\n"
                    "Fix: run `stockade uninstall` again, in an administrator's terminal"
                )
        for path, error in failures.items():
            executor.report_progress(
                f"an inherited ACL entry may remain on {escape_control_characters(path)}: {error.strerror}"
            )
    for file_name in (JOURNAL_FILE_NAME, LOCK_FILE_NAME):
        delete_path(executor, os.path.join(journal_directory, file_name))
    if not executor.dry_run:
        with suppress(OSError):
            os.rmdir(journal_directory)  # Not recursive: the directory may hold commits from a sandbox.


def delete_path(executor: StepExecutor, path: str) -> None:
    def delete_and_verify() -> None:
        remove_tree(os.path.abspath(path))
        if os.path.lexists(path):
            raise StockadeError(
                f"could not delete all of {escape_control_characters(path)}.\nFix: close every sandbox, and "
                "run `stockade uninstall` again, as an administrator if necessary"
            )

    executor.ensure_removed(
        f"delete {escape_control_characters(path)}", lambda: os.path.lexists(path), delete_and_verify
    )

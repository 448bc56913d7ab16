"""The unelevated steps of `stockade setup` and `stockade uninstall`, which call the elevated program."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Sequence

assert sys.platform == "win32"

from stockade.backends.windows.filesystem import sandbox_registry
from stockade.backends.windows.filesystem.interface import SHARED_STATE_LOCK_SLOT
from stockade.backends.windows.filesystem.ntfs import LOCK_FILE_NAME, NtfsFileSystem
from stockade.backends.windows.filesystem.temp_directories import (
    get_private_storage_root,
    remove_placeholders,
)
from stockade.backends.windows.installation import setup_record
from stockade.backends.windows.plan import account_kinds, acl
from stockade.backends.windows.plan.network_gaps import PERMANENT_NETWORK_GAPS
from stockade.backends.windows.runner_client import runtime_copy
from stockade.backends.windows.runner_client.connection import verify_logon
from stockade.backends.windows.setup import elevated_main, principals, profile_read_grants
from stockade.backends.windows.setup.file_acls import delete_path, remove_journaled_aces
from stockade.backends.windows.setup.idempotent_steps import StepExecutor
from stockade.backends.windows.setup.profile_read_plan import plan_profile_reads
from stockade.backends.windows.setup.uac import ELEVATED_MODULE, run_elevated
from stockade.backends.windows.setup.uninstall import has_machine_state
from stockade.backends.windows.win32 import security, shell
from stockade.common.errors import Gap, PolicyError, SetupRequired, StockadeError
from stockade.common.text import escape_control_characters
from stockade.policy.base.host_info import HostInfo

ProgressCallback = Callable[[str], None]


def run_setup(report_progress: ProgressCallback, *, dry_run: bool, waive: Sequence[str]) -> None:
    host = HostInfo.detect()
    # The user is passed by SID: UAC may elevate as another user, and a user name may equal the computer name.
    with security.open_current_token() as token:
        user_sid = security.get_user_sid(token)
    if user_sid == acl.SYSTEM:
        raise SetupRequired(
            "`stockade setup` enrolls the current user, and SYSTEM cannot run sandboxed commands.\n"
            f"Fix: name the users: python -P -m {ELEVATED_MODULE} install --user DOMAIN\\name"
        )
    waived_gaps = _select_waived_gaps(report_progress, waive, may_prompt=not dry_run)
    _run_elevated_program(
        ["install", "--user", user_sid, *(f"--waive={gap.name}" for gap in waived_gaps)],
        report_progress,
        dry_run,
    )
    if dry_run:
        runtime_directory = escape_control_characters(
            runtime_copy.get_runtime_directory(host.state_directory)
        )
        report_progress(f"would copy Python and Stockade to {runtime_directory}, if necessary")
        read_plan = plan_profile_reads(host)
        for operation, paths in (
            ("list", read_plan.listable_directories),
            ("read", read_plan.readable_trees),
        ):
            for path in map(escape_control_characters, paths):
                report_progress(f"would let {setup_record.GROUP_NAME} {operation} {path}, if necessary")
        return

    # Exit status 0 is not sufficient: the remaining steps run as the user, who needs to read the record.
    if (installation := setup_record.load_finished_installation()) is None:
        raise SetupRequired(
            f"the elevated program exited, but you cannot read HKLM\\{setup_record.REGISTRY_KEY}.\n"
            "Fix: run `stockade setup` in an administrator's terminal to see the program's errors"
        )
    runtime_copy.ensure_runtime_copy(host.state_directory, installation.group_sid)
    # The first logon of an account creates its profile, which takes seconds. Only the first account of each
    # kind is tested, because the others may never be used.
    for account_kind in (account_kinds.OFFLINE, account_kinds.LOOPBACK, account_kinds.ONLINE):
        account = installation.get_accounts(account_kind)[0]
        verify_logon(account.name, account.decrypt_password())
        report_progress(f"started a test process as {account.name}")
    profile_read_grants.ensure_grants_started(host, installation.group_sid, should_force=True)
    report_progress(
        "granting read access to your profile in the background; `stockade doctor` shows the progress"
    )
    for gap in PERMANENT_NETWORK_GAPS:
        if gap not in waived_gaps:
            report_progress(f"{gap.name} is not waived, so each run needs --waive {gap.name} or --network")


def run_uninstall(report_progress: ProgressCallback, *, dry_run: bool) -> None:
    host, executor = HostInfo.detect(), StepExecutor(report_progress, dry_run=dry_run)
    if not dry_run and os.path.exists(os.path.join(host.state_directory, LOCK_FILE_NAME)):
        _prepare_uninstall(host.state_directory)
    # Machine-wide state is removed first, so that a declined UAC prompt leaves a working installation.
    if needs_elevation := has_machine_state() or os.path.exists(principals.get_journal_directory()):
        _run_elevated_program(["remove"], report_progress, dry_run)
    for path in (
        get_private_storage_root(host),
        runtime_copy.get_runtime_directory(host.state_directory),
        os.path.join(host.state_directory, profile_read_grants.PROGRESS_FILE_NAME),
        os.path.join(host.state_directory, sandbox_registry.REGISTRY_DIRECTORY_NAME),
    ):
        delete_path(executor, path)
    remove_journaled_aces(executor, host.state_directory)
    if not (needs_elevation or executor.change_count):
        report_progress("nothing to remove")


def _prepare_uninstall(state_directory: str) -> None:
    """Remove the placeholders of killed sandboxes, and stop the background process that adds read grants.

    Raises `StockadeError` if a sandbox is open, because uninstall removes the ACEs that restrict it.
    """
    with NtfsFileSystem(state_directory) as file_system:
        with file_system.hold_lock(SHARED_STATE_LOCK_SLOT):
            registry = sandbox_registry.SandboxRegistry(file_system, state_directory)
            if registry.read_other_registrations():
                raise StockadeError(
                    "a sandbox is open.\nFix: close the sandbox, and run `stockade uninstall` again"
                )
            for registration in registry.read_other_registrations(is_alive=False).values():
                remove_placeholders(registration.placeholders)
        profile_read_grants.stop_background_process(file_system)


def _run_elevated_program(arguments: list[str], report_progress: ProgressCallback, dry_run: bool) -> None:
    if dry_run:
        elevated_main.run_in_process([*arguments, "--dry-run"], report_progress)
    elif shell.is_elevated():
        elevated_main.run_in_process(arguments, report_progress)
    else:
        report_progress("requesting administrator rights")
        run_elevated(arguments, report_progress)


def _select_waived_gaps(
    report_progress: ProgressCallback, requested_waivers: Sequence[str], *, may_prompt: bool
) -> list[Gap]:
    """Return the permanent gaps that `requested_waivers`, an earlier setup or the user's answer waives."""
    for waiver in requested_waivers:
        if not any(gap.is_waived([waiver]) for gap in PERMANENT_NETWORK_GAPS):
            gap_names = " and ".join(gap.name for gap in PERMANENT_NETWORK_GAPS)
            raise PolicyError(
                f"setup can record waivers only for {gap_names}; "
                f"pass --waive {escape_control_characters(waiver)} to each run"
            )
    installation = principals.read_installation_if_valid()
    waivers = [*requested_waivers, *(installation.waivers if installation else ())]
    waived_gaps = [gap for gap in PERMANENT_NETWORK_GAPS if gap.is_waived(waivers)]
    unwaived_gaps = [gap for gap in PERMANENT_NETWORK_GAPS if gap not in waived_gaps]
    for gap in unwaived_gaps:
        report_progress(f"{gap.name}: {gap.cause}. No Windows setting closes this gap.")
    if not (unwaived_gaps and may_prompt and sys.stdin and sys.stdin.isatty()):
        return waived_gaps
    try:
        is_accepted = input("Accept for every run? [y/N] ").strip().lower() in ("y", "yes")
    except EOFError:  # `isatty` is also true for the NUL device.
        is_accepted = False
    return [*PERMANENT_NETWORK_GAPS] if is_accepted else waived_gaps

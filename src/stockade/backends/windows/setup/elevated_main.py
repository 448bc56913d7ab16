"""The elevated program: performs the machine-wide steps of setup and uninstall without prompting."""

from __future__ import annotations

import argparse
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

assert sys.platform == "win32"

from stockade.backends.windows.filesystem.interface import get_lock_slot
from stockade.backends.windows.filesystem.ntfs import NtfsFileSystem
from stockade.backends.windows.installation.setup_record import GROUP_NAME
from stockade.backends.windows.plan.network_filters import NULL_SID
from stockade.backends.windows.plan.network_gaps import PERMANENT_NETWORK_GAPS
from stockade.backends.windows.setup import file_acls, principals
from stockade.backends.windows.setup.idempotent_steps import StepExecutor
from stockade.backends.windows.setup.install import install_machine_state
from stockade.backends.windows.setup.uac import ELEVATED_MODULE, PipeReporter
from stockade.backends.windows.setup.uninstall import has_machine_state, remove_machine_state
from stockade.backends.windows.win32 import accounts, shell
from stockade.backends.windows.win32.api import format_sid, parse_sid, restrict_dll_search_path
from stockade.common.errors import StockadeError
from stockade.common.text import escape_control_characters
from stockade.policy.base.host_info import HostInfo


def main(argv: Sequence[str]) -> int:
    options = _create_parser().parse_args(argv)
    reporter = options.report_to
    try:
        _run_action(options, reporter.send if reporter else print)
        return 0
    except (StockadeError, OSError) as error:
        message = str(error)
    except Exception:
        message = traceback.format_exc()  # The console window is hidden, so a printed traceback is lost.
    if reporter:
        reporter.send(message, is_failure=True)
    else:
        print(f"stockade: {message}", file=sys.stderr)
    return 1


def run_in_process(argv: Sequence[str], report_progress: Callable[[str], None]) -> None:
    """Run the program in the calling process, which must be elevated unless `argv` requests a dry run."""
    _run_action(_create_parser().parse_args(argv), report_progress)


def _create_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(f"python -P -m {ELEVATED_MODULE}", description=__doc__)
    parser.add_argument("action", choices=("install", "remove"))
    parser.add_argument(
        "--user", action="append", default=[], help="a user, group or SID that may use the sandbox"
    )
    parser.add_argument(
        "--waive",
        action="append",
        default=[],
        choices=[gap.name for gap in PERMANENT_NETWORK_GAPS],
        help="waive this gap permanently",
    )
    parser.add_argument("--dry-run", action="store_true", help="print each change without applying it")
    parser.add_argument("--report-to", type=PipeReporter, help=argparse.SUPPRESS)
    return parser


def _run_action(options: argparse.Namespace, report_progress: Callable[[str], None]) -> None:
    restrict_dll_search_path()
    if not (options.dry_run or shell.is_elevated()):
        raise StockadeError(
            "this program needs administrator rights.\nFix: run `stockade setup`, which requests them"
        )
    owner_sids = [_resolve_sid(user) for user in options.user]
    executor = StepExecutor(report_progress, dry_run=options.dry_run)
    journal_directory = principals.get_journal_directory()
    if options.action == "install":
        with _hold_setup_lock(executor, journal_directory):
            install_machine_state(executor, owner_sids, options.waive)
            file_acls.prepare_shared_directories(
                executor,
                journal_directory,
                HostInfo.detect(),
                principals.find_managed_sids().get(GROUP_NAME, NULL_SID),
            )
    else:
        if has_machine_state():
            with _hold_setup_lock(executor, journal_directory):
                remove_machine_state(executor)
        file_acls.remove_journaled_aces(executor, journal_directory)
    if not executor.change_count:
        report_progress("the machine needed no change")


@contextmanager
def _hold_setup_lock(executor: StepExecutor, journal_directory: str) -> Iterator[None]:
    """Exclude other setup processes, because concurrent setups would overwrite each other's passwords."""
    if executor.dry_run:
        yield
        return
    with NtfsFileSystem(journal_directory) as file_system:
        file_acls.restrict_lock_file(file_system, journal_directory)
        with file_system.hold_lock(get_lock_slot("setup")):
            yield


def _resolve_sid(name_or_sid: str) -> str:
    """Return the canonical SID string for `name_or_sid`, which is safe to insert into SDDL."""
    if name_or_sid.upper().startswith("S-1-"):
        return format_sid(parse_sid(name_or_sid))
    if sid := accounts.lookup_sid(name_or_sid):
        return sid
    raise StockadeError(
        f"there is no account {escape_control_characters(name_or_sid)}.\n"
        "Fix: pass --user as DOMAIN\\name or as a SID"
    )

"""Runs each step of setup and uninstall idempotently: check the state, change it if necessary, verify it."""

from __future__ import annotations

import sys
from collections.abc import Callable

assert sys.platform == "win32"

from stockade.backends.windows.win32.api import Win32Error
from stockade.common.errors import CannotEnforce


class StepExecutor:
    def __init__(self, report_progress: Callable[[str], None], *, dry_run: bool) -> None:
        self.report_progress = report_progress
        self.dry_run = dry_run
        self.change_count = 0

    def report_change(self, description: str) -> None:
        """Count and report a change. `description` is an imperative phrase, such as "create the group"."""
        self.change_count += 1
        self.report_progress(f"would {description}" if self.dry_run else description)

    def ensure_applied(
        self, description: str, is_applied: Callable[[], object], apply_change: Callable[[], object]
    ) -> None:
        """Call `apply_change` unless `is_applied` returns a true value, and raise if it has no effect."""
        try:
            if is_applied():
                return
        except Win32Error:
            if not self.dry_run:
                raise
            description += ", if necessary"  # A dry run is not elevated, so many queries are denied.
        self.report_change(description)
        if self.dry_run:
            return
        apply_change()
        if not is_applied():
            raise CannotEnforce(
                f"Windows accepted the request to {description}, but the change does not read back.\n"
                "Fix: find the group policy or security product that reverts the change. "
                "Wine does not store such changes"
            )

    def ensure_removed(
        self, description: str, is_present: Callable[[], object], remove_object: Callable[[], object]
    ) -> None:
        self.ensure_applied(description, lambda: not is_present(), remove_object)

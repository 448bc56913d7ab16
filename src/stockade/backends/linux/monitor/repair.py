"""Decides, in the monitor, when a change on the host requires a repair, and runs the repair.

A repair resolves the rules again and lets the builder apply the difference. If the builder cannot, the client
rebuilds the sandbox before its next command.
"""

from __future__ import annotations

import os
import sys
import time

assert sys.platform == "linux"

from stockade.backends.linux.ipc.monitor_protocol import FORCED_REPAIR_REQUEST, BuildRequest
from stockade.backends.linux.monitor.builder import SandboxBuilder
from stockade.backends.linux.monitor.inotify import PathWatcher
from stockade.backends.linux.plan.mounts import iter_watched_paths
from stockade.common.debug_log import log_debug
from stockade.policy.git.discovery import rename_untrusted_head_files
from stockade.policy.rules import PathRules

_IDLE_REPAIR_DELAY_SECONDS = 1.0
_MAX_REPAIR_ATTEMPTS = 5
_MAX_TIMESTAMP_LAG_SECONDS = 0.02  # File timestamps come from a coarse clock, which lags `time.time()`.


class SandboxRepairer:
    """Owns the current path rules, and the inotify watches on the paths that they depend on."""

    def __init__(self, request: BuildRequest, builder: SandboxBuilder) -> None:
        self.rules = PathRules.deserialize(request.serialized_rules)
        self.watcher = PathWatcher()
        self.needs_rebuild = False
        # The latest change that is not repaired yet, and its time on the monotonic clock.
        self.pending_cause: str | None = "the initial rescan"
        self._change_time = 0.0
        self._builder = builder
        self._resolution_time = request.start_time

    def start_watching(self) -> None:
        """Add the watches, and refresh the rules if their source files changed after they were resolved."""
        self._watch_rule_paths()
        if any(
            _has_changed_since(path, self._resolution_time) for path in self.rules.scan_results.source_files
        ):
            self._refresh_rules()

    def repair_if_stale(self, repair_request: bytes | None) -> None:
        """Read the inotify events and repair if needed. `repair_request` is set if the client is waiting."""
        cause = self.watcher.consume_events()
        if cause or repair_request == FORCED_REPAIR_REQUEST:
            self.pending_cause, self._change_time = cause or "a change to the host's mounts", time.monotonic()
            self.rename_untrusted_head_files()
        if self.pending_cause:
            # While no command runs, let the host finish: a recreated placeholder would make its `rm -r` fail.
            is_delay_over = time.monotonic() > self._change_time + _IDLE_REPAIR_DELAY_SECONDS
            if not (repair_request or is_delay_over or self._has_running_commands()):
                return
            log_debug("repairing because of %s", self.pending_cause)
            self._repair_with_retries()
            self.pending_cause = None
        if not self.needs_rebuild:
            self.watcher.mark_up_to_date()

    def rename_untrusted_head_files(self) -> None:
        rename_untrusted_head_files(self.rules.scan_results.non_repository_roots)

    def _has_running_commands(self) -> bool:
        runner_pid = self._builder.runner_pid
        try:
            with open(f"/proc/{runner_pid}/task/{runner_pid}/children", "rb") as file:
                return bool(file.read(1))
        except OSError:
            return True

    def _repair_with_retries(self) -> None:
        """Raise `OSError` if a restriction cannot be restored. The monitor then kills every command."""
        for _ in range(_MAX_REPAIR_ATTEMPTS):
            self._refresh_rules()  # Adds the watches first, so that no change after the repair is missed.
            try:
                if rebuild_reason := self._builder.repair(self.rules):
                    log_debug("rebuild required: %s", rebuild_reason)
                    self.needs_rebuild = True
                break
            except OSError as error:
                log_debug("the repair attempt failed: %s", error)
                last_error = error  # The host may still be in the middle of its change.
        else:
            raise last_error
        self._builder.update_temp_symlinks()

    def _refresh_rules(self) -> None:
        from stockade.policy.resolver import refresh_rules  # Most one-shot commands exit before any refresh.

        self.rules = refresh_rules(self.rules)
        self._watch_rule_paths()

    def _watch_rule_paths(self) -> None:
        self.watcher.watch_paths(iter_watched_paths(self.rules), self.rules.scan_results.source_files)


def _has_changed_since(path: str, timestamp: float) -> bool:
    try:
        return os.lstat(path).st_ctime > timestamp - _MAX_TIMESTAMP_LAG_SECONDS
    except OSError:
        return False  # A missing file adds no protected path.

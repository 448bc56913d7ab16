"""The entry point of `--git commit`: a private git directory, and the steps around each command."""

from __future__ import annotations

import sys

assert sys.platform == "linux"

from stockade.common.errors import StockadeError
from stockade.common.lowlevel import RLock
from stockade.git_sync.report import Report
from stockade.git_sync.site import Site

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from stockade.denials.model import Denial
    from stockade.git_sync.exchange import Exchange
    from stockade.policy.rules import PathRules


class GitCommandHooks:
    """Synchronizes the sandbox's private git directory with the host's repository. Thread-safe."""

    def __init__(self, rules: PathRules, *, may_fork: bool = False) -> None:
        self._may_fork = may_fork
        try:
            self._site = site = Site(rules)
        except OSError as error:
            raise StockadeError(f"--git commit cannot create its private git directory: {error}") from None
        self.bind_mounts = site.layout.bind_mounts
        self._report = Report(site.repository.common)
        self._is_workspace_below_root = site.repository.top != rules.policy.workspace
        self._exchange: Exchange | None = None
        self._lock = RLock()
        self._is_step_running = False
        self._has_run_command = False
        self._is_closed = False

    def populate_git_directory(self) -> Exchange:
        """Copy the host's git state once. This is separate from `__init__` so that it overlaps the build."""
        if self._exchange is None:
            # This import loads most of the package, which `bind_mounts` does not need.
            from stockade.git_sync.exchange import Exchange

            self._exchange = Exchange(self._site, self._report)
            self._exchange.catch_up()
        return self._exchange

    def build_environment(self, env: dict[str, str]) -> dict[str, str]:
        # In the sandbox the workspace's parent can be another mount, where git's discovery would stop.
        return {"GIT_DISCOVERY_ACROSS_FILESYSTEM": "1", **env} if self._is_workspace_below_root else env

    @property
    def has_rejected_changes(self) -> bool:
        return self._report.has_refused_work

    def sync_before_command(self) -> int:
        """Copy the host's changes into the sandbox, and return the cursor for `import_after_command`."""
        with self._lock:
            self._run_unless_closed(self._sync_both_directions)
            return self._report.mark

    def preload_import(self) -> None:
        """Do the part of `import_after_command` that does not depend on the command's changes."""
        with self._lock:
            self._run_unless_closed(lambda exchange: exchange.warm_up())

    def import_after_command(self, cursor: int) -> list[Denial]:
        """Import the command's changes into the host's repository, and return the denials since `cursor`."""
        with self._lock:
            self._run_unless_closed(lambda exchange: exchange.bring_back())
            return self._report.since(cursor)

    def close(self) -> None:
        with self._lock:
            was_closed, self._is_closed = self._is_closed, True
            if not (was_closed or self._is_step_running):
                self._remove_git_directory()

    def _run_unless_closed(self, step: Callable[[Exchange], object]) -> None:
        if self._is_closed:
            return
        self._is_step_running = True
        try:
            step(self.populate_git_directory())
        finally:
            self._is_step_running = False
            if self._is_closed:  # A signal handler called `close`, and could not wait for `step` to return.
                self._remove_git_directory()

    def _sync_both_directions(self, exchange: Exchange) -> None:
        if self._has_run_command:
            exchange.bring_back()  # A background process may have committed.
        self._has_run_command = True
        exchange.catch_up()

    def _remove_git_directory(self) -> None:
        if self._exchange:
            self._exchange.close(may_fork=self._may_fork)
        else:
            self._site.slot.remove()
        _print_denials(self._report.since(self._report.mark))


def _print_denials(denials: list[Denial]) -> None:
    """Print `denials` that no `Result` can carry. One may name the only ref that still holds a commit."""
    try:
        if denials and sys.stderr:
            print(*(f"stockade: {denial}" for denial in denials), sep="\n", file=sys.stderr, flush=True)
    except (OSError, ValueError):
        pass

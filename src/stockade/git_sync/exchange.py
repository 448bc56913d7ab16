"""When changes cross between a view and the host, and what is done if they cannot."""

from __future__ import annotations

import sys

assert sys.platform == "linux"

from stockade.common.errors import PolicyError, StockadeError
from stockade.git_sync.changes import Changes, may_have_changed
from stockade.git_sync.mirror import Mirror
from stockade.git_sync.objects import Quarantine
from stockade.git_sync.recovery import AUTOSTASHES, salvage
from stockade.git_sync.report import NOTE
from stockade.git_sync.store import abandoned
from stockade.git_sync.trouble import Refused, is_host_trouble
from stockade.policy.resolver import refresh_rules

TYPE_CHECKING = False
if TYPE_CHECKING:
    from stockade.git_sync.report import Report
    from stockade.git_sync.site import Site
    from stockade.git_sync.store import Slot

_PATIENCE = 2  # Seconds to wait for a git on the host to unlock the index.
_TRIED_AGAIN = "they are tried again with each command, and commits are kept under refs/stockade at the end"


class Exchange:
    """Not thread-safe."""

    def __init__(self, site: Site, report: Report) -> None:
        self._site = site
        self._slot = site.slot
        self._report = report
        self._quarantine = self._open_quarantine(site.slot)
        self._mirror = Mirror(site.repository, site.layout, site.rules)
        self._is_waiting = False  # The host could not take the last changes, which are still in the view.
        self._is_half_built = True  # What such a view lacks must not be read as a command's wish.
        self._salvage_abandoned()

    def bring_back(self) -> None:
        mirror = self._mirror
        if self._is_half_built or not (self._is_waiting or may_have_changed(mirror)):
            return
        patience = 0 if self._is_waiting else _PATIENCE
        self._is_waiting = True
        try:
            try:
                changes = Changes(mirror, self._report)
            except (Refused, OSError) as error:
                if is_host_trouble(error):
                    raise
                self._rebuild(error)
            else:
                if changes:
                    from stockade.git_sync.transfer import Transfer

                    rules = refresh_rules(self._site.rules)  # The host may have named another hook meanwhile.
                    Transfer(rules, mirror, self._quarantine, changes, self._report).apply(patience)
                changes.settle()
            self._is_waiting = False
        except (Refused, OSError, PolicyError) as error:
            self._report.add(".", f"git's changes have not come back yet: {error}; {_TRIED_AGAIN}")
        finally:
            if self._is_waiting:
                mirror.view_index_watch.forget()

    def warm_up(self) -> None:
        """Do in advance the part of `bring_back` that does not depend on the command."""
        import hashlib  # noqa: F401

        import stockade.git_sync.transfer  # noqa: F401

        try:
            self._mirror.index.parse()
        except Refused:
            pass  # It is reported if a command changes the index.

    def catch_up(self) -> None:
        """The first call fills the view."""
        try:
            if self._is_half_built:
                self._refill()
            elif not self._is_waiting and self._mirror.is_behind():
                try:
                    self._mirror.catch_up()
                except (Refused, OSError) as error:
                    self._mirror.mark_behind()
                    self._rebuild(error)
        except (Refused, OSError) as error:
            raise StockadeError(f"cannot show {self._mirror.host.path} to the command: {error}") from None

    def close(self, *, may_fork: bool) -> None:
        try:
            self.bring_back()
            view, own = self._mirror.view, self._site.repository.own
            if self._is_waiting or any(view.status(own + path) for path in AUTOSTASHES):
                salvage(self._quarantine, own, self._report, "the sandbox closed")
            self._slot.remove(may_fork=may_fork)
        except OSError as error:
            later = "the next use of --git commit in this repository keeps its commits"
            self._report.add(".", f"the sandbox's git folder stays in {self._slot.view} ({error}); {later}")
        finally:
            self._slot.release()

    def _rebuild(self, cause: Exception) -> None:
        salvage(self._quarantine, self._site.repository.own, self._report, "the git folder was damaged")
        self._report.add(".", f"the sandbox's git folder was damaged ({cause}), and was set back")
        self._refill()

    def _refill(self) -> None:
        self._is_half_built = True
        self._mirror.fill()
        self._is_half_built = self._is_waiting = False

    def _salvage_abandoned(self) -> None:
        for slot, own in abandoned(self._site.store, self._site.repository):
            try:
                why = "an earlier sandbox ended before this came back"
                salvage(self._open_quarantine(slot), own, self._report, why, NOTE)
            except OSError:
                continue
            slot.remove()

    def _open_quarantine(self, slot: Slot) -> Quarantine:
        return Quarantine(self._site.repository, slot, self._site.program)

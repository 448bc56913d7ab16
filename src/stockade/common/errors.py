"""Stockade's exceptions, and the checks that stop a sandbox from opening with weaker enforcement.

A command's non-zero exit status is a result and never an exception.
"""

from __future__ import annotations

from stockade.common.record import Record

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable, Sequence


class Gap(Record):
    """A part of a guarantee that this host cannot enforce.

    Attributes:
        name: The guarantee and the part, joined by a dot, such as "network.dns".
        cause: Why the host cannot enforce it.
        fix: What the user can do to close the gap.
    """

    name: str
    cause: str
    fix: str

    def is_waived(self, waivers: Sequence[str]) -> bool:
        """Return whether `waivers` contains the gap's name or the name of its guarantee."""
        return self.name in waivers or self.name.partition(".")[0] in waivers


class StockadeError(Exception):
    """The base class of Stockade's exceptions."""


class PolicyError(StockadeError):
    """The policy or a config file is invalid."""


class CannotEnforce(StockadeError):
    """This host cannot enforce the policy, so no command was run.

    Attributes:
        gaps: The unwaived gaps, each with `name`, `cause` and `fix`. It is empty if no waiver would help.
    """

    def __init__(self, message: str, gaps: Sequence[Gap] = ()) -> None:
        super().__init__(message)
        self.gaps = tuple(gaps)


class SetupRequired(StockadeError):
    """The host needs `stockade setup` before it can run commands."""


class SandboxClosedError(StockadeError):
    """A command was not started because its sandbox is closed."""

    def __init__(self) -> None:
        super().__init__("this sandbox is closed")


def raise_for_unwaived_gaps(gaps: Sequence[Gap], waivers: Sequence[str]) -> None:
    """Raise `CannotEnforce` if `waivers` does not cover every gap in `gaps`."""
    if unwaived_gaps := [gap for gap in gaps if not gap.is_waived(waivers)]:
        lines = ["this host cannot enforce the whole boundary, so nothing was run."]
        lines += [f"  {gap.name}: {gap.cause}" for gap in unwaived_gaps]
        lines += [f"Fix: {fix}" for fix in dict.fromkeys(gap.fix for gap in unwaived_gaps)]
        lines.append("Or accept the gaps: " + " ".join(f"--waive {gap.name}" for gap in unwaived_gaps))
        raise CannotEnforce("\n".join(lines), unwaived_gaps)


def raise_for_unsupported_options(platform: str, options: Iterable[tuple[object, str, str, str]]) -> None:
    """Raise `CannotEnforce` for the first requested option that `platform` does not support.

    Each row of `options` has the requested value (false if it is not requested), the option's name, the
    reason why it is unsupported, and the fix.
    """
    for requested_value, option_name, cause, fix in options:
        if requested_value:
            raise CannotEnforce(f"{option_name} is not available on {platform}: {cause}.\nFix: {fix}")

"""The public `Denial` and `Grant` types: what the sandbox denied, why, and what would allow it."""

from __future__ import annotations

# Imported eagerly: a lazy import could load a shlex.py that a command created next to the caller's script.
import shlex

from stockade.common.record import Record
from stockade.common.text import escape_control_characters

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_FLAGS_BY_FIELD = {
    "writable_roots": "--write",
    "unhidden": "--unhide",
    "allow_hosts": "--allow-host",
    "allow_sockets": "--allow-socket",
    "allow_devices": "--allow-device",
    "git": "--git",
}


class Grant(Record):
    """One addition to a policy. `Sandbox.widened` and approval callbacks accept grants.

    Each argument becomes a read-only attribute of the same name.

    Args:
        field: The `Policy` field and config key: "writable_roots", "unhidden", "allow_hosts",
            "allow_sockets", "allow_devices" or "git".
        value: The element to add to that field, or "commit" for the field "git".
        warning: The risk, if the grant exposes a secret, a protected path or a way to act outside the
            sandbox. Otherwise None.

    Raises:
        TypeError: An argument is missing or unknown.
    """

    field: str
    value: str
    warning: str | None = None

    @property
    def flag(self) -> str:
        """The equivalent command-line flag, quoted for a POSIX shell, such as `--write /srv/data`."""
        return f"{_FLAGS_BY_FIELD[self.field]} {shlex.quote(self.value)}"


class Denial(Record):
    """An operation of a command that failed because of the policy.

    Each argument becomes a read-only attribute of the same name. `str(denial)` is a one-line message with
    control characters escaped.

    Args:
        operation: "read", "write", "connect" or "listen".
        target: The path, or HOST[:PORT]. The command chooses it, so it may contain control characters.
        rule: The reason why the policy denies the operation.
        source: What reported the operation: "proxy", "git", "output" (an error message of the command) or
            "trace" (a traced system call).
        evidence: The request, the line of output or the system call.
        grant: The narrowest grant that would allow the operation, or None if no grant is narrow enough.

    Raises:
        TypeError: An argument is missing or unknown.
    """

    operation: str
    target: str
    rule: str
    source: str
    evidence: str
    grant: Grant | None = None

    def __str__(self) -> str:
        message = f"{self.operation} {self.target} was denied: {self.rule}."
        if self.grant:
            message += f" To allow it: {self.grant.flag}"
            if self.grant.warning:
                message += f" (warning: {self.grant.warning})"
        return escape_control_characters(message)

    def as_dict(self) -> dict[str, Any]:
        """Convert the denial to JSON-compatible types.

        Returns:
            The attributes by name, and `str(denial)` as "message". The value of "grant" is None, or a dict
            with "field", "value", "warning" and "flag".
        """
        grant = self.grant and {**self.grant.as_dict(), "flag": self.grant.flag}
        return {**super().as_dict(), "grant": grant, "message": str(self)}

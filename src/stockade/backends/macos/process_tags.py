"""Identifies the processes of a sandbox or of a command, since macOS has neither cgroups nor subreapers.

A tag is the random name of a Mach service that does not exist, and that a profile allows its processes to
look up. sandbox_check() reports whether a process has that permission. A process cannot leave its profile,
so neither setsid() nor fork() removes a tag. The runner uses this module, or the client if the runner died.
"""

from __future__ import annotations

import sys
import time

assert sys.platform != "win32"

from stockade.backends.posix.spawn import kill_processes

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator

    from stockade.backends.macos.seatbelt import Seatbelt

WHOLE_SANDBOX_ID = 0  # The pseudo command ID that tags every process of a sandbox. Real IDs start at 1.
_SCAN_TIMEOUT_SECONDS = 5.0


class ProcessTags:
    """The tags of the sandbox that the random string `tag_token` identifies."""

    def __init__(self, seatbelt: Seatbelt, tag_token: str) -> None:
        self._seatbelt = seatbelt
        self._tag_token = tag_token

    def get_service_name(self, command_id: int, suffix: str = "in") -> str:
        """Return the tag of `command_id`. With another `suffix`, return a name that no profile allows."""
        return f"stockade.{self._tag_token}.{command_id}.{suffix}"

    def has_tag(self, pid: int, command_id: int) -> bool:
        # An unconfined process may look up any name, so a tagged process must also be denied a second name.
        # Repeating the first check excludes a host process that exited or confined itself between the two.
        tag = self.get_service_name(command_id)
        return (
            self._seatbelt.can_look_up_service(pid, tag)
            and not self._seatbelt.can_look_up_service(pid, self.get_service_name(command_id, "ex"))
            and self._seatbelt.can_look_up_service(pid, tag)
        )

    def iter_tagged_pids(self, command_id: int) -> Iterator[int]:
        """Yield the PID of each process that has the tag of `command_id`.

        The scan repeats until no new PID appears, because a process can fork and exit before it is checked.
        """
        checked_pids: set[int] = set()
        deadline = time.monotonic() + _SCAN_TIMEOUT_SECONDS
        while time.monotonic() < deadline and (new_pids := set(self._seatbelt.list_pids()) - checked_pids):
            checked_pids |= new_pids
            yield from (pid for pid in sorted(new_pids) if self.has_tag(pid, command_id))

    def kill_sandbox_processes(self) -> None:
        kill_processes(lambda: self.iter_tagged_pids(WHOLE_SANDBOX_ID), _SCAN_TIMEOUT_SECONDS)

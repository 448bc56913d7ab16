"""The client's lock that reserves a sandbox account for one sandbox, across all sessions and users."""

from __future__ import annotations

import sys

assert sys.platform == "win32"

from stockade.backends.windows.plan import acl
from stockade.backends.windows.win32 import processes
from stockade.backends.windows.win32.api import Handle

# Every user can open the event, and so detect that it exists.
_EVENT_DACL = acl.Dacl((acl.Ace(acl.ALLOW, acl.NO_INHERITANCE, processes.SYNCHRONIZE, acl.EVERYONE),), True)


class AccountLock:
    """A named event that marks an account as in use for as long as any process has a handle to the event.

    A command can create such an event, but cannot remove one that a client holds.
    """

    def __init__(self) -> None:
        self.handle = Handle()

    def try_acquire(self, account_sid: str) -> bool:
        """Return whether the account was free. Hold its event in either case, and release any other."""
        self.close()
        self.handle, is_new = processes.create_named_event(
            f"Global\\Stockade-{account_sid}", acl.encode_descriptor(_EVENT_DACL)
        )
        return is_new

    def close(self) -> None:
        self.handle.close()

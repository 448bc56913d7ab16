"""Creates a sandbox's private desktop, in the client.

In elevated mode it also grants the sandbox account access to the window station and to the session's
directory of named objects, which a process needs in order to start.
"""

from __future__ import annotations

import sys

assert sys.platform == "win32"

from ctypes.wintypes import HANDLE

from stockade.backends.windows.plan import acl
from stockade.backends.windows.plan.acl import ALLOW, NO_INHERITANCE, Ace, Dacl
from stockade.backends.windows.plan.permissions import Principals
from stockade.backends.windows.win32 import desktops, security
from stockade.backends.windows.win32.api import Win32Error

# A process needs every object-specific right on its desktop and window station in order to start. The UI
# limits of the job object, not these masks, deny commands the clipboard and desktop switching.
_DESKTOP_OWNER_MASK = 0xF01FF
_DESKTOP_USER_MASK = 0x201FF
_STATION_USER_MASK = 0x2037F  # Includes READ_CONTROL, without which a process hangs at start-up.
_DIRECTORY_USER_MASK = 0xF


class PrivateDesktop:
    """A desktop for one sandbox. On the user's desktop, a command could read and inject keyboard input."""

    def __init__(self, name: str, principals: Principals, sandbox_sid: str) -> None:
        station_name = desktops.get_window_station_name()
        if account_sid := principals.account_sid:
            # The logon SID has access to both objects, but it is a deny-only group in the commands' token.
            station = desktops.open_window_station(station_name, acl.READ_CONTROL | acl.WRITE_DAC)
            try:
                _grant_access(station, station_name, _STATION_USER_MASK, account_sid)
            finally:
                desktops.user32.CloseWindowStation(station)
            if directory := desktops.open_named_object_directory(acl.READ_CONTROL | acl.WRITE_DAC):
                with directory:
                    _grant_access(directory, "BaseNamedObjects", _DIRECTORY_USER_MASK, account_sid)
        aces = (
            *(
                Ace(ALLOW, NO_INHERITANCE, _DESKTOP_OWNER_MASK, sid)
                for sid in (acl.SYSTEM, principals.user_sid)
            ),
            *(
                Ace(ALLOW, NO_INHERITANCE, _DESKTOP_USER_MASK, sid)
                for sid in (account_sid, sandbox_sid)
                if sid
            ),
        )
        self._handle = desktops.create_desktop(
            name, _DESKTOP_OWNER_MASK, acl.encode_descriptor(Dacl(aces, True))
        )
        self.path = f"{station_name}\\{name}"

    def close(self) -> None:
        desktops.user32.CloseDesktop(self._handle)


def _grant_access(handle: HANDLE, object_name: str, mask: int, sid: str) -> None:
    """Add an allow ACE to a kernel object. All sandboxes share the ACE, which lasts for the logon session."""
    ace = Ace(ALLOW, NO_INHERITANCE, mask, sid)
    try:
        for _ in range(3):  # Another client may overwrite the DACL concurrently.
            dacl = acl.decode_descriptor(security.read_descriptor(handle))
            if ace in dacl.aces or dacl == acl.ALLOW_ALL_DACL:
                return
            security.write_descriptor(handle, acl.encode_descriptor(dacl.edit_aces(add=[ace])))
    except OSError as error:
        raise Win32Error("grant the sandbox account access to", object_name, error.winerror) from None

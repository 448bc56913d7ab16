"""Selection of the backend for this operating system. No backend runs a command unconfined."""

from __future__ import annotations

import sys

from stockade.common.errors import CannotEnforce

TYPE_CHECKING = False
if TYPE_CHECKING:
    from stockade.backends.interface import Backend


def create_backend() -> Backend:
    if sys.platform == "linux":
        from stockade.backends.linux.backend import LinuxBackend

        return LinuxBackend()
    if sys.platform == "darwin":
        from stockade.backends.macos.backend import MacBackend

        return MacBackend()
    if sys.platform == "win32":
        from stockade.backends.windows.backend import WindowsBackend

        return WindowsBackend()
    raise CannotEnforce(f"Stockade runs on Linux, macOS and Windows, not on {sys.platform}")

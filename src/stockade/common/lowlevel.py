"""The only importer of CPython's private `_socket`, `_signal` and `_thread` modules.

Their public wrappers (`socket`, `signal` and `threading`) import `enum`, `collections` and other modules,
which would add about 5 ms to every `stockade run`. Code that is off the start-up path uses the public ones.
"""

import _signal as c_signal  # type: ignore[import-not-found]
import _socket as c_socket
from _thread import RLock, allocate_lock, get_ident, start_new_thread

__all__ = ["RLock", "allocate_lock", "c_signal", "c_socket", "get_ident", "start_new_thread"]

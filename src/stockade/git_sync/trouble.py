"""The two ways in which a change fails to cross: it is refused, or the host is in trouble."""

from __future__ import annotations

import errno
import os

_HOST_TROUBLE = errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EIO, errno.EMFILE, errno.ENFILE, errno.ENOMEM


class Refused(Exception):
    """Something cannot be brought across. The message is the reason."""


class Busy(Refused):
    """Another git holds a lock."""


def is_host_trouble(error: Exception) -> bool:
    """Whether the host is at fault and not the view, so that nothing may be given up or thrown away."""
    return isinstance(error, OSError) and error.errno in (None, *_HOST_TROUBLE)


def speaks_of_host_trouble(message: str) -> bool:
    """The same, from what git said. It has words of its own for a full disk when it writes a pack."""
    return any(words in message for words in (*map(os.strerror, _HOST_TROUBLE), "Out of diskspace"))

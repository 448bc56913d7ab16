"""Polling for a condition that has no file descriptor or handle to wait on."""

from __future__ import annotations

import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable


def wait_until(condition: Callable[[], object], timeout_seconds: float, interval_seconds: float) -> bool:
    """Call `condition` every `interval_seconds`, at least once, until it returns a true value.

    Returns False if `timeout_seconds` pass first.
    """
    deadline = time.monotonic() + timeout_seconds
    while not condition():
        if time.monotonic() >= deadline:
            return False
        time.sleep(interval_seconds)
    return True

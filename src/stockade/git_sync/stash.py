"""The stash is a list kept in a reflog, so what each side has pushed and dropped is merged."""

from __future__ import annotations

import sys

assert sys.platform == "linux"

from stockade.git_sync import reflog
from stockade.git_sync.recovery import REPLACED, keep
from stockade.git_sync.refs import STASH

TYPE_CHECKING = False
if TYPE_CHECKING:
    from stockade.git_sync.reflog import LogEntry
    from stockade.git_sync.refs import RefStore


def merge_stash(host: RefStore, pushed: list[LogEntry], dropped: list[str]) -> None:
    with host.lock(STASH):
        before = host.read_log(STASH)
        log = reflog.without(before, dropped)
        left = reflog.values(log)
        pushed = [entry for entry in pushed if entry.value not in left]  # An interrupted try may be repeated.
        log += reflog.chain(left[-1] if left else None, pushed)
        left += [entry.value for entry in pushed]
        for value in {*reflog.values(before), host.current(STASH)}.difference(left):
            if value:
                keep(host, REPLACED, STASH, value)
        if left:
            host.write_log(STASH, log)
            host.put(STASH, left[-1])
        else:
            host.drop([STASH])

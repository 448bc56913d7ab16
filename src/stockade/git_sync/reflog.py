"""Reflog lines. A command's lines are taken apart and written again, never copied."""

from __future__ import annotations

import os
import time

from stockade.common.record import Record

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable

_MAX_NEW_ENTRIES = 1000
_OURSELVES = b"Stockade <>"
_NO_CONTROLS = bytes.maketrans(bytes((*range(32), 127)), b" " * 33)


class LogEntry(Record):
    value: str  # The object id that the ref moved to.
    message: bytes
    author: bytes = _OURSELVES


def switched_from(entry: LogEntry) -> str | None:
    """The revision that `git checkout -` would take from an entry of HEAD's log."""
    rest = entry.message.removeprefix(b"checkout: moving from ")
    return None if rest == entry.message else os.fsdecode(rest.partition(b" to ")[0])


def values(log: bytes) -> list[str]:
    return [value_of(line) for line in log.split(b"\n") if line]


def value_of(line: bytes) -> str:
    return line.partition(b" ")[2].partition(b" ")[0].decode(errors="replace")


def added(before: bytes, after: bytes) -> list[LogEntry]:
    if after.startswith(before):
        lines = after[len(before) :].rsplit(b"\n", _MAX_NEW_ENTRIES + 1)[-_MAX_NEW_ENTRIES - 1 :]
    else:  # Dropping an entry rewrites the old value in the next one, so that is not compared.
        old = {line.partition(b" ")[2] for line in before.split(b"\n")}
        lines = [line for line in after.split(b"\n") if line.partition(b" ")[2] not in old]
    return [_entry(line) for line in [*filter(None, lines)][-_MAX_NEW_ENTRIES:]]


def chain(old: str | None, entries: Iterable[LogEntry]) -> bytes:
    """Lines that lead on from `old`. They are dated now, since an old date would let them expire at once."""
    when = f"{int(time.time())} {time.strftime('%z')}".encode()
    lines = []
    for entry in entries:
        ids = f"{old or '0' * len(entry.value)} {entry.value}".encode()
        lines.append(b"%s %s %s\t%s\n" % (ids, entry.author, when, entry.message))
        old = entry.value
    return b"".join(lines)


def without(log: bytes, dropped: Iterable[str]) -> bytes:
    """The log less one entry for each of `dropped`, and still a chain."""
    lines = [line for line in log.split(b"\n") if line]
    held = values(log)
    for value in dropped:
        if value in held:
            del lines[held.index(value)], held[held.index(value)]
    olds = ["0" * len(value) for value in held[:1]] + held
    return b"".join(
        b"%s %s\n" % (old.encode(), line.partition(b" ")[2]) for old, line in zip(olds, lines, strict=False)
    )


def _entry(line: bytes) -> LogEntry:
    fields, _, message = line.partition(b"\t")
    author = fields.split(b" ", 2)[-1].partition(b">")[0][:500].translate(_NO_CONTROLS) + b">"
    return LogEntry(
        value_of(line), message[:2000].translate(_NO_CONTROLS), author if b" <" in author else _OURSELVES
    )

"""The TREE extension of an index: the id of each folder's tree, so that a commit need not hash it again."""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable, Iterator


def folders_above(path: bytes) -> Iterator[bytes]:
    while path:
        path = path.rpartition(b"/")[0]
        yield path


def invalidate(trees: bytes, changed: Iterable[bytes], id_size: int) -> bytes:
    """Mark the cached tree of each folder above a changed path as unknown.

    A record is a name, a NUL, the numbers of entries and of subtrees, a newline, and an id unless the first
    number is -1. Each is followed by the records of its subtrees.
    """
    stale = {above for path in changed for above in folders_above(path)}
    pieces: list[bytes] = []
    position = copied = 0
    parents: list[bytes | None] = [b""]  # One item for each record to come; None below an unchanged folder.
    while stale and position < len(trees):
        name_end = trees.index(0, position)
        line_end = trees.index(10, name_end) + 1
        count, subtrees = trees[name_end + 1 : line_end].split()
        end = line_end if count.startswith(b"-") else line_end + id_size
        parent = parents.pop()
        path = None if parent is None else parent + trees[position:name_end]
        if path is not None and path in stale:
            stale.remove(path)
            pieces += trees[copied : name_end + 1], b"-1 %s\n" % subtrees
            copied = end
            parents += [path and path + b"/"] * int(subtrees)
        else:
            parents += [None] * int(subtrees)
        position = end
    return b"".join((*pieces, trees[copied:]))

"""What was not brought back, as denials."""

from __future__ import annotations

import os

TYPE_CHECKING = False
if TYPE_CHECKING:
    from stockade.denials.model import Denial

# How much a denial matters. A long list is cut from the end, so commits come first.
COMMIT, DETAIL, NOTE = range(3)
_MAX_OF_A_RANK = 25
_MAX_BATCHES = 1000


class Report:
    def __init__(self, git_folder: str) -> None:
        self._git_folder = git_folder
        self._ranks: list[dict[tuple[str, str, str], None]] = [{}, {}, {}]
        self._left_out = 0
        self._batches: dict[int, list[Denial]] = {}
        self.mark = 0  # The number of the next batch.
        self.has_refused_work = False

    def add(self, path: str, reason: str, evidence: str = "", rank: int = COMMIT) -> None:
        """`path` is absolute, or within the git folder."""
        self.has_refused_work |= rank != NOTE
        if len(items := self._ranks[rank]) < _MAX_OF_A_RANK:
            target = path if path.startswith("/") else f"{self._git_folder}/{path}"
            items[os.path.normpath(target[:4096]), reason[:5000], evidence[:500] or path[:500]] = None
        else:
            self._left_out += 1

    def since(self, mark: int) -> list[Denial]:
        """Commands that overlap share the git folder, so each is told all that was refused while it ran."""
        if items := [item for rank in self._ranks for item in rank]:
            from stockade.denials.model import Denial

            if self._left_out:
                items.append((self._git_folder, f"{self._left_out} more changes were not brought back", ""))
            self._ranks, self._left_out = [{}, {}, {}], 0
            self._batches[self.mark] = [Denial("write", path, why, "git", seen) for path, why, seen in items]
            self._batches.pop(self.mark - _MAX_BATCHES, None)
            self.mark += 1
        batches = (self._batches.get(number, ()) for number in range(mark, self.mark))
        return list(dict.fromkeys(denial for batch in batches for denial in batch))

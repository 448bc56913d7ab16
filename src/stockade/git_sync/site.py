"""What is settled before a boundary is built: the repository, the host's git, and an empty view."""

from __future__ import annotations

import os
import sys

assert sys.platform == "linux"

from stockade.common.errors import CannotEnforce, PolicyError
from stockade.git_sync.layout import Layout
from stockade.git_sync.repository import find_repository
from stockade.git_sync.store import Slot
from stockade.policy.base.paths import SymlinkResolver

TYPE_CHECKING = False
if TYPE_CHECKING:
    from stockade.policy.rules import PathRules


class Site:
    def __init__(self, rules: PathRules) -> None:
        self.rules = rules
        self.repository = find_repository(rules)
        self.program = find_git(rules)
        self.store = store = os.path.realpath(os.path.join(rules.host.state_directory, "git"))
        if rules.match_rule(store).is_writable or any(
            rules.path_style.contains(store, r) for r in rules.writable_roots
        ):
            raise PolicyError(f"--git commit keeps its work in {store}, which must not be writable")
        self.slot = Slot.create(store, self.repository)
        try:
            self.layout = Layout(self.repository.common, self.slot.view)
        except BaseException:
            self.slot.remove()
            raise


def find_git(rules: PathRules) -> str:
    """A git that no command can have planted or redirected."""
    for folder in ("/usr/bin", *rules.host.environ.get("PATH", "").split(os.pathsep)):
        if os.path.isabs(folder):
            real, links = SymlinkResolver().resolve(os.path.join(folder, "git"))
            planted = any(rules.match_rule(path).is_writable for path in (real, *links))
            if not planted and os.path.isfile(real) and os.access(real, os.X_OK):
                return real
    raise CannotEnforce("--git commit needs a git outside the writable roots; install git and put it on PATH")

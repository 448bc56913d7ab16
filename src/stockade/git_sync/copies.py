"""What the view gets from the host and never gives back: config, other settings, and read-only links."""

from __future__ import annotations

import os
import sys

assert sys.platform == "linux"

from stockade.backends.linux.plan.mounts import get_placeholder_paths
from stockade.git_sync.folder import LARGE, Folder
from stockade.git_sync.layout import READ_ONLY, SEQUENCES, alternates, as_seen_inside

TYPE_CHECKING = False
if TYPE_CHECKING:
    from stockade.git_sync.layout import Layout
    from stockade.git_sync.repository import Repository
    from stockade.policy.rules import PathRules

_COPIED = "config", "shallow", "description", "info/exclude", "info/attributes", "info/grafts"
# A repack in the background would only make work: the view lasts as long as the sandbox.
_OWN_CONFIG = b"\n[gc]\n\tauto = 0\n[maintenance]\n\tauto = false\n"


class Copies:
    def __init__(self, repository: Repository, layout: Layout, rules: PathRules) -> None:
        self._host = repository.folder()
        self._view = layout.view
        self._mount_points = layout.mount_points
        self._own = own = repository.own
        self._names = {*_COPIED, f"{own}config.worktree", f"{own}info/sparse-checkout"}
        for path in rules.scan_results.source_files:  # Files that the config includes.
            if os.path.dirname(path) == repository.common:
                self._names.add(os.path.basename(path))
        if own:
            self._names |= {"HEAD", f"{own}gitdir"}
        self._additions = {
            "config": _OWN_CONFIG,
            "info/exclude": _placeholder_patterns(rules, repository.top),
        }
        self._written: dict[str, bytes | None] = {}
        self._links: set[str] = set()

    def fill(self) -> None:
        """For an empty view."""
        self._written, self._links = {}, set()
        self._view.write("objects/info/alternates", self._alternates())
        if self._own:
            self._view.write(f"{self._own}commondir", b"../..\n")
        self.catch_up()

    def catch_up(self) -> None:
        for name in self._names:
            data = self._host.read(name, LARGE)
            if name in self._additions:
                data = (data or b"") + self._additions[name]
            if data != self._written.get(name):
                self._view.write(name, data)
                self._written[name] = data
        links = self._wanted_links()
        for path in self._links - links:
            self._view.remove(path)
        for path in links - self._links:
            self._view.link(path, as_seen_inside(self._host.path, f"{self._host.path}/{path}"))
        self._links = links

    def is_config_changed(self) -> bool:
        return self._view.read("config") != self._written.get("config")

    def _wanted_links(self) -> set[str]:
        own = self._own
        paths = {*READ_ONLY, *(own + name for name in (*SEQUENCES, "modules"))}
        paths.update(f"worktrees/{name}" for name in self._host.list("worktrees"))
        if own:
            paths.discard(own.removesuffix("/"))
            paths.add("index")  # The main work tree's.
        return {path for path in paths - self._mount_points if self._host.status(path)}

    def _alternates(self) -> bytes:
        objects = os.path.realpath(f"{self._host.path}/objects")
        paths = [as_seen_inside(self._host.path, objects)]
        # The host's own relative alternates would lead elsewhere from its place in the view.
        for line in os.fsdecode(self._host.read("objects/info/alternates") or b"").splitlines():
            if line.startswith("."):
                paths.append(os.path.realpath(os.path.join(objects, line)))
        return alternates(paths)


def _placeholder_patterns(rules: PathRules, top: str) -> bytes:
    """`git clean -d` and `git stash -u` would try to remove an empty placeholder, and fail."""
    tree, lines = Folder(top, trusted=False), []
    for path in get_placeholder_paths(rules):
        name = path.removeprefix(f"{top}/")
        if name != path and name.isprintable() and not (tree.is_folder(name) and tree.list(name)):
            lines.append("/" + "".join(f"\\{c}" if c in "*?[\\" else c for c in name) + "/")
    return os.fsencode("\n".join(("", *lines, "")))

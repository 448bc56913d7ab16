"""Which repository the workspace belongs to, and whether `--git commit` can serve it."""

from __future__ import annotations

import os
import sys

assert sys.platform == "linux"

from stockade.common.errors import PolicyError
from stockade.common.record import Record
from stockade.git_sync.folder import Folder
from stockade.policy.git.config_parser import parse_git_config
from stockade.policy.git.discovery import find_enclosing_work_tree, find_git_directories

TYPE_CHECKING = False
if TYPE_CHECKING:
    from stockade.policy.rules import PathRules

_OFF = ("", "false", "no", "off", "0")


class Repository(Record):
    top: str  # The work tree.
    common: str  # The git folder that holds objects and refs.
    own: str  # Where this work tree's HEAD and index are in `common`: "" or "worktrees/NAME/".
    algorithm: str = "sha1"
    bare: bool = False  # Whether the common folder has no work tree of its own.
    sparse: bool = False
    partial: bool = False
    sharing: str = ""  # core.sharedRepository.

    @property
    def index_path(self) -> str:
        return f"{self.own}index"

    def is_id(self, text: str) -> bool:
        """Whether the text is a whole object id. All zeros stands for none."""
        length = 40 if self.algorithm == "sha1" else 64
        return len(text) == length and not text.strip("0123456789abcdef") and bool(text.strip("0"))

    def folder(self) -> Folder:
        shared = os.stat(self.common).st_mode & 0o2077 if self.sharing else 0
        return Folder(self.common, trusted=True, shared=shared)


def find_repository(rules: PathRules) -> Repository:
    workspace = rules.policy.workspace
    if not rules.match_rule(workspace).is_writable:
        raise PolicyError("--git commit needs a writable workspace; drop it or --mode read-only")
    top = find_enclosing_work_tree(workspace)
    folders = top and find_git_directories(top)
    if not top or not folders:
        raise PolicyError(
            f"--git commit needs a repository, and {workspace} is in none; run `git init` first"
        )
    git_folder, common = map(os.path.realpath, folders)
    _refuse_conflicting_rules(rules, common)
    own = "" if git_folder == common else f"worktrees/{os.path.basename(git_folder)}/"
    host = Folder(common, trusted=True)
    # Here and below: a `.git` that an earlier command planted must not open somebody else's work tree.
    if own:
        pointer = os.path.join(git_folder, os.fsdecode(host.read(f"{own}gitdir") or b"").rstrip("\r\n\0"))
        if f"{git_folder}/" != f"{common}/{own}" or os.path.realpath(pointer) != f"{top}/.git":
            raise PolicyError(f"{common} does not list {top} as a worktree; run `git worktree repair` there")
    text = b"\n".join(host.read(name) or b"" for name in ("config", f"{own}config.worktree"))
    config = {f"{section}.{key}": value for section, key, value in parse_git_config(os.fsdecode(text))}
    settings = {name: value.lower() for name, value in config.items()}

    def is_on(name: str) -> bool:
        return settings.get(name, "") not in _OFF

    if not own and (owner := _stated_work_tree(common, config, is_on("core.bare"))) not in (None, top):
        raise PolicyError(f"{top}/.git leads to the repository of {owner}; use --git commit there")
    algorithm = settings.get("extensions.objectformat", "sha1")
    for unsupported, what, fix in (
        (host.is_folder("reftable"), "reftable refs", "run `git refs migrate --ref-format=files`"),
        (is_on("core.splitindex"), "a split index", "set core.splitIndex to false"),
        (is_on("index.sparse"), "a sparse index", "run `git sparse-checkout reapply --no-sparse-index`"),
        (algorithm not in ("sha1", "sha256"), f"{algorithm} object names", "use --git read"),
        (is_on("extensions.compatobjectformat"), "two object formats", "use --git read"),
        (not host.is_folder("objects") or not host.is_folder("refs"), "a damaged git folder", "repair it"),
    ):
        if unsupported:
            raise PolicyError(f"--git commit does not support {what}, which {top} has; {fix}")
    sharing = settings.get("core.sharedrepository", "")
    return Repository(
        top,
        common,
        own,
        algorithm,
        bare=is_on("core.bare"),
        sparse=is_on("core.sparsecheckout"),
        partial=is_on("remote.promisor") or is_on("extensions.partialclone"),
        sharing=sharing if sharing.isalnum() and sharing not in (*_OFF, "umask") else "",
    )


def _stated_work_tree(git_folder: str, config: dict[str, str], is_bare: bool) -> str | None:
    """Whose repository this is. One made with --separate-git-dir does not say."""
    if "core.worktree" in config:
        return os.path.realpath(os.path.join(git_folder, config["core.worktree"]))
    if os.path.basename(git_folder) == ".git":
        return os.path.dirname(git_folder)
    return git_folder if is_bare else None


def _refuse_conflicting_rules(rules: PathRules, common: str) -> None:
    if rules.path_style.contains(common, rules.policy.workspace):
        raise PolicyError(f"--git commit cannot be used from inside {common}; change into the work tree")
    inside = [rule for rule in rules.sorted_rules if rules.path_style.contains(common, rule.path)]
    for rule in (rules.match_rule(common), *inside):
        if not rule.is_readable:  # The view would show it again.
            raise PolicyError(f"--git commit needs to read all of {common}, but {rule.path} is hidden")
        if rule.is_writable:
            raise PolicyError(
                f"--git commit guards {common}, which --write {rule.path} opens; use one of them"
            )
        if rule.by_user and rule.kind == "protected":
            raise PolicyError(f"--git commit changes {common}, but {rule.path} is protected; use one of them")

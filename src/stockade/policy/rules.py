"""Resolved path rules. `PathRules.match_rule` decides the access to every path, in every process."""

from __future__ import annotations

from stockade.common.record import Record
from stockade.policy.base.host_info import HostInfo
from stockade.policy.model import Policy

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable
    from typing import Any

HIDDEN = "hidden"  # Neither readable nor writable.
READ = "read"
PRIVATE = "private"  # For temp and cache directories: the host's files are readable, and writes stay private.
WRITE = "write"
_ACCESS_STRICTEST_FIRST = (HIDDEN, READ, PRIVATE, WRITE)


class Rule(Record):
    """The access to a path and its descendants, unless a more specific rule overrides it.

    The names and values of the fields are part of the output of `stockade explain --json`.
    """

    path: str  # Absolute, with every symlink resolved. The path need not exist.
    access: str  # HIDDEN, READ, PRIVATE or WRITE.
    # "workspace", "writable", "protected", "secret", "hidden", "unhidden", "device", "default", or "scratch"
    # for a temp or cache directory.
    kind: str
    reason: str  # A phrase for messages, such as "a credential store".
    by_user: bool = False  # True if the policy sets the rule explicitly, and False for a default.

    @property
    def is_readable(self) -> bool:
        return self.access != HIDDEN

    @property
    def is_writable(self) -> bool:
        """Whether a write modifies the host's file, which is not the case for PRIVATE."""
        return self.access == WRITE


DEFAULT_RULE = Rule("", READ, "default", "outside the writable roots")


class ScanResults(Record):
    """What the resolver found in the file system, in addition to the rules."""

    symlinks: tuple[str, ...] = ()  # Symlinks that lead to a restricted path, and so must not change.
    source_files: tuple[str, ...] = ()  # Files whose content the rules depend on.
    repositories: tuple[str, ...] = ()  # Work trees inside the writable roots.
    non_repository_roots: tuple[str, ...] = ()  # Writable roots that a new HEAD would make a bare repository.
    exclude_files: tuple[str, ...] = ()  # The `info/exclude` of each writable root's repository.
    sockets: tuple[str, ...] = ()  # The real paths of `allow_sockets`.
    devices: tuple[str, ...] = ()  # The real paths of `allow_devices`.


class PathRules:
    """A policy, resolved against the file system at one moment. Backend plans are pure functions of it."""

    def __init__(
        self, policy: Policy, host: HostInfo, rules: Iterable[Rule], scan_results: ScanResults | None = None
    ):
        self.policy = policy  # With the workspace resolved, and narrowed by the workspace's config file.
        self.host = host
        self.scan_results = scan_results or ScanResults()
        self.path_style = host.path_style
        self._rules_by_key: dict[str, Rule] = {}  # The key is the rule's normalized path.
        for rule in rules:
            self.add_rule(rule)

    def add_rule(self, rule: Rule) -> None:
        """Add `rule`. For one path, a user's rule overrides a default, and otherwise the stricter applies."""
        key = self.path_style.normalize_path(rule.path)
        existing_rule = self._rules_by_key.get(key)
        if existing_rule is None or _get_precedence(rule) < _get_precedence(existing_rule):
            self._rules_by_key[key] = rule

    def match_rule(self, path: str) -> Rule:
        """Return the most specific rule for `path`, which must be absolute and have its symlinks resolved."""
        for key in self.path_style.iter_ancestors(path):
            if rule := self._rules_by_key.get(key):
                return rule
        return DEFAULT_RULE

    def match_parent_rule(self, path: str) -> Rule:
        """Return the rule for the parent directory of `path`."""
        return self.match_rule(path.rpartition(self.path_style.separator)[0])

    @property
    def sorted_rules(self) -> list[Rule]:
        """One rule for each path. A directory's rule precedes the rules of its descendants."""
        return [self._rules_by_key[key] for key in sorted(self._rules_by_key)]

    @property
    def writable_roots(self) -> list[str]:
        return [
            rule.path
            for rule in self.sorted_rules
            if rule.kind in ("workspace", "writable") and rule.is_writable
        ]

    def get_restrictions_in_roots(self) -> list[Rule]:
        """Return the non-writable rules whose paths are beneath the path of a writable rule."""
        rule_items = self._rules_by_key.items()
        root_prefixes = tuple(key + self.path_style.separator for key, rule in rule_items if rule.is_writable)
        return [rule for key, rule in rule_items if key.startswith(root_prefixes) and not rule.is_writable]

    def get_rename_protected_paths(self) -> list[str]:
        """Return the writable directories and symlinks that commands must not rename or remove.

        Renaming one of them would move a protected or hidden path out of the scope of its rule.
        """
        rename_protected_paths, visited_paths = [], {""}
        for path in (*self.scan_results.symlinks, *(rule.path for rule in self.get_restrictions_in_roots())):
            while path not in visited_paths:
                visited_paths.add(path)
                if (
                    self.path_style.normalize_path(path) not in self._rules_by_key
                    and self.match_rule(path).is_writable
                ):
                    rename_protected_paths.append(path)
                path = path.rpartition(self.path_style.separator)[0]
        return sorted(rename_protected_paths)

    def serialize(self) -> tuple[Any, ...]:
        """Return the state in built-in types only, so that `marshal` can send it to a helper process."""
        rule_rows = [tuple(rule.as_dict().values()) for rule in self._rules_by_key.values()]
        return self.policy.as_dict(), self.host.as_dict(), rule_rows, self.scan_results.as_dict()

    @classmethod
    def deserialize(cls, state: tuple[Any, ...]) -> PathRules:
        policy_fields, host_fields, rule_rows, scan_fields = state
        return cls(
            Policy(**policy_fields),
            HostInfo(**host_fields),
            (Rule(*row) for row in rule_rows),
            ScanResults(**scan_fields),
        )


def _get_precedence(rule: Rule) -> tuple[bool, int]:
    """Return a sort key: of two rules for one path, the rule with the lower key applies."""
    return not rule.by_user, _ACCESS_STRICTEST_FIRST.index(rule.access)

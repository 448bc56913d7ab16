"""The resolution of a policy into path rules, which is the step that reads the file system.

`_ExplicitRuleBuilder` resolves the paths that the policy names, once, in the client. `_DefaultRuleBuilder`
adds the credential stores and the protected paths. It runs again, also in a backend's helper process,
whenever the host changes a relevant path while a sandbox is open.
"""

from __future__ import annotations

import os
import stat

from stockade.common.errors import PolicyError
from stockade.policy.base.defaults import (
    PROTECTED_NAMES,
    iter_credential_stores,
    iter_temp_and_cache_directories,
)
from stockade.policy.base.host_info import WSL_SOCKET_DIRECTORY, HostInfo
from stockade.policy.base.paths import SymlinkResolver, has_wildcard
from stockade.policy.git.discovery import (
    can_become_bare_repository,
    find_nested_work_trees,
    is_inaccessible_directory,
)
from stockade.policy.git.protected_paths import GitPathScanner
from stockade.policy.rules import HIDDEN, PRIVATE, READ, WRITE, PathRules, Rule, ScanResults

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator, Sequence

    from stockade.policy.model import Policy

_MAX_PATH_LENGTH = 4096
_MAX_PATH_DEPTH = 256
_WORKSPACE_CONFIG_PATH = os.path.join(".stockade", "config.toml")


def resolve_policy(policy: Policy, host: HostInfo | None = None) -> PathRules:
    """Check `policy` against the file system and return its rules. Raises `PolicyError`."""
    host, resolver = host or HostInfo.detect(), SymlinkResolver()
    builder = _ExplicitRuleBuilder(policy, host, resolver)
    roots = _select_project_roots(builder.rules)
    scan_results = ScanResults(
        symlinks=tuple(builder.symlinks),
        repositories=tuple(work_tree for root in roots for work_tree in find_nested_work_trees(root)),
        non_repository_roots=tuple(filter(can_become_bare_repository, roots)),
        sockets=builder.sockets,
        devices=builder.devices,
    )
    return _DefaultRuleBuilder(builder.policy, host, scan_results, resolver).build_rules(builder.rules)


def refresh_rules(previous_rules: PathRules) -> PathRules:
    """Return the current rules of an open sandbox.

    Granted paths are never resolved again, so replacing one with a symlink cannot redirect the grant.
    """
    explicit_rules = [
        rule for rule in previous_rules.sorted_rules if rule.by_user or rule.kind in ("workspace", "scratch")
    ]
    return _DefaultRuleBuilder(
        previous_rules.policy, previous_rules.host, previous_rules.scan_results, SymlinkResolver()
    ).build_rules(explicit_rules)


def resolve_path(path: str, workspace: str) -> str:
    """Resolve `path` against `workspace`, and return the real path that `PathRules.match_rule` requires."""
    return SymlinkResolver().resolve(_expand_path(path, workspace))[0]


class _ExplicitRuleBuilder:
    """Builds the rules for the paths that a policy names, and for the temp and cache directories."""

    def __init__(self, policy: Policy, host: HostInfo, resolver: SymlinkResolver) -> None:
        self.policy = policy
        self.symlinks: list[str] = []  # The symlinks that lead to a hidden or protected path.
        self._host = host
        self._resolve_symlinks = resolver.resolve
        self._home_directories = [resolver.resolve(path)[0] for path in host.home_directories]
        self._granted_paths: list[str] = []  # Absolute, with their symlinks unresolved.
        self._resolve_workspace()
        self.rules = [*self._iter_grant_rules(), *self._iter_restriction_rules()]
        self.sockets = self._resolve_special_files("socket", self.policy.allow_sockets, stat.S_IFSOCK)
        self.devices = self._resolve_special_files("device", self.policy.allow_devices, stat.S_IFCHR)
        self._reject_untrusted_symlinks()
        self.rules += self._build_private_rules()

    def _resolve_workspace(self) -> None:
        """Validate the workspace, then update `policy` with its real path and its config file."""
        workspace = self._resolve_granted_path("the workspace", self.policy.workspace)
        if not os.path.isdir(workspace):
            raise PolicyError(f"the workspace {workspace} is not a directory")
        if _is_drive_root(workspace) or any(
            self._host.path_style.contains(workspace, home) for home in self._home_directories
        ):
            raise PolicyError(
                f"the workspace {workspace} is your home directory, one of its ancestors or a drive root; "
                "change to a project directory, or specify one with -C"
            )
        if workspace != self.policy.workspace:
            self.policy = self.policy.replace(workspace=workspace)
        if os.path.lexists(config_path := os.path.join(workspace, _WORKSPACE_CONFIG_PATH)):
            from stockade.policy.config.loader import load_workspace_config

            self.policy = self.policy.replace(
                **load_workspace_config(config_path, self.policy.as_dict(), self._host)
            )

    def _iter_grant_rules(self) -> Iterator[Rule]:
        workspace, is_writable = self.policy.workspace, self.policy.mode == "workspace-write"
        # A read-only workspace's rule is a default, so that the flag in `--mode read-only --write .` wins.
        yield Rule(
            workspace, WRITE if is_writable else READ, "workspace", "the workspace", by_user=is_writable
        )
        for path in self.policy.writable_roots:
            # A protected name need not exist, because `git init` needs `--write .git` to create it.
            parent_directory, name = os.path.split(_expand_path(path, workspace))
            is_protected_name = is_writable and parent_directory == workspace and name in PROTECTED_NAMES
            root = self._resolve_granted_path("the writable root", path, must_exist=not is_protected_name)
            if _is_drive_root(root):
                raise PolicyError(
                    f"{root} cannot be a writable root; list the directories that must be writable"
                )
            yield Rule(root, WRITE, "writable", "a writable root", by_user=True)
        for path in self.policy.unhidden:
            real_path = self._resolve_granted_path("the unhidden path", path, must_exist=False)
            yield Rule(real_path, READ, "unhidden", "unhidden by the policy", by_user=True)

    def _iter_restriction_rules(self) -> Iterator[Rule]:
        for path in map(self._resolve_restricted_path, self.policy.protected):
            yield Rule(path, READ, "protected", "protected by the policy", by_user=True)
        for path in map(self._resolve_restricted_path, _iter_hidden_paths(self.policy)):
            if path != os.devnull:
                yield Rule(path, HIDDEN, "hidden", "hidden by the policy", by_user=True)

    def _resolve_granted_path(self, description: str, path: str, *, must_exist: bool = True) -> str:
        """Validate `path` and return its real path. `description` introduces the path in error messages."""
        path = _expand_path(path, self.policy.workspace)
        real_path = self._resolve_symlinks(path)[0]
        try:
            os.stat(path)
        except FileNotFoundError:
            if must_exist:
                raise PolicyError(
                    f"{description} {path} does not exist; create it or correct the path"
                ) from None
        except OSError as error:
            raise PolicyError(f"{description} {path} cannot be resolved: {error.strerror}") from None
        if is_inaccessible_directory(real_path):
            raise PolicyError(f"{description} {path} is inaccessible to its owner; run chmod u+rx on it")
        self._granted_paths.append(path)
        return real_path

    def _resolve_special_files(self, type_name: str, paths: Sequence[str], file_type: int) -> tuple[str, ...]:
        """Return the real paths of sockets or devices. Each of `paths` must have the S_IFMT `file_type`."""
        real_paths = tuple(self._resolve_granted_path(f"the {type_name}", path) for path in paths)
        for path in real_paths:
            is_device_directory = os.path.isdir(path) and path.startswith("/dev/") and type_name == "device"
            if stat.S_IFMT(os.stat(path).st_mode) != file_type and not is_device_directory:
                raise PolicyError(f"{path} is not a {type_name} that can be allowed; correct the path")
        return real_paths

    def _resolve_restricted_path(self, path: str) -> str:
        real_path, symlinks = self._resolve_symlinks(_expand_path(path, self.policy.workspace))
        if real_path in symlinks:
            raise PolicyError(f"{path} cannot be resolved: the path has a symlink loop")
        if _is_drive_root(real_path):
            raise PolicyError(f"{path} is a whole drive; list the directories to hide or protect")
        self.symlinks += symlinks
        return real_path

    def _reject_untrusted_symlinks(self) -> None:
        """Reject a granted path that traverses a symlink in the workspace or in a writable root.

        An earlier command could have replaced `build`, for example, with a symlink to the home directory.
        """
        roots = [rule.path for rule in self.rules if rule.kind == "workspace" or rule.is_writable]
        for path in self._granted_paths:
            # The resolver caches its results, so `real_path` is the path that was granted.
            real_path, symlinks = self._resolve_symlinks(path)
            for symlink in symlinks:
                if any(self._host.path_style.contains(root, symlink) for root in roots):
                    raise PolicyError(
                        f"{path} leads through the symlink {symlink}, which a command could have created; "
                        f"if you intend {real_path}, specify that path"
                    )

    def _build_private_rules(self) -> list[Rule]:
        match_rule = PathRules(self.policy, self._host, self.rules).match_rule
        candidates = filter(os.path.isdir, iter_temp_and_cache_directories(self._host))
        # Omit a directory that is reached through a symlink that a command could have created.
        directories = {
            real_path
            for real_path, symlinks in map(self._resolve_symlinks, candidates)
            if not any(match_rule(symlink).is_writable for symlink in symlinks)
        }
        return [
            Rule(path, PRIVATE, "scratch", "a temp or cache directory")
            for path in sorted(directories)
            if not (match_rule(path).by_user or path in self._home_directories or _is_drive_root(path))
        ]


class _DefaultRuleBuilder:
    """Adds the rules that apply to every policy."""

    def __init__(
        self, policy: Policy, host: HostInfo, scan_results: ScanResults, resolver: SymlinkResolver
    ) -> None:
        self._policy = policy
        self._host = host
        self._scan_results = scan_results
        self._resolve_symlinks = resolver.resolve
        self._symlinks = list(scan_results.symlinks)
        self._git_scanner = GitPathScanner(host)

    def build_rules(self, explicit_rules: Sequence[Rule]) -> PathRules:
        def select_rules(*kinds: str) -> list[Rule]:
            return [rule for rule in explicit_rules if rule.kind in kinds]

        rules = PathRules(self._policy, self._host, select_rules("workspace", "writable", "hidden"))
        narrowing_rules = [
            *select_rules("scratch", "protected"),
            *self._iter_protection_rules(rules, _select_project_roots(explicit_rules)),
        ]
        if unhidden_rules := select_rules("unhidden"):
            # An unhidden path gets the access that it would have without hidden paths, which may be WRITE.
            rules_without_hiding = PathRules(
                self._policy,
                self._host,
                [rule for rule in rules.sorted_rules if rule.is_readable] + narrowing_rules,
            )
            for rule in unhidden_rules:
                rules.add_rule(rule.replace(access=rules_without_hiding.match_rule(rule.path).access))
        for path, reason in _iter_secret_paths(self._host):
            real_path, symlinks = self._resolve_symlinks(path)
            self._symlinks += symlinks
            is_unhidden = unhidden_rules and rules.match_rule(real_path).kind == "unhidden"
            if not is_unhidden and real_path != os.devnull:  # `~/.bash_history` is often a symlink to it.
                rules.add_rule(Rule(real_path, HIDDEN, "secret", reason))
        for rule in narrowing_rules:
            # These rules must not widen access: a `.git` symlink to `~/.ssh/id_rsa` leaves the key hidden.
            if rules.match_rule(rule.path).is_readable:
                rules.add_rule(rule)
        _restrict_inaccessible_directories(rules)
        rules.scan_results = self._scan_results.replace(
            symlinks=tuple(dict.fromkeys(self._symlinks)),
            source_files=tuple(
                self._resolve_symlinks(path)[0]
                for path in self._git_scanner.source_files
                if not _is_oversized(path)
            ),
            exclude_files=tuple(self._resolve_symlinks(path)[0] for path in self._git_scanner.exclude_files),
        )
        return rules

    def _iter_protection_rules(self, explicit_rules: PathRules, roots: list[str]) -> Iterator[Rule]:
        for path, reason in self._iter_paths_to_protect(roots):
            if "\0" in path or _is_oversized(path):
                continue  # The path comes from a crafted file, and git could not open it either.
            real_path, symlinks = self._resolve_symlinks(path)
            self._symlinks += symlinks
            # A crafted `.git` that points to /tmp must not make /tmp read-only.
            is_needed = (
                explicit_rules.match_rule(real_path).is_writable or path in self._host.stockade_code_paths
            )
            is_loop = real_path in symlinks
            if (
                is_needed
                and not is_loop
                and not _grants_protected_name(explicit_rules.match_parent_rule(real_path))
            ):
                yield Rule(real_path, READ, "protected", reason)

    def _iter_paths_to_protect(self, roots: list[str]) -> Iterator[tuple[str, str]]:
        """Yield each unresolved path with the `reason` of its rule."""
        host = self._host
        for root in roots:
            yield from ((os.path.join(root, name), "a protected name") for name in PROTECTED_NAMES)
        yield from ((path, "Stockade's own code") for path in host.stockade_code_paths)
        config_paths = [host.config_directory, host.config_file, self._policy.config_file or host.config_file]
        config_paths += filter(
            os.path.lexists, [os.path.join(root, _WORKSPACE_CONFIG_PATH) for root in roots]
        )
        yield from ((path, "Stockade's config") for path in config_paths)
        if host.system == "darwin":  # Only Seatbelt can protect a missing path without a placeholder.
            for root in self._scan_results.non_repository_roots:
                yield os.path.join(root, "HEAD"), "a name that git looks for"
        for root in roots:
            self._git_scanner.scan_root(root)
        for work_tree in self._scan_results.repositories:
            self._git_scanner.scan_work_tree(work_tree)
        yield from self._git_scanner.protected_paths.items()


def _iter_secret_paths(host: HostInfo) -> Iterator[tuple[str, str]]:
    """Yield each path that is hidden by default with the `reason` of its rule."""
    for path in iter_credential_stores(host):
        yield path, "a credential store"
    yield host.state_directory, "Stockade's state"
    for drive in host.windows_drives:
        # The drive is case-insensitive, so a mount that hid only `.ssh` would not hide `.SSH`.
        yield drive, "a Windows drive, where credential stores cannot be hidden one by one"
    if host.system == "linux":
        yield WSL_SOCKET_DIRECTORY, "WSL's interop directory, whose sockets start unconfined Windows programs"


def _iter_hidden_paths(policy: Policy) -> Iterator[str]:
    for entry in policy.hidden:
        # An entry with a wildcard may also be a literal path, such as a directory named "[id]".
        if not has_wildcard(entry) or os.path.lexists(_expand_path(entry, policy.workspace)):
            yield entry
    if patterns := list(filter(has_wildcard, policy.hidden)):
        from stockade.policy.globs import expand_globs

        yield from expand_globs(patterns, policy.workspace)


def _select_project_roots(explicit_rules: Sequence[Rule]) -> list[str]:
    """Return the writable directories in which `PROTECTED_NAMES` are protected.

    A writable root that is itself a protected name, or is inside a `.git`, is not a project root.
    """
    roots = []
    for rule in explicit_rules:
        is_in_protected_path = _grants_protected_name(rule) or ".git" in rule.path.split(os.sep)
        is_project = rule.kind == "workspace" or (rule.kind == "writable" and not is_in_protected_path)
        if is_project and rule.is_writable and os.path.isdir(rule.path):
            roots.append(rule.path)
    return roots


def _grants_protected_name(rule: Rule) -> bool:
    return rule.kind == "writable" and os.path.basename(rule.path) in PROTECTED_NAMES


def _restrict_inaccessible_directories(rules: PathRules) -> None:
    """Apply each restriction in a writable root to the inaccessible ancestors of its path as well.

    The paths inside such a directory can be neither scanned nor mounted on.
    """
    for rule in rules.get_restrictions_in_roots():
        path = rule.path
        while rules.match_parent_rule(path).is_writable:
            if is_inaccessible_directory(path := os.path.dirname(path)):
                reason = f"an inaccessible directory that may contain {rule.reason}"
                rules.add_rule(rule.replace(path=path, reason=reason))


def _expand_path(path: str, workspace: str) -> str:
    """Expand `~` in `path` and join it to `workspace`, without resolving symlinks."""
    path = os.path.join(workspace, os.path.expanduser(path))
    if _is_oversized(path):
        raise PolicyError(
            f"the path {path[:60]!r}... is over {_MAX_PATH_LENGTH} characters long or {_MAX_PATH_DEPTH} "
            "directories deep"
        )
    return path


def _is_oversized(path: str) -> bool:
    return len(path) > _MAX_PATH_LENGTH or path.count(os.sep) > _MAX_PATH_DEPTH


def _is_drive_root(path: str) -> bool:
    return os.path.dirname(path) == path

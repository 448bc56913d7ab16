"""The mount plan: the operations that turn path rules into the sandbox's mount tree.

The tree starts as a read-only copy of the host's, and each operation applies to one path and its subtree.
The monitor computes the plan, which is the same for the namespace builder and for bubblewrap.
"""

from __future__ import annotations

from stockade.common.errors import Gap
from stockade.common.record import Record
from stockade.policy.base.defaults import select_redirected_caches
from stockade.policy.base.paths import PATH_STYLES
from stockade.policy.rules import HIDDEN, PRIVATE, READ, WRITE, PathRules, Rule

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator, Sequence

    from stockade.backends.interface import BindMount
    from stockade.policy.base.mountinfo import MountTable

# The values of `MountOperation.action`.
WRITABLE = "writable"  # A bind mount of the host's `source`.
READ_ONLY = "read-only"  # A read-only bind mount of the host's `source`.
# A read-only bind mount of a path inside an overlay. Binding the host's path would allow writes to its FIFOs.
READ_ONLY_OVERLAY = "read-only overlay"
OVERLAY = "overlay"  # An overlay of the host's directory, with a private upper layer.
TEMP_SYMLINKS = "temp symlinks"  # The fallback for OVERLAY: a private directory of symlinks to host entries.
EMPTY_DIRECTORY = "empty directory"  # Contains only the mount points of later operations.
INACCESSIBLE_FILE = "inaccessible file"  # Cannot be opened, even by root.
SUBSTITUTE_FILE = "substitute file"  # A read-only file whose content is `source`.
DEV_DIRECTORY = "dev directory"  # A new /dev, with private terminals and shared memory.
DEVICE = "device"  # A bind mount of one of the host's device nodes.
RENAME_PROTECTION = "rename protection"  # The path keeps its access, but cannot be renamed or replaced.

HOST_ALIAS_ROOT = "/dev/.host"  # The symlinks of TEMP_SYMLINKS point to read-only mounts below this path.
MQUEUE_PATH = "/dev/mqueue"  # Mounted only because a Landlock rule needs a path to allow message queues.
TEMP_DIRECTORIES = ("/tmp", "/var/tmp")
BASIC_DEVICES = ("/dev/null", "/dev/zero", "/dev/full", "/dev/random", "/dev/urandom", "/dev/tty")
# Maven exits with an error if it cannot read its settings file.
_SUBSTITUTE_TEXT_BY_SUFFIX = {"/.m2/settings.xml": "<settings/>\n"}
# Prefixes of the file system types whose files another system serves, possibly ignoring case.
_REMOTE_TYPES = ("9p", "drvfs", "virtiofs", "fuse", "fakeowner", "cifs", "smb", "nfs", "vboxsf", "prl_fs")
_PATH_STYLE = PATH_STYLES["linux"]


class PathStatus(Record):
    """The parts of a host path's lstat() result that the plan depends on."""

    kind: str  # "directory", "symlink", or "file" for every other type.
    identity: tuple[int, int] = (0, 0)  # The device and inode numbers.
    is_placeholder: bool = False


class MountOperation(Record):
    action: str
    target: str
    source: str = ""
    # Part of the comparison of two operations, so that a repair repeats one whose file was replaced.
    path_status: PathStatus = PathStatus("directory")

    def __str__(self) -> str:
        """Describe the operation for the debug log. The content of a substitute file is omitted."""
        has_source_path = self.action != SUBSTITUTE_FILE and self.source not in ("", self.target)
        return f"{self.action} at {self.target}" + (f" from {self.source}" if has_source_path else "")


class HostFilesystem(Record):
    """The queries about the host that planning needs. The caller supplies them, so planning stays pure."""

    stat_path: Callable[[str], PathStatus | None]
    read_text: Callable[[str], str]
    resolve_path: Callable[[str], str]
    mount_table: MountTable
    can_overlay: Callable[[str], bool]


def plan_mounts(
    rules: PathRules, filesystem: HostFilesystem, bind_mounts: Sequence[BindMount] = ()
) -> list[MountOperation]:
    """Return the operations in order: a directory before its descendants, and rename protections last."""
    planner = _MountPlanner(filesystem)
    planner.add_operation(DEV_DIRECTORY, "/dev", PathStatus("directory"))
    for path in (*BASIC_DEVICES, *rules.scan_results.devices):
        if status := filesystem.stat_path(path):
            planner.add_operation(DEVICE, path, status, path)
    for rule in rules.sorted_rules:
        planner.apply_rule(rule)
    for path in rules.scan_results.sockets:
        current_action = _get_effective_action(planner.operations, path)
        if current_action not in (READ_ONLY, WRITABLE) and (status := filesystem.stat_path(path)):
            planner.add_operation(READ_ONLY, path, status, path)
    planner.hide_host_aliases(rules)
    planner.exclude_placeholders_from_git(rules)
    for path in rules.get_rename_protected_paths():
        planner.protect_from_rename(path)
    operations = sorted(planner.operations.values(), key=lambda operation: operation.target)
    return _merge_bind_mounts(operations, bind_mounts, filesystem) + planner.rename_protections


def add_mount_aliases(rules: PathRules, mount_table: MountTable) -> PathRules:
    """Return `rules`, with each restriction repeated at every other path where its file is mounted."""
    alias_rules = [
        rule.replace(path=alias, access=READ if rule.is_readable else rule.access)
        for rule in rules.sorted_rules
        if rule.kind in ("secret", "hidden", "protected", "unhidden")
        for alias in mount_table.find_aliases(rule.path)
        if rule.kind != "protected" or rules.match_rule(alias).is_writable
    ]
    if not alias_rules:
        return rules
    all_rules = [*rules.sorted_rules, *alias_rules]
    merged_rules = PathRules(
        rules.policy, rules.host, (rule for rule in all_rules if rule.kind != "protected"), rules.scan_results
    )
    for rule in all_rules:
        if rule.kind == "protected" and merged_rules.match_rule(rule.path).is_readable:
            merged_rules.add_rule(rule)
    return merged_rules


def get_placeholder_paths(rules: PathRules) -> list[str]:
    """Return the protected paths that a command could create. Each needs a mount point if it is missing."""
    return [
        rule.path
        for rule in rules.sorted_rules
        if rule.access == READ and rule.kind == "protected" and rules.match_parent_rule(rule.path).is_writable
    ]


def find_case_insensitivity_gaps(
    operations: Sequence[MountOperation], filesystem: HostFilesystem
) -> list[Gap]:
    """Return the gaps on case-insensitive remote file systems, where a mount on `.git` misses `.GIT`."""
    gap_names = {
        READ_ONLY: "protected.case",
        EMPTY_DIRECTORY: "secrets.case",
        INACCESSIBLE_FILE: "secrets.case",
    }
    gaps = {}
    for operation in operations:
        if gap_name := gap_names.get(operation.action):
            directory, _, name = operation.target.rpartition("/")
            mount = filesystem.mount_table.find_containing_mount(directory)
            if (
                mount
                and mount.filesystem.startswith(_REMOTE_TYPES)
                and (swapped_case_path := f"{directory}/{name.swapcase()}") != operation.target
                and filesystem.stat_path(swapped_case_path)
            ):
                cause = f"{operation.target} is also accessible as {swapped_case_path}, which no mount covers"
                fix = f"keep the path on a Linux file system, not under {mount.mount_point}"
                gaps[gap_name] = Gap(gap_name, cause, fix)
    return list(gaps.values())


def iter_watched_paths(rules: PathRules) -> Iterator[str]:
    """Yield the host paths whose creation, removal or modification could change the plan."""
    yield from (rule.path for rule in rules.sorted_rules)
    yield from (f"{root}/HEAD" for root in rules.scan_results.non_repository_roots)
    yield from (*rules.scan_results.symlinks, *rules.scan_results.source_files, *rules.scan_results.sockets)


def select_private_temp_directory(operations: Sequence[MountOperation]) -> str:
    """Return a path in the sandbox that is private and writable, and on disk if possible."""
    disk_directories = (
        operation.target
        for operation in operations
        if operation.target in TEMP_DIRECTORIES and operation.action in (OVERLAY, TEMP_SYMLINKS)
    )
    return next(disk_directories, "/dev/shm") + "/.stockade"


def plan_redirected_variables(
    rules: PathRules, operations: Sequence[MountOperation], filesystem: HostFilesystem, temp_directory: str
) -> dict[str, str]:
    """Return the variables that redirect each unwritable temp or cache directory into `temp_directory`."""
    operations_by_target = index_by_target(operations)

    def is_writable(directory: str) -> bool:
        action = _get_effective_action(operations_by_target, filesystem.resolve_path(directory))
        return action in (WRITABLE, OVERLAY)

    is_online = bool(rules.policy.network or rules.policy.allow_hosts)
    caches = select_redirected_caches(rules.host, is_online=is_online, exists=filesystem.stat_path)
    variables = {
        name: f"{temp_directory}/{name.lower()}" for name, path in caches.items() if not is_writable(path)
    }
    if not is_writable(rules.host.environ.get("TMPDIR") or "/tmp"):
        variables["TMPDIR"] = temp_directory
    return variables


def index_by_target(operations: Sequence[MountOperation]) -> dict[str, MountOperation]:
    """Return the topmost mount at each target. Rename protections mount nothing at their target."""
    return {operation.target: operation for operation in operations if operation.action != RENAME_PROTECTION}


def _get_effective_action(operations_by_target: dict[str, MountOperation], path: str) -> str:
    """Return the action of the operation at `path` or at its nearest ancestor."""
    for ancestor in _PATH_STYLE.iter_ancestors(path):
        if operation := operations_by_target.get(ancestor):
            return operation.action
    return READ_ONLY


class _MountPlanner:
    def __init__(self, filesystem: HostFilesystem) -> None:
        self._filesystem = filesystem
        self.operations: dict[str, MountOperation] = {}  # By target.
        self.rename_protections: list[MountOperation] = []

    def add_operation(self, action: str, target: str, status: PathStatus, source: str = "") -> None:
        self.operations[target] = MountOperation(action, target, source, status)

    def protect_from_rename(self, path: str) -> None:
        if status := self._filesystem.stat_path(path):
            self.rename_protections.append(MountOperation(RENAME_PROTECTION, path, path_status=status))

    def apply_rule(self, rule: Rule) -> None:
        path = rule.path
        status = self._filesystem.stat_path(path)
        if status is None or status.kind == "symlink":
            return
        current_action = _get_effective_action(self.operations, path)
        if rule.access == WRITE and current_action == WRITABLE:
            self.protect_from_rename(path)  # With a mount, rename() into or out of `path` would fail (EXDEV).
        elif rule.access == WRITE:
            self.add_operation(WRITABLE, path, status, path)
        elif rule.kind == "protected" and current_action not in (WRITABLE, OVERLAY, TEMP_SYMLINKS):
            # A command can choose a protected path by creating a symlink to it. A read-only bind mount
            # at that path could expose a host file that the sandbox hides.
            pass
        elif rule.access == READ and current_action not in (READ_ONLY, READ_ONLY_OVERLAY):
            action = READ_ONLY_OVERLAY if current_action == OVERLAY else READ_ONLY
            self.add_operation(action, path, status, path)
        elif rule.access == HIDDEN and current_action != EMPTY_DIRECTORY:
            self._hide_path(path, status)
        elif rule.access == PRIVATE and current_action in (READ_ONLY, READ_ONLY_OVERLAY, EMPTY_DIRECTORY):
            self._add_private_path(path, status, is_unhidden=current_action == EMPTY_DIRECTORY)

    def hide_host_aliases(self, rules: PathRules) -> None:
        """Hide each hidden path in a TEMP_SYMLINKS directory at its alias below `HOST_ALIAS_ROOT` too."""
        temp_directories = [
            target for target, operation in self.operations.items() if operation.action == TEMP_SYMLINKS
        ]
        for directory in temp_directories:
            for rule in rules.sorted_rules:
                if (
                    not rule.is_readable
                    and _PATH_STYLE.contains(directory, rule.path)
                    and _get_effective_action(self.operations, HOST_ALIAS_ROOT + rule.path) == READ_ONLY
                    and (status := self._filesystem.stat_path(rule.path))
                ):
                    self._hide_path(HOST_ALIAS_ROOT + rule.path, status)

    def exclude_placeholders_from_git(self, rules: PathRules) -> None:
        """Add the placeholders to git's exclude files, or `git clean -d` and `git stash -u` fail on them."""
        names = dict.fromkeys(
            path.rpartition("/")[2]
            for path in get_placeholder_paths(rules)
            if (operation := self.operations.get(path)) and operation.path_status.is_placeholder
        )
        patterns = "".join(f"\n{name}/" for name in names if name.strip(".").isalnum())
        for path in rules.scan_results.exclude_files if patterns else ():
            if (
                rules.match_rule(path).access == READ
                and (status := self._filesystem.stat_path(path))
                and status.kind == "file"
            ):
                text = self._filesystem.read_text(path) + patterns + "\n"
                self.add_operation(SUBSTITUTE_FILE, path, status, text)

    def _add_private_path(self, path: str, status: PathStatus, *, is_unhidden: bool) -> None:
        # The kernel rejects a lower layer with submounts, because the overlay would expose what they cover.
        if (
            status.kind == "directory"
            and self._filesystem.can_overlay(path)
            and not self._filesystem.mount_table.has_mounts_beneath(path)
        ):
            self.add_operation(OVERLAY, path, status, path)
        elif path in TEMP_DIRECTORIES:
            self.add_operation(TEMP_SYMLINKS, path, status, path)
            self.add_operation(READ_ONLY, HOST_ALIAS_ROOT + path, status, path)
        elif is_unhidden:
            self.add_operation(READ_ONLY, path, status, path)

    def _hide_path(self, path: str, status: PathStatus) -> None:
        text = next(
            (text for suffix, text in _SUBSTITUTE_TEXT_BY_SUFFIX.items() if path.endswith(suffix)), ""
        )
        file_action = SUBSTITUTE_FILE if text else INACCESSIBLE_FILE
        self.add_operation(EMPTY_DIRECTORY if status.kind == "directory" else file_action, path, status, text)


def _merge_bind_mounts(
    operations: list[MountOperation], bind_mounts: Sequence[BindMount], filesystem: HostFilesystem
) -> list[MountOperation]:
    """Return `operations` with `bind_mounts` on top. Paths that are hidden below a bind mount stay hidden."""

    def is_covered(operation: MountOperation) -> bool:
        return any(_PATH_STYLE.contains(mount.target, operation.target) for mount in bind_mounts)

    # An operation at a bind mount's own target is kept, so that a repair detects a replaced host directory.
    targets = {mount.target for mount in bind_mounts}
    return [
        *(operation for operation in operations if not is_covered(operation) or operation.target in targets),
        *(
            MountOperation(
                WRITABLE if mount.is_writable else READ_ONLY,
                mount.target,
                mount.source,
                filesystem.stat_path(mount.source) or PathStatus("file"),
            )
            for mount in bind_mounts
        ),
        *(
            operation
            for operation in operations
            if is_covered(operation) and operation.action in (EMPTY_DIRECTORY, INACCESSIBLE_FILE)
        ),
    ]

"""An in-memory file system that stores ACLs, which Wine does not, and a fake sandbox that uses it."""

import errno
import itertools

from stockade.backends.windows.filesystem import apply_plan
from stockade.backends.windows.filesystem.acl_writer import AclWriter
from stockade.backends.windows.filesystem.interface import FileNode, FileSystem
from stockade.backends.windows.filesystem.sandbox_registry import SandboxRegistry
from stockade.backends.windows.plan import acl, permissions
from stockade.backends.windows.plan.acl import ALLOW, INHERIT_TO_ALL, Ace, Dacl
from stockade.policy.base.host_info import HostInfo
from stockade.policy.model import Policy
from stockade.policy.rules import HIDDEN, READ, WRITE, PathRules, Rule

USER_SID, GROUP_SID, ACCOUNT_SID = (f"S-1-5-21-1-2-3-{rid}" for rid in (1001, 1002, 1003))
USERS_SID, AUTHENTICATED_USERS_SID = "S-1-5-32-545", "S-1-5-11"
ELEVATED_PRINCIPALS = permissions.Principals(USER_SID, GROUP_SID, ACCOUNT_SID)
SECOND_ACCOUNT_PRINCIPALS = ELEVATED_PRINCIPALS.replace(account_sid="S-1-5-21-1-2-3-1004")
UNELEVATED_PRINCIPALS = permissions.Principals(USER_SID)
HOME = "C:\\Users\\me"
WORKSPACE = f"{HOME}\\work"
HOST = HostInfo("win32", (HOME,), {"PUBLIC": "C:\\Users\\Public"}, ())
PROFILE_ACES = (
    Ace(ALLOW, INHERIT_TO_ALL, acl.FULL_MASK, acl.SYSTEM),
    Ace(ALLOW, INHERIT_TO_ALL, acl.FULL_MASK, USER_SID),
)
DATA_DRIVE_ACES = (
    Ace(ALLOW, INHERIT_TO_ALL, acl.MODIFY_MASK, AUTHENTICATED_USERS_SID),
    Ace(ALLOW, INHERIT_TO_ALL, acl.READ_MASK, USERS_SID),
)
_ACCESS_BY_RULE_KIND = {
    "workspace": WRITE,
    "writable": WRITE,
    "protected": READ,
    "unhidden": READ,
    "hidden": HIDDEN,
    "secret": HIDDEN,
    "scanned": READ,  # Protected as the result of a scan, like a nested repository.
}


class FakeFile:
    _file_ids = itertools.count(1)

    def __init__(self, dacl, is_directory, owner_sid):
        self.dacl, self.is_directory, self.owner_sid = dacl, is_directory, owner_sid
        self.file_id, self.link_count, self.is_dacl_editable = next(self._file_ids), 1, True


class _FakeNode(FileNode):
    def __init__(self, file_system, path, file, can_write):
        self._file_system, self._path, self._file, self._can_write = file_system, path, file, can_write
        self.is_directory, self.file_id, self.link_count = file.is_directory, file.file_id, file.link_count

    def read_dacl(self):
        return self._file.dacl

    def write_dacl(self, dacl):
        if not self._can_write:
            raise PermissionError(errno.EACCES, "Access is denied")
        self._file_system.pre_write_hook(self._path, dacl)
        self._file_system.written_paths.append(self._path)
        self._file.dacl = acl.decode_descriptor(acl.encode_descriptor(dacl))

    def close(self):
        pass


class _FakeLock:
    def __init__(self, held_slots, slot):
        self._held_slots, self._slot = held_slots, slot

    def __enter__(self):
        assert self._slot not in self._held_slots, f"slot {self._slot} is held, so Windows would deadlock"
        self._held_slots.add(self._slot)

    def __exit__(self, *_):
        self._held_slots.remove(self._slot)


class MemoryFileSystem(FileSystem):
    def __init__(self, root_aces=PROFILE_ACES):
        self.files = {"C:": FakeFile(Dacl(root_aces, True), True, USER_SID)}
        self.written_paths, self.open_count, self._held_slots = [], 0, set()
        self.pre_write_hook = lambda path, dacl: None

    def create_directory(self, path, **options):
        return self._create_node(path, True, **options)

    def create_file(self, path, **options):
        return self._create_node(path, False, **options)

    def _create_node(self, path, is_directory, *, owner_sid=USER_SID, explicit_aces=(), is_protected=False):
        """Create or replace `path`. Inheritance is implemented independently of the code under test."""
        parent_path = permissions.get_parent_path(path)
        if parent_path not in self.files:
            self.create_directory(parent_path)
        inherited_aces = [
            ace._replace(flags=0x10 | (ace.flags & 3 if is_directory else 0))
            for ace in self.files[parent_path].dacl.aces
            if ace.flags & (2 if is_directory else 1) and not is_protected
        ]
        dacl = Dacl((*explicit_aces, *inherited_aces), is_protected)
        self.files[path] = FakeFile(dacl, is_directory, owner_sid)
        return self.files[path]

    def create_hard_link(self, source_path, link_path):
        self.files[link_path] = self.files[source_path]
        self.files[link_path].link_count += 1

    def rename(self, source_path, target_path):
        for path in [path for path in self.files if permissions.PATH_STYLE.contains(source_path, path)]:
            self.files[target_path + path.removeprefix(source_path)] = self.files.pop(path)

    def snapshot_dacls(self):
        return {path: file.dacl for path, file in self.files.items()}

    def open(self, path, *, is_writable=False):
        self.open_count += 1
        if path not in self.files:
            raise FileNotFoundError(errno.ENOENT, "not found", path)
        if is_writable and not self.files[path].is_dacl_editable:
            raise PermissionError(errno.EACCES, "Access is denied", path)
        return _FakeNode(self, path, self.files[path], is_writable)

    def list_directory(self, directory):
        return [
            path.rpartition("\\")[2] for path in self.files if permissions.get_parent_path(path) == directory
        ]

    def hold_lock(self, slot):
        return _FakeLock(self._held_slots, slot)

    def is_locked(self, slot):
        return slot in self._held_slots


def create_rules(kinds_by_path):
    rules = (
        Rule(path, _ACCESS_BY_RULE_KIND[kind], kind, kind, kind not in ("secret", "scanned"))
        for path, kind in kinds_by_path.items()
    )
    return PathRules(Policy(), HOST, rules)


class FakeSandbox:
    """Performs the file system steps of opening and closing a sandbox, without starting a runner."""

    def __init__(
        self,
        file_system,
        state_directory,
        kinds_by_path,
        principals=ELEVATED_PRINCIPALS,
        stockade_directories=(),
    ):
        self.rules, self.principals, self.progress_messages = create_rules(kinds_by_path), principals, []
        self.writer = AclWriter(file_system, str(state_directory), self.progress_messages.append)
        self.registry = SandboxRegistry(file_system, str(state_directory))
        try:
            self.plan = apply_plan.create_current_plan(self.rules, principals, file_system)
            self.registry.publish_registration(
                apply_plan.create_registration(self.rules, principals, self.plan)
            )
            arguments = self.rules, principals, self.plan, self.writer, self.registry
            self.gaps = apply_plan.apply_acl_plan(*arguments, stockade_directories)
            denied_sids, self.world_writable_failures = apply_plan.deny_world_writable_paths(*arguments)
        except BaseException:
            self.registry.close()
            raise
        sandbox_sid = permissions.derive_synthetic_sid("sandbox", self.registry.sandbox_id)
        self.token_spec = permissions.create_token_spec(
            principals, sandbox_sid, (*self.plan.restricting_sids, *denied_sids)
        )

    def close(self):
        if account_sid := self.principals.account_sid:
            apply_plan.revoke_unhidden_grants(self.rules, account_sid, self.writer, self.registry)
        self.registry.close()

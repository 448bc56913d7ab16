"""A fake user profile for the tests of read grants."""

import sys

import pytest

assert sys.platform == "win32"

from stockade.backends.windows.filesystem import ntfs
from stockade.backends.windows.plan import acl
from stockade.policy.base.host_info import HostInfo

GROUP_SID = "S-1-5-21-1-2-3-1000"
INITIAL_DACL = acl.Dacl((acl.Ace(acl.ALLOW, acl.INHERIT_TO_ALL, acl.FULL_MASK, acl.SYSTEM),), False)
TOOL_PATH = "AppData/Local/Tool/t.exe"
_FILE_PATHS = (".gitconfig", ".ssh/id", ".cargo/credentials", ".cargo/bin/x", "src/a/b", TOOL_PATH)


class FakeProfile:
    """Real files whose DACLs are stored in memory, because Wine does not store them."""

    def __init__(self, parent_directory, monkeypatch):
        self.home = parent_directory.resolve() / "사용자"
        for relative_path in _FILE_PATHS:
            (self.home / relative_path).parent.mkdir(parents=True, exist_ok=True)
            (self.home / relative_path).touch()
        environ = {
            "LOCALAPPDATA": str(self.home / "AppData/Local"),
            "SYSTEMROOT": str(parent_directory / "Windows"),
        }
        self.host = HostInfo("win32", (str(self.home),), environ, ())
        dacls_by_file_id = {}
        monkeypatch.setattr(HostInfo, "detect", lambda: self.host)
        monkeypatch.setattr(
            ntfs._File, "read_dacl", lambda node: dacls_by_file_id.get(node.file_id, INITIAL_DACL)
        )
        monkeypatch.setattr(
            ntfs._File, "write_dacl", lambda node, dacl: dacls_by_file_id.update({node.file_id: dacl})
        )

    def read_dacl(self, path):
        with ntfs._File(str(path), acl.READ_CONTROL) as node:
            return node.read_dacl()

    def find_readable_files(self, group_sid=GROUP_SID):
        return {
            relative_path
            for relative_path in _FILE_PATHS
            if self.read_dacl(self.home / relative_path).get_granted_rights([group_sid]) & acl.FILE_READ_DATA
        }

    def snapshot_dacls(self):
        return {path: self.read_dacl(path) for path in self.home.parent.rglob("*")}


@pytest.fixture
def profile(tmp_path, monkeypatch):
    return FakeProfile(tmp_path, monkeypatch)

"""Evaluates a sandbox's access to a `FakeFile`, with Samba's access check as each of the two passes."""

import contextlib
import functools
import json
import os
import subprocess
from pathlib import Path

import pytest
from support.windows.fake_ntfs import AUTHENTICATED_USERS_SID, GROUP_SID, USER_SID, USERS_SID

from stockade.backends.windows.plan import acl, permissions

_WELL_KNOWN_SIDS = (acl.EVERYONE, USERS_SID, AUTHENTICATED_USERS_SID)


class AccessCheckOracle:
    def __init__(self, samba_process):
        self._samba_process = samba_process
        self._is_access_granted = functools.cache(self._is_access_granted)

    @classmethod
    @contextlib.contextmanager
    def start(cls):
        python_path = "/usr/bin/python3"
        if (
            not os.path.exists(python_path)
            or subprocess.run([python_path, "-c", "import samba.security"]).returncode
        ):
            abort_test = pytest.fail if os.environ.get("CI") and os.name == "posix" else pytest.skip
            abort_test("requires python3-samba")
        argv = [python_path, Path(__file__).with_name("samba_oracle.py")]
        with subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
            yield cls(process)

    def _is_access_granted(self, dacl, owner_sid, sids, access_mask):
        request = [acl.encode_descriptor(dacl).hex(), owner_sid, sids, access_mask]
        print(json.dumps(request), file=self._samba_process.stdin, flush=True)
        return json.loads(self._samba_process.stdout.readline())

    def has_right(self, sandbox, file, right):
        is_granted_to = functools.partial(self._is_access_granted, file.dacl, file.owner_sid)
        principals, restricting_sids = sandbox.principals, sandbox.token_spec.restricting_sids
        account_sids = (principals.account_sid, GROUP_SID) if principals.group_sid else (USER_SID,)
        if not is_granted_to((*_WELL_KNOWN_SIDS, *account_sids), right):
            return False
        if right in (acl.FILE_READ_DATA, acl.DELETE_CHILD):  # These rights have no second pass.
            return True
        is_granted = is_granted_to(restricting_sids, right)
        # A command can drop restricting SIDs, so no single SID may grant more than all of them together.
        assert is_granted or not any(is_granted_to((sid,), right) for sid in restricting_sids)
        return is_granted

    def can_write(self, sandbox, file):
        return self.has_right(sandbox, file, acl.FILE_WRITE_DATA)

    def can_read(self, sandbox, file):
        return self.has_right(sandbox, file, acl.FILE_READ_DATA)

    def can_delete(self, sandbox, file_system, path):
        file, parent_directory = file_system.files[path], file_system.files[permissions.get_parent_path(path)]
        return self.has_right(sandbox, file, acl.DELETE) or self.has_right(
            sandbox, parent_directory, acl.DELETE_CHILD
        )

    def is_granted_to_user(self, file, rights):
        return self._is_access_granted(file.dacl, file.owner_sid, (USER_SID, *_WELL_KNOWN_SIDS), rights)

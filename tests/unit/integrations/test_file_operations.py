"""The parts of the adapters' file operations that need no sandbox."""

import errno
import subprocess
import sys

import pytest
from support.marks import requires_posix
from support.probes import write_file

from stockade import Denial, Result
from stockade.integrations import file_client, file_program

pytestmark = requires_posix


def test_write_file_without_space_preserves_old_content(tmp_path):
    path = write_file(tmp_path / "file", "original")

    def write_bytes(byte_count):
        """Run `write_file` under a file size limit, which simulates a full disk."""
        argv = ["sh", "-c", 'ulimit -f 8; exec "$@"', "sh", sys.executable, file_program.__file__]
        return subprocess.run([*argv, "write_file", path], input=b"x" * byte_count, capture_output=True)

    assert int(write_bytes(100_000).stdout) == errno.EFBIG
    assert path.read_text() == "original"
    for byte_count in (1000, 3, 0):
        assert write_bytes(byte_count).returncode == 0
        assert path.read_text() == "x" * byte_count


def test_missing_file_with_unrelated_proxy_denial_raises_file_not_found():
    """The proxy attributes a denied request without credentials to every running command."""
    denial = Denial("connect", "example.com:443", "the host is not allowed", "proxy", "")
    result = Result([], file_program.OS_ERROR_STATUS, b"%d\n" % errno.ENOENT, b"no such file", [denial])
    with pytest.raises(FileNotFoundError):
        file_client._parse_result(result)

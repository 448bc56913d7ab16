"""The fixtures that tests/conftest.py registers for every test."""

import contextlib
import itertools
import os
import shutil
import tempfile
from pathlib import Path

import pytest

from support.environment import IsolatedEnvironment
from support.probes import wait_until

_TEMP_DIRECTORIES = [Path(path).resolve() for path in ("/tmp", "/var/tmp", tempfile.gettempdir())]
_CANDIDATE_PARENTS = (os.environ.get("STOCKADE_TEST_DIRECTORY"), os.path.expanduser("~"), "/run/lock")
_environment_ids = itertools.count()


@pytest.fixture(scope="session")
def base_directory():
    """A directory that is not below a temp directory, where a write would succeed privately."""
    parents = [
        Path(path).resolve() for path in _CANDIDATE_PARENTS if path and os.access(path, os.W_OK | os.X_OK)
    ]
    parents = [path for path in parents if not any(map(path.is_relative_to, _TEMP_DIRECTORIES))]
    assert parents, "set STOCKADE_TEST_DIRECTORY to a writable directory outside the temp directories"
    directory = parents[0] / f"stockade-test-{os.urandom(4).hex()}"
    directory.mkdir()  # On Windows, the ACL of mkdtemp's directory would deny commands whatever their token.
    directory.chmod(0o755)
    yield directory
    # The monitor of a one-shot command may still be deleting its private storage.
    wait_until(lambda: _try_remove_tree(directory), 3)


def _try_remove_tree(root):
    shutil.rmtree(root, ignore_errors=True)
    for parent, directory_names, _ in os.walk(root):  # A killed sandbox leaves directories with mode 0.
        for path in (Path(parent, name) for name in directory_names):
            with contextlib.suppress(OSError):
                if not path.is_symlink():
                    path.chmod(0o700)
    return not root.exists()


@pytest.fixture
def environment(base_directory):
    with IsolatedEnvironment(base_directory / str(next(_environment_ids))) as environment:
        yield environment


@pytest.fixture(scope="module")
def module_environment(base_directory):
    """One environment for those tests of a module that can share a sandbox."""
    with IsolatedEnvironment(base_directory / str(next(_environment_ids))) as environment:
        yield environment


@pytest.fixture
def host_temp_directory():
    """A new directory in the host's temp directory."""
    with tempfile.TemporaryDirectory(
        prefix="stockade-test-", dir=None if os.name == "nt" else "/tmp"
    ) as name:
        yield Path(name).resolve()

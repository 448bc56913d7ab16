"""Tests under load, resource limits and failures. STOCKADE_STRESS=full runs each test at its full size."""

import os

import pytest


@pytest.fixture
def select_size():
    """A function that returns `quick_size`, or `full_size` if STOCKADE_STRESS is "full"."""
    is_full_run = os.environ.get("STOCKADE_STRESS") == "full"
    return lambda quick_size, full_size: full_size if is_full_run else quick_size


@pytest.fixture
def workspace(tmp_path):
    (tmp_path / "work").mkdir()
    return tmp_path / "work"


@pytest.fixture(autouse=True)
def private_storage_root(tmp_path, monkeypatch):
    """The directory that holds the private storage of the test's sandboxes."""
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    return tmp_path / "state/stockade/scratch-1"

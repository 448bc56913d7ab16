"""The self-test of `max_processes`."""

import pytest
from support.marks import require_platform

require_platform("win32")

from stockade.backends.windows.runner_client import self_test


@pytest.mark.parametrize(("error_codes", "expected"), [([0, 1816], True), ([0, 0], False), ([5, 5], False)])
def test_limit_is_shared_only_if_first_process_starts_and_second_fails(monkeypatch, error_codes, expected):
    monkeypatch.setattr(self_test, "_start_in_new_jobs", lambda *_, **__: error_codes)
    assert self_test._is_process_limit_shared(None, None) == expected

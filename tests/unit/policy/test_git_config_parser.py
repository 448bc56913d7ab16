"""The git config parser on arbitrary input. tests/integration/policy compares its results with git's."""

from hypothesis import given, settings
from hypothesis import strategies as st

from stockade.policy.git.config_parser import parse_git_config


@settings(derandomize=True, max_examples=200, database=None)
@given(st.text('[]"\\=#; \nak'))
def test_parse_never_raises(text):
    assert all(len(setting) == 3 for setting in parse_git_config(text))

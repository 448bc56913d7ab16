"""The git config parser, with `git config --list` as the oracle."""

import subprocess

from hypothesis import assume, given, settings
from hypothesis import strategies as st

from stockade.policy.git.config_parser import parse_git_config

VALUE_FRAGMENTS = st.sampled_from(
    ["a", "/é", " ", '"b #;c "', '\\"', "\\\\", "\\t", "\\\n", "=", "[", " # x", ' ; "']
)
CONFIG_LINES = st.one_of(
    st.sampled_from(["[core]", "[Core]", '[includeIf "a]\\"b"]', "[a.b] # [c]", "# k = v", "", "[x] k = 1"]),
    st.builds(
        "{} ={}".format,
        st.sampled_from(["path", "\thooksPath"]),
        st.lists(VALUE_FRAGMENTS, max_size=5).map("".join),
    ),
)


@settings(derandomize=True, max_examples=150, deadline=None, database=None)
@given(st.lists(CONFIG_LINES, max_size=6), st.sampled_from(["\n", "\r\n"]))
def test_parse_of_valid_config_matches_git(lines, newline):
    text = newline.join(["[first]", *lines, ""])
    result = subprocess.run(
        ["git", "config", "-z", "-f", "-", "-l"], input=text.encode(), capture_output=True
    )
    assume(result.returncode == 0)
    git_settings = [entry.split("\n", 1) for entry in result.stdout.decode().split("\0")[:-1]]
    expected_settings = [(name.split(".")[0], name.split(".")[-1], value) for name, value in git_settings]
    assert list(parse_git_config(text)) == expected_settings

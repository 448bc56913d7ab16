"""Rule matching, serialization and rename protection in `PathRules`."""

from pathlib import PurePosixPath

from hypothesis import given, settings
from hypothesis import strategies as st

from stockade import Policy
from stockade.policy.base.host_info import HostInfo
from stockade.policy.rules import DEFAULT_RULE, HIDDEN, PRIVATE, READ, WRITE, PathRules, Rule

ACCESS_STRICTEST_FIRST = [HIDDEN, READ, PRIVATE, WRITE]
PATHS = st.lists(st.sampled_from(["a", "ab", "a b", "A", "é", ".git"]), min_size=1, max_size=4).map(
    lambda components: "/" + "/".join(components)
)
RULE_LISTS = st.lists(
    st.builds(
        Rule, PATHS, st.sampled_from(ACCESS_STRICTEST_FIRST), st.just("test"), st.just(""), st.booleans()
    ),
    max_size=8,
)
deterministic_settings = settings(derandomize=True, max_examples=150, deadline=None, database=None)


def build_path_rules(rule_list, system="linux"):
    return PathRules(Policy("/w"), HostInfo(system, ("/home/u",), {}, ()), rule_list)


@deterministic_settings
@given(RULE_LISTS, PATHS)
def test_match_prefers_deepest_then_explicit_then_strictest_rule(rule_list, path):
    expected_rule = min(
        (rule for rule in rule_list if PurePosixPath(path).is_relative_to(rule.path)),
        key=lambda rule: (-len(rule.path), not rule.by_user, ACCESS_STRICTEST_FIRST.index(rule.access)),
        default=DEFAULT_RULE,
    )
    assert build_path_rules(rule_list).match_rule(path) == expected_rule
    assert build_path_rules(reversed(rule_list)).match_rule(path) == expected_rule


@deterministic_settings
@given(RULE_LISTS, PATHS)
def test_serialization_round_trip_preserves_matches(rule_list, path):
    rules = build_path_rules(rule_list)
    assert PathRules.deserialize(rules.serialize()).match_rule(path) == rules.match_rule(path)


@deterministic_settings
@given(RULE_LISTS)
def test_writable_ancestors_of_restricted_path_are_rename_protected(rule_list):
    rules = build_path_rules(rule_list)
    immovable_paths = {*rules.get_rename_protected_paths(), *(rule.path for rule in rules.sorted_rules)}
    for rule in rules.sorted_rules:
        for ancestor in map(str, PurePosixPath(rule.path).parents):
            assert (
                rule.is_writable or not rules.match_rule(ancestor).is_writable or ancestor in immovable_paths
            )


def test_match_ignores_case_and_unicode_form_only_on_insensitive_platforms():
    rule_list = [Rule("/w", WRITE, "workspace", ""), Rule("/w/caf\u00e9/.git", READ, "protected", "")]
    assert build_path_rules(rule_list).match_rule("/w/caf\u00e9/.GIT/config").is_writable
    assert not build_path_rules(rule_list, "darwin").match_rule("/W/cafe\u0301/.GIT/config").is_writable
    windows_rules = build_path_rules(
        [Rule("C:\\w", WRITE, "workspace", ""), Rule("C:\\w\\.git", READ, "protected", "")], "win32"
    )
    assert windows_rules.match_rule("c:\\W\\src").is_writable
    assert not windows_rules.match_rule("c:\\W\\.GiT\\config").is_writable

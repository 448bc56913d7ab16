"""Property tests of the Codex translation, which are too slow for tests/unit."""

import os

from hypothesis import given, settings
from hypothesis import strategies as st
from support.marks import requires_posix

from stockade import Policy, PolicyError
from stockade.policy.base.network_rules import parse_host_rules
from stockade.policy.config.codex.translator import translate_config

pytestmark = requires_posix


def translate_settings(codex_settings):
    return Policy(**translate_config(codex_settings, os.getcwd()))


HOST_NAMES = ["a.test", "x.a.test", "y.x.a.test", "xa.test", "b.test"]
DOMAIN_PATTERNS = st.sampled_from(
    ["*", *(prefix + name for prefix in ("", "*.", "**.") for name in HOST_NAMES)]
)


def matches_codex_pattern(pattern, host):
    domain = pattern.lstrip("*.")
    is_subdomain_match = pattern.startswith("*") and host.endswith("." + domain)
    return pattern == "*" or is_subdomain_match or (host == domain and not pattern.startswith("*."))


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.dictionaries(DOMAIN_PATTERNS, st.sampled_from(["allow", "deny"]), min_size=1, max_size=4))
def test_host_is_reachable_only_if_allowed_and_not_denied(domains):
    features = {"network_proxy": {"enabled": True, "domains": domains, "allow_local_binding": True}}
    try:
        policy = translate_settings(
            {"sandbox_workspace_write": {"network_access": True}, "features": features}
        )
    except PolicyError:
        assert "deny" in domains.values()
        return
    host_rules = parse_host_rules(policy.allow_hosts)
    for host in HOST_NAMES:
        is_reachable = policy.network or any(rule.matches(host, 443) for rule in host_rules)
        actions = {domains[pattern] for pattern in domains if matches_codex_pattern(pattern, host)}
        assert is_reachable == (actions == {"allow"})


CONFIG_STRINGS = st.sampled_from(
    """
    p extends filesystem network enabled domains unix_sockets workspace_roots :root :workspace
    :workspace_roots read deny allow set exclude filters inherit writable_roots network_proxy ~ /\0 .
    """.split()  # noqa: SIM905
)
CONFIG_VALUES = st.recursive(
    CONFIG_STRINGS | st.booleans() | st.just(1),
    lambda children: st.lists(children, max_size=2) | st.dictionaries(CONFIG_STRINGS, children),
)
TOP_LEVEL_KEYS = st.sampled_from(
    ["sandbox_workspace_write", "shell_environment_policy", "features", "profile"]
)


@settings(derandomize=True, max_examples=150, deadline=None)
@given(
    st.dictionaries(TOP_LEVEL_KEYS, CONFIG_VALUES, max_size=1),
    st.dictionaries(CONFIG_STRINGS, CONFIG_VALUES, max_size=2),
)
def test_arbitrary_settings_return_absolute_paths_or_raise_policy_error(extra_settings, filesystem_table):
    profile = {"extends": ":workspace", "filesystem": filesystem_table}
    try:
        policy = translate_settings(
            {"default_permissions": "p", "permissions": {"p": profile}, **extra_settings}
        )
    except PolicyError:
        return
    assert all(map(os.path.isabs, policy.hidden + policy.writable_roots))

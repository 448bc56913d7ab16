"""The translation of Codex's config.toml into a policy."""

import re

import pytest
from support.marks import requires_posix
from support.probes import write_file

from stockade import Policy, PolicyError

pytestmark = requires_posix
PROFILE_TOML = 'default_permissions = "p"\n[permissions.p]\nextends = ":workspace"\n'
FILESYSTEM_TOML = PROFILE_TOML + "[permissions.p.filesystem]\n"
NETWORK_TOML = PROFILE_TOML + "[permissions.p.network]\nenabled = true\n"
PROXY_TOML = "[features]\nnetwork_proxy = true"
ENVIRONMENT_TOML = "[shell_environment_policy]\n"


def load_config(environment, text, relative_path=".codex/config.toml"):
    return Policy.load(write_file(environment.home / relative_path, text), workspace=environment.workspace)


def get_non_default_fields(policy):
    default_fields = Policy(policy.workspace, config_file=policy.config_file).as_dict()
    return {name: value for name, value in policy.as_dict().items() if value != default_fields[name]}


@pytest.mark.parametrize(
    ("text", "expected_fields"),
    [
        ('model = "gpt-5"', {}),
        (
            'sandbox_mode = "read-only"\n[sandbox_workspace_write]\nnetwork_access = true',
            {"mode": "read-only"},
        ),
        ("[sandbox_workspace_write]\nnetwork_access = true", {"network": True}),
        ('default_permissions = ":workspace"', {}),
        ('default_permissions = ":read-only"', {"mode": "read-only"}),
        ('sandbox_mode = "read-only"\n' + NETWORK_TOML, {"network": True}),
        ('sandbox_mode = "workspace-write"\ndefault_permissions = ":read-only"', {"mode": "read-only"}),
        ('sandbox_mode = "workspace-write"\n' + FILESYSTEM_TOML + '"/data" = "deny"', {"hidden": ("/data",)}),
        ('sandbox_mode = "read-only"\npermissions.unused.extends = ":workspace"', {"mode": "read-only"}),
        ('profile = "a"\nprofiles.a.sandbox_mode = "read-only"\n' + NETWORK_TOML, {"mode": "read-only"}),
        (NETWORK_TOML + 'domains = { "a.test:443" = "allow", "a.test" = "deny" }', {}),
        (NETWORK_TOML + 'domains = { "a.test" = "allow", "a.test:443" = "deny" }', {}),
        (
            NETWORK_TOML + 'allow_local_binding = true\ndomains."*" = "allow"\n' + PROXY_TOML,
            {"network": True},
        ),
        (
            'profile = "a"\nsandbox_mode = "danger-full-access"\nprofiles.a.sandbox_mode = "read-only"',
            {"mode": "read-only"},
        ),
        ('profiles.unused.sandbox_mode = "danger-full-access"', {}),
        (FILESYSTEM_TOML + '":workspace_roots" = { "." = "read" }', {"mode": "read-only"}),
        (FILESYSTEM_TOML + '":minimal" = "read"\n":tmpdir" = "write"\nglob_scan_max_depth = 3', {}),
        (FILESYSTEM_TOML + '":slash_tmp" = "none"', {"hidden": ("/tmp",)}),
        (NETWORK_TOML, {"network": True}),
        (NETWORK_TOML + 'domains = { "a.test" = "deny" }', {}),
        (NETWORK_TOML + PROXY_TOML, {}),
        (PROFILE_TOML + 'network.domains = { "a.test" = "allow" }', {}),
        (NETWORK_TOML + 'domains = { "*" = "allow" }', {"network": True}),
        (NETWORK_TOML + 'domains = { "**.A.test" = "allow" }', {"allow_hosts": ("a.test", "*.a.test")}),
        (NETWORK_TOML + 'domains = { "a.test" = "allow", "b.test" = "deny" }', {"allow_hosts": ("a.test",)}),
        (NETWORK_TOML + 'domains = { "x.a.test" = "allow", "*.a.test" = "deny" }', {}),
        (
            NETWORK_TOML + 'allow_local_binding = true\ndomains = { "a.test" = "allow" }',
            {"allow_hosts": ("a.test", "localhost")},
        ),
        (
            "sandbox_workspace_write.network_access = true\n"
            'features.network_proxy = { enabled = true, domains = { "a.test" = "allow" } }',
            {"allow_hosts": ("a.test",)},
        ),
        (ENVIRONMENT_TOML + 'inherit = "none"\nset = { A = "1" }', {"env_only": (), "env": {"A": "1"}}),
        (
            ENVIRONMENT_TOML + 'inherit = "core"\ninclude_only = ["path", "A*"]\nset = { AB = "1", C = "2" }',
            {"env_only": ("PATH",), "env": {"AB": "1"}},
        ),
        (
            ENVIRONMENT_TOML + 'filters = { "A*" = "include", "A[B]" = "exclude" }',
            {"env_only": ("A*",), "env_exclude": ("A[[]B]",)},
        ),
        (
            ENVIRONMENT_TOML + "ignore_default_excludes = false",
            {"env_exclude": ("*KEY*", "*SECRET*", "*TOKEN*")},
        ),
    ],
)
def test_supported_setting_sets_expected_fields(environment, text, expected_fields):
    assert get_non_default_fields(load_config(environment, text)) == expected_fields


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ('sandbox_mode = "danger-full-access"', 'sandbox_mode = "danger-full-access" cannot be honoured'),
        ('default_permissions = ":danger-full-access"', "default_permissions = "),
        ('sandbox_mode = "readonly"', "did you mean 'read-only'"),
        ('sandbox-mode = "read-only"', "did you mean 'sandbox_mode'"),
        ('sandbox_permissions = ["disk-full-read-access"]', "sandbox_permissions"),
        ('model = "gpt-5"\nhidden = [".env"]', "hidden cannot be honoured"),
        ("sandbox_workspace_write.network = true", "'sandbox_workspace_write.network'"),
        ('sandbox_workspace_write.network_access = "no"', "network_access must be true or false"),
        ('sandbox_workspace_write.writable_roots = ["cache"]', "writable_roots cannot be honoured"),
        ('profile = "missing"', "[profiles.missing]"),
        ('[permissions.p]\nextends = ":workspace"', "default_permissions"),
        ('default_permissions = "p"\npermissions.p.extends = "p"', "cycle"),
        ('default_permissions = "workspace"', "did you mean ':workspace'"),
        (
            'default_permissions = "p"\npermissions.p.filesystem.":minimal" = "read"',
            "permissions.p.filesystem",
        ),
        (FILESYSTEM_TOML + '":root" = "write"', '":root" = "read"'),
        (FILESYSTEM_TOML + '":root" = "deny"', '":root" = "read"'),
        (FILESYSTEM_TOML + '":new" = "deny"', 'permissions.p.filesystem.":new"'),
        (FILESYSTEM_TOML + '"~/*.log" = "write"', '"~/*.log"'),
        (FILESYSTEM_TOML + '"~/*.{pem,key}" = "deny"', "{pem,key}"),
        (FILESYSTEM_TOML + '":workspace_roots"."../x" = "write"', '"../x"'),
        (NETWORK_TOML + 'mode = "limited"', "permissions.p.network.mode"),
        (NETWORK_TOML + "mitm.version = 2", "permissions.p.network.mitm"),
        (NETWORK_TOML + "dangerously_allow_all_unix_sockets = true", "dangerously_allow_all_unix_sockets"),
        (NETWORK_TOML + "allow_upstream_proxy = false", "allow_upstream_proxy"),
        (NETWORK_TOML + 'domains = { "*.a.test" = "allow", "ads.a.test" = "deny" }', 'domains."ads.a.test"'),
        (NETWORK_TOML + 'domains = { "*" = "allow", "a.test" = "deny" }', 'domains."a.test"'),
        (NETWORK_TOML + 'domains = { "a*.test" = "allow" }', 'domains."a*.test"'),
        (NETWORK_TOML + 'domains."*" = "allow"\n' + PROXY_TOML, 'domains."*"'),
        (NETWORK_TOML + 'domains = { "*.a.test:443" = "allow", "x.a.test" = "deny" }', 'domains."x.a.test"'),
        (NETWORK_TOML + 'domains."@github" = "allow"', "not a domain"),
        (FILESYSTEM_TOML + '"/a\\u0000" = "read"', "NUL"),
        ('sandbox_workspace_write.writable_roots = ["~a\\u0000"]', "NUL"),
        (ENVIRONMENT_TOML + "experimental_use_profile = true", "experimental_use_profile"),
        (ENVIRONMENT_TOML + "exclude = []\nfilters = {}", "filters"),
    ],
)
def test_unsupported_setting_error_names_file_and_key(environment, text, expected_message):
    with pytest.raises(PolicyError, match=rf"config\.toml: .*{re.escape(expected_message)}"):
        load_config(environment, text)


@pytest.mark.parametrize(
    "text", ['model = "read-only"', 'hiden = [".env"]', 'git = "commit"\nsandbox_mode = "read-only"']
)
def test_stockade_config_with_typo_is_not_detected_as_codex_config(environment, text):
    with pytest.raises(PolicyError, match="unknown key"):
        load_config(environment, text, "stockade.toml")


def test_workspace_denied_through_symlink_is_rejected(environment):
    (symlink := environment.outside / "link").symlink_to(environment.root)
    with pytest.raises(PolicyError, match="which contains the workspace"):
        load_config(
            environment, FILESYSTEM_TOML.replace(":workspace", ":read-only") + f'"{symlink}" = "deny"'
        )


def test_codex_config_with_other_file_name_is_detected(environment):
    policy = load_config(environment, 'model = "gpt-5"\nsandbox_mode = "read-only"', "copy.toml")
    assert policy.mode == "read-only"

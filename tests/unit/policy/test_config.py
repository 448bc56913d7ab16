"""The validation of `Policy` fields, and the config files of the user and of the workspace."""

import pytest

from stockade import Policy, PolicyError
from stockade.policy.base.host_info import HostInfo
from stockade.policy.base.validators import FIELD_VALIDATORS
from stockade.policy.config.loader import load_workspace_config
from stockade.policy.resolver import resolve_policy

CONFIG_TOML = """\
mode = "read-only"
hidden = ["données"]
max_memory = "1.5G"
[env]
A = "1"
GH_TOKEN = true
"""


@pytest.fixture(autouse=True)
def isolated_directories(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    (tmp_path / "state/stockade").mkdir(parents=True)


def write_config(directory, content):
    directory.mkdir(parents=True, exist_ok=True)
    (directory / "config.toml").write_bytes(content if isinstance(content, bytes) else content.encode())
    return directory / "config.toml"


@pytest.mark.parametrize(
    "text", [CONFIG_TOML, "\ufeff" + CONFIG_TOML.replace("\n", "\r\n")], ids=["LF", "BOM and CRLF"]
)
def test_user_config_is_loaded_by_default(tmp_path, text):
    write_config(tmp_path / "config/stockade", text)
    for _ in ("parsed", "cached"):
        policy = Policy.load()
        assert (policy.mode, policy.hidden, policy.max_memory) == ("read-only", ("données",), 3 << 29)
        assert policy.env == {"A": "1", "GH_TOKEN": None}


def test_config_cache_ignores_corrupt_and_outdated_entries(tmp_path):
    config_path = write_config(tmp_path, "network = true")
    assert Policy.load(config_path).network
    (entry_path,) = (tmp_path / "state/stockade").glob("*/*")
    entry = entry_path.read_bytes()
    for corrupt_entry in (b"", bytes(100), entry[:-1], entry.replace(b"T", b"F")):
        entry_path.write_bytes(corrupt_entry)
        assert Policy.load(config_path).network
    assert not Policy.load(write_config(tmp_path, "network = false")).network


@pytest.mark.parametrize(
    ("content", "expected_fragments"),
    [
        ("writeable_roots = []", ["'writeable_roots'", "'writable_roots'"]),
        ('mode = "readonly"', ["mode", "'read-only'"]),
        ('hidden = ".env"', ["hidden must be a list"]),
        ('network = "false"', ["true or false"]),
        ('workspace = "/"', ["unknown key"]),
        ('waive = ["netwrok"]', ["'network'"]),
        ("publish = [70000]", ["65535"]),
        ("[env]\nA = 1", ["env.A"]),
        ("max_memory = 512", ["at least 16M"]),
        ("mode = ", ["not valid TOML"]),
        ("a = " + "[" * 5000, ["not valid TOML"]),
        ("mode" + ".a" * 5000 + " = 1", ["nested too deeply"]),
        ("mode = {b = 1, " + '"a" . ' * 5000 + "a = 1}", ["nested too deeply"]),
        ("mode = " + ("{" + "a." * 20 + "a = ") * 100 + "1" + "}" * 100, []),
        ("network = true".encode("utf-16"), ["UTF-8"]),
        ("#" * (2 << 20), ["1 MiB"]),
    ],
    ids=range(16),
)
def test_invalid_config_error_names_file_and_cause(tmp_path, content, expected_fragments):
    config_path = write_config(tmp_path, content)
    with pytest.raises(PolicyError) as error:
        Policy.load(config_path)
    assert all(fragment in str(error.value) for fragment in [str(config_path), *expected_fragments])


def test_workspace_config_narrows_policy(tmp_path):
    write_config(
        tmp_path / "w/.stockade", 'mode = "read-only"\nnetwork = false\nhidden = ["b"]\nmax_processes = 99'
    )
    policy = resolve_policy(Policy(tmp_path / "w", network=True, hidden=["a"], max_processes=9)).policy
    assert (policy.mode, policy.network) == ("read-only", False)
    assert (policy.hidden, policy.max_processes) == (("a", "b"), 9)


@pytest.mark.parametrize(
    "line",
    [
        'mode = "workspace-write"',
        "network = true",
        'git = "commit"',
        'writable_roots = ["/etc"]',
        'unhidden = ["~/.ssh"]',
        'allow_hosts = ["example.com"]',
        'allow_sockets = ["/run/docker.sock"]',
        'allow_devices = ["/dev/kvm"]',
        "publish = [3000]",
        'waive = ["writes"]',
        "env.GH_TOKEN = true",
        'env_only = ["PATH", "HOME"]',
    ],
)
def test_workspace_config_with_wider_grant_is_rejected(tmp_path, line):
    write_config(tmp_path / "w/.stockade", line)
    with pytest.raises(PolicyError, match=r"\.stockade.config\.toml: .*may only narrow"):
        resolve_policy(Policy(tmp_path / "w", mode="read-only", env_only=["PATH"]))


@pytest.mark.parametrize(
    ("line", "expected_message"),
    [
        ('workspace = "/"', "unknown key"),
        ('config_file = "other.toml"', "unknown key"),
        ('sandbox_mode = "workspace-write"', "unknown key"),
        ('hidden = ".env"', "hidden must be a list"),
        ("max_processes = 0", "max_processes requires"),
    ],
)
def test_invalid_workspace_config_error_names_file_and_cause(tmp_path, line, expected_message):
    write_config(tmp_path / "w/.stockade", line)
    with pytest.raises(PolicyError, match=rf"\.stockade.config\.toml: {expected_message}"):
        resolve_policy(Policy(tmp_path / "w"))


def test_workspace_config_cannot_remove_variable_set_by_user(tmp_path):
    write_config(tmp_path / "w/.stockade", "[env]")
    policy = Policy(tmp_path / "w", env={"DATABASE": "for-tests", "GH_TOKEN": None})
    assert resolve_policy(policy).policy.env == {"DATABASE": "for-tests"}


@pytest.mark.parametrize("path", ["//example.invalid/share/*", "\\\\?\\UNC\\example.invalid\\share"])
def test_workspace_config_with_network_share_is_rejected_on_windows(tmp_path, path):
    config_path = write_config(tmp_path, f"hidden = ['{path}']")
    with pytest.raises(PolicyError, match="network share"):
        load_workspace_config(
            str(config_path), Policy(tmp_path).as_dict(), HostInfo.detect().replace(system="win32")
        )


def test_policy_extend_appends_and_leaves_original_frozen():
    policy = Policy("/w", hidden=["a"], env={"A": "1"})
    extended_policy = policy.extend(hidden=["b"], env={"B": None}, network=True)
    assert extended_policy.hidden == ("a", "b")
    assert (extended_policy.env, extended_policy.network) == ({"A": "1", "B": None}, True)
    assert policy == Policy("/w", hidden=("a",), env={"A": "1"})
    with pytest.raises(AttributeError):
        policy.network = True


def test_each_policy_field_has_validator():
    assert list(FIELD_VALIDATORS) == list(Policy().as_dict())

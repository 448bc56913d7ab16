"""The environment variables that direct a command to the proxy."""

import pytest

from stockade.policy.base.host_info import HostInfo
from stockade.policy.model import Policy
from stockade.policy.rules import PathRules
from stockade.proxy.common.environment import build_proxy_environment


def build_environment(env, system, *allow_hosts):
    rules = PathRules(Policy(allow_hosts=allow_hosts), HostInfo.detect().replace(system=system), ())
    return build_proxy_environment(env, "URL", rules)


def test_user_proxy_variables_are_replaced():
    user_env = dict.fromkeys(("Https_Proxy", "PIP_PROXY", "ftp_proxy", "no_proxy"), "corp") | {"KEPT": "1"}
    env = build_environment(user_env, "linux")
    assert not any("corp" in value for value in env.values())
    assert (env["KEPT"], env["https_proxy"], env["HTTPS_PROXY"]) == ("1", "URL", "URL")
    assert all(name.isupper() for name in build_environment(user_env, "win32"))


def test_single_loopback_port_on_windows_goes_through_proxy():
    assert "NO_PROXY" not in build_environment({}, "win32", "localhost:80")
    assert "localhost" in build_environment({}, "win32", "localhost")["NO_PROXY"]


@pytest.mark.parametrize(
    ("node_version", "expected_preload_count"), [((16, 9), 0), ((22, 20), 1), ((22, 21), 0), ((24, 0), 0)]
)
def test_node_preload_is_added_only_if_fetch_ignores_proxy(tmp_path, node_version, expected_preload_count):
    for directory in ("bin", "include/node"):
        (tmp_path / directory).mkdir(parents=True)
    (tmp_path / "bin/node").touch(0o755)
    header = "#define NODE_MAJOR_VERSION {}\n#define NODE_MINOR_VERSION {}\n".format(*node_version)
    (tmp_path / "include/node/node_version.h").write_text(header)
    env = build_environment({"PATH": str(tmp_path / "bin"), "NODE_OPTIONS": "--user-option"}, "linux")
    assert env["NODE_OPTIONS"].startswith("--user-option")
    assert env["NODE_OPTIONS"].count("--require") == expected_preload_count

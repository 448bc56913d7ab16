"""Builds, in the client process, the environment variables that direct a command to the proxy."""

from __future__ import annotations

import os

from stockade.policy.base.network_rules import allows_all_loopback_ports, get_loopback_ports
from stockade.policy.base.paths import read_small_file

TYPE_CHECKING = False
if TYPE_CHECKING:
    from stockade.policy.rules import PathRules

_USERNAME_PREFIX = "command"
_STANDARD_VARIABLES = ("http_proxy", "https_proxy", "all_proxy")
# These take precedence over the standard variables for one tool or scheme, and would name a proxy that
# the sandbox cannot reach.
_OVERRIDE_VARIABLES = (
    "cargo_http_proxy",
    "ftp_proxy",
    "grpc_proxy",
    "npm_config_https_proxy",
    "npm_config_noproxy",
    "npm_config_proxy",
    "pip_proxy",
    "ws_proxy",
    "wss_proxy",
    "yarn_http_proxy",
    "yarn_https_proxy",
)
_NO_PROXY_HOSTS = "localhost,127.0.0.1,::1,0.0.0.0"  # The command's own servers, and the forwarded ports.
_REMOVED_VARIABLES = frozenset((*_STANDARD_VARIABLES, *_OVERRIDE_VARIABLES, "no_proxy"))
_NODE_PRELOAD_PATH = os.path.join(os.path.dirname(os.path.realpath(__file__)), "node_fetch.cjs")


def build_proxy_url(port: int, token: str, command_id: int | None = None) -> str:
    """Return the proxy's URL. The user name contains `command_id`, which `parse_command_id` extracts."""
    return f"http://{_USERNAME_PREFIX}{command_id or ''}:{token}@127.0.0.1:{port}"


def parse_command_id(username: str) -> int | None:
    digits = username.removeprefix(_USERNAME_PREFIX)
    return int(digits) if digits.isdecimal() else None


def build_proxy_environment(env: dict[str, str], proxy_url: str, rules: PathRules) -> dict[str, str]:
    """Return a copy of `env` in which variables that name `proxy_url` replace the user's proxy variables."""
    allow_hosts, is_windows = rules.policy.allow_hosts, rules.host.system == "win32"
    env = {name: value for name, value in env.items() if name.lower() not in _REMOVED_VARIABLES}
    standard_variables = dict.fromkeys(_STANDARD_VARIABLES, proxy_url)
    # On Windows, allowing a single loopback port requires administrator rights, so requests to such a port
    # go through the proxy.
    if not is_windows or allows_all_loopback_ports(allow_hosts) or not get_loopback_ports(allow_hosts):
        standard_variables["no_proxy"] = _NO_PROXY_HOSTS
    if not is_windows:  # Variable names are case-insensitive on Windows, and each may appear only once.
        env |= standard_variables
    env |= {name.upper(): value for name, value in standard_variables.items()}
    env["YARN_HTTPS_PROXY"] = proxy_url  # Yarn 2 and later read no standard variable.
    env["NODE_USE_ENV_PROXY"] = "1"
    env["GIT_HTTP_PROXY_AUTHMETHOD"] = "basic"  # Otherwise git first sends a request without credentials.
    if _is_node_preload_required(env.get("PATH", "")) and rules.match_rule(_NODE_PRELOAD_PATH).is_readable:
        escaped_path = _NODE_PRELOAD_PATH.replace("\\", "\\\\").replace('"', '\\"')
        env["NODE_OPTIONS"] = f'{env.get("NODE_OPTIONS", "")} --require "{escaped_path}"'.lstrip()
    return env


def _is_node_preload_required(search_path: str) -> bool:
    """Return whether the first `node` in `search_path` has a `fetch` that ignores proxy variables.

    The version comes from node_version.h, because the program must not run outside the sandbox.
    """
    for directory in filter(os.path.isabs, search_path.split(os.pathsep)):
        if os.access(node_path := os.path.join(directory, "node"), os.X_OK):
            prefix = os.path.dirname(os.path.dirname(os.path.realpath(node_path)))
            try:
                tokens = read_small_file(os.path.join(prefix, "include", "node", "node_version.h")).split()
                major = int(tokens[tokens.index(b"NODE_MAJOR_VERSION") + 1])
                minor = int(tokens[tokens.index(b"NODE_MINOR_VERSION") + 1])
            except (OSError, ValueError, IndexError):
                return False
            # Node 18 added `fetch`. Node 24 and 22.21 added NODE_USE_ENV_PROXY.
            return (18, 0) <= (major, minor) < (22, 21) or major == 23
    return False

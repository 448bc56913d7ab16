"""The translation of a Codex profile's `network` table, which `features.network_proxy` overrides."""

from __future__ import annotations

from typing import Any

from stockade.common.errors import PolicyError
from stockade.policy.base.network_rules import LOCALHOST, is_loopback, normalize_host_rule, parse_host_rules
from stockade.policy.config.codex.filesystem import filter_existing_paths, require_absolute_path
from stockade.policy.config.codex.table import ConfigTable

# The last five keys configure the listeners of Codex's own proxy, and do not affect which hosts are allowed.
_KNOWN_KEYS = """
    enabled mode domains unix_sockets allow_local_binding allow_upstream_proxy mitm
    dangerously_allow_all_unix_sockets
    proxy_url socks_url enable_socks5 enable_socks5_udp dangerously_allow_non_loopback_proxy
"""


def translate_network(network: ConfigTable, features: ConfigTable) -> dict[str, Any]:
    """Return the `allow_sockets` field and either `network` or `allow_hosts`, if `network` is enabled."""
    if not network.require_known_keys(_KNOWN_KEYS.split()).get_bool("enabled"):
        return {}
    if isinstance(features.values.get("network_proxy"), dict):
        proxy = features.get_table("network_proxy").require_known_keys(_KNOWN_KEYS.split())
        _reject_unsupported_keys(proxy)
        is_proxy_enabled = proxy.get_bool("enabled")
    else:
        proxy, is_proxy_enabled = ConfigTable({}), features.get_bool("network_proxy")
    _reject_unsupported_keys(network)
    network = ConfigTable(proxy.merge_over(network).values, network.name or proxy.name)

    sockets = network.get_table("unix_sockets")
    socket_paths = filter_existing_paths(
        require_absolute_path(sockets, path, path)
        for path in sockets
        if sockets.get_choice(path, "allow", "deny", "none") == "allow"
    )
    domains = network.get_table("domains")
    allowed_hosts = _select_allowed_hosts(domains)
    if "*" in allowed_hosts or not (is_proxy_enabled or domains.values):
        if is_proxy_enabled and not network.get_bool("allow_local_binding"):
            domains.reject_key(
                "*",
                "Stockade cannot allow every host without allowing this machine and its private network; "
                "list the hosts to allow, or set allow_local_binding = true",
            )
        return {"network": True, "allow_sockets": socket_paths}
    if network.get_bool("allow_local_binding"):
        allowed_hosts.append(LOCALHOST)
    return {"allow_hosts": allowed_hosts, "allow_sockets": socket_paths}


def _reject_unsupported_keys(network: ConfigTable) -> None:
    if network.get_choice("mode", "full", "limited") == "limited":
        network.reject_key(
            "mode", 'Stockade does not decrypt TLS, so it cannot limit HTTP methods; use "full"'
        )
    if network.get_table("mitm").values:
        network.reject_key("mitm", "Stockade does not decrypt TLS; remove the table")
    if network.get_bool("dangerously_allow_all_unix_sockets"):
        network.reject_key("dangerously_allow_all_unix_sockets", "list each socket in `unix_sockets`")
    if not network.get_bool("allow_upstream_proxy", True):
        network.reject_key(
            "allow_upstream_proxy", "Stockade uses the host's proxy; unset HTTPS_PROXY instead"
        )


def _select_allowed_hosts(domains: ConfigTable) -> list[str]:
    """Return the `allow_hosts` entries that `domains` allows and does not deny. "*" means every host."""
    actions = {pattern: domains.get_choice(pattern, "allow", "deny") for pattern in domains}
    allowed_hosts = [
        host
        for pattern in domains
        if actions[pattern] == "allow"
        for host in _expand_pattern(domains, pattern)
    ]
    for pattern in (pattern for pattern in domains if actions[pattern] == "deny"):
        for denied_host in _expand_pattern(domains, pattern):
            allowed_hosts = [host for host in allowed_hosts if not _covers_entry(denied_host, host)]
            if any(_covers_entry(host, denied_host) for host in allowed_hosts):
                domains.reject_key(
                    pattern, "Stockade has no exceptions to a wildcard; list the hosts to allow"
                )
    return allowed_hosts


def _expand_pattern(domains: ConfigTable, pattern: str) -> list[str]:
    """Return the `allow_hosts` entries that are equivalent to `pattern`, which is a key of `domains`."""
    if pattern == "*":
        return [pattern]
    if pattern.lstrip("*.").startswith("@"):
        domains.reject_key(pattern, "the key is not a domain; pass Stockade's presets with --allow-host")
    # The prefix `**.` matches the domain itself as well as its subdomains.
    entries = [pattern[3:], pattern[1:]] if pattern.startswith("**.") else [pattern]
    try:
        return [normalize_host_rule(entry) for entry in entries]
    except PolicyError as error:
        domains.reject_key(pattern, str(error))


def _covers_entry(outer_entry: str, inner_entry: str) -> bool:
    """Return whether `outer_entry` matches every host that `inner_entry` matches.

    Codex ignores the port of a pattern, so a host that is denied on one port is denied on every port.
    """
    outer_host, inner_host = (
        entry if entry == "*" else parse_host_rules([entry])[0].host for entry in (outer_entry, inner_entry)
    )
    if outer_host == inner_host or (outer_host == LOCALHOST and is_loopback(inner_host)):
        return True
    return outer_host.startswith("*") and inner_host.endswith(outer_host[1:])

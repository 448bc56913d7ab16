"""Confirms, in the client, that the policy denied a connection or a listener. No check opens a connection."""

from __future__ import annotations

import os

from stockade.denials.address_scope import SCOPE_WARNINGS, AddressScope, create_host_grant
from stockade.denials.file_checks import ConfirmedDenial
from stockade.denials.model import Grant
from stockade.policy.base.network_rules import (
    LOCALHOST,
    UNSPECIFIED_ADDRESSES,
    allows_all_loopback_ports,
    get_loopback_ports,
    is_loopback,
    join_authority,
    normalize_host,
    parse_host_rules,
    split_authority,
)
from stockade.policy.rules import PathRules

_DNS_PORT = 53
_TCP_LISTEN_STATE = "0A"  # As /proc/net/tcp prints it.
_TRUST_GAP_NAME = "network.trust"
_MACOS_SOCKET_REASON = "Unix sockets are blocked except under $TMPDIR, so create a command's sockets there"


def confirm_socket_connect(
    rules: PathRules, path: str, *, is_permission_error: bool
) -> ConfirmedDenial | None:
    """Confirm a failed connection to `path`, which must be a Unix socket.

    Unless `is_permission_error` is true, a stale socket causes the same error, so the socket must be bound.
    """
    if path in rules.scan_results.sockets or not os.access(path, os.W_OK):
        return None
    if not is_permission_error and not any(
        _can_be_same_socket(row[7], path) for row in _read_socket_table("unix", 7) if len(row) > 7
    ):
        return None
    reason = _MACOS_SOCKET_REASON if rules.host.system == "darwin" else "the socket belongs to the host"
    return "connect", path, reason, Grant("allow_sockets", path, SCOPE_WARNINGS[AddressScope.LOOPBACK])


def confirm_socket_bind(rules: PathRules, path: str) -> ConfirmedDenial | None:
    """Confirm a failure to listen on the Unix socket `path`, which only macOS restricts."""
    return ("listen", path, _MACOS_SOCKET_REASON, None) if rules.host.system == "darwin" else None


def confirm_tcp_listen(rules: PathRules, target: str) -> ConfirmedDenial | None:
    """Confirm a failure to listen on `target`, which is [HOST]:PORT. Only macOS restricts listeners."""
    policy = rules.policy
    if rules.host.system != "darwin" or policy.network or allows_all_loopback_ports(policy.allow_hosts):
        return None
    host, _, port = target.rpartition(":")
    host = normalize_host(host) if host else LOCALHOST
    if not (is_loopback(host) or host in UNSPECIFIED_ADDRESSES) or int(port) in policy.publish:
        return None
    grant = Grant("allow_hosts", LOCALHOST, "the grant exposes every service on this machine's loopback")
    return "listen", f"{LOCALHOST}:{port}", "commands share this machine's loopback, which is blocked", grant


def confirm_trust_service(rules: PathRules) -> ConfirmedDenial | None:
    """Confirm that macOS's trust service is blocked. There is no grant: only the user can waive a gap."""
    policy = rules.policy
    if (
        rules.host.system != "darwin"
        or policy.network
        or not policy.allow_hosts
        or _TRUST_GAP_NAME in policy.waive
    ):
        return None
    reason = (
        "the trust service verifies certificates, but also fetches URLs without the proxy; "
        f"--waive {_TRUST_GAP_NAME} allows the service"
    )
    return "connect", "com.apple.trustd.agent", reason, None


def confirm_address_connect(
    rules: PathRules, target: str, *, is_permission_error: bool
) -> ConfirmedDenial | None:
    """Confirm a failed connection to `target`, which is HOST[:PORT].

    Unless `is_permission_error` is true, a port without a listener causes the same error.
    """
    policy = rules.policy
    if policy.network or not target.isascii():
        return None
    host, port = split_authority(target)
    if is_loopback(host):
        if port is None or port in get_loopback_ports(policy.allow_hosts):
            return None
        reason = "the port belongs to a service of this machine"
        if rules.host.system == "linux":
            is_blocked = port in _list_listening_ports()
        else:
            is_blocked = is_permission_error and not allows_all_loopback_ports(policy.allow_hosts)
            reason += " (a command's own servers need --allow-host localhost)"
        if not is_blocked:
            return None
        return "connect", join_authority(LOCALHOST, port), reason, create_host_grant(LOCALHOST, port)
    target = join_authority(host, port)
    if port == _DNS_PORT:
        return "connect", target, "commands cannot resolve names; the proxy does, for --allow-host", None
    if policy.allow_hosts:
        reason = "the program bypassed the proxy, and only --network allows direct connections"
        is_allowed = any(
            rule.matches(host, port or rule.port or 0) for rule in parse_host_rules(policy.allow_hosts)
        )
        return "connect", target, reason if is_allowed else f"the host is not allowed; also, {reason}", None
    reason = "the network is off (a program that ignores proxy variables needs --network)"
    return "connect", target, reason, create_host_grant(host, port)


def _can_be_same_socket(bound_path: str, path: str) -> bool:
    """Return whether the entry `bound_path` of /proc/net/unix can refer to the socket at `path`.

    The kernel lists the path that the server passed to bind(), which may be relative or inside a container.
    """
    if os.path.basename(bound_path) != os.path.basename(path):
        return False
    return not (os.path.isabs(bound_path) and os.path.exists(bound_path)) or os.path.samefile(
        bound_path, path
    )


def _list_listening_ports() -> set[int]:
    rows = (row for table_name in ("tcp", "tcp6") for row in _read_socket_table(table_name, 4))
    return {int(row[1].rpartition(":")[2], 16) for row in rows if row[3] == _TCP_LISTEN_STATE}


def _read_socket_table(table_name: str, max_split_count: int) -> list[list[str]]:
    """Return the rows of /proc/net/`table_name`. Other platforms have no such file, so they get no rows."""
    try:
        with open(f"/proc/net/{table_name}", errors="surrogateescape") as file:
            return [line.rstrip("\n").split(None, max_split_count) for line in file][1:]
    except OSError:
        return []

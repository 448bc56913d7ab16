"""The Windows Filtering Platform (WFP) filters and firewall rules that setup adds for sandbox accounts."""

from __future__ import annotations

import uuid
from collections.abc import Sequence
from ipaddress import IPv4Network, IPv6Network

from stockade.backends.windows.plan.account_kinds import LOOPBACK, OFFLINE, PROXY_PORTS
from stockade.common.record import Record

SUBLAYER_KEY = "6b1f0c52-8d4e-4a37-9c65-53e0a7d2f914"
SUBLAYER_NAME = "Stockade"
NULL_SID = "S-1-0-0"  # Substitutes for a nonexistent account where only filter names and keys are used.

_TCP, _UDP = 6, 17
_ICMP_BY_IP_VERSION = {4: 1, 6: 58}
_LOOPBACK_BY_IP_VERSION: dict[int, IPv4Network | IPv6Network] = {
    4: IPv4Network("127.0.0.0/8"),
    6: IPv6Network("::1"),
}
_NON_LOOPBACK_ADDRESSES = "0.0.0.0-126.255.255.255,128.0.0.0-255.255.255.255,::2-" + ":".join(["ffff"] * 8)
# An AppContainer token passes an access check only if both its user and its package do. Without these SIDs,
# a command could bypass a block filter by creating an AppContainer token, which requires no privilege.
_ALL_PACKAGES_SIDS = ("S-1-15-2-1", "S-1-15-2-2")


class WfpFilter(Record):
    """A filter that matches a packet if all its conditions do. The match with the highest weight decides."""

    purpose: str
    layer: str  # "connect", "accept" or "bind".
    ip_version: int
    is_permit: bool
    user_sddl: str  # Grants CC (FWP_ACTRL_MATCH_FILTER) to the SIDs that the filter matches.
    protocol: int | None = None
    remote_network: IPv4Network | IPv6Network | None = None
    server_ports: range | None = None

    @property
    def name(self) -> str:
        return f"Stockade: {self.purpose} ({self.layer}, IPv{self.ip_version})"

    @property
    def key(self) -> str:
        """The GUID by which uninstall finds the filter, so a released filter's `name` must never change."""
        return str(uuid.uuid5(uuid.UUID(SUBLAYER_KEY), self.name))

    @property
    def weight(self) -> int:
        return 12 if self.is_permit else 8


class FirewallRule(Record):
    """A rule that blocks outbound traffic of every protocol, in every firewall profile."""

    name: str
    user_sddl: str
    remote_addresses: str


def plan_filters(
    offline_sids: Sequence[str] = (NULL_SID,), loopback_sids: Sequence[str] = (NULL_SID,)
) -> list[WfpFilter]:
    """Return the filters for the offline and loopback accounts. The online accounts have no filter."""
    blocked_sddl = _build_match_sddl(*offline_sids, *loopback_sids, *_ALL_PACKAGES_SIDS)
    udp_blocked_sddl = _build_match_sddl(*offline_sids, *_ALL_PACKAGES_SIDS)
    proxy_conditions = _build_match_sddl(*offline_sids), _TCP, IPv4Network("127.0.0.1"), PROXY_PORTS
    # A command may also accept on the proxy ports: Python's asyncio cannot start without a socket pair.
    filters = [
        WfpFilter("permit the proxy", layer, 4, True, *proxy_conditions) for layer in ("connect", "accept")
    ]
    for ip_version, loopback_network in _LOOPBACK_BY_IP_VERSION.items():
        loopback_conditions = _build_match_sddl(*loopback_sids), None, loopback_network
        for layer in ("connect", "accept"):
            filters += [
                WfpFilter("permit loopback", layer, ip_version, True, *loopback_conditions),
                WfpFilter("block the rest", layer, ip_version, False, blocked_sddl),
            ]
        filters += [
            # The kernel sends the packets of `ping`, so ICMP is also blocked when the endpoint is created.
            WfpFilter("block ICMP", "bind", ip_version, False, blocked_sddl, _ICMP_BY_IP_VERSION[ip_version]),
            # The accept layer is documented only for unicast, so a bound socket might receive multicast and
            # broadcast packets from the local network.
            WfpFilter("block UDP", "bind", ip_version, False, udp_blocked_sddl, _UDP),
        ]
    return filters


def plan_firewall_rules(
    offline_sids: Sequence[str] = (NULL_SID,), loopback_sids: Sequence[str] = (NULL_SID,)
) -> list[FirewallRule]:
    """Return rules that duplicate the filters' block, and that the usual firewall tools display."""
    return [
        FirewallRule(f"Stockade: block {account_kind}", _build_match_sddl(*sids), _NON_LOOPBACK_ADDRESSES)
        for account_kind, sids in ((OFFLINE, offline_sids), (LOOPBACK, loopback_sids))
    ]


def _build_match_sddl(*sids: str) -> str:
    return "O:LSD:" + "".join(f"(A;;CC;;;{sid})" for sid in sids)

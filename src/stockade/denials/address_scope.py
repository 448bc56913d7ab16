"""The classification of IP addresses, and the warnings for allowing them. The client and the proxy use it.

The ranges are listed here because `is_private` and `is_global` in `ipaddress` vary between Python versions.
"""

from __future__ import annotations

from enum import Enum
from functools import lru_cache
from ipaddress import IPv4Address, ip_address, ip_network

from stockade.denials.model import Grant
from stockade.policy.base.network_rules import LOCALHOST, UNSPECIFIED_ADDRESSES, is_address, join_authority


class AddressScope(Enum):
    PUBLIC = "a public address"
    PRIVATE = "a private address"
    LOOPBACK = "a loopback address"
    SPECIAL = "a link-local, cloud metadata or reserved address"


SCOPE_WARNINGS = {
    AddressScope.PRIVATE: "the host is on your private network",
    AddressScope.LOOPBACK: "the service runs outside the sandbox",
    AddressScope.SPECIAL: "such an address can serve a cloud machine's credentials",
}
# The first matching range applies. An address that matches no range is SPECIAL.
_SCOPES_BY_RANGES = {
    # Cloud metadata services outside the link-local ranges.
    "100.100.100.200 168.63.129.16 fd00:ec2::/32 fd20:ce::254": AddressScope.SPECIAL,
    "fd00:c1::a9fe:a9fe fd00:a9fe:a9fe::1 fd00:42::42 fd00:100::100:200": AddressScope.SPECIAL,
    "127.0.0.0/8 ::1/128": AddressScope.LOOPBACK,
    "0.0.0.0/8 169.254.0.0/16 192.0.0.0/24 192.88.99.0/24 224.0.0.0/3 2001::/23": AddressScope.SPECIAL,
    "10.0.0.0/8 172.16.0.0/12 192.168.0.0/16 100.64.0.0/10": AddressScope.PRIVATE,
    "fc00::/7 fec0::/10 64:ff9b:1::/48": AddressScope.PRIVATE,
    # Reserved for benchmarks and documentation, and therefore used by VPNs and test networks.
    "198.18.0.0/15 192.0.2.0/24 198.51.100.0/24 203.0.113.0/24 2001:db8::/32 3fff::/20": AddressScope.PRIVATE,
    "0.0.0.0/0 2000::/3": AddressScope.PUBLIC,
}
_SCOPED_NETWORKS = [
    (ip_network(cidr), scope) for ranges, scope in _SCOPES_BY_RANGES.items() for cidr in ranges.split()
]
# The IPv6 networks that embed an IPv4 address (IPv4-mapped, NAT64, 6to4), with the bit count after it.
_IPV4_EMBEDDING_NETWORKS = [
    (ip_network("::ffff:0:0/96"), 0),
    (ip_network("64:ff9b::/96"), 0),
    (ip_network("2002::/16"), 80),
]


@lru_cache(1024)
def classify_address(address_text: str) -> AddressScope:
    address = ip_address(address_text)
    for network, trailing_bit_count in _IPV4_EMBEDDING_NETWORKS:
        if address in network:
            address = IPv4Address(int(address) >> trailing_bit_count & 0xFFFFFFFF)
    return next((scope for network, scope in _SCOPED_NETWORKS if address in network), AddressScope.SPECIAL)


def create_host_grant(host: str, port: int | None, scope: AddressScope = AddressScope.PUBLIC) -> Grant | None:
    """Return the grant for the normalized `host`. For a name, `scope` is that of its resolved address."""
    if host in UNSPECIFIED_ADDRESSES:
        return None
    if host == LOCALHOST or is_address(host):
        scope = AddressScope.LOOPBACK if host == LOCALHOST else classify_address(host)
    return Grant("allow_hosts", join_authority(host, port), SCOPE_WARNINGS.get(scope))

"""Evaluates the planned filters with a model of WFP's arbitration within a sublayer. No packet is sent."""

import zlib
from ipaddress import ip_address

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stockade.backends.windows.installation.setup_record import FORMAT_VERSION
from stockade.backends.windows.plan import network_filters
from stockade.backends.windows.plan.account_kinds import PROXY_PORTS

ALL_SIDS = [f"S-1-5-21-1-2-3-{rid}" for rid in (1001, 1002, 1003, 100)]
OFFLINE_SID, LOOPBACK_SID, ONLINE_SID, USER_SID = ALL_SIDS
FILTERS = network_filters.plan_filters([OFFLINE_SID], [LOOPBACK_SID])
TCP, UDP, ICMP, ICMP6 = 6, 17, 1, 58
EDGE_CASE_ADDRESSES = [
    *("127.0.0.1", "127.0.0.2", "127.255.255.255", "126.255.255.255", "128.0.0.0"),
    *("::1", "::2", "::"),
]


def is_permitted(user_sid, layer, address, protocol, port, package_sid=None):
    matching_filters = [
        wfp_filter
        for wfp_filter in FILTERS
        if (wfp_filter.layer, wfp_filter.ip_version) == (layer, address.version)
        and all(f"(A;;CC;;;{sid})" in wfp_filter.user_sddl for sid in (user_sid, package_sid) if sid)
        and wfp_filter.protocol in (None, protocol)
        and (wfp_filter.remote_network is None or address in wfp_filter.remote_network)
        and (wfp_filter.server_ports is None or port in wfp_filter.server_ports)
    ]
    return not matching_filters or max(matching_filters, key=lambda wfp_filter: wfp_filter.weight).is_permit


@settings(derandomize=True, max_examples=400, deadline=None)
@given(
    st.sampled_from(["connect", "accept"]),
    st.sampled_from(EDGE_CASE_ADDRESSES).map(ip_address) | st.ip_addresses(),
    st.sampled_from([TCP, UDP, ICMP, ICMP6]),
    st.sampled_from([53, 445, PROXY_PORTS[0] - 1, PROXY_PORTS[0], PROXY_PORTS[-1], PROXY_PORTS[-1] + 1]),
)
def test_filters_permit_only_destinations_of_account_kind(layer, address, protocol, port):
    packet = layer, address, protocol, port
    is_proxy = (str(address), protocol) == ("127.0.0.1", TCP) and port in PROXY_PORTS
    is_loopback = address.is_loopback and not getattr(address, "ipv4_mapped", None)
    assert is_permitted(OFFLINE_SID, *packet) == is_proxy
    assert is_permitted(LOOPBACK_SID, *packet) == is_loopback
    assert is_permitted(ONLINE_SID, *packet) and is_permitted(USER_SID, *packet)


@pytest.mark.parametrize("layer", ["connect", "accept"])
@pytest.mark.parametrize("port", [PROXY_PORTS[0], PROXY_PORTS[-1]])
def test_offline_account_can_connect_and_accept_on_proxy_ports(layer, port):
    assert is_permitted(OFFLINE_SID, layer, ip_address("127.0.0.1"), TCP, port)


@pytest.mark.parametrize("address", [ip_address("0.0.0.0"), ip_address("::")])
def test_offline_account_cannot_bind_udp_socket_for_multicast(address):
    permitted_sids = [sid for sid in ALL_SIDS if is_permitted(sid, "bind", address, UDP, 5353)]
    assert permitted_sids == [LOOPBACK_SID, ONLINE_SID, USER_SID]
    assert is_permitted(OFFLINE_SID, "bind", address, TCP, PROXY_PORTS[0])


@pytest.mark.parametrize("package_sid", ["S-1-15-2-1", "S-1-15-2-2"])
def test_app_container_token_is_filtered_by_user_sid(package_sid):
    packet = "connect", ip_address("192.0.2.1"), TCP, 443
    assert not is_permitted(OFFLINE_SID, *packet, package_sid)
    assert is_permitted(USER_SID, *packet, package_sid)


def test_filter_keys_are_unique_and_independent_of_account_sids():
    keys = [wfp_filter.key for wfp_filter in FILTERS]
    assert len(set(keys)) == len(keys)
    assert keys == [wfp_filter.key for wfp_filter in network_filters.plan_filters()]


def test_filter_checksum_matches_format_version():
    """A change to the filters needs a new FORMAT_VERSION, or existing users are not told to rerun setup."""
    records = (*network_filters.plan_filters(), *network_filters.plan_firewall_rules())
    field_values = repr([tuple(record.as_dict().values()) for record in records])
    assert (FORMAT_VERSION, zlib.crc32(field_values.encode())) == (2, 1043665005)

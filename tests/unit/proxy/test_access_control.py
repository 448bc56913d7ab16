"""The access checks, called as pure functions: no packet is sent."""

import ipaddress

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from stockade.denials.address_scope import AddressScope, classify_address
from stockade.policy.base.network_rules import normalize_host, normalize_host_rule
from stockade.proxy.server.access_control import AccessControl
from stockade.proxy.server.errors import RequestDeniedError

ADDRESSES_BY_SCOPE = {
    AddressScope.PUBLIC: "1.1.1.1 172.32.0.1 100.128.0.1 2606:4700::1 64:ff9b::101:101",
    AddressScope.PRIVATE: "10.0.0.1 172.31.255.255 192.168.1.1 100.64.0.1 198.18.0.1 fd12::1 2002:a00:1::1",
    AddressScope.LOOPBACK: "127.0.0.1 127.255.0.9 ::1 ::ffff:127.0.0.1 64:ff9b::7f00:1",
    AddressScope.SPECIAL: """169.254.169.254 100.100.100.200 168.63.129.16 192.0.0.192 fd00:ec2::254 fe80::1
        0.0.0.0 :: ::127.0.0.1 224.0.0.1 255.255.255.255 ff02::1 2001::1 64:ff9b::a9fe:a9fe""",
}
ADDRESS_CASES = [(address, scope) for scope, text in ADDRESSES_BY_SCOPE.items() for address in text.split()]
NAT64_NETWORK = ipaddress.ip_network("64:ff9b::/96")


def create_access_control(*allow_hosts, shares_loopback=False):
    return AccessControl(allow_hosts, shares_loopback=shares_loopback)


def catch_denial(check, *args):
    """Return the `RequestDeniedError` that `check(*args)` raises, or None."""
    try:
        check(*args)
    except RequestDeniedError as error:
        return error
    return None


@pytest.mark.parametrize(("address", "scope"), ADDRESS_CASES)
def test_resolved_address_is_allowed_by_scope_and_rule_kind(address, scope):
    def is_allowed_by(entry):
        access_control = create_access_control(entry)
        return not catch_denial(access_control.filter_addresses, "files.pythonhosted.org", 443, [address])

    assert classify_address(address) is scope
    assert is_allowed_by("*.pythonhosted.org") == is_allowed_by("@pypi") == (scope is AddressScope.PUBLIC)
    assert is_allowed_by("files.pythonhosted.org") == (scope in (AddressScope.PUBLIC, AddressScope.PRIVATE))


@settings(derandomize=True, database=None, deadline=None, max_examples=300)
@given(st.ip_addresses())
def test_public_address_is_global_in_standard_library(address):
    assume(classify_address(str(address)) is AddressScope.PUBLIC and address not in NAT64_NETWORK)
    effective_address = (
        getattr(address, "ipv4_mapped", None) or getattr(address, "sixtofour", None) or address
    )
    assert effective_address.is_global
    assert not effective_address.is_multicast


def test_filter_addresses_with_mixed_scopes_keeps_only_allowed_addresses():
    request = "x.a.com", 80, ["127.0.0.1", "1.1.1.1", "10.0.0.1"]
    assert create_access_control("*.a.com").filter_addresses(*request) == ["1.1.1.1"]
    assert create_access_control("x.a.com").filter_addresses(*request) == ["1.1.1.1", "10.0.0.1"]


def test_wildcard_rule_denies_public_address_of_local_machine():
    access_control = create_access_control("*.a.com")
    denial = catch_denial(access_control.filter_addresses, "x.a.com", 80, ["1.1.1.1"], {"1.1.1.1"})
    assert "this machine" in denial.rule
    assert denial.grant.value == "x.a.com:80" and denial.grant.warning


def test_name_with_loopback_address_requires_exact_rule_and_allowed_port():
    def get_grant(*allow_hosts):
        return catch_denial(create_access_control(*allow_hosts).filter_addresses, *request).grant

    request = "app.a.com", 3000, ["127.0.0.1"]
    assert get_grant("app.a.com").value == "localhost:3000"
    assert get_grant("*.a.com", "localhost:3000") is None
    assert create_access_control("app.a.com", "localhost:3000").filter_addresses(*request) == ["127.0.0.1"]


def test_exact_rule_for_other_port_does_not_allow_private_address():
    access_control = create_access_control("*.a.com", "x.a.com:443")
    assert catch_denial(access_control.filter_addresses, "x.a.com", 22, ["10.0.0.1"])


def test_localhost_without_port_allows_host_services_only_with_shared_loopback():
    check_with_shared_loopback = create_access_control("localhost", shares_loopback=True).check_host
    check_with_private_loopback = create_access_control("localhost").check_host
    assert not catch_denial(check_with_shared_loopback, "127.0.0.1", 5432)
    assert catch_denial(check_with_private_loopback, "127.0.0.1", 5432).grant.value == "127.0.0.1:5432"
    assert catch_denial(check_with_shared_loopback, "example.com", 443)


def test_denial_names_narrowest_grant_and_matching_preset():
    denial = catch_denial(create_access_control().check_host, "pypi.org", 443)
    assert "--allow-host pypi.org:443" in str(denial)
    assert "@pypi" in denial.rule
    assert not catch_denial(create_access_control(denial.grant.value).check_host, "pypi.org", 443)
    assert denial.grant.warning is None


@pytest.mark.parametrize(("address", "scope"), ADDRESS_CASES)
def test_address_grant_is_valid_rule_and_warns_unless_public(address, scope):
    address = normalize_host(address)
    for denial in (
        catch_denial(create_access_control().check_host, address, 80),
        catch_denial(
            create_access_control("9.9.9.9").check_claimed_host, "9.9.9.9", 80, address, "the field"
        ),
        catch_denial(create_access_control("a.com").filter_addresses, "a.com", 80, [address]),
    ):
        if denial and address in ("0.0.0.0", "::"):
            assert denial.grant is None
        elif denial:
            assert normalize_host_rule(denial.grant.value) == denial.grant.value
            assert (denial.grant.warning is None) == (scope is AddressScope.PUBLIC)


def test_claimed_host_must_equal_connected_name_even_if_both_are_allowed():
    check_claimed_host = create_access_control("a.com", "b.com", "10.0.0.1").check_claimed_host
    assert not catch_denial(check_claimed_host, "a.com", 443, "a.com", "the field")
    assert catch_denial(check_claimed_host, "a.com", 443, "b.com", "the field")
    assert not catch_denial(check_claimed_host, "10.0.0.1", 443, "b.com", "the field")
    assert catch_denial(check_claimed_host, "10.0.0.1", 443, "c.com", "the field")

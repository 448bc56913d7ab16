"""The syntax, normalization and matching of `allow_hosts` entries."""

import ipaddress
import socket
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stockade.common.errors import PolicyError
from stockade.policy.base.network_rules import (
    PRESETS,
    allows_all_loopback_ports,
    get_loopback_ports,
    is_address,
    normalize_host,
    normalize_host_rule,
    parse_host_rules,
)
from stockade.policy.model import Policy

deterministic_settings = settings(derandomize=True, database=None, deadline=None, max_examples=200)


@pytest.mark.parametrize(
    ("entry", "expected_entry"),
    [
        ("PyPI.org.", "pypi.org"),
        ("example.com.:0443", "example.com:443"),
        ("*.Example.COM:8443", "*.example.com:8443"),
        ("_build.corp", "_build.corp"),
        ("Bücher.de", "xn--bcher-kva.de"),
        ("faß.de", "xn--fa-hia.de"),
        ("\uff45xample\u3002com", "example.com"),
        ("2130706433", "127.0.0.1"),
        ("0x7F.1:80", "127.0.0.1:80"),
        ("0177.0.0.01.", "127.0.0.1"),
        ("\uff11\uff10.0.0.1", "10.0.0.1"),
        ("[2001:DB8:0::1]:443", "[2001:db8::1]:443"),
        ("[::1]", "::1"),
        ("::ffff:10.0.0.1", "10.0.0.1"),
        ("LOCALHOST:5432", "localhost:5432"),
        ("@PyPI", "@pypi"),
    ],
)
def test_valid_entry_is_normalized(entry, expected_entry):
    assert normalize_host_rule(entry) == expected_entry


@pytest.mark.parametrize(
    ("entry", "expected_message"),
    [
        ("https://pypi.org/simple", "not a URL"),
        ("10.0.0.0/8", "range"),
        ("*", "--network"),
        ("*:443", "--network"),
        ("a.*.com", "first label"),
        ("*example.com", "first label"),
        ("*.0.0.1", "never addresses"),
        ("*.localhost", "loopback"),
        ("a.com,b.com", "separate entry"),
        ("a.com:", "port"),
        ("a.com:0", "port"),
        ("a.com:65536", "port"),
        ("a.com:\u0664\u0664\u0663", "port"),
        ("a..com", "each label 1 to 63"),
        (".a.com", "each label 1 to 63"),
        ("a" * 64 + ".com", "each label 1 to 63"),
        pytest.param("é" * 100_000, "253", id="oversized"),
        ("user@a.com", "only letters"),
        ("a.com\n", "only letters"),
        ("a.com\uff0fb.com", "only letters"),
        ("256.0.0.1", "IPv4"),
        ("1.2.3.4.5", "IPv4"),
        ("1_0.0.0.1", "IPv4"),
        ("08.0.0.1", "IPv4"),
        ("[fe80::1%eth0]:80", "IPv6"),
        ("0.0.0.0:3000", "localhost:PORT"),
        ("@pipy", "'@pypi'"),
    ],
)
def test_invalid_entry_is_rejected_with_short_explanation(entry, expected_message):
    with pytest.raises(PolicyError) as error:
        Policy(allow_hosts=[entry])
    assert expected_message in str(error.value)
    assert len(str(error.value)) < 300


@pytest.mark.parametrize(
    ("entry", "host", "port", "expected_result"),
    [
        ("example.com", "example.com", 8443, True),
        ("example.com", "www.example.com", 443, False),
        ("example.com:443", "example.com", 80, False),
        ("*.example.com", "a.b.example.com", 443, True),
        ("*.example.com", "example.com", 443, False),
        ("*.example.com", "badexample.com", 443, False),
        ("*.example.com", "a.example.com.evil.org", 443, False),
        ("localhost:5432", "::1", 5432, True),
        ("localhost:5432", "127.0.0.2", 5432, False),
        ("@pypi", "files.pythonhosted.org", 443, True),
        ("@pypi", "pypi.org", 22, False),
        ("@pypi", "upload.pypi.org", 443, False),
    ],
)
def test_rule_matches_only_covered_host_and_port(entry, host, port, expected_result):
    assert any(rule.matches(host, port) for rule in parse_host_rules([entry])) is expected_result


def test_preset_hosts_are_normalized():
    assert all(normalize_host(host) == host for hosts in PRESETS.values() for host in hosts)


def test_loopback_entries_determine_allowed_ports():
    policy = Policy(allow_hosts=["localhost:5432", "127.1:80", "[::1]:6379", "a.com:1", "127.example.com"])
    assert get_loopback_ports(policy.allow_hosts) == (80, 5432, 6379)
    assert not allows_all_loopback_ports(policy.allow_hosts)
    assert allows_all_loopback_ports(["localhost"])


@deterministic_settings
@given(st.text(max_size=20) | st.text("ab01x.:[]*-ßÉ\u3002", max_size=12))
def test_normalization_of_accepted_text_is_ascii_and_idempotent(text):
    try:
        normalized_entry = normalize_host_rule(text)
    except PolicyError:
        return
    assert normalized_entry.isascii()
    assert normalize_host_rule(normalized_entry) == normalized_entry


@deterministic_settings
@given(st.ip_addresses())
def test_normalization_preserves_ip_address(address):
    host = normalize_host(address.exploded)
    assert is_address(host)
    assert ipaddress.ip_address(host) == (getattr(address, "ipv4_mapped", None) or address)


@pytest.mark.skipif(sys.platform != "linux", reason="the oracle is Linux's C library")
@deterministic_settings
@given(
    st.lists(
        st.builds(str.format, st.sampled_from(["{}", "0{:o}", "0x{:x}", "0{}"]), st.integers(0, 70_000)),
        min_size=1,
        max_size=5,
    ).map(".".join)
)
def test_numeric_host_is_parsed_like_inet_aton(text):
    try:
        expected_address = socket.inet_ntoa(socket.inet_aton(text))
    except OSError:
        with pytest.raises(ValueError, match="IPv4"):
            normalize_host(text)
    else:
        assert normalize_host(text) == expected_address

"""Parsing the settings for an upstream proxy."""

import pytest

from stockade.proxy.server.upstream import UpstreamProxy, _is_proxy_bypassed, parse_upstream_url


def test_upstream_url_with_omitted_parts_gets_defaults():
    assert parse_upstream_url("Corp.example:3128") == UpstreamProxy("http", "corp.example", 3128, None)
    assert parse_upstream_url("https://me@[::1]/") == UpstreamProxy("https", "::1", 443, (b"me", b""))


@pytest.mark.parametrize(
    ("host", "is_bypassed"),
    [("a.corp.example", True), ("10.1.2.3", True), ("example", False), ("11.0.0.1", False)],
)
def test_no_proxy_matches_domain_suffix_and_cidr_range(monkeypatch, host, is_bypassed):
    monkeypatch.setenv("no_proxy", no_proxy := ".corp.example, 10.0.0.0/8")
    assert _is_proxy_bypassed(host, 443, no_proxy) is is_bypassed

"""Name resolution and Happy Eyeballs. The lookup and connect calls are mocked: no packet is sent."""

import asyncio
import threading
from unittest.mock import Mock

import pytest

from stockade.proxy.server import resolver, stream


def run_happy_eyeballs(monkeypatch, *addresses):
    """Return the connected address and the canceled ones. Each address is the name of its mock behavior."""
    monkeypatch.setattr(stream, "_CONNECTION_ATTEMPT_DELAY_SECONDS", 0.01)
    canceled_addresses = []

    async def mock_connect(address, _port):
        if address.startswith("refused"):
            raise ConnectionRefusedError(address)
        if address == "unresponsive":
            try:
                await asyncio.Event().wait()
            finally:
                canceled_addresses.append(address)
        return address

    async def main():
        connected_address = await stream.connect_to_any_address(addresses, 80, mock_connect)
        await asyncio.sleep(0)
        return connected_address, list(canceled_addresses)

    return asyncio.run(main())


def test_unresponsive_address_is_canceled_after_later_address_connects(monkeypatch):
    result = run_happy_eyeballs(monkeypatch, "unresponsive", "refused", "reachable", "untried")
    assert result == ("reachable", ["unresponsive"])


def test_connect_with_all_addresses_failing_raises_first_error(monkeypatch):
    with pytest.raises(ConnectionRefusedError, match="first"):
        run_happy_eyeballs(monkeypatch, "refused first", "refused second")


def test_address_families_are_interleaved():
    addresses = ["2001:db8::1", "2001:db8::2", "2001:db8::3", "192.0.2.1"]
    assert resolver._interleave_families(addresses) == [addresses[index] for index in (0, 3, 1, 2)]


def test_resolver_shares_successful_lookup_and_repeats_failed_lookup(monkeypatch):
    expected_result = resolver.LookupResult(["192.0.2.1"])
    lookup_mock = Mock(side_effect=[OSError("lookup failed"), expected_result])
    monkeypatch.setattr(resolver, "_look_up_host", lookup_mock)

    async def main():
        host_resolver = resolver.HostResolver()
        with pytest.raises(OSError, match="lookup failed"):
            await host_resolver.resolve("a.invalid")
        return await asyncio.gather(*(host_resolver.resolve("a.invalid") for _ in range(3)))

    assert asyncio.run(main()) == [expected_result] * 3
    assert lookup_mock.call_count == 2


def test_resolve_with_timeout_returns_none_for_blocked_lookup(monkeypatch):
    unblock_event = threading.Event()
    monkeypatch.setattr(resolver, "_look_up_host", lambda _: unblock_event.wait())
    try:
        assert asyncio.run(resolver.HostResolver().resolve_with_timeout("a.invalid", 0.01)) is None
    finally:
        unblock_event.set()

"""Resolves host names for the proxy process. Requests for one name share a lookup and its cached result."""

from __future__ import annotations

import asyncio
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import chain, zip_longest

from stockade.common.record import Record
from stockade.policy.base.network_rules import LOCALHOST, LOCALHOST_ADDRESSES, is_address, normalize_host
from stockade.proxy.common.listeners import get_address_family

_MAX_THREAD_COUNT = 32
_CACHE_TTL_SECONDS = 10
_MAX_CACHE_ENTRIES = 1024
_DISCARD_PORT = 9  # RFC 863.


class LookupResult(Record):
    addresses: list[str]  # In the order of the connection attempts.
    local_addresses: frozenset[str] = frozenset()  # The `addresses` that are assigned to this machine.


class HostResolver:
    def __init__(self) -> None:
        self._executor = ThreadPoolExecutor(_MAX_THREAD_COUNT)
        self._lookups: dict[str, _Lookup] = {}

    async def resolve(self, host: str) -> LookupResult:
        """Return the addresses of `host`, or raise `OSError`. A lookup that failed earlier is repeated."""
        if host == LOCALHOST:
            return LookupResult(list(LOCALHOST_ADDRESSES))
        if is_address(host):
            return LookupResult([host])
        lookup = self._get_cached_lookup(host)
        if lookup is None or lookup.has_failed:
            lookup = self._start_lookup(host)
        return await asyncio.shield(lookup.future)  # One request's timeout must not cancel a shared lookup.

    async def resolve_with_timeout(self, host: str, timeout_seconds: float) -> LookupResult | None:
        """Return the addresses of `host`, or None if the lookup fails or exceeds `timeout_seconds`.

        The timeout runs from the start of the shared lookup, so later requests do not wait again.
        """
        lookup = self._get_cached_lookup(host) or self._start_lookup(host)
        if not lookup.future.done():
            await asyncio.wait([lookup.future], timeout=timeout_seconds - lookup.age_seconds)
        return lookup.future.result() if lookup.future.done() and not lookup.has_failed else None

    def _get_cached_lookup(self, host: str) -> _Lookup | None:
        lookup = self._lookups.get(host)
        is_expired = lookup and lookup.future.done() and lookup.age_seconds > _CACHE_TTL_SECONDS
        return None if is_expired else lookup

    def _start_lookup(self, host: str) -> _Lookup:
        if len(self._lookups) >= _MAX_CACHE_ENTRIES:
            self._lookups.clear()
        self._lookups[host] = _Lookup(asyncio.wrap_future(self._executor.submit(_look_up_host, host)))
        return self._lookups[host]


class _Lookup:
    def __init__(self, future: asyncio.Future[LookupResult]) -> None:
        self.future = future
        self._start_time = time.monotonic()
        # asyncio prints an error to stderr if a future's exception is never retrieved.
        future.add_done_callback(asyncio.Future.exception)

    @property
    def age_seconds(self) -> float:
        return time.monotonic() - self._start_time

    @property
    def has_failed(self) -> bool:
        return self.future.done() and self.future.exception() is not None


def _look_up_host(host: str) -> LookupResult:
    # Given a str, getaddrinfo() would encode the name again, with Python's older version of IDNA.
    address_infos = socket.getaddrinfo(host.encode(), None, type=socket.SOCK_STREAM)
    addresses_without_zone = (str(sockaddr[0]).partition("%")[0] for *_, sockaddr in address_infos)
    addresses = list(dict.fromkeys(map(normalize_host, addresses_without_zone)))
    return LookupResult(_interleave_families(addresses), frozenset(filter(_is_local_address, addresses)))


def _interleave_families(addresses: list[str]) -> list[str]:
    """Alternate IPv4 and IPv6, so that an unreachable address family delays the other only once."""
    addresses_by_family: dict[int, list[str]] = {}
    for address in addresses:
        addresses_by_family.setdefault(get_address_family(address), []).append(address)
    return list(filter(None, chain.from_iterable(zip_longest(*addresses_by_family.values()))))


def _is_local_address(address: str) -> bool:
    """Return whether this machine can use `address` as both source and destination. No packet is sent."""
    family = get_address_family(address)
    try:
        with socket.socket(family, socket.SOCK_DGRAM) as probe:
            # Without bind(), IPv4 uses an interface's primary address as the source, even for a secondary
            # one. bind() alone proves nothing: with net.ipv4.ip_nonlocal_bind, it accepts any address.
            if family == socket.AF_INET:
                probe.bind((address, 0))
            probe.connect((address, _DISCARD_PORT))
            return bool(probe.getsockname()[0] == address)
    except OSError:
        return False

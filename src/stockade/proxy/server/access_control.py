"""The proxy process's access checks. They use no network, take normalized hosts and raise on a denial."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence

from stockade.common.debug_log import log_debug
from stockade.denials.address_scope import AddressScope, classify_address, create_host_grant
from stockade.policy.base.network_rules import (
    LOCALHOST,
    LOCALHOST_ADDRESSES,
    PRESET_PORTS,
    PRESETS,
    HostRule,
    is_address,
    is_loopback,
    join_authority,
    parse_host_rules,
)
from stockade.proxy.server.errors import RequestDeniedError


class AccessControl:
    def __init__(self, allow_hosts: Iterable[str], *, shares_loopback: bool) -> None:
        # `localhost` without a port lets commands reach their own servers. If the sandbox has its own
        # loopback interface, that entry must not also allow every service on the host.
        self._rules = [
            rule
            for rule in parse_host_rules(allow_hosts)
            if shares_loopback or rule.port or not rule.is_loopback
        ]

    def check_host(self, host: str, port: int) -> None:
        """Deny a host that no rule matches. Call before resolving: a DNS query can itself leak data."""
        if rules := self._find_matching_rules(host, port):
            log_debug("allowed %s: the host matches %s", join_authority(host, port), rules[0])
            return
        reason = "no allow_hosts entry matches this host and port"
        if is_loopback(host):
            reason = "the target is a service on this machine, and no allow_hosts entry names its port"
        for preset, preset_hosts in PRESETS.items():
            if host in preset_hosts and port in PRESET_PORTS:
                reason += f" (the preset {preset} includes the host)"
        raise RequestDeniedError(host, port, reason, create_host_grant(host, port))

    def filter_addresses(
        self, host: str, port: int, addresses: Sequence[str], local_addresses: Collection[str] = ()
    ) -> list[str]:
        """Return the `addresses` of the allowed name `host` that may be used. Deny if none remains.

        `local_addresses` are assigned to this machine, and count as private even if they are public.
        """
        has_exact_rule = host == LOCALHOST or any(
            rule.is_exact for rule in self._find_matching_rules(host, port)
        )

        def get_scope(address: str) -> AddressScope:
            scope = classify_address(address)
            return (
                AddressScope.PRIVATE if scope is AddressScope.PUBLIC and address in local_addresses else scope
            )

        def is_allowed(address: str) -> bool:
            if (scope := get_scope(address)) is AddressScope.PUBLIC:
                return True
            # The name's DNS server chooses the address, so a loopback or metadata address needs its own rule.
            return has_exact_rule and (
                scope is AddressScope.PRIVATE or bool(self._find_matching_rules(address, port))
            )

        if allowed_addresses := list(filter(is_allowed, addresses)):
            return allowed_addresses
        address = addresses[0]
        scope = get_scope(address)
        description = "an address of this machine" if address in local_addresses else scope.value
        reason = f"the host name resolves to {address}, {description}"
        if has_exact_rule:
            grant = create_host_grant(LOCALHOST if address in LOCALHOST_ADDRESSES else address, port)
        else:
            reason += ", which a wildcard or preset does not allow"
            grant = create_host_grant(host, port, scope) if scope is AddressScope.PRIVATE else None
        raise RequestDeniedError(host, port, reason, grant)

    def check_claimed_host(self, host: str, port: int, claimed_host: str, field_description: str) -> None:
        """Deny domain fronting: a server for many sites selects one by `claimed_host`, and not by `host`.

        `field_description` names the part of the request that contains `claimed_host`.
        """
        if claimed_host == host:
            return
        reason = f"{field_description} differs from the host of the connection, {host}"
        if not is_address(host):
            raise RequestDeniedError(claimed_host, port, reason, None)
        # A client may have resolved an allowed name itself, and connected to the address.
        if not self._find_matching_rules(claimed_host, port):
            raise RequestDeniedError(claimed_host, port, reason, create_host_grant(claimed_host, port))

    def _find_matching_rules(self, host: str, port: int) -> list[HostRule]:
        aliases = LOCALHOST_ADDRESSES if host == LOCALHOST else (host,)
        return [rule for alias in aliases for rule in self._rules if rule.matches(alias, port)]

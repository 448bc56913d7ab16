"""The state of one client connection that HTTP and SOCKS5 share: authentication and denial reporting."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from functools import lru_cache
from hmac import compare_digest

from stockade.common.debug_log import log_debug
from stockade.policy.base.network_rules import split_authority
from stockade.proxy.common.settings import ProxySettings
from stockade.proxy.server.access_control import AccessControl
from stockade.proxy.server.errors import MalformedRequestError, ProxyError, RequestDeniedError
from stockade.proxy.server.outbound import OutboundConnector
from stockade.proxy.server.stream import TcpStream

_MAX_USERNAME_BYTES = 32
_MAX_EVIDENCE_LENGTH = 200


class ProxyServices:
    """Shared by all connections. `record_denial` sends a user name, denial and evidence to the controller."""

    def __init__(
        self,
        settings: ProxySettings,
        record_denial: Callable[[str, RequestDeniedError, str], Awaitable[None]],
    ) -> None:
        self.token = settings.token
        self.timeout_seconds = settings.timeout_seconds
        self.access_control = AccessControl(
            settings.allow_hosts, shares_loopback=settings.socket_source_fd is None
        )
        self.connector = OutboundConnector(self.access_control, settings.timeout_seconds)
        self.record_denial = record_denial


class ClientContext:
    def __init__(self, client: TcpStream, services: ProxyServices) -> None:
        self.client = client
        self.services = services
        self.evidence = ""  # A summary of the current request, for `Denial.evidence`.
        self._username = b""

    def authenticate_client(self, credentials: tuple[bytes, bytes] | None) -> bool:
        """Return whether the password is the sandbox's token. The user name identifies the command."""
        self._username, password = credentials or (b"", b"")
        return self.services.token is None or compare_digest(password, self.services.token)

    async def report_error(self, error: ProxyError) -> None:
        """Record `error` if it is a denial.

        Call before responding to the client. Otherwise its command could exit before the denial is recorded.
        """
        if isinstance(error, RequestDeniedError):
            log_debug("denied %s: %s", error.target, error.rule)
            username = self._username[:_MAX_USERNAME_BYTES].decode("latin-1")
            await self.services.record_denial(username, error, self.evidence[:_MAX_EVIDENCE_LENGTH])


@lru_cache(256)
def parse_authority(authority: bytes) -> tuple[str, int | None]:
    """Return the normalized host and the port of a client's `HOST[:PORT]`."""
    try:
        return split_authority(authority.decode())
    except ValueError as error:
        raise MalformedRequestError(error) from None

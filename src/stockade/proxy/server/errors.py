"""The exceptions with which the proxy process rejects a request, and their HTTP responses."""

from __future__ import annotations

from http import HTTPStatus
from typing import TYPE_CHECKING

from stockade.common.text import escape_control_characters
from stockade.policy.base.network_rules import join_authority

if TYPE_CHECKING:
    from stockade.denials.model import Grant

_MAX_MESSAGE_LENGTH = 1000


class ProxyError(Exception):
    """`message` is sent to the client. `status` is an HTTP status, which `socks` maps to a reply code."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status

    def build_http_response(self) -> bytes:
        message = escape_control_characters(str(self))[:_MAX_MESSAGE_LENGTH]
        message = message.encode("ascii", "backslashreplace").decode()
        lines = [
            # The status line repeats the body, because most clients show only that line of a failed CONNECT.
            f"HTTP/1.1 {self.status} {HTTPStatus(self.status).phrase} ({message})",
            "Content-Type: text/plain",
            f"Content-Length: {len(message) + 1}",
            "Connection: close",
        ]
        if self.status == HTTPStatus.PROXY_AUTHENTICATION_REQUIRED:
            lines.append('Proxy-Authenticate: Basic realm="Stockade"')
        return "\r\n".join([*lines, "", f"{message}\n"]).encode()


class RequestDeniedError(ProxyError):
    """The policy denies the request. `rule` states the reason, and `grant` would allow the request."""

    def __init__(self, host: str, port: int, rule: str, grant: Grant | None) -> None:
        self.target = join_authority(host, port)
        self.rule = rule
        self.grant = grant
        hint = f" To allow it: {grant.flag}" if grant else ""
        super().__init__(403, f"Stockade blocked {self.target}: {rule}.{hint}")


class MalformedRequestError(ProxyError):
    """The request is invalid or ambiguous."""

    def __init__(self, reason: object, status: int = 400) -> None:
        super().__init__(status, f"Stockade's proxy cannot serve this request: {reason}")

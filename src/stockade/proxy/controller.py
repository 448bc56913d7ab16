"""The proxy's interface in the client process: its listeners, environment variables and denials."""

from __future__ import annotations

import os

from stockade.common.errors import PolicyError
from stockade.common.lowlevel import c_socket
from stockade.policy.base.network_rules import (
    LOCALHOST,
    LOCALHOST_ADDRESSES,
    get_loopback_ports,
    parse_host_rules,
)
from stockade.proxy.common.environment import build_proxy_environment, build_proxy_url, parse_command_id
from stockade.proxy.common.listeners import LISTEN_BACKLOG, create_listener, create_sandbox_socket
from stockade.proxy.common.settings import ProxySettings, RelayRoute
from stockade.proxy.denial_log import DenialLog
from stockade.proxy.process_supervisor import ProxySupervisor

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from stockade.backends.interface import SandboxInstance
    from stockade.denials.model import Denial
    from stockade.policy.rules import PathRules

    # Maps an address and port to listen on to the addresses that its connections are relayed to.
    _RelayTargets = dict[tuple[str, int], tuple[str, ...]]

TIMEOUT_SECONDS = 30.0
MAX_CONNECTIONS = 4096


class ProxyController:
    """Opens the listeners immediately. The proxy process starts only when a connection arrives."""

    def __init__(self, rules: PathRules, instance: SandboxInstance) -> None:
        self._rules = rules
        self._denial_log = DenialLog()
        self._token = os.urandom(16).hex()
        self._listeners: list[c_socket.socket] = []  # Index 0 is the proxy's own port.
        self._socket_source: c_socket.socket | None = None  # See `SandboxInstance.socket_source_fd`.
        self._supervisor: ProxySupervisor | None = None
        try:
            settings = self._open_listeners(instance)
            self._supervisor = ProxySupervisor(rules, settings, self._listeners, self._record_denial)
        except BaseException:
            self.close()
            raise

    def add_proxy_variables(self, env: dict[str, str]) -> dict[str, str]:
        """Return a copy of `env` that directs commands to the proxy."""
        return build_proxy_environment(env, build_proxy_url(self._port, self._token), self._rules)

    def register_command(self) -> int:
        """Return the `command_id` for a command that is about to start."""
        return self._denial_log.register_command()

    def add_command_id(self, env: dict[str, str], command_id: int) -> dict[str, str]:
        """Return a copy of `env`, from `add_proxy_variables`, whose proxy URLs identify `command_id`."""
        shared_url = build_proxy_url(self._port, self._token)
        command_url = build_proxy_url(self._port, self._token, command_id)
        return {name: command_url if value == shared_url else value for name, value in env.items()}

    def get_denials(self, command_id: int) -> list[Denial]:
        """Return the command's denials so far. Each is recorded before the denied program gets a response."""
        return self._denial_log.get_denials(command_id)

    def unregister_command(self, command_id: int) -> None:
        """Freeze the denials of a command that has exited. Its daemons' denials go to running commands."""
        self._denial_log.unregister_command(command_id)

    def close(self) -> None:
        supervisor, self._supervisor = self._supervisor, None
        try:
            if supervisor:
                supervisor.close()
        finally:
            for sock in filter(None, (*self._listeners, self._socket_source)):
                sock.close()

    def _open_listeners(self, instance: SandboxInstance) -> ProxySettings:
        """Listen on the proxy's port and on each forwarded and published port. Return the settings."""
        policy = self._rules.policy
        self._listeners.append(c_socket.socket(fileno=instance.create_proxy_listener()))
        forwarded_routes, published_routes = [], []
        if instance.socket_source_fd is not None:
            self._socket_source = c_socket.socket(fileno=os.dup(instance.socket_source_fd))
            self._socket_source.setblocking(True)
            self._resolve_port_conflicts()
            forwarded_routes = self._open_relay_listeners(
                self._create_sandbox_socket, _plan_forwarded_ports(policy.allow_hosts), "--allow-host"
            )
            published_routes = self._open_relay_listeners(
                c_socket.socket, _plan_localhost_ports(*policy.publish), "--publish"
            )
        self._listeners[0].listen(LISTEN_BACKLOG)
        self._port: int = self._listeners[0].getsockname()[1]
        return ProxySettings(
            allow_hosts=policy.allow_hosts,
            token=None if self._socket_source else self._token.encode(),
            listener=self._listeners[0].fileno(),
            forwarded_routes=forwarded_routes,
            published_routes=published_routes,
            socket_source_fd=self._socket_source.fileno() if self._socket_source else None,
            timeout_seconds=TIMEOUT_SECONDS,
            max_connections=MAX_CONNECTIONS,
            client_pid=os.getpid(),
        )

    def _resolve_port_conflicts(self) -> None:
        """Reject a port that is both forwarded and published. Rebind the proxy if its port is either."""
        policy = self._rules.policy
        forwarded_ports = get_loopback_ports(policy.allow_hosts)
        for port in policy.publish:
            if port in forwarded_ports:
                raise PolicyError(
                    f"port {port} cannot be both published and an allowed port of localhost, because the two "
                    "relays would form a loop; commands reach their own servers without --allow-host"
                )
        while self._listeners[0].getsockname()[1] in (*forwarded_ports, *policy.publish):
            new_listener = create_listener(self._create_sandbox_socket, "127.0.0.1", 0, purpose="the proxy")
            assert new_listener
            self._listeners[0].close()
            self._listeners[0] = new_listener

    def _open_relay_listeners(
        self, create_socket: Callable[[int], c_socket.socket], relay_targets: _RelayTargets, flag: str
    ) -> list[RelayRoute]:
        """Listen on each key of `relay_targets`. An error names the command-line option `flag`."""
        routes = []
        for (address, port), target_addresses in relay_targets.items():
            is_optional = address == "::1" and len(target_addresses) > 1  # `localhost` works without IPv6.
            if listener := create_listener(
                create_socket, address, port, purpose=flag, is_optional=is_optional
            ):
                self._listeners.append(listener)
                routes.append((listener.fileno(), target_addresses, port))
        return routes

    def _create_sandbox_socket(self, family: int) -> c_socket.socket:
        assert self._socket_source
        return create_sandbox_socket(self._socket_source, family)

    def _record_denial(self, username: str, target: str, rule: str, evidence: str, grant_fields: Any) -> None:
        from stockade.denials.model import Denial, Grant

        grant = Grant(**grant_fields) if grant_fields else None
        self._denial_log.add_denial(
            parse_command_id(username), Denial("connect", target, rule, "proxy", evidence, grant)
        )


def _plan_forwarded_ports(allow_hosts: tuple[str, ...]) -> _RelayTargets:
    """Return the relay targets for each port of the host's loopback interface that `allow_hosts` names."""
    relay_targets: _RelayTargets = {}
    for rule in parse_host_rules(allow_hosts):
        if rule.port and rule.host == LOCALHOST:
            relay_targets |= _plan_localhost_ports(rule.port)
        elif rule.port and rule.is_loopback:
            relay_targets.setdefault((rule.host, rule.port), (rule.host,))
    return relay_targets


def _plan_localhost_ports(*ports: int) -> _RelayTargets:
    """Relay each address of `localhost` to itself and then to the other, since a server may bind either."""
    return {
        (address, port): (address, *(other for other in LOCALHOST_ADDRESSES if other != address))
        for port in ports
        for address in LOCALHOST_ADDRESSES
    }

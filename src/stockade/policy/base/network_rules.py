"""The entries of `allow_hosts`: their syntax, normalization and presets. The client and the proxy use it."""

from __future__ import annotations

from stockade.common.errors import PolicyError
from stockade.common.record import Record
from stockade.common.text import format_suggestion

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable

LOCALHOST = "localhost"
LOCALHOST_ADDRESSES = ("127.0.0.1", "::1")
UNSPECIFIED_ADDRESSES = ("0.0.0.0", "::")

PRESET_PORTS = (443, 80)
PRESETS = {
    "@pypi": ("pypi.org", "files.pythonhosted.org"),
    "@npm": ("registry.npmjs.org", "registry.yarnpkg.com", "repo.yarnpkg.com"),
    "@cargo": ("crates.io", "index.crates.io", "static.crates.io"),
    # storage.googleapis.com serves some large modules, but is omitted: it also serves every user's buckets.
    "@go": ("proxy.golang.org", "sum.golang.org"),
    "@github": (
        "github.com",
        "api.github.com",
        "codeload.github.com",
        "raw.githubusercontent.com",
        "objects.githubusercontent.com",
        "release-assets.githubusercontent.com",
        "github-cloud.githubusercontent.com",
    ),
}

_MAX_UNNORMALIZED_HOST_LENGTH = 1024
_LABEL_CHARACTERS = frozenset("abcdefghijklmnopqrstuvwxyz0123456789-_")
_HEX_DIGITS = frozenset("0123456789abcdef")
_IPV4_MAPPED_PREFIX = bytes(10) + b"\xff\xff"


class HostRule(Record):
    host: str  # A result of `normalize_host`, or "*." followed by a domain.
    port: int | None = None  # None matches every port.
    preset: str | None = None  # The name of the preset that the rule comes from.

    @property
    def is_exact(self) -> bool:
        """Whether the rule is neither a wildcard nor from a preset.

        The proxy allows a host name to resolve to a private address only if such a rule matches it.
        """
        return self.preset is None and not self.host.startswith("*")

    @property
    def is_loopback(self) -> bool:
        return is_loopback(self.host)

    def matches(self, host: str, port: int) -> bool:
        """Return whether the rule covers `host`, which must be normalized, on `port`."""
        if self.port is not None and self.port != port:
            return False
        if self.host.startswith("*"):
            return host.endswith(self.host[1:])
        return host == self.host or (self.host == LOCALHOST and host in LOCALHOST_ADDRESSES)


def normalize_host_rule(entry: str) -> str:
    """Return the canonical form of an `allow_hosts` entry. Raises `PolicyError` if `entry` is invalid."""
    if entry.startswith("@"):
        if entry.lower() not in PRESETS:
            raise PolicyError(
                f"allow_hosts has no preset {entry[:80]!r}; {format_suggestion(entry[:80], PRESETS)}"
            )
        return entry.lower()
    try:
        rule = _parse_host_rule(entry)
    except ValueError as error:
        raise PolicyError(f"the allow_hosts entry {entry[:80]!r} is invalid: {error}") from None
    return join_authority(rule.host, rule.port)


def parse_host_rules(entries: Iterable[str]) -> list[HostRule]:
    """Return the rules for the `allow_hosts` of a policy, with each preset expanded."""
    rules = []
    for entry in entries:
        if entry in PRESETS:
            rules += [HostRule(host, port, entry) for host in PRESETS[entry] for port in PRESET_PORTS]
        else:
            rules.append(_parse_host_rule(entry))
    return rules


def get_loopback_ports(allow_hosts: Iterable[str]) -> tuple[int, ...]:
    """Return the loopback ports that commands may connect to, from entries such as `localhost:5432`."""
    return tuple(
        sorted({rule.port for rule in parse_host_rules(allow_hosts) if rule.is_loopback and rule.port})
    )


def allows_all_loopback_ports(allow_hosts: Iterable[str]) -> bool:
    """Return whether a loopback entry has no port.

    Such an entry allows every port on the platforms where commands share the host's loopback interface.
    """
    return any(rule.is_loopback and rule.port is None for rule in parse_host_rules(allow_hosts))


def is_address(host: str) -> bool:
    """Return whether the normalized `host` is an IP literal. The last label of a name is never numeric."""
    return ":" in host or host.rpartition(".")[2].isdigit()


def is_loopback(host: str) -> bool:
    return host in (LOCALHOST, "::1") or (host.startswith("127.") and is_address(host))


def join_authority(host: str, port: int | None) -> str:
    if port is None:
        return host
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def split_authority(authority: str) -> tuple[str, int | None]:
    """Return the normalized host and the port of `HOST[:PORT]`. Raises `ValueError` if either is invalid."""
    host, colon, port = authority.rpartition(":")
    if not colon or authority.endswith("]") or (":" in host and not host.endswith("]")):
        return normalize_host(authority), None
    if not (port.isascii() and port.isdigit() and len(port) <= 5 and 0 < int(port) < 65536):
        raise ValueError("the port must be a number from 1 to 65535")
    return normalize_host(host), int(port)


def normalize_host(host: str) -> str:
    """Return the canonical form of a host name or IP address. Raises `ValueError` if `host` is invalid.

    Only the canonical form is ever matched against rules or resolved.
    """
    if len(host) > _MAX_UNNORMALIZED_HOST_LENGTH:
        raise ValueError("a host name has at most 253 characters")
    if ":" in host:
        return _normalize_ipv6(host[1:-1] if host.startswith("[") and host.endswith("]") else host)
    name = (host.lower() if host.isascii() else _encode_idna(host)).removesuffix(".")
    labels = name.split(".")
    if len(name) > 253 or not all(0 < len(label) < 64 for label in labels):
        raise ValueError("a host name has at most 253 characters, and each label 1 to 63")
    if not all(map(_LABEL_CHARACTERS.issuperset, labels)):
        raise ValueError("a host name has only letters, digits, '-', '_' and dots")
    last_label = labels[-1]
    if last_label.isdigit() or (last_label.startswith("0x") and _HEX_DIGITS.issuperset(last_label[2:])):
        return _normalize_ipv4(labels)
    return name


def _parse_host_rule(entry: str) -> HostRule:
    if "/" in entry:
        raise ValueError(
            "specify one host, such as example.com or example.com:8443, not a URL or a CIDR range"
        )
    if entry.partition(":")[0] == "*":
        raise ValueError("to allow every host, use --network")
    if "," in entry or " " in entry:
        raise ValueError("use a separate entry or flag for each host, with no spaces")
    authority = entry.removeprefix("*.")
    if "*" in authority:
        raise ValueError("a wildcard must be the whole first label, as in *.example.com")
    host, port = split_authority(authority)
    if authority != entry:
        if is_address(host) or host == LOCALHOST:
            raise ValueError("a wildcard matches a domain, never addresses or loopback; specify the host")
        host = "*." + host
    elif host in UNSPECIFIED_ADDRESSES:
        raise ValueError(f"{host} is an address to listen on, and identifies no host; use localhost:PORT")
    return HostRule(host, port)


def _encode_idna(name: str) -> str:
    import idna

    try:
        labels = idna.uts46_remap(name, std3_rules=False).split(".")
        return ".".join(label if label.isascii() else idna.alabel(label).decode() for label in labels)
    except ValueError:
        raise ValueError("the host is not a valid internationalized domain name") from None


def _normalize_ipv4(labels: list[str]) -> str:
    """Parse `labels` as inet_aton does, for which 2130706433, 0x7f.1 and 0177.0.0.1 are all 127.0.0.1."""
    try:
        *octets, last_number = map(_parse_ipv4_number, labels)
        if len(octets) > 3:
            raise ValueError
        return ".".join(map(str, bytes(octets) + last_number.to_bytes(4 - len(octets))))
    except (ValueError, OverflowError):
        raise ValueError("the host ends in a number, but is not an IPv4 address") from None


def _parse_ipv4_number(label: str) -> int:
    digits = label.removeprefix("0x")
    if not _HEX_DIGITS.issuperset(digits):
        raise ValueError  # int() would also accept a sign and underscores.
    return int(digits, 16 if digits != label else 8 if label.startswith("0") else 10)


def _normalize_ipv6(address: str) -> str:
    from stockade.common.lowlevel import c_socket

    try:
        if not _HEX_DIGITS.issuperset(address.lower().replace(":", "").replace(".", "")):
            raise ValueError  # On some platforms, inet_pton would accept a zone ID and discard it.
        packed_address = c_socket.inet_pton(c_socket.AF_INET6, address)
    except (OSError, ValueError):
        raise ValueError("expected HOST:PORT or an IPv6 address such as [2001:db8::1]:443") from None
    if packed_address.startswith(_IPV4_MAPPED_PREFIX):
        return ".".join(map(str, packed_address[12:]))
    return c_socket.inet_ntop(c_socket.AF_INET6, packed_address)

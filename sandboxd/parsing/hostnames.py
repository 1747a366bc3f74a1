"""Normalises hostnames, and matches them against the rules of `network`."""

import re
from dataclasses import dataclass
from functools import cached_property
from ipaddress import IPv4Network, IPv6Network, ip_address, ip_network

from sandboxd.parsing.addresses import Address, parse_address

LOCALHOST = "localhost"
LOOPBACK: tuple[Address, ...] = (ip_address("127.0.0.1"), ip_address("::1"))
WEB_PORTS = (80, 443)

_MAX_NAME_LENGTH = 253
_NAME = re.compile(r"[a-z0-9_][a-z0-9_-]{0,62}(\.[a-z0-9_][a-z0-9_-]{0,62})*")
# Resolvers read 127.1, 0x7f000001 and 2130706433 as addresses, so no name ends in a number.
_NUMBER = re.compile(r"[0-9]+|0x[0-9a-f]*")
_ENDPOINT = re.compile(r"(?:\[(?P<six>[^\]:]*:[^\]]*)\]|(?P<host>[^:]*))(?::(?P<port>[^:]*))?")


def canonical_hostname(text: str) -> str:
    """A name in lower-case ASCII without its last dot, or an address in its shortest form."""
    if (address := parse_address(text)) is not None:
        return str(address)
    name = text
    if not name.isascii():
        import idna  # its tables are large, and few configs need them

        try:
            name = idna.encode(name, uts46=True).decode()
        except UnicodeError as error:
            raise ValueError(f"{text!r} is not a hostname: {error}") from None
    name = name.lower().removesuffix(".")
    if len(name) > _MAX_NAME_LENGTH or not _NAME.fullmatch(name):
        raise ValueError(f"{text!r} is not a hostname or an address")
    if _NUMBER.fullmatch(name.rpartition(".")[2]):
        raise ValueError(f"{text!r} is not an address; write four decimal numbers, as in 192.0.2.1")
    return name


def split_port(text: str) -> tuple[str, int | None]:
    """Splits `name`, `name:port` or `[ipv6]:port`. The name is left as it was written."""
    parts = _ENDPOINT.fullmatch(text)
    if parts is None:
        return text, None
    port = parts["port"]
    if port is not None and not (re.fullmatch("[0-9]{1,5}", port) and 0 < int(port) < 65536):
        raise ValueError(f"the port in {text!r} must be one number from 1 to 65535")
    return parts["six"] or parts["host"], None if port is None else int(port)


def endpoint(hostname: str, port: int | None) -> str:
    """The inverse of `split_port`."""
    hostname = f"[{hostname}]" if ":" in hostname else hostname
    return hostname if port is None else f"{hostname}:{port}"


@dataclass(frozen=True)
class HostnameRule:
    """`*`, `*.suffix`, a name, an address or a range of addresses, on some ports."""

    pattern: str
    ports: tuple[int, ...] | None = None  # None is every port

    @classmethod
    def parse(cls, text: str, default_ports: tuple[int, ...] | None = None) -> "HostnameRule":
        text = text.strip()
        if "://" in text:
            hostname = text.partition("://")[2].partition("/")[0].rpartition("@")[2]
            raise ValueError(f"a hostname is wanted here, not a URL: write {hostname!r}")
        hostname, port = split_port(text)
        return cls(_canonical_pattern(hostname), default_ports if port is None else (port,))

    def __str__(self) -> str:
        written = self.ports[0] if self.ports and len(self.ports) == 1 else None
        return endpoint(self.pattern, written)

    @cached_property
    def ranges(self) -> tuple[IPv4Network | IPv6Network, ...]:
        """The addresses that the rule spells out. Empty for a name."""
        if self.pattern == LOCALHOST:
            return tuple(map(ip_network, LOOPBACK))
        if parse_address(self.pattern.partition("/")[0]) is None:
            return ()
        return (ip_network(self.pattern),)

    @property
    def precision(self) -> tuple[int, int, bool]:
        """A sort key for the rules that match one hostname, the most specific last."""
        if self.ranges:
            return 1, self.ranges[0].prefixlen, self.ports is not None
        return int("*" not in self.pattern), len(self.pattern), self.ports is not None

    def matches(self, hostname: str, port: int | None = None) -> bool:
        """Whether it matches a canonical hostname on this port, or with None on any port."""
        if port is not None and self.ports is not None and port not in self.ports:
            return False
        if self.pattern in ("*", hostname):
            return True
        if self.pattern.startswith("*."):
            return hostname.endswith(self.pattern[1:])
        addresses = LOOPBACK if hostname == LOCALHOST else (parse_address(hostname),)
        return any(a is not None and a in block for a in addresses for block in self.ranges)

    def covers(self, other: "HostnameRule") -> bool:
        """Whether this rule matches all that `other` does."""
        if self.ports is not None and (other.ports is None or set(other.ports) - set(self.ports)):
            return False
        if self.pattern in ("*", other.pattern):
            return True
        if self.pattern.startswith("*."):
            return other.pattern.endswith(self.pattern[1:])
        return bool(other.ranges) and all(
            any(theirs[0] in ours and theirs[-1] in ours for ours in self.ranges)
            for theirs in other.ranges
        )

    def overlaps(self, other: "HostnameRule") -> bool:
        """Whether some hostname and port match both rules."""
        if self.ports and other.ports and not set(self.ports) & set(other.ports):
            return False
        ours, theirs = HostnameRule(self.pattern), HostnameRule(other.pattern)
        return ours.covers(theirs) or theirs.covers(ours)


def _canonical_pattern(hostname: str) -> str:
    if hostname == "*":
        return hostname
    if "/" in hostname:
        start, _, rest = hostname.partition("/")
        if parse_address(start) is None or not rest.isdecimal():
            raise ValueError(f"a hostname has no path: write {start!r}; `requests` limits paths")
        return str(ip_network(hostname))
    if hostname.startswith("."):
        raise ValueError(f"write {'*' + hostname!r} for the names beneath {hostname[1:]!r}")
    name = hostname.removeprefix("*.")
    if "*" in name:
        raise ValueError(f"in {hostname!r}, `*` can only be the whole first label: '*.example.org'")
    canonical = canonical_hostname(name)
    if name == hostname:
        return canonical
    if parse_address(canonical) is not None:
        raise ValueError(
            f"{hostname!r} puts a wildcard on an address; write a range: '192.0.2.0/24'"
        )
    return f"*.{canonical}"

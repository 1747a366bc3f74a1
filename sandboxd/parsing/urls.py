"""Parses the http and https URLs that the daemon itself connects to."""

from dataclasses import dataclass
from urllib.parse import quote, urljoin, urlsplit

from sandboxd.parsing.addresses import parse_address
from sandboxd.parsing.hostnames import LOCALHOST, canonical_hostname, endpoint

_PORTS = {"http": 80, "https": 443}
_MAX_LENGTH = 8192
_KEPT = "/%:@!$&'()*+,;=?[]{}"


@dataclass(frozen=True)
class Url:
    scheme: str
    hostname: str
    port: int
    target: str  # the path and the query

    @classmethod
    def parse(cls, text: str) -> "Url":
        """Raises ValueError without quoting the URL, which may hold a credential."""
        if len(text) > _MAX_LENGTH:
            raise ValueError(f"is longer than {_MAX_LENGTH} characters")
        parts = urlsplit(text.strip())
        if parts.scheme not in _PORTS or not parts.hostname:
            raise ValueError("must be an address that starts with https:// or http://")
        if "@" in parts.netloc:
            raise ValueError("must not hold a user name or password; put that in a header")
        if parts.port == 0:
            raise ValueError("has the port 0")
        target = (parts.path or "/") + (f"?{parts.query}" if parts.query else "")
        port = parts.port or _PORTS[parts.scheme]
        return cls(parts.scheme, canonical_hostname(parts.hostname), port, quote(target, _KEPT))

    def __str__(self) -> str:
        return self.origin + self.target

    @property
    def authority(self) -> str:
        return endpoint(self.hostname, None if self.port == _PORTS[self.scheme] else self.port)

    @property
    def origin(self) -> str:
        return f"{self.scheme}://{self.authority}"

    @property
    def path(self) -> str:
        return self.target.partition("?")[0]

    @property
    def is_local(self) -> bool:
        address = parse_address(self.hostname)
        return address.is_loopback if address else self.hostname == LOCALHOST

    def join(self, reference: str) -> "Url":
        """Resolves a link, such as a redirect's. Raises ValueError."""
        url = Url.parse(urljoin(str(self), reference.strip()))
        # A server behind a proxy that ends TLS often takes its own scheme to be http.
        if self.scheme == "https" and url.scheme == "http" and url.authority == self.authority:
            return Url(self.scheme, self.hostname, self.port, url.target)
        return url

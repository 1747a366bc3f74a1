"""A package registry, and the requests that count as reading from it."""

from dataclasses import dataclass, field
from typing import Literal
from urllib.parse import urlsplit

from sandboxd.parsing.hostnames import canonical_hostname
from sandboxd.parsing.request_rules import RequestRule

REGISTRIES = "@registries"  # as an entry of `network`

Endpoint = tuple[str, int]
Kind = Literal["python", "npm", "cargo", "go", "maven"]

READING = RequestRule(("GET", "HEAD"), "/**")


def endpoint_of(url: str) -> Endpoint:
    """Raises ValueError unless it is an HTTP URL."""
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https"):
        raise ValueError("not an HTTP URL")
    port = parts.port or (443 if parts.scheme == "https" else 80)
    return canonical_hostname(parts.hostname or ""), port


@dataclass(frozen=True)
class Registry:
    kind: Kind
    url: str  # without a user or password, and ending in a slash
    authorization: str = field(default="", repr=False)  # the header that the gateway adds

    @property
    def endpoint(self) -> Endpoint:
        return endpoint_of(self.url)

    @property
    def path(self) -> str:
        return urlsplit(self.url).path

    @property
    def queries(self) -> tuple[RequestRule, ...]:
        """What only reads although it is a POST: npm's audit, and a fetch of a git index."""
        paths = {"npm": "-/npm/v1/security/**", "cargo": "git-upload-pack"}
        return (RequestRule(("POST",), self.path + paths[self.kind]),) if self.kind in paths else ()

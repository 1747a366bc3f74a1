"""Learns the hosts that a registry's index links or redirects to, so that they can be read too.

Strangers write much of what a registry serves, so only the fields that the registry sets count.
"""

import json
import re
import zlib
from collections.abc import Iterable, Iterator
from contextlib import suppress
from html import unescape
from typing import TYPE_CHECKING, NamedTuple
from urllib.parse import urljoin, urlsplit

from sandboxd.parsing.addresses import is_internal, is_link_local, parse_address
from sandboxd.parsing.hostnames import LOCALHOST
from sandboxd.policy.network import NetworkPolicy
from sandboxd.policy.registries import Endpoint, Kind, Registry, endpoint_of

if TYPE_CHECKING:
    from sandboxd.egress.shared import Egress

MAX_INDEX_BYTES = 64 << 20
MAX_LINKS = 16  # of one registry
_MAX_REDIRECTS = 1024

_ANCHOR = re.compile(r"""<a\s[^>]{0,4096}?\bhref\s*=\s*["']?([^"'\s>]+)""", re.IGNORECASE)
_ORIGIN = re.compile(r"(?:https?:)?//[^/?#]+")


class Link(NamedTuple):
    hostname: str
    port: int
    internal: bool  # the registry is at an internal address, so this host may be too
    is_redirect: bool  # such a host is often shared storage, whose own redirects mean nothing


def link_to(url: str, *, internal: bool, is_redirect: bool) -> Link | None:
    """None for what no registry may lead to."""
    try:
        hostname, port = endpoint_of(url)
    except ValueError:
        return None
    address = parse_address(hostname)
    is_local = hostname == LOCALHOST or (address is not None and is_internal(address))
    if (is_local and not internal) or (address is not None and is_link_local(address)):
        return None
    return Link(hostname, port, internal, is_redirect)


def with_links(policy: NetworkPolicy, links: Iterable[Link], egress: "Egress") -> NetworkPolicy:
    """The policy with each host that the ceiling allows."""
    for link in links:
        for internal in dict.fromkeys((link.internal, False)):
            wider = policy.reading((link.hostname, link.port), internal=internal)
            if not egress.beyond_ceiling(wider):
                policy = wider
                break
    return policy


def file_urls(kind: Kind, body: bytes) -> list[str]:
    """The files that a page of an index offers, as they are written there."""
    if body[:2] == b"\x1f\x8b":
        with suppress(zlib.error):
            body = zlib.decompressobj(16 + zlib.MAX_WBITS).decompress(body, MAX_INDEX_BYTES)
    if kind == "python" and body.lstrip()[:1] == b"<":
        return list(map(unescape, _ANCHOR.findall(body.decode(errors="replace"))))
    with suppress(ValueError, LookupError, TypeError, AttributeError, RecursionError):
        page = json.loads(body)
        if kind == "python":
            return [str(file["url"]) for file in page["files"]]
        if kind == "cargo":
            return [str(page["dl"])]
        versions = (
            [page] if "dist" in page and "versions" not in page else page["versions"].values()
        )
        return [str(version["dist"]["tarball"]) for version in versions]
    return []


def origins(base: str, urls: Iterable[str]) -> Iterator[str]:
    found = dict.fromkeys(match[0] for url in urls if (match := _ORIGIN.match(url)))
    return (urljoin(base, origin) for origin in found)


class RegistryLinks:
    """One sandbox's view. What it learns is shared with the sandboxes after it."""

    def __init__(self, policy: NetworkPolicy, egress: "Egress") -> None:
        self._base, self._egress = policy, egress
        self._known: list[Link] = []
        self._policy = policy
        self._redirected: dict[tuple[Endpoint, str], Registry] = {}

    @property
    def policy(self) -> NetworkPolicy:
        links = [link for one in self._base.registries for link in self._links(one)]
        if links != self._known:
            self._known, self._policy = links, with_links(self._base, links, self._egress)
        return self._policy

    def registry_at(self, at: Endpoint, path: str) -> Registry | None:
        """The registry whose index this request is for, also after a redirect."""
        own = [r for r in self._base.registries if r.endpoint == at and path.startswith(r.path)]
        return max(own, key=lambda one: len(one.path), default=self._redirected.get((at, path)))

    def authorization(self, at: Endpoint, path: str, *, tls: bool) -> str:
        """As with pip and npm, a login also serves for files elsewhere on its registry's host."""
        own = [one for one in self._base.registries if one.endpoint == at]
        own = [one for one in own if tls or one.url.startswith("http:")]
        closest = [one for one in own if path.startswith(one.path)] or own
        logins = [one for one in closest if one.authorization]
        return max(logins, key=lambda one: len(one.path)).authorization if logins else ""

    def redirected(self, at: Endpoint, path: str, base: str, location: str, internal: bool) -> None:
        index = self.registry_at(at, path)
        with suppress(ValueError):
            url = urljoin(base + path, location)
            if index and len(self._redirected) < _MAX_REDIRECTS:
                self._redirected[endpoint_of(url), urlsplit(url).path] = index
            for registry in self._base.registries:
                files = [link[:2] for link in self._links(registry) if not link.is_redirect]
                if registry is index or (not index and at in (registry.endpoint, *files)):
                    remember(
                        self._egress, registry, link_to(url, internal=internal, is_redirect=True)
                    )

    def linked(self, registry: Registry, base: str, urls: Iterable[str], internal: bool) -> None:
        with suppress(ValueError):
            for url in origins(base, urls):
                remember(self._egress, registry, link_to(url, internal=internal, is_redirect=False))

    def _links(self, registry: Registry) -> list[Link]:
        return self._egress.registry_links.get(registry.url, [])


def remember(egress: "Egress", registry: Registry, link: Link | None) -> None:
    known = egress.registry_links.setdefault(registry.url, [])
    if link and link[:2] != registry.endpoint and link not in known and len(known) < MAX_LINKS:
        known.append(link)

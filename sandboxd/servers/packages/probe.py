"""Asks an index where its files are. A lock file leads there without reading the index first."""

import http.client
import re
import socket
from contextlib import suppress
from urllib.parse import urljoin, urlsplit

from sandboxd.egress import ca_bundle
from sandboxd.egress.registry_links import file_urls, link_to, origins, remember
from sandboxd.egress.shared import Egress
from sandboxd.parsing.addresses import is_internal, is_link_local, parse_address
from sandboxd.policy.network import NetworkPolicy
from sandboxd.policy.registries import Registry

_SECONDS = 3
_MAX_BYTES = 1 << 20
# A page that nearly every index of its kind has.
_PAGES = {"python": "pip/", "npm": "npm/latest", "cargo": "config.json"}


def probe(registry: Registry, policy: NetworkPolicy, egress: Egress) -> None:
    """Notes the registry's file hosts. If that fails, the gateway learns them later."""
    if registry.kind not in _PAGES or not policy.decide(*registry.endpoint).allowed:
        return
    with suppress(OSError, ValueError, http.client.HTTPException):
        body, internal = _get(registry, _PAGES[registry.kind], policy, egress)
        if not body and registry.kind == "python":  # a private index, which lists what it has
            listing, _ = _get(registry, "", policy, egress)
            for page in file_urls("python", listing)[:1]:
                body = (
                    listing
                    if re.search(r"\.(whl|gz)\b", page)
                    else _get(registry, page, policy, egress)[0]
                )
        for url in origins(registry.url, file_urls(registry.kind, body)):
            remember(egress, registry, link_to(url, internal=internal, is_redirect=False))


def _get(
    registry: Registry, page: str, policy: NetworkPolicy, egress: Egress
) -> tuple[bytes, bool]:
    """The page's start, or nothing, and whether the registry is at an internal address."""
    hostname, port = registry.endpoint
    addresses = list(policy.fixed_addresses(hostname))
    is_direct = bool(addresses)
    with suppress(OSError):
        found = [] if addresses else socket.getaddrinfo(hostname, port, type=socket.SOCK_STREAM)
        addresses += filter(None, (parse_address(str(one[4][0])) for one in found))
    is_direct |= any(address.is_loopback for address in addresses)
    proxy = None if is_direct else egress.proxies.choose([hostname, *map(str, addresses)], port)
    allowed = [
        a
        for a in addresses
        if policy.decide_address(hostname, port, a).allowed and not is_link_local(a)
    ]
    if proxy and not proxy.tls:
        connection = http.client.HTTPConnection(proxy.hostname, proxy.port, _SECONDS)
        login = {"Proxy-Authorization": f"Basic {proxy.credentials.decode()}"}
        connection.set_tunnel(hostname, port, login if proxy.credentials else {})
    elif allowed and not proxy:
        connection = http.client.HTTPConnection(str(allowed[0]), port, _SECONDS)
    else:
        raise OSError("no route")
    try:
        connection.connect()
        if registry.url.startswith("https:"):
            context = ca_bundle.client_context(ca_bundle.read_authorities(policy.authorities))
            connection.sock = context.wrap_socket(connection.sock, server_hostname=hostname)
        headers = {"Host": urlsplit(registry.url).netloc, "Accept": "text/html, */*;q=0.1"}
        headers |= {"Authorization": registry.authorization} if registry.authorization else {}
        connection.request("GET", urlsplit(urljoin(registry.url, page)).path, headers=headers)
        response = connection.getresponse()
        body = response.read(_MAX_BYTES) if response.status == 200 else b""
    finally:
        connection.close()
    return body, any(map(is_internal, addresses))

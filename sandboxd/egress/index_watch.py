"""Reads one response from a registry for links, before the tool can follow them."""

import anyio
import h11

from sandboxd.egress.own_addresses import own_addresses
from sandboxd.egress.registry_links import MAX_INDEX_BYTES, RegistryLinks, file_urls
from sandboxd.egress.resolver import Route
from sandboxd.parsing.addresses import is_internal

_PACKAGE_FILES = (".tgz", ".whl", ".gz", ".zip", ".metadata")


class IndexWatch:
    def __init__(self, links: RegistryLinks, route: Route, scheme: str, path: str) -> None:
        self._links, self._path, self._base = links, path, f"{scheme}://{route}"
        self._at = route.hostname, route.port
        self._internal = any(is_internal(one, own_addresses()) for one in route.addresses)
        self._registry = registry = links.registry_at(self._at, path)
        kind = registry.kind if registry and not path.endswith(_PACKAGE_FILES) else None
        is_index = kind in ("python", "npm") or (kind == "cargo" and path.endswith("/config.json"))
        self._body = bytearray() if is_index else None
        self._held: list[h11.Event] = []

    async def feed(self, event: h11.Event) -> list[h11.Event]:
        """The events to pass on now. An index's last piece waits until its links are known."""
        if isinstance(event, h11.Response):
            if 300 <= event.status_code < 400 and (
                location := dict(event.headers).get(b"location")
            ):
                url = location.decode("latin-1")
                self._links.redirected(self._at, self._path, self._base, url, self._internal)
            if event.status_code != 200:
                self._body = None
        if self._body is None or self._registry is None:
            return [event]
        held, self._held = self._held, []
        if isinstance(event, h11.Data):
            self._body += event.data
            if len(self._body) <= MAX_INDEX_BYTES:
                self._held = [event]
                return held
            self._body = None
        elif isinstance(event, h11.EndOfMessage):
            urls = await anyio.to_thread.run_sync(file_urls, self._registry.kind, bytes(self._body))
            self._links.linked(self._registry, self._base, urls, self._internal)
        return [*held, event]

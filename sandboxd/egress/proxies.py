"""Chooses the company proxy for a destination, from the config and the daemon's variables."""

from collections.abc import Iterable, Mapping
from contextlib import suppress

from sandboxd.config.sections.proxy import ProxySettings
from sandboxd.parsing.hostnames import HostnameRule
from sandboxd.policy.proxy import Proxy


class Proxies:
    def __init__(self, settings: ProxySettings, environment: Mapping[str, str]) -> None:
        def variable(name: str) -> str:
            return environment.get(name) or environment.get(name.upper(), "")

        self._plain, self._other = (
            (variable(name) or variable("all_proxy")) if settings.url is None else settings.url
            for name in ("http_proxy", "https_proxy")
        )
        self._bypass = [*map(HostnameRule.parse, settings.bypass), *_no_proxy(variable("no_proxy"))]

    def choose(self, hosts: Iterable[str], port: int | None) -> Proxy | None:
        """Picks the proxy for a hostname and its addresses. Raises ValueError for a bad URL."""
        url = {80: self._plain, None: self._other or self._plain}.get(port, self._other)
        if not url or any(
            rule.matches(hostname, port) for hostname in hosts for rule in self._bypass
        ):
            return None
        return Proxy.parse(url)


def _no_proxy(text: str) -> list[HostnameRule]:
    """Parses `no_proxy` as curl does: a name covers its subdomains, and bad entries are skipped."""
    rules = []
    for entry in text.replace(",", " ").split():
        name = entry.removeprefix("*.").removeprefix(".")
        for pattern in (name, f"*.{name}"):
            with suppress(ValueError):
                rules.append(HostnameRule.parse(pattern))
    return rules

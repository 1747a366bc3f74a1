"""The company proxy: the `[proxy]` section, and which hosts go through it."""

import base64
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Annotated
from urllib.parse import unquote_to_bytes, urlsplit

from pydantic import AfterValidator, Field

from sandboxd.policy.hosts import HostRule
from sandboxd.policy.secrets import HostPattern
from sandboxd.policy.settings import Settings


@dataclass(frozen=True)
class Proxy:
    host: str
    port: int
    tls: bool
    credentials: bytes = field(repr=False)  # as Basic auth spells them, or empty

    @classmethod
    def parse(cls, url: str) -> "Proxy":
        """No error quotes the URL, which may hold a password."""
        with suppress(ValueError):
            parts = urlsplit(url.strip() if "://" in url else f"http://{url.strip()}")
            tls = parts.scheme == "https"
            if parts.hostname and parts.path in ("", "/") and (tls or parts.scheme == "http"):
                login = f"{parts.username}:{parts.password or ''}" if parts.username else ""
                credentials = base64.b64encode(unquote_to_bytes(login))
                return cls(parts.hostname, parts.port or (443 if tls else 80), tls, credentials)
        raise ValueError(
            "a proxy is written http://HOST:PORT or https://HOST:PORT, "
            "with a percent-encoded USER:PASSWORD@ before the host if it needs one"
        )


def _url(text: str) -> str:
    if text:
        Proxy.parse(text)
    return text


class ProxySettings(Settings):
    url: Annotated[str, AfterValidator(_url)] | None = Field(
        default=None,
        repr=False,
        description="The proxy that carries allowed traffic: `http://USER:PASSWORD@HOST:PORT`. "
        'By default the daemon\'s `https_proxy` and `http_proxy`; `""` for none.',
    )
    bypass: list[HostPattern] = Field(
        default=[], description="Hosts that are reached directly, besides those in `no_proxy`."
    )


class Proxies:
    def __init__(self, settings: ProxySettings, environment: Mapping[str, str]) -> None:
        def variable(name: str) -> str:
            return environment.get(name) or environment.get(name.upper(), "")

        self._plain, self._other = (
            (variable(name) or variable("all_proxy")) if settings.url is None else settings.url
            for name in ("http_proxy", "https_proxy")
        )
        self._bypass = [*map(HostRule.parse, settings.bypass), *_no_proxy(variable("no_proxy"))]

    def choose(self, hosts: Iterable[str], port: int | None) -> Proxy | None:
        """`hosts` are a name and its addresses. Raises ValueError if a variable is malformed."""
        url = {80: self._plain, None: self._other or self._plain}.get(port, self._other)
        if not url or any(rule.matches(host, port) for host in hosts for rule in self._bypass):
            return None
        return Proxy.parse(url)


def _no_proxy(text: str) -> list[HostRule]:
    """As curl reads it: a name also stands for those beneath it, and nonsense is skipped."""
    rules = []
    for entry in text.replace(",", " ").split():
        name = entry.removeprefix("*.").removeprefix(".")
        for pattern in (name, f"*.{name}"):
            with suppress(ValueError):
                rules.append(HostRule.parse(pattern))
    return rules

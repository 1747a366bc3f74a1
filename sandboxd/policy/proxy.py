"""Parses the URL of the company proxy."""

import base64
from contextlib import suppress
from dataclasses import dataclass, field
from urllib.parse import unquote_to_bytes, urlsplit


@dataclass(frozen=True)
class Proxy:
    hostname: str
    port: int
    tls: bool
    credentials: bytes = field(repr=False)  # in base64 for Basic auth, or empty

    @classmethod
    def parse(cls, url: str) -> "Proxy":
        """Raises ValueError without quoting the URL, which may hold a password."""
        with suppress(ValueError):
            parts = urlsplit(url.strip() if "://" in url else f"http://{url.strip()}")
            tls = parts.scheme == "https"
            if parts.hostname and parts.path in ("", "/") and (tls or parts.scheme == "http"):
                login = f"{parts.username}:{parts.password or ''}" if parts.username else ""
                credentials = base64.b64encode(unquote_to_bytes(login))
                return cls(parts.hostname, parts.port or (443 if tls else 80), tls, credentials)
        raise ValueError(
            "a proxy is written http://HOST:PORT or https://HOST:PORT, "
            "with a percent-encoded USER:PASSWORD@ before the hostname if it needs one"
        )

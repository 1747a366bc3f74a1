"""Finds the login that a package manager would send to a registry."""

import base64
import netrc
import re
import tomllib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from sandboxd.policy.registries import Kind, Registry, endpoint_of


def registries(kind: Kind, urls: Iterable[str], variables: Mapping[str, str]) -> Iterator[Registry]:
    """Those on the network, each with the login from its URL, from netrc or from uv's store."""
    for url in urls:
        with suppress(ValueError):
            endpoint_of(url)
            parts = urlsplit(url)
            path = parts.path if parts.path.endswith((".html", "/")) else parts.path + "/"
            plain = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{path}"
            if parts.username or parts.password:
                login = basic(unquote(parts.username or ""), unquote(parts.password or ""))
            else:
                login = "" if kind in ("npm", "cargo", "maven") else _stored(plain, variables)
            yield Registry(kind, plain, login)


def npm_registries(urls: Iterable[str], settings: Mapping[str, Any]) -> Iterator[Registry]:
    for one in registries("npm", urls, {}):
        place = one.url.partition(":")[2]
        login = one.authorization
        while not login and len(place) > 2:
            login, place = _npm_login(place, settings), re.sub(r"([^/]+|/)$", "", place)
        # A variable that was not set is left as it was written.
        is_sound = login.isascii() and login.isprintable() and "${" not in login
        yield Registry("npm", one.url, login if is_sound else "")


def basic(user: str, password: str) -> str:
    return "Basic " + base64.b64encode(f"{user}:{password}".encode(errors="replace")).decode()


def _npm_login(place: str, settings: Mapping[str, Any]) -> str:
    if token := settings.get(f"{place}:_authToken"):
        return f"Bearer {token}"
    if encoded := settings.get(f"{place}:_auth"):
        return f"Basic {encoded}"
    with suppress(KeyError, ValueError):
        password = base64.b64decode(str(settings[f"{place}:_password"])).decode()
        return basic(settings[f"{place}:username"], password)
    return ""


def _stored(url: str, variables: Mapping[str, str]) -> str:
    home = Path(variables["HOME"])
    with suppress(OSError, ValueError, netrc.NetrcParseError):
        hosts = netrc.netrc(variables.get("NETRC") or home / ".netrc").hosts
        if found := hosts.get(urlsplit(url).hostname or ""):
            return basic(found[0], found[2] or "")
    data = Path(variables.get("XDG_DATA_HOME") or home / ".local/share")
    store = Path(variables.get("UV_CREDENTIALS_DIR") or data / "uv/credentials")
    with suppress(OSError, ValueError, LookupError, TypeError, AttributeError):
        for one in tomllib.loads((store / "credentials.toml").read_text("utf-8"))["credential"]:
            if url.startswith(one["service"].rstrip("/") + "/"):
                return basic(one.get("username", ""), one["password"])
    return ""

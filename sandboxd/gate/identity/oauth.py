"""OAuth 2.1 access tokens that are JWTs, checked as a resource server checks them."""

import json
import math
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

import anyio
from cachetools import TTLCache

from sandboxd.base.errors import DeniedError, HostError, UnauthenticatedError
from sandboxd.config.sections.clients import OAuthSettings

if TYPE_CHECKING:
    from jwt import PyJWK

_FRESH_SECONDS = 300
# Anyone can send an unknown key id, so limit how often that causes a fetch.
_RETRY_SECONDS = 10
_FETCH_SECONDS = 10
_MAX_KEYS_BYTES = 1 << 20
_CLOCK_SKEW_SECONDS = 30


def metadata(settings: OAuthSettings) -> tuple[str, dict[str, Any]]:
    """The URL and the content of the protected resource metadata (RFC 9728)."""
    url = urlsplit(settings.audience)
    path = "/.well-known/oauth-protected-resource" + url.path.removesuffix("/")
    return url._replace(path=path).geturl(), {
        "resource": settings.audience,
        "authorization_servers": [settings.issuer],
        "scopes_supported": settings.scope.split(),
        "bearer_methods_supported": ["header"],
    }


class Issuer:
    def __init__(self, settings: OAuthSettings) -> None:
        self.settings = settings
        self._keys: TTLCache[str, list[PyJWK]] = TTLCache(1, _FRESH_SECONDS)
        self._tried = -math.inf
        self._failure = ""
        self._lock = anyio.Lock()

    async def verify(self, token: str) -> tuple[str, str]:
        """Checks a JWT. Returns the configured claim, and a lasting id of its holder."""
        import jwt

        settings = self.settings
        try:
            key = await self._key(jwt.get_unverified_header(token).get("kid"))
            claims = jwt.decode(
                token,
                key,
                algorithms=[key.algorithm_name],  # the key's, never the one that the token names
                issuer=settings.issuer,
                audience=settings.audience,
                leeway=_CLOCK_SKEW_SECONDS,
                options={"require": ["exp", "iss", "aud", settings.claim]},
            )
            if int(claims["exp"]) <= time.time():
                raise jwt.ExpiredSignatureError("it has expired")
        except (jwt.PyJWTError, ValueError, TypeError, OverflowError, RecursionError) as error:
            raise UnauthenticatedError(f"the bearer token is refused: {error}") from None
        scopes = claims.get("scope", claims.get("scp"))
        scopes = scopes if isinstance(scopes, list) else str(scopes or "").split()
        if missing := [scope for scope in settings.scope.split() if scope not in scopes]:
            raise DeniedError(f"the token lacks the scope {missing[0]}")
        subject = str(claims[settings.claim])
        return subject, "oauth:" + json.dumps([settings.issuer, subject, claims.get("sub")])

    async def _key(self, key_id: object) -> "PyJWK":
        def fitting() -> "list[PyJWK]":
            return [k for k in self._keys.get(self.settings.keys, ()) if key_id in (k.key_id, None)]

        if not fitting():
            async with self._lock:
                if time.monotonic() > self._tried + _RETRY_SECONDS:
                    await self._refresh()
        if len(keys := fitting()) == 1:
            return keys[0]
        if self._failure:
            raise HostError(f"cannot read the keys at {self.settings.keys}: {self._failure}")
        raise UnauthenticatedError("the bearer token does not name one of the issuer's keys")

    async def _refresh(self) -> None:
        try:
            source = self.settings.keys
            self._keys[source] = await anyio.to_thread.run_sync(_read_keys, source)
            self._failure = ""
        except Exception as error:  # urllib, json and jwt raise many kinds
            self._failure = str(error) or type(error).__name__
        self._tried = time.monotonic()


def _read_keys(source: str) -> "list[PyJWK]":
    from urllib.request import urlopen

    import jwt

    address = Path(source).expanduser().as_uri() if source[0] in "/~" else source
    with urlopen(address, timeout=_FETCH_SECONDS) as response:
        if urlsplit(response.url).scheme not in ("https", urlsplit(address).scheme):
            raise ValueError("it redirects to an address without TLS")
        keys = jwt.PyJWKSet.from_dict(json.loads(response.read(_MAX_KEYS_BYTES))).keys
    # With a symmetric key, whoever can read the set could sign.
    return [key for key in keys if key.key_type != "oct" and key.public_key_use != "enc"]

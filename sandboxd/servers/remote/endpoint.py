"""A remote server's URL with its credentials: headers, tokens and redirects."""

import importlib
import json
import sys
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Any
from urllib.parse import quote

import anyio

from sandboxd.base.json_values import map_strings
from sandboxd.base.report import Denial, DenialKind
from sandboxd.base.text import shorten
from sandboxd.egress.redact import Redactor, encodings
from sandboxd.parsing.hostnames import endpoint
from sandboxd.parsing.placeholders import Template
from sandboxd.parsing.urls import Url
from sandboxd.policy import advice
from sandboxd.servers.launch import Launch
from sandboxd.servers.remote.errors import LoginNeededError, NoReplyError, RemoteError
from sandboxd.servers.remote.http import Http, Response
from sandboxd.servers.remote.login_store import LoginStore

if TYPE_CHECKING:
    from sandboxd.servers.remote.oauth import OAuth

_MAX_REDIRECTS = 5
_MAX_REJECTIONS = 2


async def import_in_thread(module: str) -> None:
    """The SDK takes most of a second to import, for which no other call should wait."""
    if not (loaded := sys.modules.get(module)) or getattr(loaded.__spec__, "_initializing", False):
        await anyio.to_thread.run_sync(importlib.import_module, module)


class Endpoint:
    def __init__(self, launch: Launch, logins: LoginStore) -> None:
        self.launch, self.name, self.http = launch, launch.name, Http(launch)
        self.url = Url.parse(launch.settings.url or "")  # with its placeholders
        self._logins = logins
        self._oauth: OAuth | None = None
        self._uses_oauth = "authorization" not in map(str.lower, launch.settings.headers)
        self._sent: set[bytes] = set()  # the credentials so far, as a reply might spell them

    @asynccontextmanager
    async def request(
        self, method: str, headers: Mapping[str, str], body: bytes = b"", url: Url | None = None
    ) -> AsyncIterator[Response]:
        """Sends it again only after a redirect or a rejected token. Raises SandboxdError."""
        target, own_headers = await self._filled()
        url = url or replace(self.url, target=target)
        token = await self._token()
        redirects = rejections = 0
        while True:
            is_own = self._is_own(url)
            bearer = {"Authorization": f"Bearer {token}"} if token else {}
            credentials = own_headers | bearer if is_own else {}
            async with self.http.request(method, url, credentials | dict(headers), body) as reply:
                challenge = reply.headers.get("www-authenticate", "")
                lacks_scope = reply.status == 403 and "insufficient_scope" in challenge
                if 300 <= reply.status < 400 and "location" in reply.headers:
                    url = self._redirected(url, method, reply, redirects := redirects + 1)
                    continue
                if not (is_own and self._uses_oauth and (reply.status == 401 or lacks_scope)):
                    if reply.headers.get("content-encoding", "identity").lower() != "identity":
                        raise NoReplyError(self.name, "compressed its reply, though asked not to")
                    yield reply
                    return
            if (rejections := rejections + 1) > _MAX_REJECTIONS:
                raise LoginNeededError(self.name, self.launch.client, "rejects even a new token")
            token = await self._token_after(token, reply.status, challenge)

    def without_credentials(self, value: Any, source: bytes) -> Any:
        """Masks them in what was parsed from `source`, since a server may repeat a header."""
        if not any(credential in source for credential in self._sent):
            return value
        mask = Redactor(self._sent).whole
        return map_strings(
            value, lambda text: mask(text.encode(errors="surrogatepass")).decode(errors="replace")
        )

    def _is_own(self, url: Url) -> bool:
        """Only there do credentials go. A move from http to https stays with the server."""
        return url.origin in (self.url.origin, f"https://{self.url.authority}")

    def _redirected(self, url: Url, method: str, reply: Response, count: int) -> Url:
        try:
            new = url.join(reply.headers["location"])
        except ValueError:
            raise RemoteError(self.name, "redirects to something that is no URL") from None
        shown = self.launch.snapshot.egress.scrub(shorten(new.origin + new.path, 200))
        if count > _MAX_REDIRECTS:
            raise RemoteError(self.name, f"redirects more than {_MAX_REDIRECTS} times")
        if method != "GET" and reply.status not in (307, 308):
            kind = NoReplyError if reply.status == 303 else RemoteError
            why = f"answers with a redirect ({reply.status}) to {shown}; if that is the server, "
            raise kind(self.name, why + "make it the `url`")
        if url.scheme == "https" and new.scheme != "https":
            raise RemoteError(self.name, f"redirects to {shown}, which has no TLS")
        # The call's arguments go with it, so a wildcard is not enough.
        policy = self.launch.profile.network
        if not (self._is_own(new) or policy.names(new.hostname, new.port)):
            target = endpoint(new.hostname, new.port)
            hint = f"to allow it, {advice.add_hostname('network', target)}"
            denial = Denial(DenialKind.NETWORK, target, 1, hint)
            raise RemoteError(self.name, f"redirects to {shown}", denials=(denial,))
        return new

    async def _filled(self) -> tuple[str, dict[str, str]]:
        """The URL's path and query, and the config's headers, with the secrets in them."""
        target = Template(self.url.target)
        headers = {name: Template(text) for name, text in self.launch.settings.headers.items()}
        names = {name for template in (target, *headers.values()) for name in template.names}
        values = {name: await self._secret(name) for name in names}
        filled = {name: template.fill(values.__getitem__) for name, template in headers.items()}
        return target.fill(lambda name: quote(values[name], safe="")), filled

    async def _secret(self, name: str) -> str:
        secret, url = self.launch.settings.secrets[name].secret(name), self.url
        if secret.hosts and not secret.is_for(url.hostname, url.port):
            raise RemoteError(self.name, f"is not among the `hosts` of its secret {name}")
        if url.scheme == "http" and not (url.is_local or secret.plain_http):
            fix = f'use https, or give the secret hosts = ["{url.hostname}"] and plain_http = true'
            raise RemoteError(self.name, f"would get {name} without TLS; {fix}")
        return self._remember(await self.launch.snapshot.egress.secret_store.value(secret))

    def _remember(self, credential: bytes) -> str:
        if credential not in self._sent:
            self.launch.snapshot.egress.secret_store.used.add(credential)
            as_php_spells_it = json.dumps(credential.decode())[1:-1].replace("/", "\\/").encode()
            self._sent |= {*encodings(credential), as_php_spells_it}
        return credential.decode()

    async def _token(self) -> str | None:
        oauth = await self._authorizer()
        token = await oauth.token() if oauth else None
        return token and self._remember(token.encode())

    async def _token_after(self, rejected: str | None, status: int, challenge: str) -> str:
        """Another token to try. Raises LoginNeededError, and keeps the challenge for the login."""
        try:
            if oauth := await self._authorizer():
                token = await oauth.token_after(rejected, status, challenge)
                return self._remember(token.encode())
            more = ". If it takes a key instead, check its `headers`"
            raise LoginNeededError(self.name, self.launch.client, more=more)
        except LoginNeededError:
            await self._logins.note(challenge=[self.launch.settings.url, status, challenge[:4096]])
            raise

    async def _authorizer(self) -> "OAuth | None":
        needs_login = self.launch.settings.oauth.grant == "authorization_code"
        if not self._uses_oauth or (needs_login and not self._logins.login_id):
            return None
        if not self._oauth:
            await import_in_thread("sandboxd.servers.remote.oauth")
            from sandboxd.servers.remote.oauth import OAuth

            self._oauth = self._oauth or OAuth(self.launch, self._logins)
        return self._oauth

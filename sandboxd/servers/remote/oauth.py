"""OAuth for one client and one server: the SDK's client, on our network rules and our store."""

import math
import re
import secrets
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import httpx2
from mcp.client import oauth as sdk

from sandboxd.base.errors import SandboxdError
from sandboxd.base.text import printable, shorten
from sandboxd.config.sections.oauth import SCOPE
from sandboxd.parsing.urls import Url
from sandboxd.servers.launch import Launch
from sandboxd.servers.remote.errors import (
    LoginNeededError,
    NoReplyError,
    RemoteError,
    login_command,
)
from sandboxd.servers.remote.http import Http
from sandboxd.servers.remote.keyring import KeyringError
from sandboxd.servers.remote.login_store import LoginStore

_MAX_BODY_BYTES = 256 << 10
_TOKEN_TYPE = "urn:ietf:params:oauth:token-type:"
# For the SDK's reasons whose own advice names its Python API.
_ADVICE = {
    "resource_mismatch": "If you trust the server, set `oauth.resource`",
    "issuer_not_listed": "If that is right, set `oauth.issuer`",
    "pkce_not_advertised": "If it does support it, set `oauth.assume_pkce`",
    "insecure_server_url": "OAuth needs an https:// address",
    "client_rejected": "Check `oauth.client_id` and its secret",
    "scope_not_granted": "Add them to `oauth.scopes`",
}


class OAuth:
    """Its methods raise SandboxdError."""

    def __init__(self, launch: Launch, logins: LoginStore) -> None:
        self._launch, self._logins, self._settings = launch, logins, launch.settings.oauth
        self.url = launch.settings.url or ""
        self._http_client = partial(_http_client, Http(launch, discovering=True))
        with self.explained():
            self.auth = self._auth(self._server_settings)

    async def token(self) -> str | None:
        """Refreshed if need be. None if the login was for another URL."""
        with self.explained():
            try:
                return await self.auth.get_access_token()
            except sdk.AuthorizationRequiredError as error:
                if error.reason != "no_tokens":
                    raise
        return None

    async def token_after(self, rejected: str | None, status: int, header: str) -> str:
        challenge = self.challenge(status, header)
        with self.explained():
            return await self.auth.get_access_token(rejected_token=rejected, challenge=challenge)

    def challenge(self, status: int, header: str) -> sdk.Challenge | None:
        response = httpx2.Response(status, headers={b"WWW-Authenticate": header.encode("latin-1")})
        return sdk.Challenge.from_response(response, self.url)

    @property
    def has_own_client(self) -> bool:
        """Whether the user has registered a client, and with it a redirect URI."""
        return bool(self._settings.client_id or self._settings.client_metadata_url)

    @contextmanager
    def explained(self) -> Iterator[None]:
        """Turns the SDK's errors into ours, which say what the user can do."""
        name, client = self._launch.name, self._launch.client
        try:
            yield
        except ValueError as error:  # the SDK checks its settings
            cause = _without_api_advice(str(error))
            raise RemoteError(name, f"has unusable `oauth` settings: {cause}") from None
        except sdk.OAuthError as error:
            cause_of: BaseException | None = error
            while cause_of and not isinstance(cause_of, SandboxdError):
                cause_of = cause_of.__cause__
            if isinstance(cause_of, KeyringError):
                why = f"has its login in the keyring, but {cause_of}"
                raise LoginNeededError(name, client, why, ", or to unlock the keyring") from None
            if isinstance(cause_of, NoReplyError):
                cause_of = cause_of.of_no_call()
            raise (cause_of or self._error_for(error)) from None

    def _error_for(self, error: sdk.OAuthError) -> RemoteError:
        name, client = self._launch.name, self._launch.client
        if isinstance(error, sdk.AuthorizationRequiredError):
            why = "needs a login" if error.reason == "no_tokens" else "needs a new login"
            if error.challenge and error.challenge.insufficient_scope:
                scopes = [one for one in error.challenge.scopes if re.fullmatch(SCOPE, one)]
                why = f"needs a login with more scopes ({shorten(' '.join(scopes), 200)})"
            return LoginNeededError(name, client, why)
        advice = _ADVICE.get(error.reason)
        if isinstance(error, sdk.PreRegistrationRequiredError):
            advice = (
                f"Register a client at {error.issuer} with a redirect URI such as "
                "http://127.0.0.1:8976/callback, and set `oauth.client_id` and `oauth.redirect_uri`"
            )
        elif error.retry_after and not advice:
            wait, now = math.ceil(error.retry_after), login_command(name, client)
            advice = f"It is tried again in {wait} s, or at once by `{now}`"
        what = ". ".join(filter(None, [_without_api_advice(str(error)), advice]))
        said = self._launch.snapshot.egress.scrub(error.description or "")
        return RemoteError(name, f"could not be authorised: {printable(what)}", said=said)

    def _auth(self, settings: sdk.ServerSettingsLookup) -> sdk.UserAuth:
        app = sdk.OAuthApp(
            "sandboxd",
            store=self._logins,
            client_metadata_url=self._settings.client_metadata_url,
            server_settings=settings,
            steps=_Steps(),
            http_client_factory=self._http_client,
        )
        return app.auth(self.url, user_id="user")  # the store is this client's alone

    async def _basic_settings(self, _: sdk.AuthContext) -> sdk.ServerSettings:
        own = self._settings
        return sdk.ServerSettings(
            issuer=own.issuer,
            resource=own.resource,
            scopes=own.scopes,
            authorization_params=own.parameters,
            assume_pkce_support=own.assume_pkce,
            allow_fixed_redirect_uri=self.has_own_client or bool(own.redirect_uri),
        )

    async def _server_settings(self, context: sdk.AuthContext) -> sdk.ServerSettings:
        own, settings = self._settings, await self._basic_settings(context)
        if not own.client_id:
            return settings
        client = sdk.RegisteredClient(
            issuer=own.issuer or await self._first_issuer(),
            client_id=own.client_id,
            client_secret=own.client_secret and await self._secret(own.client_secret),
            assertion_provider=self._client_assertion if own.private_key else None,
        )
        if own.grant == "authorization_code":
            return replace(settings, client=client)
        is_exchange = own.grant == "token_exchange"
        grant = sdk.jwt_bearer(self._exchange_id_token) if is_exchange else sdk.client_credentials
        return replace(settings, client=client, grant=grant, scopes=own.scopes or [])

    async def _first_issuer(self) -> str:
        """A configured client stays with the first issuer, so no server can redirect its secret."""
        client_id, notes = self._settings.client_id, self._logins.notes
        if (known := notes.get("issuer")) and known[0] == client_id:
            return str(known[1])
        discovery = await self._auth(self._basic_settings).discover()
        await self._logins.note(issuer=[client_id, discovery.authorization_server.issuer])
        return discovery.authorization_server.issuer

    async def _secret(self, name: str) -> str:
        secret = self._launch.settings.secrets[name].secret(name)
        return (await self._launch.snapshot.egress.secret_store.value(secret)).decode()

    async def _client_assertion(self, audience: str) -> str:
        """For `private_key_jwt` (RFC 7523). The key's type decides the algorithm."""
        import jwt
        from cryptography.hazmat.primitives.asymmetric import ec, rsa
        from cryptography.hazmat.primitives.serialization import load_pem_private_key

        pem, client_id = (
            await self._secret(self._settings.private_key or ""),
            self._settings.client_id,
        )
        try:
            key = load_pem_private_key(pem.encode(), None)
        except (ValueError, TypeError):
            why = "has an `oauth.private_key` that is not a PEM key without a password"
            raise RemoteError(self._launch.name, why) from None
        algorithm = "RS256" if isinstance(key, rsa.RSAPrivateKey) else "EdDSA"
        if isinstance(key, ec.EllipticCurvePrivateKey):
            algorithm = f"ES{min(key.key_size, 512)}"
        now = int(time.time())
        claims = {"iss": client_id, "sub": client_id, "aud": audience, "iat": now, "exp": now + 300}
        return jwt.encode(claims | {"jti": secrets.token_hex(16)}, pem, algorithm)

    async def _exchange_id_token(self, grant: sdk.GrantContext) -> str:
        """Trades the user's ID token for a grant to this server (RFC 8693)."""
        own = self._settings
        form = {
            "grant_type": "urn:ietf:params:oauth:grant-type:token-exchange",
            "requested_token_type": f"{_TOKEN_TYPE}id-jag",
            "subject_token_type": f"{_TOKEN_TYPE}id_token",
            "subject_token": await self._secret(own.id_token or ""),
            "audience": grant.issuer,
            "resource": grant.resource,
            "client_id": own.idp_client_id,
        } | ({"scope": " ".join(grant.scopes)} if grant.scopes else {})
        async with self._http_client() as client:
            response = await client.post(own.idp_token_url or "", data=form)
        try:
            return str(response.json()["access_token"])
        except (ValueError, KeyError, TypeError):
            why = f"got no grant from the identity provider (HTTP {response.status_code})"
            raise RemoteError(self._launch.name, f"{why}; check `oauth.id_token`") from None


class _Steps(sdk.OAuthSteps):
    async def discover(self, ctx: sdk.StepContext, /) -> sdk.Discovery:
        try:
            return await super().discover(ctx)
        except sdk.OAuthError as error:
            if error.reason != "issuer_mismatch":
                raise
            # Under 2025-03-26 the server itself serves the metadata, whatever issuer that names.
            lenient = replace(ctx.settings, skip_issuer_metadata_validation=True)
            found = await super().discover(replace(ctx, settings=lenient))
            if found.authorization_server.issuer != Url.parse(ctx.server_url).origin:
                raise
            return found

    async def get_client(
        self, ctx: sdk.StepContext, discovery: sdk.Discovery, scopes: Sequence[str], /
    ) -> sdk.RegisteredClient:
        # Some servers answer `invalid_grant` when they have forgotten the client. A login with
        # that client would end on an error page.
        if ctx.failure and ctx.failure.kind != "unavailable":
            ctx = replace(ctx, reusable_client=None)
        return await super().get_client(ctx, discovery, scopes)


class _Transport(httpx2.AsyncBaseTransport):
    """Sends the SDK's requests, each to a URL that a server chose, under our network rules."""

    def __init__(self, http: Http) -> None:
        self._http = http

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        ours = ("host", "content-length", "accept-encoding", "connection", "user-agent")
        headers = {name: value for name, value in request.headers.items() if name not in ours}
        body = await request.aread()
        try:
            url = Url.parse(str(request.url))
            async with self._http.request(request.method, url, headers, body) as response:
                is_stream = response.media_type == "text/event-stream"
                content = b"" if is_stream else await response.read(_MAX_BODY_BYTES)
        except (SandboxdError, ValueError) as error:
            raise httpx2.ConnectError("the request failed") from error
        fields = [(name, value.encode("latin-1")) for name, value in response.headers.items()]
        raw = [(name.encode(), value) for name, value in fields]
        return httpx2.Response(response.status, headers=raw, stream=httpx2.ByteStream(content))


def _http_client(http: Http) -> httpx2.AsyncClient:
    return httpx2.AsyncClient(transport=_Transport(http), trust_env=False)


def _without_api_advice(message: str) -> str:
    first, *others = shorten(message, 600).split(". ")
    return ". ".join([first, *(one for one in others if "=" not in one)]).rstrip(".")

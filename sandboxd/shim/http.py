"""MCP over Streamable HTTP. The daemon checks each request's bearer token."""

import ipaddress
import logging
import re
import socket
import sys
from dataclasses import dataclass
from functools import partial
from typing import Any

import anyio
import uvicorn
from mcp.server.auth.middleware.bearer_auth import AuthenticatedUser
from mcp.server.auth.provider import AccessToken
from mcp.server.streamable_http_manager import StreamableHTTPSessionManager
from mcp.server.transport_security import TransportSecurityMiddleware, TransportSecuritySettings
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.types import ASGIApp, Receive, Scope, Send

from sandboxd.base.errors import (
    DeniedError,
    HostError,
    RequestError,
    SandboxdError,
    UnauthenticatedError,
)
from sandboxd.base.paths import Dirs
from sandboxd.client.asynchronous import AsyncConnector
from sandboxd.client.connector import Connector, converted_errors
from sandboxd.rpc.v1 import trust_pb2
from sandboxd.rpc.v1.caller_pb2 import Caller
from sandboxd.rpc.v1.trust_pb2_grpc import TrustServiceStub
from sandboxd.shim import http_body
from sandboxd.shim.server import Shim, log_to

log = logging.getLogger(__name__)

_PATH = "/mcp"
_METADATA_PATH = "/.well-known/oauth-protected-resource"
_LOOPBACK_NAMES = ("localhost", "127.0.0.1", "[::1]")
_MAX_ESCAPED_BYTES = 6 * http_body.MAX_BYTES  # a body is written again as ASCII for the SDK
_MAX_SESSIONS = 512


@dataclass(frozen=True)
class Endpoint:
    address: str
    needs_token: bool
    more_hosts: list[str]
    more_origins: list[str]


def serve(dirs: Dirs, who: bytes, endpoint: Endpoint) -> None:
    """`who` is a serialized `Caller`."""
    log_to(sys.stderr)
    name, listener = _bind(endpoint)
    connector, caller = Connector(dirs), Caller.FromString(who)
    names = [*_LOOPBACK_NAMES, name, *endpoint.more_hosts]
    security = TransportSecuritySettings(
        allowed_hosts=[host + port for host in names for port in ("", ":*")],
        allowed_origins=[f"http://{host}{port}" for host in _LOOPBACK_NAMES for port in ("", ":*")]
        + [origin.rstrip("/") for origin in endpoint.more_origins],
    )
    log.info("serving MCP at http://%s:%d%s", name, listener.getsockname()[1], _PATH)
    anyio.run(
        _App(AsyncConnector(connector), caller, security, endpoint.needs_token).serve, listener
    )


def _bind(endpoint: Endpoint) -> tuple[str, socket.socket]:
    parts = re.fullmatch(r"(?:(\[[^\]]+\]|[^:/]*):)?([0-9]{1,5})", endpoint.address.strip())
    if not parts or int(parts[2]) > 65535:
        raise RequestError(f"--http takes PORT or HOST:PORT, not {endpoint.address!r}")
    name = parts[1] or "127.0.0.1"
    try:
        family = socket.AF_INET6 if name.startswith("[") else socket.AF_INET
        address = socket.getaddrinfo(name.strip("[]"), parts[2], family, socket.SOCK_STREAM)[0][4]
        if not endpoint.needs_token and not ipaddress.ip_address(address[0]).is_loopback:
            raise RequestError(f"--no-auth would let anyone who reaches {name} run tools")
        return name, socket.create_server(address, family=family)
    except (OSError, UnicodeError) as error:
        raise HostError(f"cannot listen on {endpoint.address}: {error}") from None


class _App:
    def __init__(
        self,
        daemon: AsyncConnector,
        caller: Caller,
        security: TransportSecuritySettings,
        needs_token: bool,
    ) -> None:
        self._daemon = daemon
        self._needs_token = needs_token
        self._security = TransportSecurityMiddleware(security)
        self._shim = Shim(daemon, caller)
        self._sessions = StreamableHTTPSessionManager(
            self._shim, max_request_body_size=_MAX_ESCAPED_BYTES, max_sessions=_MAX_SESSIONS
        )

    async def serve(self, listener: socket.socket) -> None:
        config = uvicorn.Config(
            self,
            lifespan="off",
            ws="none",
            log_config=None,
            proxy_headers=False,
            timeout_graceful_shutdown=1,
        )
        async with self._sessions.run():
            await uvicorn.Server(config).serve([listener])

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            handler = await self._route(Request(scope))
        except SandboxdError as error:
            # The cause may quote the config, and this caller is not known yet.
            log.error("%s", error)
            handler = PlainTextResponse("sandboxd cannot check tokens now; see its log", 503)
        await handler(scope, receive, send)

    async def _route(self, request: Request) -> ASGIApp:
        if refusal := await self._security.validate_request(request):
            return refusal
        path = request.scope["path"].rstrip("/")
        if self._needs_token and path.startswith(_METADATA_PATH):
            if metadata := (await self._metadata()).metadata_json:
                return Response(metadata, media_type="application/json")
        elif path == _PATH:
            refusal = await self._authenticate(request) if self._needs_token else None
            app = self._sessions.handle_request
            return refusal or (partial(http_body.serve, app) if request.method == "POST" else app)
        return PlainTextResponse(f"MCP is served at {_PATH}", 404)

    async def _authenticate(self, request: Request) -> Response | None:
        scheme, _, token = request.headers.get("authorization", "").partition(" ")
        token = token.strip()
        if scheme.lower() != "bearer" or not token:
            return await self._challenge(401, "", "send a token from `sandboxd tokens create`")
        try:
            holder = await self._ask("Authenticate", trust_pb2.AuthenticateRequest(token=token))
        except UnauthenticatedError as error:
            return await self._challenge(401, "invalid_token", str(error))
        except DeniedError as error:
            return await self._challenge(403, "insufficient_scope", str(error))
        # The SDK gives a session only to the principal that opened it.
        access = AccessToken(token=token, client_id=holder.principal, scopes=[])
        request.scope["user"] = AuthenticatedUser(access)
        return None

    async def _challenge(self, status: int, error: str, message: str) -> Response:
        oauth = await self._metadata()
        fields = {"error": error, "resource_metadata": oauth.metadata_url, "scope": oauth.scope}
        challenge = ", ".join(f'{name}="{value}"' for name, value in fields.items() if value)
        return PlainTextResponse(
            message, status, {"WWW-Authenticate": f"Bearer {challenge}".strip()}
        )

    async def _metadata(self) -> Any:
        return await self._ask("GetResourceMetadata", trust_pb2.GetResourceMetadataRequest())

    async def _ask(self, rpc: str, request: object) -> Any:
        stub = TrustServiceStub(await self._daemon.channel())
        with converted_errors():
            return await getattr(stub, rpc)(request)

"""The RPCs of the TCP listener. Each checks who is calling before it reads a request."""

import socket
import time
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any
from urllib.parse import quote

import grpc
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse

from sandboxd.base.errors import BusyError, DeniedError, SandboxdError, UnknownToolError
from sandboxd.base.events import event
from sandboxd.base.text import shorten
from sandboxd.daemon.daemon import Daemon
from sandboxd.daemon.methods import Method, methods
from sandboxd.daemon.requests import Context, Exchange, NotRunError
from sandboxd.rpc.convert import ACCEPTED, SERVICES

# All others are for the daemon's own user.
RPCS = {
    "SandboxService": ("ListTools", "CallTool", "Forward", "Run", "Connect"),
    "FunctionService": ("CallFunction",),
}
_HEALTH = "/grpc.health.v1.Health"
# Each may hold what flow control lets it send ahead, while its token is looked up.
_MAX_UNIDENTIFIED = 256
_MAX_HEALTH_CHECKS = 64  # the same, until the stranger reads its answer

Handler = Callable[[Context, Exchange], Awaitable[None]]


class RemoteService(grpc.GenericRpcHandler):
    def __init__(self, daemon: Daemon) -> None:
        self._daemon = daemon
        self._unidentified = self._health_checks = 0
        self._last_logged = 0.0
        self._accepted = ((ACCEPTED, quote(socket.gethostname())),)
        self._refusal = self._method(self._refuse, None)
        self._methods = {
            f"{_HEALTH}/Check": self._method(self._check_health, HealthCheckRequest),
            f"{_HEALTH}/Watch": self._method(self._watch_health, HealthCheckRequest),
        }
        for method in methods(daemon):
            if method.name in RPCS.get(method.service, ()):
                serve = partial(self._serve, method)
                self._methods[method.path] = self._method(serve, method.request)

    def service(self, details: grpc.HandlerCallDetails) -> Any:
        return self._methods.get(details.method, self._refusal)

    def _method(self, handler: Handler, request: Any) -> Any:
        async def method(_: object, context: Context) -> None:
            await self._daemon.requests.handle(context, partial(handler, context), is_remote=True)

        return grpc.stream_stream_rpc_method_handler(
            method, request and request.FromString, lambda response: response.SerializeToString()
        )

    async def _serve(self, method: Method, context: Context, exchange: Exchange) -> None:
        await self._identify(context, exchange)
        # A caller that holds its request back until now knows that nothing ran earlier.
        await context.send_initial_metadata(self._accepted)
        if (response := await method.serve(exchange)) is not None:
            await exchange.send(response)

    async def _refuse(self, context: Context, exchange: Exchange) -> None:
        await self._identify(context, exchange)
        raise DeniedError("this is not served over TCP; run the command on the daemon's machine")

    async def _identify(self, context: Context, exchange: Exchange) -> None:
        live = self._daemon.live_config
        if self._daemon.stopping.is_set():
            raise NotRunError("the daemon is stopping; try again")
        if self._unidentified >= _MAX_UNIDENTIFIED:
            raise NotRunError("the daemon is checking too many callers at once; try again")
        self._unidentified += 1
        try:
            await live.refresh()
            if live.error or not live.snapshot.config.settings.listen:
                raise NotRunError("the daemon's config is broken or lacks [listen]; see its log")
            exchange.peer = await self._daemon.gate.identities.of_peer(
                _token(context), _certificate_names(context), live.snapshot.config
            )
        except NotRunError:
            raise
        except SandboxdError as error:
            if time.monotonic() > self._last_logged + 1:  # a stranger must not fill the log
                self._last_logged = time.monotonic()
                event("caller_refused", peer=context.peer(), reason=shorten(str(error), 200))
            if isinstance(error, DeniedError):
                raise
            raise NotRunError("the daemon cannot check tokens now; see its log") from None
        finally:
            self._unidentified -= 1

    async def _check_health(self, context: Context, exchange: Exchange) -> None:
        """Anyone may ask. A stranger's request is not read, since it could be 64 MiB."""
        exchange.is_call = False
        if _token(context) is not None and self._daemon.is_ready:
            await self._identify(context, exchange)
            await _check_service_name(context)
        elif self._health_checks >= _MAX_HEALTH_CHECKS:
            raise BusyError("too many health checks wait to be read; try again")
        self._health_checks += 1
        try:
            await exchange.send(self._health())
        finally:
            self._health_checks -= 1

    async def _watch_health(self, context: Context, exchange: Exchange) -> None:
        await self._identify(context, exchange)
        await _check_service_name(context)
        exchange.is_call = False
        await exchange.send(self._health())
        await self._daemon.stopping.wait()
        await exchange.send(self._health())

    def _health(self) -> HealthCheckResponse:
        return HealthCheckResponse(status="SERVING" if self._daemon.is_ready else "NOT_SERVING")


async def _check_service_name(context: Context) -> None:
    if getattr(await context.read(), "service", "") not in ("", *SERVICES):
        raise UnknownToolError("unknown service")


def _token(context: Context) -> str | None:
    for key, value in context.invocation_metadata() or ():
        if key == "authorization":
            scheme, _, token = str(value).partition(" ")
            return token.strip() if scheme.lower() == "bearer" else ""
    return None


def _certificate_names(context: Context) -> list[str]:
    """gRPC has checked the certificate against `client_ca`, and without that it asks for none."""
    found = context.auth_context()
    keys = ("x509_subject_alternative_name", "x509_common_name")
    return [name.decode(errors="replace") for key in keys for name in found.get(key, ())]

"""The MCP server. The SDK does the framing, the handshakes and the checks of a request."""

import asyncio
import logging
from collections.abc import Hashable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from importlib.metadata import version
from typing import Any

import anyio
from mcp.server.context import CallNext, HandlerResult
from mcp.server.lowlevel import NotificationOptions, Server
from mcp.server.models import InitializationOptions
from mcp.shared.exceptions import MCPError
from mcp_types import (
    INTERNAL_ERROR,
    INVALID_PARAMS,
    METHOD_NOT_FOUND,
    RequestParams,
    SetLevelRequestParams,
    SubscriptionsListenRequestParams,
)

from sandboxd.base.errors import RequestError, SandboxdError, UnknownToolError, first_of
from sandboxd.client.asynchronous import AsyncConnector
from sandboxd.client.requests import as_json
from sandboxd.rpc.v1.caller_pb2 import Caller
from sandboxd.shim import tasks
from sandboxd.shim.host import Host
from sandboxd.shim.payloads import Json, failure, is_modern, load
from sandboxd.shim.questions import Context, capabilities, host_name

_CACHE_NOTHING = {"ttlMs": 0, "cacheScope": "private"}
# The relayed methods, each with the smallest result that the SDK accepts.
_RELAYED: dict[str, Json] = {
    "tools/list": {"tools": [], **_CACHE_NOTHING},
    "tools/call": {"content": []},
    "prompts/list": {"prompts": [], **_CACHE_NOTHING},
    "prompts/get": {"messages": []},
    "resources/list": {"resources": [], **_CACHE_NOTHING},
    "resources/templates/list": {"resourceTemplates": [], **_CACHE_NOTHING},
    "resources/read": {"contents": [], **_CACHE_NOTHING},
    "resources/subscribe": {},
    "resources/unsubscribe": {},
    "completion/complete": {"completion": {"values": []}},
}
# How long to wait for the servers' instructions. Hosts give `server/discover` only a few seconds.
_HANDSHAKE_SECONDS = {"initialize": 20.0, "server/discover": 1.5}
# `gemini mcp list`, which shows no instructions, and calls a server disconnected after 5 s.
_ONLY_PINGS = "mcp-test-client"
_RESOURCE_NOT_FOUND = -32002
_IDLE_TIME = 1800.0


@dataclass
class _Entry:
    host: Host
    requests: int = 0
    expiry: asyncio.TimerHandle | None = None


class Shim(Server[Any]):
    def __init__(self, daemon: AsyncConnector, caller: Caller) -> None:
        # VS Code files tools and saved approvals under this name.
        super().__init__(caller.only_server or "sandboxd", version=version("sandboxd"))
        self._daemon = daemon
        self._caller = caller
        self._hosts: dict[Hashable, _Entry] = {}
        for method in _RELAYED:
            self.add_request_handler(method, RequestParams, _empty_result)
        for method in tasks.METHODS:
            self.add_request_handler(method, RequestParams, self._about_tasks)
        self.add_request_handler("logging/setLevel", SetLevelRequestParams, self._set_level)
        self.add_request_handler(
            "subscriptions/listen", SubscriptionsListenRequestParams, self._listen
        )
        self.middleware.append(self._intercept)

    def create_initialization_options(self, *_: Any, **__: Any) -> InitializationOptions:
        changing = NotificationOptions(
            prompts_changed=True, resources_changed=True, tools_changed=True
        )
        return super().create_initialization_options(changing)

    def close(self) -> None:
        for key in list(self._hosts):
            self._forget(key)

    async def _intercept(self, ctx: Context, call_next: CallNext) -> HandlerResult:
        """Relays in middleware, because the SDK strips unknown fields from a handler's result."""
        envelope = await call_next(ctx)
        if ctx.request_id is None or not isinstance(envelope, dict):
            return envelope
        if ctx.method in _HANDSHAKE_SECONDS:
            return await self._opening(ctx, envelope)
        if ctx.method not in _RELAYED:
            return envelope
        result = await self._relay(ctx)
        if not is_modern(ctx.protocol_version):
            return result
        kept = {key: envelope[key] for key in ("resultType", *_CACHE_NOTHING) if key in envelope}
        meta = result.get("_meta")
        return (
            kept | result | {"_meta": (meta if isinstance(meta, dict) else {}) | envelope["_meta"]}
        )

    async def _relay(self, ctx: Context) -> Json:
        try:
            with self._host(ctx) as host:
                return await host.relay(ctx, self._caller_of(ctx))
        except ExceptionGroup as group:
            raise first_of(group) from None
        except RequestError as error:
            missing = isinstance(error, UnknownToolError) and ctx.method.startswith("resources/")
            own_code = missing and not is_modern(ctx.protocol_version)
            raise MCPError(
                _RESOURCE_NOT_FOUND if own_code else INVALID_PARAMS, str(error)
            ) from None
        except SandboxdError as error:
            if ctx.method != "tools/call":
                raise MCPError(INTERNAL_ERROR, f"sandboxd: {error}") from None
            return failure(error)

    async def _opening(self, ctx: Context, envelope: Json) -> Json:
        """With the servers' instructions and extensions."""
        if envelope.get("protocolVersion") == tasks.REVISION:
            envelope["capabilities"]["tasks"] = tasks.CAPABILITY
        if ctx.method == "initialize" and (ctx.params or {})["clientInfo"]["name"] == _ONLY_PINGS:
            return envelope
        patience = anyio.move_on_after(_HANDSHAKE_SECONDS[ctx.method])
        with suppress(SandboxdError), patience, self._host(ctx) as host:
            listing = await host.listing(self._caller_of(ctx))
            envelope["capabilities"] |= load(listing.capabilities_json)
            envelope |= {"instructions": listing.instructions} if listing.instructions else {}
        return envelope

    async def _about_tasks(self, ctx: Context, _: RequestParams) -> Json:
        if ctx.protocol_version != tasks.REVISION:
            raise MCPError(METHOD_NOT_FOUND, "Method not found", ctx.method)
        with self._host(ctx) as host:
            return await host.tasks.handle(ctx)

    async def _set_level(self, ctx: Context, params: SetLevelRequestParams) -> None:
        with self._host(ctx) as host:
            host.log_level = params.level

    async def _listen(
        self, ctx: Context, params: SubscriptionsListenRequestParams
    ) -> HandlerResult:
        with self._host(ctx) as host:
            return await host.listen(ctx, self._caller_of(ctx), params)

    def _caller_of(self, ctx: Context) -> Caller:
        caller = Caller(capabilities_json=as_json(capabilities(ctx)), host_name=host_name(ctx))
        caller.MergeFrom(self._caller)
        if bearer := _bearer(ctx):
            caller.token = bearer.token
        return caller

    @contextmanager
    def _host(self, ctx: Context) -> Iterator[Host]:
        """The request's Host: one for each session, or for each token if there are no sessions."""
        session = None if is_modern(ctx.protocol_version) else ctx.session
        # The SDK has no public way to learn that a session has ended.
        connection = session and session._connection
        key = id(connection) if connection else (bearer := _bearer(ctx)) and bearer.client_id
        if key not in self._hosts:
            self._hosts[key] = _Entry(Host(self._daemon, self._caller_of(ctx), session))
            if connection:
                connection.exit_stack.callback(self._forget, key)
        entry = self._hosts[key]
        entry.requests += 1
        if entry.expiry:
            entry.expiry.cancel()
        try:
            yield entry.host
        finally:
            entry.requests -= 1
            if ctx.request and not session and not entry.requests:
                entry.expiry = asyncio.get_running_loop().call_later(_IDLE_TIME, self._forget, key)

    def _forget(self, key: Hashable) -> None:
        if entry := self._hosts.pop(key, None):
            entry.host.close()


async def _empty_result(ctx: Context, _: RequestParams) -> Json:
    return {**_RELAYED[ctx.method], "resultType": "complete"}


def _bearer(ctx: Context) -> Any:
    """The request's access token, if the HTTP front end checked one."""
    user = ctx.request and ctx.request.scope.get("user")
    return user.access_token if user else None


def log_to(stream: Any) -> None:
    def unless_told_to_host(record: logging.LogRecord) -> bool:
        return not (record.exc_info and isinstance(record.exc_info[1], MCPError))

    handler = logging.StreamHandler(stream)
    handler.addFilter(unless_told_to_host)
    logging.basicConfig(format="sandboxd: %(message)s", handlers=[handler])
    logging.getLogger("sandboxd").setLevel(logging.INFO)

"""Relays one MCP host's requests to the daemon, and the daemon's notifications back."""

import logging
from contextlib import suppress
from functools import partial
from typing import Any, get_args

import anyio
from mcp.server.session import ServerSession
from mcp.server.subscriptions import (
    InMemorySubscriptionBus,
    ListenHandler,
    PromptsListChanged,
    ResourcesListChanged,
    ResourceUpdated,
    ServerEvent,
    ToolsListChanged,
)
from mcp.shared.exceptions import MCPError
from mcp_types import (
    CLIENT_CAPABILITIES_META_KEY,
    CLIENT_INFO_META_KEY,
    INTERNAL_ERROR,
    INVALID_PARAMS,
    LOG_LEVEL_META_KEY,
    PROTOCOL_VERSION_META_KEY,
    LoggingLevel,
    Notification,
    RequestId,
    SubscriptionsListenRequestParams,
    SubscriptionsListenResult,
)

from sandboxd.base.errors import RequestError, SandboxdError
from sandboxd.client import requests
from sandboxd.client.asynchronous import AsyncConnector
from sandboxd.client.results import CallResult
from sandboxd.rpc.convert import report_from_wire
from sandboxd.rpc.v1 import sandboxd_pb2 as wire
from sandboxd.rpc.v1.caller_pb2 import Caller
from sandboxd.shim import payloads, questions, tasks
from sandboxd.shim.daemon_connection import DaemonConnection, PendingRequest
from sandboxd.shim.framing import with_surrogates
from sandboxd.shim.payloads import Json, error_object, is_modern, load
from sandboxd.shim.questions import Context, WaitingCalls

log = logging.getLogger(__name__)

_LEVELS = get_args(LoggingLevel)
# These describe the hop between the host and the shim.
_ENVELOPE = (PROTOCOL_VERSION_META_KEY, CLIENT_CAPABILITIES_META_KEY, CLIENT_INFO_META_KEY)
_NOT_FORWARDED = ("_meta", "requestState", "inputResponses")
_LIST_CHANGES: dict[str, ServerEvent] = {
    "notifications/tools/list_changed": ToolsListChanged(),
    "notifications/prompts/list_changed": PromptsListChanged(),
    "notifications/resources/list_changed": ResourcesListChanged(),
}


class Host:
    """One MCP host. Before 2026-07-28 it has a `session`; later ones use `subscriptions/listen`."""

    def __init__(
        self, daemon: AsyncConnector, caller: Caller, session: ServerSession | None
    ) -> None:
        self.log_level: str | None = None  # until the host sets one
        self._session = session
        self._connection = DaemonConnection(daemon, caller, self._announce)
        self._waiting = WaitingCalls(self._connection)
        self.tasks = tasks.Tasks(self._connection)
        self._bus = InMemorySubscriptionBus()
        self._listen = ListenHandler(self._bus)
        self._problems: set[str] = set()

    @property
    def _level(self) -> str:
        return self.log_level or _LEVELS[0]

    def close(self) -> None:
        self._listen.close()
        self.tasks.close()
        self._connection.close()

    async def listing(self, caller: Caller) -> wire.ListToolsResponse:
        self._connection.caller = caller
        listing = await self._connection.list_tools(caller)
        for problem in sorted(set(listing.problems) - self._problems):
            log.warning("%s", problem)
        self._problems = set(listing.problems)
        return listing

    async def relay(self, ctx: Context, caller: Caller) -> Json:
        if ctx.method == "tools/list":
            tools = map(load, (await self.listing(caller)).tools_json)
            return {"tools": [payloads.tool_for(ctx.protocol_version, tool) for tool in tools]}
        self._connection.caller = caller

        def begin() -> PendingRequest:
            return self._connection.start(_request(ctx, caller, self.log_level))

        if tasks.is_wanted(ctx):
            notify = partial(self._notify, ctx, related=False)
            return self.tasks.start(ctx, begin, notify, _task_result)
        pending = self._waiting.resume(ctx) or begin()
        try:
            end = await self._follow(ctx, pending)
            if isinstance(end, wire.Question):
                return self._waiting.hold(ctx, pending, end)
        except BaseException:
            pending.cancel()
            raise
        if isinstance(end, Exception):
            raise end
        return payloads.result_for(ctx.protocol_version, _result(end))

    async def listen(
        self, ctx: Context, caller: Caller, params: SubscriptionsListenRequestParams
    ) -> SubscriptionsListenResult:
        with suppress(SandboxdError):  # still listen, to hear when a broken config is fixed
            await self.listing(caller)
        for uri in params.notifications.resource_subscriptions or ():
            subscribe = wire.ForwardRequest(
                caller=caller,
                method="resources/subscribe",
                params_json=requests.as_json({"uri": uri}),
            )
            await self._follow(ctx, self._connection.start(subscribe))
        return await self._listen(ctx, params)

    async def _follow(
        self, ctx: Context, pending: PendingRequest
    ) -> wire.Reply | wire.Question | Exception:
        """Relays a request's events until the one that ends it, which it returns."""
        end = None
        async with anyio.create_task_group() as asking:
            while end is None:
                event = await pending.events.get()
                if isinstance(event, wire.Notification):
                    await self._notify(ctx, event)
                elif not isinstance(event, wire.Question):
                    end = event
                elif not questions.can_answer(ctx, event):
                    self._connection.refuse(event, error_object("the host cannot answer this"))
                elif is_modern(ctx.protocol_version):
                    return event
                else:
                    asking.start_soon(questions.ask_during_call, ctx, self._connection, event)
            asking.cancel_scope.cancel()
        assert end is not None
        return end

    async def _notify(
        self, ctx: Context, notification: wire.Notification, *, related: bool = True
    ) -> None:
        """`related`: the host's request is still open."""
        params, meta = load(notification.params_json), _meta(ctx)
        if notification.method == "notifications/progress":
            params["progressToken"] = meta.get("progressToken")
            wanted = params["progressToken"] is not None
        elif notification.method == "notifications/message":
            wanted = _at_least(
                params, self._level if self._session else meta.get(LOG_LEVEL_META_KEY)
            )
        elif notification.method == "notifications/tasks/status":
            wanted = False  # of a task that the host did not ask for
        else:
            return await self._announce(notification)
        if wanted:
            await _send(
                ctx.session, notification.method, params, ctx.request_id if related else None
            )
        return None

    async def _announce(self, notification: wire.Notification) -> None:
        """Relays a notification that belongs to no request."""
        with suppress(MCPError):
            params = load(notification.params_json)
            if self._session:
                if notification.method != "notifications/message" or _at_least(params, self._level):
                    await _send(self._session, notification.method, params)
            elif notification.method in _LIST_CHANGES:
                await self._bus.publish(_LIST_CHANGES[notification.method])
            elif notification.method == "notifications/resources/updated":
                await self._bus.publish(ResourceUpdated(uri=str(params.get("uri"))))


def _meta(ctx: Context) -> Json:
    meta = (ctx.params or {}).get("_meta") or {}
    return {key: value for key, value in meta.items() if key not in _ENVELOPE}


def _request(
    ctx: Context, caller: Caller, log_level: str | None
) -> wire.CallToolRequest | wire.ForwardRequest:
    params, meta = ctx.params or {}, _meta(ctx)
    meta |= {LOG_LEVEL_META_KEY: log_level} if log_level else {}
    if ctx.method == "tools/call":
        call = requests.tool_call(
            caller, params["name"], params.get("arguments"), meta, None, False
        )
        call.arguments_json = with_surrogates(call.arguments_json)
        call.meta_json = with_surrogates(call.meta_json)
        return call
    forwarded = {key: value for key, value in params.items() if key not in _NOT_FORWARDED}
    if meta:
        forwarded["_meta"] = meta
    return wire.ForwardRequest(
        caller=caller, method=ctx.method, params_json=with_surrogates(requests.as_json(forwarded))
    )


def _result(reply: wire.Reply) -> Json:
    if reply.HasField("error_json"):
        error = load(reply.error_json)
        code = error.get("code")
        code = code if type(code) is int else INTERNAL_ERROR
        raise MCPError(code, str(error.get("message")), error.get("data"))
    result = load(reply.result_json)
    if not reply.HasField("report"):
        return result
    return CallResult(result, report_from_wire(reply.report)).to_json()


def _task_result(end: wire.Reply | Exception) -> Json:
    if isinstance(end, RequestError):
        raise MCPError(INVALID_PARAMS, str(end))
    if isinstance(end, Exception):
        return payloads.failure(end)
    return payloads.result_for(tasks.REVISION, _result(end))


def _at_least(message: Json, level: object) -> bool:
    return level in _LEVELS and message.get("level") in _LEVELS[_LEVELS.index(level) :]


async def _send(
    session: ServerSession, method: str, params: Json, about: RequestId | None = None
) -> None:
    raw: Any = Notification[Json | None, str](method=method, params=params or None)
    await session.send_notification(raw, about)

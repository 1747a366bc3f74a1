"""The client's side of MCP, in whichever revision the server speaks."""

import json
from collections.abc import Awaitable, Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import anyio

from sandboxd.base.text import printable, shorten
from sandboxd.call.connection import INTERNAL_ERROR, Json, NoAnswerError
from sandboxd.parsing.arguments import as_object
from sandboxd.servers.failure import ProtocolError
from sandboxd.servers.listing import KINDS, LIST_TOOLS, Listing
from sandboxd.servers.protocol.jsonrpc import METHOD_NOT_FOUND, PROGRESS, Peer
from sandboxd.servers.protocol.roots import LIST_ROOTS, Roots
from sandboxd.servers.protocol.transport import Failed, Transport

_LEGACY, MODERN = "2025-11-25", "2026-07-28"
_RESERVED = "io.modelcontextprotocol/"
_IDENTITY = {"name": "sandboxd", "version": "1"}
# What a server may ask the host, and the capability that each needs.
_QUESTIONS = {
    "elicitation/create": "elicitation",
    "sampling/createMessage": "sampling",
    LIST_ROOTS: "roots",
}
_ABOUT_A_CALL = (
    *(PROGRESS, "notifications/message"),
    *("notifications/elicitation/complete", "notifications/tasks/status"),
)
# The keys of `_meta` that are about one hop. An extension's keys have the same prefix.
_OF_ONE_HOP = tuple(
    _RESERVED + key
    for key in ("protocolVersion", "client", "logLevel", "related-task", "subscriptionId")
)
_HOST_SECONDS = 5.0  # to list its roots
_SERVER_SECONDS = 1.0  # to take a new level or new roots
_APPLY_SECONDS = 0.1  # nothing says when a server has begun to use the roots that it was sent
_MAX_OPEN_QUESTIONS = 8
_MAX_ROUNDS = 32
_MAX_PAGES = 1000
_MAX_ENTRIES = 10_000
_MAX_LIST_BYTES = 8 << 20
_MAX_INSTRUCTIONS = 64 << 10


class ServerExited(Exception):
    """The server's output ended before its reply."""


@dataclass(frozen=True)
class CallerChannel:
    """Whoever made the call."""

    notify: Callable[[str, Json], Awaitable[None]]
    ask: Callable[[str, Json], Awaitable[Json]]


class Session:
    """Raises ServerExited and ProtocolError. `notice` gets the notifications about no call."""

    def __init__(
        self,
        transport: Transport,
        declared: Json,
        notice: Callable[[str, Json], None],
        roots: Roots | None = None,
    ) -> None:
        self.peer = Peer(transport, self._deal_with)
        self._declared = declared
        self._notice = notice
        self.is_modern = False
        self._opening: Json = {}
        self._subscriptions: dict[str, int] = {}
        self._roots = roots or Roots()
        self._known_roots: Json | None = None  # set once the server has asked for them
        self._roots_taken = anyio.Event()
        self._log_level: object = None
        self._task_tools: set[str] = set()  # those that refuse a plain call

    async def open(self, revision: str | None) -> None:
        # The handshake comes first: every server answers it, while some older ones ignore or
        # die of a request that they don't know.
        reply: Json = {}
        if revision != MODERN:
            hello = {"capabilities": self._declared, "clientInfo": _IDENTITY}
            reply = await self._ask("initialize", hello | {"protocolVersion": revision or _LEGACY})
        if "result" in reply:
            self.peer.send({"method": "notifications/initialized"})
        elif revision in (None, MODERN):
            self.is_modern = True
            discovered = await self._ask("server/discover", {})
            reply = discovered if "result" in discovered else reply or discovered
        self._opening = _result("the handshake", reply)

    async def list_all(self, methods: Iterable[str] = KINDS) -> Listing:
        capabilities = as_object(self._opening.get("capabilities"))
        # Tools are asked for regardless, since hand-written servers often forget to declare them.
        wanted = [m for m in methods if m == LIST_TOOLS or KINDS[m].capability in capabilities]
        text = self._opening.get("instructions")
        instructions = text[:_MAX_INSTRUCTIONS] if isinstance(text, str) else ""
        lists = {m: await self._list(m, KINDS[m].capability in capabilities) for m in wanted}
        modern = as_object(self._opening.get("_meta")).get(f"{_RESERVED}serverInfo")
        version = as_object(self._opening.get("serverInfo", modern)).get("version", "")
        if LIST_TOOLS in lists:
            self._task_tools = {name for name, one in lists[LIST_TOOLS].items() if _needs_task(one)}
        version, extensions = printable(str(version)[:64]), extensions_in(capabilities)
        return Listing(instructions, lists, version=version, extensions=extensions)

    def follow_lists(self) -> None:
        """An older server tells of changed lists unasked."""
        if self.is_modern:
            self._listen({f"{kind.capability}ListChanged": True for kind in KINDS.values()})

    async def call(self, method: str, params: Json, meta: Json, channel: CallerChannel) -> Json:
        """The reply, which has a `result` or an `error`."""
        if self.is_modern and method in ("resources/subscribe", "resources/unsubscribe"):
            return self._subscribe(params["uri"], method == "resources/subscribe")
        passed = {k: v for k, v in meta.items() if not k.startswith(("sandboxd/", *_OF_ONE_HOP))}
        if self.is_modern:
            passed[f"{_RESERVED}logLevel"] = meta.get(f"{_RESERVED}logLevel", "debug")
        else:
            await self._set_level(meta.get(f"{_RESERVED}logLevel"))
            await self._update_roots(channel)
        params = params | {"_meta": passed}
        if method == "tools/call" and not self.is_modern and params.get("name") in self._task_tools:
            return await self._call_as_task(params, channel)
        retry: Json = {}
        for _ in range(_MAX_ROUNDS):
            reply = await self._ask(method, params | retry, channel)
            result = reply.get("result", {})
            if result.get("resultType") != "input_required":
                return reply
            retry = {"requestState": result["requestState"]} if "requestState" in result else {}
            try:
                for key, question in as_object(result.get("inputRequests")).items():
                    answer = await self._put(as_object(question), channel)
                    retry.setdefault("inputResponses", {})[key] = answer
            except NoAnswerError as refusal:
                why = f"the server's question got no answer: {refusal}"
                return {"error": {"code": INTERNAL_ERROR, "message": why}}
        raise ProtocolError(f"asked for more input {_MAX_ROUNDS} times in one call")

    async def _call_as_task(self, params: Json, channel: CallerChannel) -> Json:
        """The whole task is one call, so its limits and its record cover all of the work."""
        reply = await self._ask("tools/call", params | {"task": {}}, channel)
        if "taskId" not in (task := as_object(reply.get("result", {}).get("task"))):
            return reply
        named = {"taskId": task["taskId"]}
        try:
            reply = await self._ask("tasks/result", named, channel)
        except BaseException:
            self.peer.post("tasks/cancel", named)
            raise
        return {key: _without_task(body) for key, body in reply.items()}

    async def _set_level(self, level: object) -> None:
        """Before 2026-07-28 the level belongs to the session, which may be new with each call."""
        logs = "logging" in as_object(self._opening.get("capabilities"))
        if logs and level not in (None, self._log_level):
            self._log_level = level
            with anyio.move_on_after(_SERVER_SECONDS):
                await self._ask("logging/setLevel", {"level": level})

    async def _update_roots(self, channel: CallerChannel) -> None:
        """Tells a server that uses roots if the host's are no longer the ones that it was given."""
        if (known := self._known_roots) is None:
            return
        with anyio.move_on_after(_HOST_SECONDS), suppress(NoAnswerError):
            await self._put({"method": LIST_ROOTS}, channel)
        if _uris(self._known_roots) != _uris(known):
            self._roots_taken = anyio.Event()
            self.peer.send({"method": "notifications/roots/list_changed"})
            with anyio.move_on_after(_SERVER_SECONDS):
                await self._roots_taken.wait()
                await anyio.sleep(_APPLY_SECONDS)

    async def _ask(self, method: str, params: Json, channel: CallerChannel | None = None) -> Json:
        reply = None
        params = self._stamped(params)
        with self.peer.exchange(method, params, is_call=bool(channel)) as messages:
            async with anyio.create_task_group() as questions:
                open_questions: set[int | str] = set()
                async for message in messages:
                    if "method" not in message:
                        reply = message
                        break
                    if "id" not in message:
                        if channel:
                            await channel.notify(message["method"], message["params"])
                    elif not channel or len(open_questions) >= _MAX_OPEN_QUESTIONS:
                        self.peer.refuse(message, "nobody can be asked just now")
                    elif message["id"] not in open_questions:
                        open_questions.add(message["id"])
                        questions.start_soon(self._answer, message, channel, open_questions)
                questions.cancel_scope.cancel()
        if reply is None:
            raise self.peer.fault or ServerExited
        if isinstance(reply, Failed):
            raise reply.error
        for key in ("error", "result"):
            if isinstance(reply.get(key), dict):
                return {key: reply[key]}
        raise ProtocolError(f"answered {method} with neither a result nor an error")

    async def _answer(
        self, question: Json, channel: CallerChannel, open_ones: set[int | str]
    ) -> None:
        answer = {"error": NoAnswerError.because("the call has ended").error}
        try:
            answer = {"result": await self._put(question, channel)}
        except NoAnswerError as refusal:
            answer = {"error": refusal.error}
        finally:
            open_ones.discard(question["id"])
            self.peer.send({"id": question["id"], **answer})

    async def _put(self, question: Json, channel: CallerChannel) -> Json:
        method = str(question.get("method"))
        if _QUESTIONS.get(method) not in self._declared:
            why = f"{shorten(method, 80)} is not available; the host or the config doesn't allow it"
            raise NoAnswerError({"code": METHOD_NOT_FOUND, "message": why})
        answer = await channel.ask(method, _without_task(as_object(question.get("params"))))
        if method == LIST_ROOTS:
            answer = self._known_roots = self._roots.narrowed(answer)
        return answer

    def _deal_with(self, message: Json) -> bool:
        if "id" in message:
            if message["method"] == LIST_ROOTS and "roots" in self._declared:
                return self._answer_roots(message)
            if message["method"] == "ping":
                self.peer.send({"id": message["id"], "result": {}})
            return bool(message["method"] == "ping")
        if message["method"] not in _ABOUT_A_CALL:
            self._notice(message["method"], message["params"])
        return message["method"] not in _ABOUT_A_CALL

    def _answer_roots(self, request: Json) -> bool:
        """False if it is left to a call, which can ask the host."""
        if self.peer.is_in_call:
            return False
        self._known_roots = self._known_roots or self._roots.assumed()
        self.peer.send({"id": request["id"], "result": self._known_roots})
        self._roots_taken.set()
        return True

    async def _list(self, method: str, declared: bool) -> dict[str, Json]:
        kind, size = KINDS[method], 0
        entries: dict[str, Json] = {}
        params: Json = {}
        for _ in range(_MAX_PAGES):
            reply = await self._ask(method, params)
            # Tools stay usable when, say, the database whose tables are the resources is down.
            is_needed = method == LIST_TOOLS and declared and params.get("cursor") != ""
            if "error" in reply and not is_needed:
                return entries
            page = _result(method, reply)
            size, before = size + len(json.dumps(page)), len(entries) if params else -1
            for entry in found if isinstance(found := page.get(kind.key), list) else ():
                if isinstance(name := as_object(entry).get(kind.identifier), str):
                    entries.setdefault(name, entry)
            if len(entries) > _MAX_ENTRIES or size > _MAX_LIST_BYTES:
                raise ProtocolError(
                    f"answers {method} with more than {_MAX_ENTRIES:,} entries or 8 MiB"
                )
            # An empty cursor is a cursor, though some servers end each page with one.
            cursor = page.get("nextCursor")
            if cursor is None or (
                cursor == "" and (len(entries) == before or params.get("cursor") == "")
            ):
                return entries
            params = {"cursor": cursor}
        raise ProtocolError(f"answers {method} with more than {_MAX_PAGES:,} pages")

    def _stamped(self, params: Json) -> Json:
        if not self.is_modern:
            return params
        ours = {
            f"{_RESERVED}protocolVersion": MODERN,
            f"{_RESERVED}clientCapabilities": self._declared,
            f"{_RESERVED}clientInfo": _IDENTITY,
        }
        return params | {"_meta": params.get("_meta", {}) | ours}

    def _listen(self, wanted: Json) -> int:
        return self.peer.post("subscriptions/listen", self._stamped({"notifications": wanted}))

    def _subscribe(self, uri: str, wanted: bool) -> Json:
        if earlier := self._subscriptions.pop(uri, None):
            self.peer.cancel(earlier)
        if wanted:
            self._subscriptions[uri] = self._listen({"resourceSubscriptions": [uri]})
        return {"result": {}}


def extensions_in(capabilities: Mapping[str, Any]) -> Json:
    """Those of a client's or a server's capabilities that sandboxd only passes on."""
    found = {key: dict(as_object(capabilities.get(key))) for key in ("extensions", "experimental")}
    found["extensions"].pop(f"{_RESERVED}tasks", None)  # a task would outlast its sandbox
    return {key: value for key, value in found.items() if value}


def _needs_task(tool: Json) -> bool:
    return as_object(tool.get("execution")).get("taskSupport") == "required"


def _without_task(body: Json) -> Json:
    """The host does not know the server's task."""
    meta = dict(as_object(body.get("_meta")))
    if meta.pop(f"{_RESERVED}related-task", None) is None:
        return body
    return {k: v for k, v in body.items() if k != "_meta"} | ({"_meta": meta} if meta else {})


def _uris(answer: Json | None) -> list[object]:
    return [root.get("uri") for root in (answer or {}).get("roots", ())]


def _result(what: str, reply: Json) -> Json:
    if "error" in reply:
        raise ProtocolError(
            f"refused {what}: {printable(shorten(str(reply['error'].get('message')), 400))}"
        )
    return as_object(reply["result"])

"""One MCP session with a remote server, from its handshake to its end."""

import json
import logging
import secrets
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace

import anyio
from anyio.abc import TaskGroup, TaskStatus

from sandboxd.audit.format import START
from sandboxd.base.report import Outcome, Usage
from sandboxd.base.tasks import background_tasks
from sandboxd.call.connection import Json
from sandboxd.call.result import Result
from sandboxd.egress.traffic import TrafficCounter
from sandboxd.servers.activity import ActivityLog
from sandboxd.servers.failure import ProtocolError, ServerError
from sandboxd.servers.launch import Launch
from sandboxd.servers.listing import KINDS, LIST_TOOLS, Listing
from sandboxd.servers.protocol.session import MODERN, CallerChannel, ServerExited, Session
from sandboxd.servers.remote.endpoint import Endpoint
from sandboxd.servers.remote.errors import (
    LoginNeededError,
    NoReplyError,
    RemoteError,
    SessionExpiredError,
)
from sandboxd.servers.remote.http import traffic
from sandboxd.servers.remote.http_sse import HttpSse
from sandboxd.servers.remote.login_store import LoginStore
from sandboxd.servers.remote.streamable_http import StreamableHttp
from sandboxd.servers.remote.transport import HttpTransport

OWN_MARK = f"sandboxd/{secrets.token_hex(8)}"

_CLOSE_SECONDS = 1.0

log = logging.getLogger(__name__)


class RemoteSession:
    """Its methods raise SandboxdError. `notice` gets the notifications that are about no call."""

    def __init__(
        self,
        launch: Launch,
        logins: LoginStore,
        activity: ActivityLog,
        notice: Callable[[str, Json], None],
    ) -> None:
        self.launch, self.endpoint = launch, Endpoint(launch, logins)
        self.listing = Listing("", {})
        self.opened_at = anyio.current_time()
        self._activity, self._notice = activity, notice
        self._background = TrafficCounter(None)
        self._users = 0
        self._ending = False
        self._done = anyio.Event()
        self._transport: HttpTransport | None = None

    @property
    def is_alive(self) -> bool:
        if self._ending or not self._transport:
            return False
        return not (self._transport.expired.is_set() or self._session.peer.ended.is_set())

    async def open(self, tasks: TaskGroup) -> None:
        """Shakes hands and lists everything. The session then lasts in `tasks` until `end`."""
        launch = self.launch
        launch.admit()
        entry = await self._activity.begin(launch, START)
        result = Result(Outcome.CANCELLED, reason="it was no longer needed")
        try:
            self._tasks: TaskGroup = await tasks.start(self._run)
            with self._in_use(), anyio.move_on_after(launch.settings.startup_time):
                await self._shake_hands()
                await self.relist(KINDS)
                self._session.follow_lists()
                result = Result(Outcome.OK)
                return
            raise RemoteError(launch.name, "did not answer within its `startup_time`")
        except ServerError as error:
            result = Result(Outcome.FAILED, reason=error.reason, denials=error.denials)
            if isinstance(error, NoReplyError):  # no call has been made yet
                raise error.of_no_call() from None
            raise
        except Exception as error:
            result = Result.of_error(error)
            raise
        finally:
            if result.outcome is not Outcome.OK:
                self.end()
            with anyio.CancelScope(shield=True):
                result = measured(result, self._background, self.opened_at)
                await self._activity.end(entry, launch, result)

    def end(self) -> None:
        """Once the calls in progress have ended."""
        self._ending = True
        if not self._users:
            self._done.set()

    async def relist(self, methods: Iterable[str]) -> None:
        lists: dict[str, dict[str, Json]] = {}
        newest = self.listing
        with self._in_use():
            for method in methods:
                try:
                    found = await self._session.list_all([method])
                except RemoteError as error:
                    # Tools stay usable if, say, the token's scopes do not cover resources.
                    if method == LIST_TOOLS or isinstance(error, SessionExpiredError):
                        raise
                    lists[method] = dict(self.listing.lists.get(method, {}))
                else:
                    newest = found
                    lists |= {key: dict(entries) for key, entries in found.lists.items()}
        if self._session.is_modern and LIST_TOOLS in lists:
            lists[LIST_TOOLS] = self._with_valid_headers(lists[LIST_TOOLS])
        listing = replace(newest, lists={**self.listing.lists, **lists}, _pinned={})
        if listing != self.listing:
            self.listing = listing

    async def call(
        self, method: str, params: Json, meta: Json, channel: CallerChannel, counter: TrafficCounter
    ) -> Json:
        """The reply, which has a `result` or an `error`."""
        with self._in_use(counter):
            return await self._session.call(method, params, meta, channel)

    @contextmanager
    def _in_use(self, counter: TrafficCounter | None = None) -> Iterator[None]:
        self._users += 1
        before = traffic.set(counter or self._background)
        try:
            yield
        except ProtocolError as error:
            raise ServerError(f"server {self.launch.name!r} {error}") from None
        except ServerExited:
            raise NoReplyError(self.launch.name, "lost its session before it replied") from None
        finally:
            traffic.reset(before)
            self._users -= 1
            if self._ending:
                self.end()

    async def _run(self, task_status: TaskStatus[TaskGroup] = anyio.TASK_STATUS_IGNORED) -> None:
        traffic.set(self._background)
        try:
            async with background_tasks() as tasks:
                task_status.started(tasks)
                try:
                    await self._done.wait()
                finally:
                    await self._close_transport()
        finally:
            self.endpoint.http.prune(everything=True)
        if not self._background.is_empty:
            result = measured(Result(Outcome.OK), self._background, self.opened_at)
            await self._activity.add(self.launch, result, self.launch.snapshot.egress.scrub)

    async def _close_transport(self) -> None:
        if self._transport:
            with anyio.move_on_after(_CLOSE_SECONDS, shield=True):
                await self._transport.close()

    async def _shake_hands(self) -> None:
        """Tries Streamable HTTP and then HTTP+SSE, as the spec tells a client to."""
        settings, first = self.launch.settings, None
        attempts: list[tuple[str, str | None]] = [
            ("http", settings.revision),
            ("sse", settings.revision),
        ]
        if not settings.revision:  # a newer server may refuse `initialize` with a bare 400
            attempts.append(("http", MODERN))
        for kind, revision in attempts:
            if settings.transport not in (None, kind):
                continue
            await self._close_transport()
            try:
                return await self._open_transport(kind, revision)
            except LoginNeededError:
                raise
            except (RemoteError, ProtocolError) as error:
                first = first or error
                if isinstance(first, RemoteError) and first.status not in (200, 400, 404, 405):
                    break
        assert first
        raise first

    async def _open_transport(self, kind: str, revision: str | None) -> None:
        shared = (self.endpoint, self._tasks, self._background)
        transport = HttpSse(*shared) if kind == "sse" else StreamableHttp(*shared, self._schema_of)
        self._transport = transport
        self._session = Session(transport, self._capabilities(), self._notice)
        self._tasks.start_soon(self._session.peer.read)
        await transport.open()
        await self._session.open(revision)

    def _capabilities(self) -> Json:
        """A server on this machine may be our own `sandboxd mcp --http`, which hands them back."""
        declared: Json = json.loads(self.launch.declared)
        return declared | ({"experimental": {OWN_MARK: {}}} if self.endpoint.url.is_local else {})

    def _schema_of(self, tool: str) -> object:
        return self.listing.tools.get(tool, {}).get("inputSchema")

    def _with_valid_headers(self, tools: dict[str, Json]) -> dict[str, Json]:
        """2026-07-28 has a client drop a tool whose `x-mcp-header` is invalid."""
        from mcp.shared.inbound import find_invalid_x_mcp_header

        valid = {
            name: tool
            for name, tool in tools.items()
            if not find_invalid_x_mcp_header(tool.get("inputSchema"))
        }
        if dropped := len(tools) - len(valid):
            log.warning(
                "server %r: %d tools have an invalid x-mcp-header", self.launch.name, dropped
            )
        return valid


def measured(result: Result, counter: TrafficCounter, began: float) -> Result:
    """With time and bytes, which are all that can be measured of a remote server."""
    used = counter.drain()
    usage = Usage(
        wall_ms=round(1000 * (anyio.current_time() - began), 3),
        net_sent_bytes=used.sent_bytes,
        net_received_bytes=used.received_bytes,
    )
    return replace(result, usage=usage, hosts=used.hosts, received=bool(used.received_bytes))

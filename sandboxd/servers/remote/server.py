"""One caller's use of a remote server: it keeps a session open, and knows what is offered."""

import logging
import math
from collections.abc import Callable, Collection
from contextlib import suppress

import anyio
from anyio.abc import TaskGroup

from sandboxd.base.errors import HostError, SandboxdError
from sandboxd.call.connection import Json
from sandboxd.egress.traffic import TrafficCounter
from sandboxd.servers import state_files
from sandboxd.servers.activity import ActivityLog
from sandboxd.servers.launch import Launch, digest
from sandboxd.servers.listing import KINDS, LIST_CHANGES, Listing, pass_on_notice
from sandboxd.servers.protocol.session import CallerChannel
from sandboxd.servers.remote.errors import NoReplyError, RemoteError, SessionExpiredError
from sandboxd.servers.remote.login_store import LoginStore
from sandboxd.servers.remote.session import RemoteSession

# A server may change a definition without saying so. No call trusts an older listing than this.
_RECHECK_SECONDS = 60.0
_WATCH_SECONDS = 2.0
_MAX_SUBSCRIPTIONS = 1024

log = logging.getLogger(__name__)


class RemoteServer:
    """An MCP host's connection has its own. Other callers share one for each client."""

    def __init__(self, launch: Launch, activity: ActivityLog, tasks: TaskGroup) -> None:
        self.launch = launch
        self._logins = LoginStore(launch.dirs, launch.name, launch.client)
        self.error: SandboxdError | None = None  # why `listing` is only what was last seen
        self.released = anyio.Event()
        self._listing: Listing | None = None
        self._activity, self._tasks = activity, tasks
        self._session: RemoteSession | None = None
        self._lock = anyio.Lock(fast_acquire=True)
        self.login_id = self._logins.login_id
        self._outdated: set[str] = set()
        self._listed_at = -math.inf
        self._used_at = anyio.current_time()
        self._subscriptions: dict[str, CallerChannel] = {}
        known_as = digest([launch.name, launch.settings.url, launch.client, launch.declared])
        self._saved = launch.dirs.state / "listings" / f"{known_as}.json"

    def listing_for_a_call(self) -> Listing | None:
        """None if the server must be asked first. If it is away, the call will find that out."""
        self._notice_login()
        return self._listing if self.error or not self._due() else None

    def last_seen(self) -> Listing | None:
        """With it a host keeps its tools while the server is away, and a call can say why."""
        self._listing = self._listing or self._recall()
        return self._listing

    async def list_anew(self, method: str) -> Listing:
        """Raises SandboxdError."""
        try:
            await self._ready([method] if method else ())
        except SandboxdError as error:
            self.error = error
            raise
        assert self._listing
        return self._listing

    async def call(
        self,
        method: str,
        params: Json,
        meta: Json,
        channel: CallerChannel,
        counter: TrafficCounter,
        before_sending: Callable[[Listing], None],
    ) -> Json:
        """`before_sending` sees the listing of the session that the request is about to go to."""
        if method == "resources/subscribe" and len(self._subscriptions) < _MAX_SUBSCRIPTIONS:
            self._subscriptions[params["uri"]] = channel
        elif method == "resources/unsubscribe":
            self._subscriptions.pop(params["uri"], None)
        for is_last in (False, True):
            session = await self._ready(())
            before_sending(session.listing)
            try:
                return await session.call(method, params, meta, channel, counter)
            except SessionExpiredError:
                if is_last:
                    raise
            finally:
                self._used_at = anyio.current_time()
        raise AssertionError

    def release(self) -> None:
        self.released.set()
        self._end_session()

    async def watch(self) -> None:
        """Until it is released: tells the host of a login or a lost session, and expires."""
        while not self.released.is_set():
            with anyio.move_on_after(_WATCH_SECONDS):
                await self.released.wait()
            self._notice_login()
            if session := self._session:
                session.endpoint.http.prune()
                if not session.is_alive:
                    self._end_session()
                    # The host lists again, which opens a session that tells of later changes.
                    if anyio.current_time() > session.opened_at + 2 * _WATCH_SECONDS:
                        self._announce()
            idle = anyio.current_time() - self._used_at
            if not self.launch.caller.connection and idle > self.launch.settings.parked_time:
                self.release()

    def _due(self) -> Collection[str]:
        """The lists to fetch before the listing can be trusted."""
        is_open = self._session and self._session.is_alive
        if not is_open or anyio.current_time() > self._listed_at + _RECHECK_SECONDS:
            return KINDS
        return self._outdated and [
            method
            for method, kind in KINDS.items()
            if f"notifications/{kind.capability}/list_changed" in self._outdated
        ]

    async def _ready(self, wanted: Collection[str]) -> RemoteSession:
        """An open session whose listing is current, and just fetched for the lists `wanted`."""
        self._notice_login()
        self._used_at = anyio.current_time()
        if self._session and not (wanted or self._due()):
            return self._session
        async with self._lock:
            if (session := self._session) and session.is_alive:
                with suppress(SessionExpiredError):
                    await self._relist(session, {*wanted, *self._due()})
            if not (session and session.is_alive):
                session = await self._open()
            self.error = None
            self._learn(session.listing)
            return session

    async def _relist(self, session: RemoteSession, methods: Collection[str]) -> None:
        outdated, self._outdated = self._outdated, set()
        try:
            with anyio.move_on_after(self.launch.settings.startup_time):
                await session.relist(method for method in KINDS if method in methods)
                if len(methods) == len(KINDS):
                    self._listed_at = anyio.current_time()
                outdated = set()
                return
            raise RemoteError(self.launch.name, "did not answer within its `startup_time`")
        except NoReplyError as error:
            raise error.of_no_call() from None
        finally:
            self._outdated |= outdated

    async def _open(self) -> RemoteSession:
        self._end_session()
        self._outdated.clear()
        session = RemoteSession(self.launch, self._logins, self._activity, self._notice)
        await session.open(self._tasks)
        self._session, self._listed_at = session, anyio.current_time()
        if self.released.is_set():  # meanwhile; the call that waits for it may still use it
            self._tasks.start_soon(_end_soon, session)
        for uri, channel in list(self._subscriptions.items()):
            with suppress(SandboxdError):
                subscribe = ("resources/subscribe", {"uri": uri})
                await session.call(*subscribe, {}, channel, TrafficCounter(None))
        return session

    def _end_session(self) -> None:
        session, self._session = self._session, None
        if session:
            session.end()

    def _notice_login(self) -> None:
        """A session belongs to whoever was logged in when it began."""
        if (login_id := self._logins.login_id) != self.login_id:
            self.login_id, self.error = login_id, None
            self._end_session()
            self._announce()

    def _notice(self, method: str, params: Json) -> None:
        pass_on_notice(self.launch.caller.connection, self._outdated, method, params)

    def _announce(self) -> None:
        if connection := self.launch.caller.connection:
            for method in LIST_CHANGES:
                connection.notify(method)

    def _learn(self, listing: Listing) -> None:
        """Keeps the old object if nothing has changed, since the pins go by its identity."""
        if listing is self._listing or listing == self._listing:
            return
        if self._listing:
            self._announce()
        self._listing = listing
        if listing != self._recall():
            try:
                state_files.write(self._saved, listing.to_json())
            except HostError as error:
                log.warning("%s", error)

    def _recall(self) -> Listing | None:
        with suppress(HostError):  # it is only a cache
            return Listing.from_json(state_files.read(self._saved))
        return None


async def _end_soon(session: RemoteSession) -> None:
    await anyio.sleep(_WATCH_SECONDS)
    session.end()

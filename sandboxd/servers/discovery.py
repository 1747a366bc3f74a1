"""Finds out what the servers offer, without letting a slow one hold up the others."""

import logging
from collections.abc import Hashable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Protocol

import anyio
from anyio.abc import TaskGroup

from sandboxd.base.errors import DeniedError, SandboxdError
from sandboxd.call.result import explained
from sandboxd.sandbox.config_snapshot import ConfigSnapshot
from sandboxd.servers.activity import ActivityLog
from sandboxd.servers.failure import ProtocolError, ServerError
from sandboxd.servers.instance import Instance
from sandboxd.servers.instances import Instances
from sandboxd.servers.launch import Launch
from sandboxd.servers.listing import LIST_RESOURCES, Listing
from sandboxd.servers.listing_cache import ListingCache
from sandboxd.servers.packages.downloads import Progress
from sandboxd.servers.protocol.session import ServerExited

if TYPE_CHECKING:
    from sandboxd.servers.remote.server import RemoteServer
    from sandboxd.servers.remote.servers import RemoteServers

# Seconds from a server's start until listings go on without it. Hosts give up after 30 or 60.
LIST_WAIT_SECONDS = 8.0

log = logging.getLogger(__name__)


class StartApprovals(Protocol):
    """What needs approval in a call must not be possible in a start that only lists."""

    def is_needed(self, launch: Launch) -> bool: ...

    def is_refused(self, launch: Launch) -> bool:
        """Whether the client may use nothing of the server."""

    def is_given(self, launch: Launch) -> bool: ...

    def ask(self, launch: Launch) -> str:
        """Opens a request, and returns how the user answers it."""


@dataclass
class Lookup:
    """What one server offers one caller: known, refused, or still being found out."""

    launch: Launch
    listing: Listing | None = None
    error: SandboxdError | None = None
    began: float = field(default_factory=anyio.current_time)
    done: anyio.Event = field(default_factory=anyio.Event)
    doing: str = "starting"
    missed: bool = False  # a listing has gone out without it
    last_seen: Listing | None = None  # of a remote server: stands in if it is slow or away

    @property
    def is_pending(self) -> bool:
        return not (self.listing or self.error)


class Discovery:
    def __init__(
        self,
        cache: ListingCache,
        instances: Instances,
        starts: StartApprovals,
        activity: ActivityLog,
        tasks: TaskGroup,
    ) -> None:
        self._cache, self._instances, self._starts, self._tasks = cache, instances, starts, tasks
        self._activity = activity
        self._pending: dict[Hashable, Lookup] = {}
        self._slow: set[Launch] = set()  # have kept a listing waiting, and then failed

    @cached_property
    def remotes(self) -> "RemoteServers":
        from sandboxd.servers.remote.servers import RemoteServers

        return RemoteServers(self._activity, self._tasks)

    def retire_outdated(self, newest: ConfigSnapshot) -> None:
        if "remotes" in vars(self):
            self.remotes.retire_outdated(newest)

    def is_left_alone(self, launch: Launch) -> bool:
        """A remote server is not contacted for a client that may not use it."""
        return bool(launch.settings.url) and self._starts.is_refused(launch)

    def look_up(self, launch: Launch, method: str, *, listing: bool = False) -> Lookup:
        """Starts nothing if nothing has changed."""
        source: Instance | RemoteServer | None
        if launch.settings.url:
            source = self.remotes.of(launch)
            if not method and (known := source.listing_for_a_call()):
                return Lookup(launch, known)
        elif source := self._instances.kept(launch):
            # Few servers say when their resources change, and this one is running anyway.
            is_live = listing and method == LIST_RESOURCES and method in source.listing.lists
            if source not in self._pending and not (source.outdated or is_live):
                return Lookup(launch, source.listing)
        elif cached := self._cached(launch, method):
            return Lookup(launch, cached)
        if (lookup := self._pending.get(source or launch)) is None:
            lookup = self._pending[source or launch] = Lookup(launch)
            # A person who reviews the pins must see what the server offers now.
            if source and not isinstance(source, Instance) and (listing or not method):
                lookup.last_seen = source.last_seen()
            if launch in self._slow:
                lookup.began -= LIST_WAIT_SECONDS - 1
            elif lookup.last_seen:
                lookup.began -= LIST_WAIT_SECONDS / 2
            self._tasks.start_soon(self._fetch, lookup, source, method)
        return lookup

    async def current(self, launch: Launch, held: Hashable | None) -> Listing:
        """For a call that holds the lock `held`. Raises SandboxdError."""
        return self._cached(launch, "") or await self._start_and_list(launch, log.info, held)

    def problem(self, launch: Launch, listing: Listing) -> str | None:
        if launch.settings.url:
            error = self.remotes.of(launch).error
            return f"{error}\nIts tools are listed as they were last seen." if error else None
        if not listing.partial:
            return None
        return (
            f"server {launch.name!r} was listed without its network, as its calls need approval. "
            f"If tools are missing, {self._starts.ask(launch)}"
        )

    def _cached(self, launch: Launch, method: str) -> Listing | None:
        cached = self._cache.current(launch, method)
        return None if cached and cached.partial and self._may_start(launch) else cached

    def _may_start(self, launch: Launch) -> bool:
        return not self._starts.is_needed(launch) or self._starts.is_given(launch)

    async def _start_and_list(
        self, launch: Launch, progress: Progress, held: Hashable | None = None
    ) -> Listing:
        launch.admit()
        started = launch if self._may_start(launch) else launch.without_effects()
        park = launch.without_effects() is launch or not self._starts.is_needed(launch)
        try:
            async with self._instances.locks[
                None if started.lock_key == held else started.lock_key
            ]:
                instance = await self._instances.start_to_list(started, progress, park=park)
        except ServerError as error:
            if started is launch:
                raise
            raise error.adding(
                "it had no network and no write grant, as its calls need approval. If it needs "
                f"those to start, {self._starts.ask(launch)}"
            ) from None
        stored = self._cache.current(launch, "")
        return stored if stored and stored == instance.listing else instance.listing

    async def _fetch(
        self, lookup: Lookup, source: "Instance | RemoteServer | None", method: str
    ) -> None:
        launch, failure = lookup.launch, None

        def progress(line: str) -> None:
            lookup.doing = f"starting ({line})"
            log.info("server %r: %s", launch.name, line)

        try:
            if isinstance(source, Instance):
                # It holds the connection's state, so a slow list is no reason to end it.
                with (
                    anyio.move_on_after(LIST_WAIT_SECONDS / 2),
                    suppress(ProtocolError, ServerExited),
                ):
                    await source.relist()
                lookup.listing = source.listing
            elif source:
                lookup.doing = "connecting"
                lookup.listing = await source.list_anew(method)
            else:
                lookup.listing = await self._start_and_list(launch, progress)
        except Exception as error:
            failure = explained(error)
            lookup.listing = None if isinstance(failure, DeniedError) else lookup.last_seen
            lookup.error = None if lookup.listing else failure
        del self._pending[source or launch]
        lookup.done.set()
        if lookup.listing and not failure:
            self._slow.discard(launch)
            if lookup.missed and not lookup.last_seen:
                self._cache.announce()
        elif lookup.missed:
            self._slow.add(launch)


async def wait_for(lookups: Iterable[Lookup], seconds: float) -> None:
    """Counted from each one's beginning, so that a host's four lists don't each wait anew."""
    for lookup in lookups:
        if lookup.is_pending:
            with anyio.CancelScope(deadline=lookup.began + seconds):
                await lookup.done.wait()
            lookup.missed |= lookup.is_pending
            if lookup.is_pending:
                lookup.listing = lookup.last_seen

"""Finds out what the servers offer, without letting a slow one hold up the others."""

import logging
from collections.abc import Hashable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Protocol

import anyio
from anyio.abc import TaskGroup

from sandboxd.base.errors import SandboxdError
from sandboxd.call.result import explained
from sandboxd.servers.failure import Fault, ServerError
from sandboxd.servers.instance import Instance
from sandboxd.servers.instances import Instances
from sandboxd.servers.launch import Launch
from sandboxd.servers.listing import LIST_RESOURCES, Listing
from sandboxd.servers.listing_cache import ListingCache
from sandboxd.servers.packages.downloads import Progress
from sandboxd.servers.protocol.session import Gone

# Seconds from a server's start until listings go on without it. Hosts give up after 30 or 60.
PATIENCE = 8.0

log = logging.getLogger(__name__)


class StartApprovals(Protocol):
    """What needs approval in a call must not be possible in a start that only lists."""

    def is_needed(self, launch: Launch) -> bool: ...

    def is_given(self, launch: Launch) -> bool: ...

    def ask(self, launch: Launch) -> str:
        """Opens a request, and returns how the user answers it."""


@dataclass
class Inquiry:
    """What one server offers one caller: known, refused, or still being found out."""

    launch: Launch
    listing: Listing | None = None
    error: SandboxdError | None = None
    began: float = field(default_factory=anyio.current_time)
    done: anyio.Event = field(default_factory=anyio.Event)
    doing: str = "starting"
    missed: bool = False  # a listing has gone out without it

    @property
    def is_pending(self) -> bool:
        return not (self.listing or self.error)


class Discovery:
    def __init__(
        self, cache: ListingCache, instances: Instances, starts: StartApprovals, tasks: TaskGroup
    ) -> None:
        self._cache, self._instances, self._starts, self._tasks = cache, instances, starts, tasks
        self._pending: dict[Launch | Instance, Inquiry] = {}
        self._slow: set[Launch] = set()  # have kept a listing waiting, and then failed

    def inquire(self, launch: Launch, method: str, *, listing: bool = False) -> Inquiry:
        """Starts nothing if nothing has changed."""
        if kept := self._instances.kept(launch):
            # Few servers say when their resources change, and this one is running anyway.
            live = listing and method == LIST_RESOURCES and method in kept.listing.lists
            if kept not in self._pending and not (kept.outdated or live):
                return Inquiry(launch, kept.listing)
        elif cached := self._cached(launch, method):
            return Inquiry(launch, cached)
        if (inquiry := self._pending.get(kept or launch)) is None:
            inquiry = self._pending[kept or launch] = Inquiry(launch)
            if launch in self._slow:
                inquiry.began -= PATIENCE - 1
            self._tasks.start_soon(self._find_out, inquiry, kept)
        return inquiry

    async def current(self, launch: Launch, held: Hashable | None) -> Listing:
        """For a call that holds the lock `held`. Raises SandboxdError."""
        return self._cached(launch, "") or await self._start_and_list(launch, log.info, held)

    def problem(self, launch: Launch, listing: Listing) -> str | None:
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

    async def _find_out(self, inquiry: Inquiry, kept: Instance | None) -> None:
        launch = inquiry.launch

        def progress(line: str) -> None:
            inquiry.doing = f"starting ({line})"
            log.info("server %r: %s", launch.name, line)

        try:
            if kept:
                # It holds the connection's state, so a slow list is no reason to end it.
                with anyio.move_on_after(PATIENCE / 2), suppress(Fault, Gone):
                    await kept.relist()
                inquiry.listing = kept.listing
            else:
                inquiry.listing = await self._start_and_list(launch, progress)
        except Exception as error:
            inquiry.error = explained(error)
        del self._pending[kept or launch]
        inquiry.done.set()
        if inquiry.listing:
            self._slow.discard(launch)
            if inquiry.missed:
                self._cache.announce()
        elif inquiry.missed:
            self._slow.add(launch)


async def wait_for(inquiries: Iterable[Inquiry], patience: float) -> None:
    """Counted from each one's beginning, so that a host's four lists don't each wait anew."""
    for inquiry in inquiries:
        if inquiry.is_pending:
            with anyio.CancelScope(deadline=inquiry.began + patience):
                await inquiry.done.wait()
            inquiry.missed |= inquiry.is_pending

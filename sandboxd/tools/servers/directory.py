"""Finds out what the servers offer, without letting a slow one hold up the others."""

import logging
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field

import anyio
from anyio.abc import TaskGroup

from sandboxd.errors import HostError, SandboxdError
from sandboxd.tools.servers.dispatch import Dispatcher
from sandboxd.tools.servers.failure import Fault
from sandboxd.tools.servers.fleet import Fleet
from sandboxd.tools.servers.instance import Instance
from sandboxd.tools.servers.launch import Launch
from sandboxd.tools.servers.session import Gone
from sandboxd.tools.servers.surface import LIST_RESOURCES, Surface
from sandboxd.tools.servers.surfaces import Surfaces

# Seconds from a server's start until listings go on without it. Hosts give up after 30 or 60.
PATIENCE = 8.0

log = logging.getLogger(__name__)


@dataclass
class Inquiry:
    """What one server offers one caller: known, refused, or still being found out."""

    launch: Launch
    surface: Surface | None = None
    error: SandboxdError | None = None
    began: float = field(default_factory=anyio.current_time)
    done: anyio.Event = field(default_factory=anyio.Event)
    doing: str = "starting"
    missed: bool = False  # a listing has gone out without it

    @property
    def is_pending(self) -> bool:
        return not (self.surface or self.error)


class Directory:
    def __init__(
        self, surfaces: Surfaces, fleet: Fleet, dispatcher: Dispatcher, tasks: TaskGroup
    ) -> None:
        self._surfaces, self._fleet, self._dispatcher = surfaces, fleet, dispatcher
        self._tasks = tasks
        self._pending: dict[Launch | Instance, Inquiry] = {}
        self._slow: set[Launch] = set()  # have kept a listing waiting, and then failed

    def inquire(self, launch: Launch, method: str, *, listing: bool = False) -> Inquiry:
        """Starts nothing if nothing has changed."""
        if kept := self._dispatcher.kept(launch, launch.caller.connection):
            # Few servers say when their resources change, and this one is running anyway.
            live = listing and method == LIST_RESOURCES and method in kept.surface.lists
            if kept not in self._pending and not (kept.outdated or live):
                return Inquiry(launch, kept.surface)
        elif surface := self._surfaces.current(launch, method):
            return Inquiry(launch, surface)
        if (inquiry := self._pending.get(kept or launch)) is None:
            inquiry = self._pending[kept or launch] = Inquiry(launch)
            if launch in self._slow:
                inquiry.began -= PATIENCE - 1
            self._tasks.start_soon(self._find_out, inquiry, kept)
        return inquiry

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
                inquiry.surface = kept.surface
            else:
                fresh = (await self._fleet.survey(launch, progress)).surface
                stored = self._surfaces.current(launch, "")
                inquiry.surface = stored if stored == fresh else fresh
        except SandboxdError as error:
            inquiry.error = error
        except Exception:
            log.exception("server %r could not be listed", launch.name)
            inquiry.error = HostError("sandboxd failed; its log has the details")
        del self._pending[kept or launch]
        inquiry.done.set()
        if inquiry.surface:
            self._slow.discard(launch)
            if inquiry.missed:
                self._surfaces.announce()
        elif inquiry.missed:
            self._slow.add(launch)


async def wait_for(inquiries: Iterable[Inquiry], patience: float) -> None:
    """Counted from each one's beginning, so that a host's four lists don't each wait anew."""
    for inquiry in inquiries:
        if inquiry.is_pending:
            with anyio.CancelScope(deadline=inquiry.began + patience):
                await inquiry.done.wait()
            inquiry.missed |= inquiry.is_pending

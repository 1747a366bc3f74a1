"""The parts of a running daemon."""

import os
import time
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, closing
from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import Path

import anyio

from sandboxd.daemon.changes import HeldChanges
from sandboxd.daemon.connections import Connections
from sandboxd.daemon.live_config import LiveConfig
from sandboxd.daemon.requests import Requests
from sandboxd.daemon.slots import Slots
from sandboxd.daemon.tally import Tally
from sandboxd.events import event
from sandboxd.gate.approvals import Approvals
from sandboxd.gate.gate import Gate
from sandboxd.gate.starts import Starts
from sandboxd.places import Places
from sandboxd.sandbox.manager import Sandboxes
from sandboxd.sandbox.snapshot import Snapshot
from sandboxd.store.audit import Audit
from sandboxd.store.audit_thread import AuditThread
from sandboxd.tools.catalog import Catalog

VERSION = version("sandboxd")


@dataclass
class Daemon:
    places: Places
    live_config: LiveConfig
    audit: AuditThread
    sandboxes: Sandboxes
    catalog: Catalog
    connections: Connections
    gate: Gate
    changes: HeldChanges
    slots: Slots = field(default_factory=Slots)
    requests: Requests = field(default_factory=Requests)
    tally: Tally = field(default_factory=Tally)
    stopping: anyio.Event = field(default_factory=anyio.Event)
    home: str = field(default_factory=lambda: os.path.realpath(Path.home()))
    started: float = field(default_factory=time.monotonic)

    @classmethod
    @asynccontextmanager
    async def open(cls, places: Places) -> AsyncIterator["Daemon"]:
        live, connections = LiveConfig(places), Connections()
        await live.refresh()
        async with AsyncExitStack() as stack:
            audit = stack.enter_context(closing(AuditThread(Audit(places.database))))
            if interrupted := audit.audit.recover():
                event("recovered", interrupted_calls=interrupted)
            approvals = Approvals(audit)
            sandboxes = await stack.enter_async_context(Sandboxes.open(live.snapshot))
            catalog = await stack.enter_async_context(
                Catalog.open(
                    live.snapshot, sandboxes, audit, Starts(approvals), connections.announce
                )
            )
            gate = stack.enter_context(closing(Gate(places.state, catalog, approvals)))
            changes = HeldChanges(places, catalog.instances.wrote)
            daemon = cls(places, live, audit, sandboxes, catalog, connections, gate, changes)
            live.reloaded = daemon._reloaded
            daemon._reloaded(live.snapshot)
            yield daemon

    def stop(self) -> None:
        """Asked a second time, it no longer waits for the running calls."""
        if self.stopping.is_set():
            self.slots.kill_all()
        self.stopping.set()

    def _reloaded(self, snapshot: Snapshot) -> None:
        """Calls in progress keep their own snapshot. What waits for later calls must go."""
        self.sandboxes.retire_spares(snapshot)
        self.catalog.instances.retire_outdated(snapshot)
        self.slots.limiter.total_tokens = snapshot.config.daemon.max_calls
        self.connections.announce_new_lists()

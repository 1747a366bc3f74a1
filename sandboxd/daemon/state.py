"""The parts of a running daemon."""

import os
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing
from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import Path

import anyio

from sandboxd.daemon import logs
from sandboxd.daemon.changes import HeldChanges
from sandboxd.daemon.connections import Connections
from sandboxd.daemon.live_config import LiveConfig
from sandboxd.daemon.requests import Requests
from sandboxd.daemon.slots import Slots
from sandboxd.daemon.tally import Tally
from sandboxd.daemon.trust.gate import Gate
from sandboxd.places import Places
from sandboxd.policy.config import Config
from sandboxd.sandbox.manager import Sandboxes
from sandboxd.store.audit import Audit
from sandboxd.tools.catalog import Catalog

VERSION = version("sandboxd")


@dataclass
class Daemon:
    places: Places
    live_config: LiveConfig
    audit: Audit
    sandboxes: Sandboxes
    catalog: Catalog
    connections: Connections
    slots: Slots
    gate: Gate
    changes: HeldChanges
    requests: Requests = field(default_factory=Requests)
    tally: Tally = field(default_factory=Tally)
    stopping: anyio.Event = field(default_factory=anyio.Event)
    home: str = field(default_factory=lambda: os.path.realpath(Path.home()))
    started: float = field(default_factory=time.monotonic)

    @classmethod
    @asynccontextmanager
    async def open(cls, places: Places) -> AsyncIterator["Daemon"]:
        live = LiveConfig(places)
        await live.refresh()
        connections = Connections()
        with closing(Audit(places.database)) as audit:
            if interrupted := audit.recover():
                logs.event("recovered", interrupted_calls=interrupted)
            async with (
                Sandboxes.open(places, live.config) as sandboxes,
                Catalog.open(places, sandboxes, live.config, connections.announce) as catalog,
            ):
                slots, held = Slots(live.config), HeldChanges(places, catalog.wrote)
                live.followers += [
                    sandboxes.configure,
                    catalog.configure,
                    slots.configure,
                    lambda _: connections.announce_new_lists(),
                ]
                with closing(Gate(places.state, audit, catalog, lambda: sandboxes.egress)) as gate:
                    yield cls(
                        places, live, audit, sandboxes, catalog, connections, slots, gate, held
                    )

    @property
    def config(self) -> Config:
        return self.live_config.config

    @property
    def audit_head(self) -> str:
        """As `audit verify --head` takes it."""
        return self.audit.head()[1]

    def stop(self) -> None:
        """Asked a second time, it no longer waits for the running calls."""
        if self.stopping.is_set():
            self.slots.kill_all()
        self.stopping.set()

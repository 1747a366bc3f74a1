"""Creates the daemon's components, and holds them while it runs."""

import gc
import os
import time
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, closing
from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import Path

import anyio

from sandboxd.audit.thread import AuditThread
from sandboxd.audit.writer import AuditWriter
from sandboxd.base.events import event
from sandboxd.base.paths import Dirs
from sandboxd.daemon.call_stats import CallStats
from sandboxd.daemon.changes import HeldChanges
from sandboxd.daemon.connections import Connections
from sandboxd.daemon.desktop import Desktop
from sandboxd.daemon.live_config import LiveConfig
from sandboxd.daemon.requests import Requests
from sandboxd.daemon.slots import Slots
from sandboxd.gate.approval.approvals import Approvals
from sandboxd.gate.approval.server_starts import Starts
from sandboxd.gate.gate import Gate
from sandboxd.sandbox.config_snapshot import ConfigSnapshot
from sandboxd.sandbox.manager import Sandboxes
from sandboxd.tools.catalog import Catalog

VERSION = version("sandboxd")


@dataclass
class Daemon:
    dirs: Dirs
    live_config: LiveConfig
    audit: AuditThread
    sandboxes: Sandboxes
    catalog: Catalog
    connections: Connections
    gate: Gate
    changes: HeldChanges
    slots: Slots = field(default_factory=Slots)
    requests: Requests = field(default_factory=Requests)
    stats: CallStats = field(default_factory=CallStats)
    stopping: anyio.Event = field(default_factory=anyio.Event)
    home: str = field(default_factory=lambda: os.path.realpath(Path.home()))
    started: float = field(default_factory=time.monotonic)
    backend_error: str = ""  # why no sandbox can be built here; checked only with `[listen]`

    @classmethod
    @asynccontextmanager
    async def open(cls, dirs: Dirs) -> AsyncIterator["Daemon"]:
        live, connections = LiveConfig(dirs), Connections()
        await live.refresh()
        async with AsyncExitStack() as stack:
            audit = stack.enter_context(closing(AuditThread(AuditWriter(dirs.database))))
            if interrupted := audit.writer.recover():
                event("recovered", interrupted_calls=interrupted)
            approvals = Approvals(audit, dirs.config)
            approvals.opened = Desktop(dirs, approvals).announce
            sandboxes = await stack.enter_async_context(Sandboxes.open(live.snapshot))
            catalog = await stack.enter_async_context(
                Catalog.open(
                    live.snapshot, sandboxes, audit, Starts(approvals), connections.announce
                )
            )
            gate = stack.enter_context(closing(Gate(dirs.state, catalog, approvals)))
            changes = HeldChanges(dirs, catalog.instances.wrote)
            daemon = cls(dirs, live, audit, sandboxes, catalog, connections, gate, changes)
            live.reloaded = daemon._reloaded
            daemon._reloaded(live.snapshot)
            yield daemon

    @property
    def is_ready(self) -> bool:
        live = self.live_config
        is_broken = live.error or live.snapshot.ceiling_error or self.backend_error
        return not (self.stopping.is_set() or is_broken)

    def stop(self) -> None:
        """Asked a second time, it no longer waits for the running calls."""
        if self.stopping.is_set():
            self.slots.kill_all()
        self.stopping.set()

    def _reloaded(self, snapshot: ConfigSnapshot) -> None:
        """Calls in progress keep their own snapshot. What waits for later calls must go."""
        self.sandboxes.retire_spares(snapshot)
        self.catalog.retire_outdated(snapshot)
        self.slots.limiter.total_tokens = snapshot.config.daemon.max_calls
        self.connections.announce_new_lists()
        gc.collect()  # a config has cycles, and full collections are rare

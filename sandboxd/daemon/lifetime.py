"""Starts the daemon, serves, and shuts it down."""

import gc
import logging
import signal

import anyio
import grpc
from anyio.abc import TaskStatus
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from sandboxd.base.errors import HostError, first_of
from sandboxd.base.events import event
from sandboxd.base.paths import Dirs
from sandboxd.daemon import logs, maintenance, systemd
from sandboxd.daemon.daemon import VERSION, Daemon
from sandboxd.daemon.listener import Listener
from sandboxd.daemon.methods import LocalService
from sandboxd.rpc.convert import MAX_MESSAGE_BYTES, SERVICES, TRANSPORT_OPTIONS

log = logging.getLogger(__name__)

_OPTIONS = [
    *TRANSPORT_OPTIONS,
    ("grpc.max_send_message_length", MAX_MESSAGE_BYTES),
    ("grpc.enable_channelz", 0),
]
_LAST_REPLIES_SECONDS = 2  # for callers to read how their calls ended


def main(dirs: Dirs) -> None:
    logs.start()
    try:
        anyio.run(_live, dirs)
    except* HostError as errors:
        raise first_of(errors) from None


async def _live(dirs: Dirs) -> None:
    async with Daemon.open(dirs) as daemon, anyio.create_task_group() as tasks:
        await tasks.start(_obey_signals, daemon)
        await (listener := Listener(daemon, tasks)).update()
        server = await _listen(daemon)
        try:
            tasks.start_soon(listener.follow_config)
            tasks.start_soon(maintenance.watch, daemon)
            tasks.start_soon(maintenance.prune, daemon)
            tasks.start_soon(daemon.gate.prune_forever)
            tasks.start_soon(systemd.feed_watchdog)
            gc.freeze()  # what start-up made is never garbage, so no collection need walk it
            systemd.notify("READY=1")
            event("started", version=VERSION, socket=str(dirs.socket))
            await daemon.stopping.wait()
        finally:
            with anyio.CancelScope(shield=True):
                await _stop(daemon, server, listener.server)
                listener.close_probes()
        tasks.cancel_scope.cancel()
        event("stopped", audit_head=daemon.audit.head)


async def _listen(daemon: Daemon) -> grpc.aio.Server:
    server = grpc.aio.server(options=_OPTIONS)
    server.add_generic_rpc_handlers([LocalService(daemon)])
    checks = health.aio.HealthServicer()
    for name in SERVICES:
        await checks.set(name, health_pb2.HealthCheckResponse.SERVING)
    health_pb2_grpc.add_HealthServicer_to_server(checks, server)
    names = [*SERVICES, health.SERVICE_NAME, reflection.SERVICE_NAME]
    reflection.enable_server_reflection(names, server)
    try:
        server.add_insecure_port(daemon.dirs.address())
    except RuntimeError:
        raise HostError(f"cannot listen on {daemon.dirs.socket}") from None
    await server.start()
    return server


async def _obey_signals(daemon: Daemon, task_status: TaskStatus[None]) -> None:
    with anyio.open_signal_receiver(signal.SIGTERM, signal.SIGINT, signal.SIGHUP) as signals:
        task_status.started()
        async for number in signals:
            if number != signal.SIGHUP:
                daemon.stop()
            elif not daemon.stopping.is_set():
                systemd.notify_reloading()
                await daemon.live_config.refresh(force=True)
                systemd.notify("READY=1")


async def _stop(daemon: Daemon, server: grpc.aio.Server, tcp: grpc.aio.Server | None) -> None:
    """Drains, then kills. Connections stay open meanwhile: a call may be waiting for an answer."""
    daemon.stopping.set()
    systemd.notify("STOPPING=1")
    event("stopping", calls=len(daemon.slots.calls))
    drain_time = daemon.live_config.snapshot.config.daemon.drain_time
    async with anyio.create_task_group() as tasks:
        servers = [server, *filter(None, [tcp])]
        for one in servers:  # each stops listening, and sends GOAWAY
            tasks.start_soon(one.stop, drain_time + 2 * _LAST_REPLIES_SECONDS)
        with anyio.move_on_after(drain_time):
            await daemon.requests.until_remote_calls_end()
            await daemon.slots.until_empty()
        daemon.slots.kill_all()
        daemon.connections.close_all()
        for one in servers:
            tasks.start_soon(one.stop, _LAST_REPLIES_SECONDS)
    await daemon.requests.cancel_all()

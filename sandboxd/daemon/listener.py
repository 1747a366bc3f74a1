"""Listens on TCP while the config has `[listen]`.

It is a gRPC server apart from the unix socket's, with its own handlers, so that no request can
pass from one to the other.
"""

import asyncio
import logging

import anyio
import grpc
from anyio.abc import TaskGroup

from sandboxd.base.errors import HostError, SandboxdError
from sandboxd.base.events import event
from sandboxd.config.sections.listen import ListenSettings
from sandboxd.daemon.daemon import Daemon
from sandboxd.policy.profile import Profile
from sandboxd.rpc.convert import KEEPALIVE_OPTIONS, MAX_MESSAGE_BYTES, TRANSPORT_OPTIONS
from sandboxd.sandbox.config_snapshot import ConfigSnapshot
from sandboxd.sandbox.spec import Spec

log = logging.getLogger(__name__)

_OPTIONS = {
    **dict(TRANSPORT_OPTIONS),
    **dict(KEEPALIVE_OPTIONS),
    "grpc.max_send_message_length": MAX_MESSAGE_BYTES,
    "grpc.enable_channelz": 0,
    "grpc.so_reuseport": 0,
    "grpc.http2.min_ping_interval_without_data_ms": 5_000,
    # These bound what peers can make the daemon hold before they are known.
    "grpc.http2.lookahead_bytes": 64 << 10,
    "grpc.max_concurrent_streams": 1024,
    "grpc.server.max_pending_requests": 1024,
    "grpc.server.max_pending_requests_hard_limit": 1024,
    "grpc.max_metadata_size": 20 << 10,
    "grpc.absolute_max_metadata_size": 20 << 10,
    "grpc.server_handshake_timeout_ms": 10_000,
    "grpc.max_connection_idle_ms": 60_000,
}
_PER_CALL = {"only_daemon", "search_path"}  # the keys that need no new listener


class Listener:
    def __init__(self, daemon: Daemon, tasks: TaskGroup) -> None:
        self._daemon, self._tasks = daemon, tasks
        self._settings: object = None
        self.server: grpc.aio.Server | None = None
        self._probes: asyncio.Server | None = None
        self._checked: ConfigSnapshot | None = None

    async def update(self) -> None:
        """Raises HostError, and then listens nowhere."""
        config = (snapshot := self._daemon.live_config.snapshot).config
        if wanted := config.settings.listen:
            await self._check_backend(snapshot)
        if (settings := wanted and wanted.model_dump(exclude=_PER_CALL)) == self._settings:
            return
        self.close_probes()
        if server := self.server:
            self.server = None
            self._tasks.start_soon(server.stop, config.daemon.drain_time)
            await anyio.sleep(0.1)  # for its port to be free
        self._settings = None
        if wanted:
            await self._start(wanted)
        self._settings = settings

    async def follow_config(self) -> None:
        problem = ""
        while True:
            await anyio.sleep(1)
            if self._daemon.stopping.is_set():
                return
            await self._daemon.live_config.refresh()
            try:
                await self.update()
                problem = ""
            except HostError as error:
                if problem != str(error):
                    problem = str(error)
                    log.error("not listening on TCP: %s", problem)

    def close_probes(self) -> None:
        if self._probes:
            self._probes.close()
            self._probes = None

    async def _check_backend(self, snapshot: ConfigSnapshot) -> None:
        """A daemon that would refuse every call must not attract any."""
        daemon = self._daemon
        if snapshot is self._checked and not daemon.backend_error:
            return
        self._checked, problem = snapshot, ""
        try:
            default = snapshot.config.profile("default", home=daemon.home, project="/project")
            if default.backend != "container":  # whose engine may come and go
                bare = Profile(default.name, default.limits, default.backend)
                with await daemon.sandboxes.take(Spec(snapshot, bare, "/bin/sh"), refill=False):
                    pass  # only building one shows that there is a seccomp listener
        except HostError as error:
            problem = str(error)
        except (SandboxdError, OSError):
            pass  # that says nothing about other calls
        if problem and problem != daemon.backend_error:
            event("not_ready", logging.ERROR, reason=problem)
        daemon.backend_error = problem

    async def _start(self, settings: ListenSettings) -> None:
        from sandboxd.daemon import probes
        from sandboxd.daemon.remote_service import RemoteService
        from sandboxd.daemon.tls_files import TlsFiles

        credentials = TlsFiles(settings).credentials()
        if settings.probes:
            self._probes = await probes.serve(
                settings.probes, lambda: bool(self.server) and self._daemon.is_ready
            )
        options = _OPTIONS | {"grpc.max_allowed_incoming_connections": settings.max_connections}
        server = grpc.aio.server(handlers=[RemoteService(self._daemon)], options=[*options.items()])
        try:
            server.add_secure_port(settings.address, credentials)
        except RuntimeError:
            self.close_probes()
            raise HostError(
                f"listen.address: cannot listen on {settings.address}; another program has that "
                "port, or the address is not this machine's"
            ) from None
        await server.start()
        self.server = server
        event("listening", address=settings.address)

"""One sandbox's gateway: it answers the DNS queries and accepts the TCP connections."""

import logging
import os
import select
import socket
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import anyio
from anyio.abc import TaskGroup

from sandboxd.base.report import DenialKind, Denials
from sandboxd.egress import ca_bundle, resets
from sandboxd.egress.consent import Consent
from sandboxd.egress.destination import Destination
from sandboxd.egress.permissions import Permissions
from sandboxd.egress.redact import Redactor, encodings
from sandboxd.egress.refusal import Refusal
from sandboxd.egress.resolver import Route
from sandboxd.egress.shared import Egress
from sandboxd.egress.tcp_stream import TcpStream, reset
from sandboxd.egress.traffic import Traffic, TrafficCounter
from sandboxd.parsing.addresses import Address, parse_address
from sandboxd.policy.network import NetworkPolicy

if TYPE_CHECKING:
    from sandboxd.egress.dns_server import DnsQuery


MAX_CONNECTIONS = 256
MAX_LOOKUPS = 512  # waiting for their answer
# For each listener. Anything more waits in the kernel's queue.
MAX_PER_SECOND = 1000
MAX_SETTLED = 128
FINISH_SECONDS = 2

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Listeners:
    """Sockets bound inside the sandbox's network namespace. Whoever made them closes them."""

    dns: socket.socket
    refusals: socket.socket | None  # a raw socket that receives only TCP resets
    tcp: Sequence[socket.socket] = ()
    # Without a namespace: gets "ADDRESS PORT", with the connection unless that was refused.
    brokered: socket.socket | None = None

    @property
    def for_refusals(self) -> list[socket.socket]:
        """Those on which something can come although no network is allowed."""
        return [one for one in (self.dns, self.refusals, self.brokered) if one]


class Gateway:
    def __init__(self, policy: NetworkPolicy, denials: Denials, egress: Egress) -> None:
        self._policy, self._denials, self._egress = policy, denials, egress
        self._permissions = Permissions(policy, egress)
        self._resolver = self._permissions.resolver
        self._counter = TrafficCounter(policy.max_sent)
        self._exposed: set[bytes] = set()
        self._listeners: Listeners | None = None
        self._tasks: TaskGroup | None = None
        self._clients: dict[TcpStream, tuple[Route, anyio.CancelScope]] = {}
        self.has_cut = False  # a connection, as the current call began
        self._lookups = 0
        self._last_refused = ""

    async def environment(self) -> dict[str, str]:
        """The tool's variables for secrets and CAs. Raises HostError if a secret cannot be read."""
        variables = dict(ca_bundle.VARIABLES) if self._policy.adds_trust else {}
        for secret in self._policy.secrets:
            value = await self._egress.secret_store.value(secret)
            variables[secret.name] = os.fsdecode(value) if secret.is_exposed else secret.placeholder
            if secret.is_exposed:
                self._exposed |= encodings(value)
        return variables

    def redactor(self) -> Redactor | None:
        """A redactor for one output stream, if the tool was given a secret's real value."""
        return Redactor(self._exposed) if self._exposed else None

    @property
    def is_busy(self) -> bool:
        """Whether an answer may be on its way to the tool."""
        return bool(self._clients or self._lookups)

    @property
    def has_traffic(self) -> bool:
        return not self._counter.is_empty

    @contextmanager
    def asking(self, consent: Consent) -> Iterator[None]:
        """Applies a call's consent. The last stays in force, as the sandbox may keep its data."""
        self._permissions.consents.append(consent)
        self.has_cut = False
        for route, scope in self._clients.values():
            if self._permissions.lacking(route.hostname, route.port):  # open since an earlier call
                scope.cancel()
                self.has_cut = True
        try:
            yield
        finally:
            self._permissions.consents.remove(consent)
            self._permissions.last_consent = consent

    async def serve(self, listeners: Listeners) -> None:
        """Runs until it is cancelled, which ends every connection."""
        self._listeners = listeners
        try:
            async with anyio.create_task_group() as self._tasks:
                for listener, take in self._handlers(listeners):
                    self._tasks.start_soon(_watch, listener, take)
        finally:
            self._tasks = None

    def settle(self, listeners: Listeners | None = None) -> None:
        """Handles queued packets, so that the report has refusals that the tool didn't wait for."""
        listeners = listeners or self._listeners
        # Allowed traffic must stay queued until `serve` runs.
        if listeners is None or (self._tasks is None and self._policy.is_enabled):
            return
        for listener, take in self._handlers(listeners):
            queue = select.poll()
            queue.register(listener, select.POLLIN)
            with _ignore_errors():
                for _ in range(MAX_SETTLED):
                    if not queue.poll(0):
                        break
                    take(listener)

    async def finish(self) -> None:
        """Once the tool has exited, passes on what it sent last, as its kernel would have."""
        self.settle()
        if self._clients:
            with anyio.move_on_after(FINISH_SECONDS):
                while not all(map(TcpStream.is_drained, self._clients)):  # noqa: ASYNC110
                    await anyio.sleep(0.001)

    def traffic_so_far(self) -> Traffic:
        return self._counter.so_far()

    def drain(self) -> Traffic:
        """Returns the traffic since the last call, and resets the count for `net_sent`."""
        return self._counter.drain()

    def _handlers(
        self, listeners: Listeners
    ) -> list[tuple[socket.socket, Callable[[socket.socket], None]]]:
        return [
            (listeners.dns, self._handle_query),
            *([(listeners.refusals, self._handle_reset)] if listeners.refusals else []),
            *((listener, self._handle_connection) for listener in listeners.tcp),
            *([(listeners.brokered, self._handle_brokered)] if listeners.brokered else []),
        ]

    def _handle_query(self, server: socket.socket) -> None:
        from sandboxd.egress.dns_server import DnsQuery

        try:
            lookup = DnsQuery(server, *server.recvfrom(512, socket.MSG_DONTWAIT))
        except ValueError:
            return
        try:
            if lookup.admit(self._permissions.policy) and self._tasks:
                self._tasks.start_soon(self._answer, lookup)
        except Refusal as refusal:
            # An A and an AAAA query for one name count as one attempt.
            if not (lookup.is_for_ipv6 and lookup.name == self._last_refused):
                refusal.record(self._denials)
            self._last_refused = lookup.name
            lookup.reply()

    async def _answer(self, lookup: "DnsQuery") -> None:
        if self._lookups >= MAX_LOOKUPS:
            return  # the client asks again, as after any lost datagram
        self._lookups += 1
        try:
            with _ignore_errors():
                # A DNS name can leak data too, so don't resolve it before the user approves.
                resolve = not self._permissions.lacking(lookup.name, None)
                await lookup.answer(self._resolver, self._denials, resolve=resolve)
        finally:
            self._lookups -= 1

    def _handle_reset(self, raw: socket.socket) -> None:
        if refused := resets.refused_endpoint(raw.recv(128, socket.MSG_DONTWAIT)):
            self._note_refused(*refused)

    def _handle_brokered(self, channel: socket.socket) -> None:
        channel.setblocking(False)
        said, fds, _, _ = socket.recv_fds(channel, 128, 1)
        hostname, port = said.decode().split()
        if fds:
            self._admit(socket.socket(fileno=fds[0]), hostname, int(port))
        elif address := parse_address(hostname):
            self._note_refused(address, int(port))

    def _note_refused(self, address: Address, port: int) -> None:
        # Programs poll their own servers. Report it only if this machine listens there.
        if address.is_loopback and not resets.machine_listens_on(port):
            return
        try:
            route = self._resolver.routes(address, port)[0]
            if port not in self._policy.ports:
                hint = "a registry links to it, on a port that this sandbox lacks; repeat the call"
                raise Refusal(str(route), hint)
        except Refusal as refusal:
            refusal.record(self._denials)

    def _handle_connection(self, listener: socket.socket) -> None:
        listener.setblocking(False)
        accepted, _ = listener.accept()
        self._admit(accepted, *accepted.getsockname()[:2])

    def _admit(self, accepted: socket.socket, hostname: str, port: int) -> None:
        address = parse_address(hostname.partition("%")[0])
        try:
            if address is None or self._tasks is None:
                raise Refusal(hostname, "the profile allows no network")
            to = self._destination(address, port)
            if len(self._clients) >= MAX_CONNECTIONS or self._egress.connections.free <= 0:
                hint = f"{len(self._clients)} are open, and there is room for no more; use fewer"
                raise Refusal("connections", hint, kind=DenialKind.LIMIT)
        except Refusal as refusal:
            refusal.record(self._denials)
            reset(accepted)
            return
        client = TcpStream(accepted)
        self._clients[client] = to.best_route, anyio.CancelScope()
        self._egress.connections.free -= 1
        self._tasks.start_soon(self._relay, client, to)

    def _destination(self, address: Address, port: int) -> Destination:
        routes = self._resolver.routes(address, port)
        return Destination(self._permissions.policy, address, port, routes, self._permissions)

    async def _relay(self, client: TcpStream, to: Destination) -> None:
        from sandboxd.egress.connection import Connection

        try:
            with self._clients[client][1]:
                to = await self._with_consent(to) if self._permissions.consent else to
                await Connection(client, to, self._egress, self._counter, self._denials).run()
        except Refusal as refusal:
            refusal.record(self._denials)
        finally:
            if client.socket.fileno() >= 0:
                reset(client.socket)
            del self._clients[client]
            self._egress.connections.free += 1

    async def _with_consent(self, to: Destination) -> Destination:
        """Asks the user if needed, and then resolves the hostname for real. Raises Refusal."""
        route, permissions = to.best_route, self._permissions
        if need := permissions.lacking(route.hostname, route.port):
            await permissions.require(need)
        if not route.addresses:
            try:
                await self._resolver.resolve(route.hostname)
            except OSError:
                raise Refusal(str(route), "it is allowed, but its name does not resolve") from None
            to = self._destination(to.address, to.port)
        # Only now is it known whether the address is an internal one.
        while need := permissions.lacking(route.hostname, route.port):
            await permissions.require(need)
        # Another name at this address must not lead anywhere that the user has not allowed.
        routes = [one for one in to.routes if not permissions.lacking(one.hostname, one.port)]
        if not routes:
            raise Refusal(str(route), "its address changed while it waited; connect again")
        return replace(to, routes=routes)


@contextmanager
def _ignore_errors() -> Iterator[None]:
    """Drops a packet that causes an error, so that no tool can stop the gateway."""
    try:
        yield
    except OSError:
        pass
    except Exception:
        _log.exception("the gateway dropped a query or a connection")


async def _watch(listener: socket.socket, take: Callable[[socket.socket], None]) -> None:
    """Handles a listener's events at a limited rate, since the tool isn't charged for that CPU."""
    while True:
        next_turn = anyio.current_time() + 0.1
        for _ in range(MAX_PER_SECOND // 10):
            await anyio.wait_readable(listener)
            with _ignore_errors():
                take(listener)
        await anyio.sleep_until(next_turn)

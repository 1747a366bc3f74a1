"""An HTTP/1.1 client under a profile's network rules, on the gateway's resolver and upstream."""

import socket
from collections import defaultdict
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, replace

import anyio
import h11

from sandboxd.base.report import Denial, DenialKind
from sandboxd.egress import ca_bundle
from sandboxd.egress.http_peer import HttpPeer
from sandboxd.egress.outgoing_request import OutgoingRequest
from sandboxd.egress.refusal import Refusal
from sandboxd.egress.resolver import Resolver, Route
from sandboxd.egress.tcp_stream import BROKEN
from sandboxd.egress.traffic import TrafficCounter
from sandboxd.egress.upstream import BAD_GATEWAY, Upstream, proxy_login, proxy_refusal
from sandboxd.parsing.hostnames import HostnameRule, endpoint
from sandboxd.parsing.urls import Url
from sandboxd.policy.network import NetworkPolicy
from sandboxd.servers.launch import Launch
from sandboxd.servers.protocol.messages import extended
from sandboxd.servers.remote.errors import NoReplyError, RemoteError

# Counts the bytes of whichever call or session the current task works for.
traffic: ContextVar[TrafficCounter] = ContextVar("traffic")

# Node and uvicorn close an idle connection after 5 s. A call that met that close could not be
# told from one that ran.
_IDLE_SECONDS = 4.0
_MAX_IDLE = 16


@dataclass
class _Connection:
    route: Route
    upstream: Upstream
    peer: HttpPeer
    is_absolute: bool  # a proxy reads its requests, rather than carrying a tunnel
    idle_since: float = 0.0

    def is_usable(self) -> bool:
        tcp, fresh = self.upstream.tcp, anyio.current_time() < self.idle_since + _IDLE_SECONDS
        return bool(fresh and tcp and not tcp.is_readable() and not self.peer.http.trailing_data[0])


class Response:
    """Its methods raise NoReplyError if the connection breaks."""

    def __init__(self, server: str, url: Url, peer: HttpPeer, head: h11.Response) -> None:
        self._server, self.url, self._peer = server, url, peer
        self.status = head.status_code
        self.headers: dict[str, str] = {}
        for raw_name, raw_value in head.headers:
            name, value = raw_name.decode(), raw_value.decode("latin-1")
            self.headers[name] = f"{self.headers[name]}, {value}" if name in self.headers else value
        self.media_type = self.headers.get("content-type", "").partition(";")[0].strip().lower()

    async def chunk(self) -> bytes:
        """Empty at the end of the body."""
        while self._peer.http.their_state is h11.SEND_BODY:
            event = await _next_event(self._server, self._peer)
            if isinstance(event, h11.Data) and event.data:
                return bytes(event.data)
        return b""

    async def read(self, enough: int | None = None) -> bytes:
        """The body, or `enough` of it. Raises ProtocolError past the limit of a message."""
        body = bytearray()
        while (enough is None or len(body) < enough) and (chunk := await self.chunk()):
            extended(body, chunk)
        return bytes(body)


class Http:
    """Follows no redirect. With `discovering`, it reaches any public host that a ceiling allows."""

    def __init__(self, launch: Launch, *, discovering: bool = False) -> None:
        self._launch, self._discovering = launch, discovering
        self._idle: defaultdict[str, list[_Connection]] = defaultdict(list)

    @asynccontextmanager
    async def request(
        self, method: str, url: Url, headers: Mapping[str, str], body: bytes = b""
    ) -> AsyncIterator[Response]:
        """Raises RemoteError, and its subclass NoReplyError once anything has been sent."""
        connection = None
        try:
            try:
                connection = self._reuse(url) or await self._connect(url)
                response = await self._exchange(connection, method, url, headers, body)
            except Refusal as refusal:
                raise self._refused(refusal) from None
            yield response
        finally:
            if connection:
                self._release(url, connection)

    def prune(self, *, everything: bool = False) -> None:
        """Closes the idle connections that no request would take."""
        for idle in self._idle.values():
            for connection in [one for one in idle if everything or not one.is_usable()]:
                idle.remove(connection)
                connection.upstream.close()

    def _reuse(self, url: Url) -> _Connection | None:
        idle = self._idle[url.origin]
        while idle:
            if (connection := idle.pop()).is_usable():
                return connection
            connection.upstream.close()
        return None

    def _release(self, url: Url, connection: _Connection) -> None:
        idle = self._idle[url.origin]
        if not self._discovering and len(idle) < _MAX_IDLE and connection.peer.next_cycle():
            connection.idle_since = anyio.current_time()
            idle.append(connection)
        else:
            connection.upstream.close()

    async def _connect(self, url: Url) -> _Connection:
        policy, is_tls = self._policy_for(url), url.scheme == "https"
        route = await self._route(policy, url)
        upstream = Upstream(traffic.get())
        try:
            await upstream.connect(route, tunnel=is_tls)
            if is_tls:
                private = ca_bundle.read_authorities(policy.authorities)
                await upstream.start_tls(route, ca_bundle.client_context(private))
        except BaseException:
            upstream.close()
            raise
        peer = HttpPeer(upstream.stream, h11.CLIENT)
        return _Connection(route, upstream, peer, is_absolute=bool(route.proxy) and not is_tls)

    def _policy_for(self, url: Url) -> NetworkPolicy:
        """Raises DeniedError if a discovered host is beyond the ceiling."""
        launch, policy = self._launch, self._launch.profile.network
        if not self._discovering or policy.decide(url.hostname, url.port).allowed:
            return policy

        def allowing(pattern: str) -> NetworkPolicy:
            return replace(policy, allow=(*policy.allow, HostnameRule(pattern, (url.port,))))

        launch.snapshot.ceiling.admit(
            replace(launch.profile, network=allowing(url.hostname)), None, launch.caller.project
        )
        oauth = launch.settings.oauth
        configured = (Url.parse(one).origin for one in (oauth.issuer, oauth.idp_token_url) if one)
        # Unlike the hostname, `*` never covers an internal address.
        return allowing(url.hostname if url.origin in configured else "*")

    async def _route(self, policy: NetworkPolicy, url: Url) -> Route:
        target = endpoint(url.hostname, url.port)
        if not (verdict := policy.decide(url.hostname, url.port)).allowed:
            raise Refusal(target, verdict.reason)
        resolver = Resolver(lambda: policy, self._launch.snapshot.egress)
        try:
            await resolver.resolve(url.hostname)
        except socket.gaierror as error:
            raise Refusal(target, f"its name is unknown: {error.strerror}", BAD_GATEWAY) from None
        # The name's own stand-in address leads to its route, and to no other name's.
        route = resolver.routes(resolver.synthetic_address(url.hostname)[0], url.port)[0]
        if route.hostname != url.hostname:
            raise Refusal(target, "the profile refuses its address on that port")
        return route

    async def _exchange(
        self, connection: _Connection, method: str, url: Url, given: Mapping[str, str], body: bytes
    ) -> Response:
        route, peer, policy = connection.route, connection.peer, self._launch.profile.network
        headers = {"Host": url.authority, "Accept-Encoding": "identity", **given}
        if not any(name.lower() == "user-agent" for name in given):
            headers["User-Agent"] = "sandboxd"
        if body or method == "POST":
            headers["Content-Length"] = str(len(body))
        fields = [(name.encode(), value.strip().encode()) for name, value in headers.items()]
        if route.proxy and connection.is_absolute:
            fields += proxy_login(route.proxy)
        try:
            request = h11.Request(method=method, target=url.target, headers=fields)
        except h11.LocalProtocolError:  # its text would quote the value
            why = "cannot be called: a header holds a line break or a control character"
            raise RemoteError(self._launch.name, why) from None
        if connection.is_absolute or policy.request_limit(route.hostname, route.port):
            outgoing = OutgoingRequest(request, route)
            outgoing.inspect(policy, route)
            request = outgoing.finish(route, absolute=connection.is_absolute)
        connection.upstream.counter = counter = traffic.get()
        counter.request(route.hostname, route.port, method, url.path)
        with suppress(*BROKEN):  # its answer may say why it stopped reading
            await peer.send(request, h11.Data(data=body), h11.EndOfMessage())
        while True:
            if isinstance(head := await _next_event(self._launch.name, peer), h11.Response):
                break
            await anyio.sleep(0.001)  # an interim response, of which there may be a flood
        if connection.is_absolute and head.status_code == 407:
            raise proxy_refusal(route, head.status_code)
        return Response(self._launch.name, url, peer, head)

    def _refused(self, refusal: Refusal) -> RemoteError:
        name = self._launch.name
        if refusal.status == BAD_GATEWAY:
            cause = refusal.hint.removeprefix("it is allowed, but ")
            return RemoteError(name, f"is unavailable ({refusal.target}: {cause})")
        what = "was not reached"
        if self._launch.profile.name == "default" and refusal.kind is DenialKind.NETWORK:
            what += ". Give it a `profile` of its own, since all tools inherit from `default`"
        denial = Denial(refusal.kind, refusal.target, 1, refusal.hint)
        return RemoteError(name, what, denials=(denial,))


async def _next_event(server: str, peer: HttpPeer) -> h11.Event:
    try:
        if not isinstance(event := await peer.next(), h11.ConnectionClosed):
            return event
    except (*BROKEN, h11.ProtocolError):
        pass
    raise NoReplyError(server, "closed the connection, or broke HTTP, before it had replied")

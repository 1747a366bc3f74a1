"""The gateway's connection to an allowed server, direct or through the company proxy."""

import errno
import os
import socket
import ssl
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

import anyio
import h11
from aiohappyeyeballs import start_connection
from anyio.abc import ByteStream
from anyio.streams.tls import TLSStream

from sandboxd.egress import ca_bundle
from sandboxd.egress.http_peer import HttpPeer
from sandboxd.egress.refusal import Refusal
from sandboxd.egress.resolver import Route, look_up
from sandboxd.egress.tcp_stream import BROKEN, TcpStream
from sandboxd.egress.traffic import TrafficCounter
from sandboxd.parsing.addresses import Address
from sandboxd.policy.proxy import Proxy

CONNECT_SECONDS = 30
_HEAD_START_SECONDS = 0.25
_FAMILIES = {4: socket.AF_INET, 6: socket.AF_INET6}
BAD_GATEWAY = 502


class Upstream:
    """Holds at most one connection. Its methods raise Refusal."""

    def __init__(self, counter: TrafficCounter) -> None:
        self.counter = counter
        self._route: Route | None = None
        self.tcp: TcpStream | None = None
        self.stream: ByteStream
        self.greeting = b""  # what the server sent before any request

    async def connect(self, route: Route, *, tunnel: bool = True) -> None:
        """Connects, or reuses the open connection. Without `tunnel`, a proxy gets no CONNECT."""
        if not self._leads_to(route) or (route.proxy and not tunnel):
            self.close()
            way = "the proxy" if route.proxy else "it"
            with _as_refusal(route, way), anyio.fail_after(CONNECT_SECONDS):
                if route.proxy is None:
                    self.stream = self.tcp = await _dial(route.addresses, route.port)
                else:
                    await self._reach_proxy(route.proxy)
                    if tunnel:
                        await self._tunnel(route, route.proxy)
        assert self.tcp
        self._route = route
        self.tcp.on_send = lambda size: self.counter.sending(route.hostname, route.port, size)
        self.tcp.on_receive = lambda size: self.counter.received(route.hostname, route.port, size)
        self.tcp.on_receive(len(self.greeting))

    async def start_tls(self, route: Route, context: ssl.SSLContext) -> None:
        with _as_refusal(route, "it"), anyio.fail_after(CONNECT_SECONDS):
            self.stream = await _start_tls(self.stream, route.hostname, context)

    async def send_eof(self) -> None:
        if self.tcp:
            with suppress(OSError):
                await self.tcp.send_eof()

    def close(self) -> None:
        if self.tcp:
            self.tcp.socket.close()
        self.tcp, self._route, self.greeting = None, None, b""

    def _leads_to(self, route: Route) -> bool:
        if self._route is None or self._route.proxy or route.proxy:
            return self._route == route
        return self._route.addresses == route.addresses

    async def _reach_proxy(self, proxy: Proxy) -> None:
        self.stream = self.tcp = await _dial(await look_up(proxy.hostname), proxy.port)
        if proxy.tls:
            self.stream = await _start_tls(self.tcp, proxy.hostname, ca_bundle.client_context(()))

    async def _tunnel(self, route: Route, proxy: Proxy) -> None:
        peer = HttpPeer(self.stream, h11.CLIENT)
        headers = [(b"Host", str(route).encode()), *proxy_login(proxy)]
        request = h11.Request(method="CONNECT", target=str(route), headers=headers)
        await peer.send(request, h11.EndOfMessage())
        answer = await peer.next()
        status = answer.status_code if isinstance(answer, h11.Response) else 0
        if not 200 <= status < 300:
            raise proxy_refusal(route, status)
        self.greeting = peer.http.trailing_data[0]


def proxy_login(proxy: Proxy) -> list[tuple[bytes, bytes]]:
    return [(b"Proxy-Authorization", b"Basic " + proxy.credentials)] if proxy.credentials else []


def proxy_refusal(route: Route, status: int) -> Refusal:
    advice = "; check the user and password in its URL" if status == 407 else ""
    return Refusal(str(route), f"it is allowed, but the proxy said {status}{advice}", BAD_GATEWAY)


@contextmanager
def _as_refusal(route: Route, what: str) -> Iterator[None]:
    """Turns a connection error into a Refusal. The tool's own connect() has already succeeded."""
    try:
        yield
    except ssl.SSLCertVerificationError as error:
        hint = (
            f"it is allowed, but {what} has a bad certificate ({error.verify_message}); "
            "a private authority goes in the profile's `authorities`"
        )
        raise Refusal(str(route), hint, BAD_GATEWAY) from None
    except (*BROKEN, h11.ProtocolError) as error:
        cause = getattr(error, "strerror", None) or "no proper answer"
        hint = f"it is allowed, but {what} cannot be reached: {cause}"
        raise Refusal(str(route), hint, BAD_GATEWAY) from None


async def _start_tls(stream: ByteStream, hostname: str, context: ssl.SSLContext) -> TLSStream:
    return await TLSStream.wrap(
        stream, hostname=hostname, ssl_context=context, standard_compatible=False
    )


async def _dial(addresses: Sequence[Address], port: int) -> TcpStream:
    """Races the addresses (RFC 8305), since the tool cannot fall back to another by itself."""
    if not addresses:
        raise OSError(errno.EHOSTUNREACH, "it has no address")
    candidates = [
        (_FAMILIES[a.version], socket.SOCK_STREAM, 0, "", (str(a), port)) for a in addresses
    ]
    try:
        return TcpStream(
            await start_connection(candidates, happy_eyeballs_delay=_HEAD_START_SECONDS)
        )
    except OSError as error:
        # asyncio's message lists the addresses and leaves out the cause.
        code = error.errno or errno.EHOSTUNREACH
        raise OSError(code, os.strerror(code)) from None

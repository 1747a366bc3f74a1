"""Relays one TCP connection from a tool: detects its protocol, checks it and forwards it."""

import logging
from contextlib import suppress
from typing import cast

import anyio
from anyio.streams.tls import TLSStream

from sandboxd.base.errors import first_of
from sandboxd.base.report import DenialKind, Denials
from sandboxd.egress.destination import Destination
from sandboxd.egress.http_relay import HttpRelay
from sandboxd.egress.refusal import Refusal
from sandboxd.egress.resolver import Route
from sandboxd.egress.shared import Egress
from sandboxd.egress.sniffing import Sniffed, sniff_protocol
from sandboxd.egress.tcp_stream import BROKEN, TcpStream, copy_both_ways, reset
from sandboxd.egress.traffic import TrafficCounter
from sandboxd.egress.upstream import Upstream
from sandboxd.parsing.hostnames import WEB_PORTS

IDLE_SECONDS = 15 * 60
# How long to wait for a client's first bytes: where TLS or HTTP is expected, and elsewhere.
SNIFF_SECONDS = 10
PAUSE_SECONDS = 0.25
LINGER_SECONDS = 10

_log = logging.getLogger(__name__)


class Connection:
    def __init__(
        self,
        client: TcpStream,
        to: Destination,
        egress: Egress,
        counter: TrafficCounter,
        denials: Denials,
    ) -> None:
        self._client, self._to = client, to
        self._egress, self._denials = egress, denials
        self._upstream = Upstream(counter)

    async def run(self) -> None:
        """Relays until the connection ends, then closes it. A failure affects no other."""
        complete = False
        try:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(self._end_when_idle)
                await self._relay()
                complete = True
                tasks.cancel_scope.cancel()
        except* Refusal as refusals:
            cast(Refusal, first_of(refusals)).record(self._denials)
        except* BROKEN:
            if self._upstream.tcp:
                reset(self._upstream.tcp.socket)
        except* Exception:
            _log.exception("a connection to %s failed", self._to.best_route)
        finally:
            self._upstream.close()
            if not complete:
                reset(self._client.socket)
            self._client.socket.close()

    async def _relay(self) -> None:
        if await self._server_speaks_first():
            await self._pass_through(self._to.unnamed())
            return
        sniffed = await self._sniff()
        if sniffed.protocol == "tls":
            await self._tls(self._to.named(sniffed.server_name, "TLS server name"))
        elif sniffed.protocol == "http" or (sniffed.protocol == "http2" and self._to.port == 80):
            await self._relay_http(None)
            await self._linger()
        else:
            await self._pass_through(self._to.unnamed())

    async def _relay_http(self, tls: tuple[TLSStream, Route] | None) -> None:
        secrets = self._egress.secret_store
        await HttpRelay(self._client, tls, self._to, self._upstream, secrets, self._denials).run()

    async def _server_speaks_first(self) -> bool:
        """Connects early for a silent client, in case the server greets it, as in SMTP."""
        if self._to.is_limited:
            return False
        # Where the hostname is likely to matter, give the client a moment to send it.
        patience = 4 if self._to.port in WEB_PORTS else 1 if self._to.best_route.proxy else 0
        if await self._client_speaks(patience * PAUSE_SECONDS):
            return False
        await self._upstream.connect(self._to.best_route)

        async def read_greeting() -> None:
            with suppress(anyio.EndOfStream):
                greeting = self._upstream.greeting or await self._upstream.stream.receive()
                self._upstream.greeting = greeting
            spoke.set()
            either.cancel_scope.cancel()

        spoke = anyio.Event()
        async with anyio.create_task_group() as either:
            either.start_soon(read_greeting)
            await self._client.wait_readable()
            either.cancel_scope.cancel()
        return spoke.is_set()

    async def _client_speaks(self, seconds: float) -> bool:
        """Waits for data. Asks the socket, since the timer also expires when the daemon is slow."""
        if not self._client.is_readable():
            with anyio.move_on_after(seconds):
                await self._client.wait_readable()
        return self._client.is_readable()

    async def _sniff(self) -> Sniffed:
        expected = self._to.is_limited or self._to.port in WEB_PORTS
        deadline = anyio.current_time() + (SNIFF_SECONDS if expected else PAUSE_SECONDS)
        data, sniffed = b"", None
        with suppress(anyio.EndOfStream):
            while sniffed is None and await self._client_speaks(deadline - anyio.current_time()):
                data += await self._client.receive()
                sniffed = _read(data, self._to.best_route)
        if not data and self._client.delivered and self._to.is_limited:
            raise anyio.EndOfStream  # it only wanted to know whether the port is open
        self._client.unread(data)
        return sniffed or Sniffed("other")

    async def _tls(self, route: Route) -> None:
        if not self._to.policy.inspects(route.hostname, route.port):
            await self._upstream.connect(route)
            await copy_both_ways(self._client, self._upstream.stream)
            return
        context = self._egress.authority.server_context(route.hostname, str(self._to.address))
        try:
            opened = await TLSStream.wrap(
                self._client, server_side=True, ssl_context=context, standard_compatible=False
            )
        except BROKEN:
            hint = (
                "its TLS is opened for a secret or a request rule, and the program would not "
                "accept that; have it trust the authorities in $SSL_CERT_FILE"
            )
            raise Refusal(str(route), hint) from None
        await self._relay_http((opened, route))
        with anyio.move_on_after(LINGER_SECONDS), suppress(*BROKEN):
            await opened.unwrap()
        await self._linger()

    async def _pass_through(self, route: Route) -> None:
        if limit := self._to.policy.request_limit(route.hostname, route.port):
            raise Refusal(str(route), f"this is not HTTP/1, and the profile allows only {limit}")
        await self._upstream.connect(route)
        first = b"", self._upstream.greeting
        await copy_both_ways(
            self._client, self._upstream.stream, first, (_LateRequestCheck(route).feed, None)
        )

    async def _linger(self) -> None:
        """Drains the client. Closing while it sends would reset it before it reads the answer."""
        with anyio.move_on_after(LINGER_SECONDS), suppress(*BROKEN):
            await self._client.send_eof()
            while True:
                await self._client.receive()

    async def _end_when_idle(self) -> None:
        seen = None
        while seen != self._client.last_used:
            seen = self._client.last_used
            await anyio.sleep_until(seen + IDLE_SECONDS)
        hint = f"a connection to {self._to.best_route} was silent for {IDLE_SECONDS} s"
        raise Refusal("idle connection", hint, kind=DenialKind.LIMIT)


class _LateRequestCheck:
    """Refuses TLS or HTTP from a client that stalled until it was taken for another protocol."""

    def __init__(self, route: Route) -> None:
        self._route = route
        self._seen: bytes | None = b""

    def feed(self, data: bytes) -> bytes:
        if self._seen is not None:
            sniffed = _read(self._seen + data, self._route)
            self._seen = None if sniffed else self._seen + data
            unchecked = ("other",) if self._route.port == 80 else ("other", "http2")
            if sniffed and sniffed.protocol not in unchecked:
                hint = "its request began too slowly for the hostname in it to be checked"
                raise Refusal(str(self._route), hint)
        return data


def _read(data: bytes, route: Route) -> Sniffed | None:
    try:
        return sniff_protocol(data)
    except ValueError as error:
        raise Refusal(str(route), str(error)) from None

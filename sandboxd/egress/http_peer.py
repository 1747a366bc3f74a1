"""One end of an HTTP/1 connection: h11 over a byte stream."""

import ssl
from contextlib import suppress

import anyio
import h11
from anyio.abc import ByteStream
from anyio.streams.tls import TLSAttribute

from sandboxd.egress.tcp_stream import TcpStream

MAX_HEAD_BYTES = 128 * 1024
_RECORD_BYTES = 16 * 1024


class HttpPeer:
    """h11 serialises everything anew, so the far end sees the same message boundaries as we did."""

    def __init__(self, stream: ByteStream, our_role: type[h11.CLIENT] | type[h11.SERVER]) -> None:
        self.stream = stream
        self.http = h11.Connection(our_role, max_incomplete_event_size=MAX_HEAD_BYTES)
        self._tls = stream.extra(TLSAttribute.ssl_object, None)
        self._cut_short = self._is_bypassed = False

    async def next(self) -> h11.Event:
        while (event := self.http.next_event()) is h11.NEED_DATA:
            await self.listen()
        assert isinstance(event, h11.Event)
        return event

    async def listen(self) -> bool:
        """Takes in one more chunk. False at the end of the stream."""
        try:
            self.http.receive_data(await self.stream.receive())
        except anyio.EndOfStream:
            self.http.receive_data(b"")
            return False
        # TLS yields one small record at a time. Handling those already here at once is faster.
        with suppress(ssl.SSLWantReadError, ssl.SSLZeroReturnError):
            while self._tls and (record := self._tls.read(_RECORD_BYTES)):
                self.http.receive_data(record)
        return True

    async def send(self, *events: h11.Event) -> None:
        if data := b"".join(self.http.send(event) or b"" for event in events):
            self._cut_short = True  # h11 counts the bytes as sent, even if this is cancelled
            await self.stream.send(data)
            self._cut_short = False

    async def pass_body_on(self, sink: "HttpPeer", size: int) -> bool:
        """Moves the rest of a response's body past h11. False, and nothing moved, if it cannot."""
        if not (isinstance(self.stream, TcpStream) and isinstance(sink.stream, TcpStream)):
            return False
        self._is_bypassed = sink._is_bypassed = await self.stream.pass_on(sink.stream, size)
        return self._is_bypassed

    def next_cycle(self) -> bool:
        """Readies the connection for another request, if it can carry one."""
        if self._is_bypassed and self.http.states[h11.CLIENT] is h11.DONE:
            # h11 still waits for that body, so a new state machine takes over.
            (early, has_ended), self._is_bypassed = self.http.trailing_data, False
            self.http = h11.Connection(self.http.our_role, max_incomplete_event_size=MAX_HEAD_BYTES)
            for data in (*filter(None, [early]), *[b""] * has_ended):
                self.http.receive_data(data)
            return True
        if self._cut_short or set(self.http.states.values()) != {h11.DONE}:
            return False
        self.http.start_next_cycle()
        return True

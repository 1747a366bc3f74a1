"""Parses server-sent events, however their bytes are cut into chunks."""

from typing import NamedTuple

from sandboxd.servers.protocol.messages import Throttle, extended

_BOM = b"\xef\xbb\xbf"
_MAX_ID_LENGTH = 4096


class Event(NamedTuple):
    kind: bytes
    data: bytes


class EventStream:
    """One stream, through all its reconnections."""

    def __init__(self, throttle: Throttle) -> None:
        self.last_id = ""
        self.retry_seconds: float | None = None
        self._throttle = throttle
        self.restart()

    def restart(self) -> None:
        """For a new connection: an event that the last one left unfinished is dropped."""
        self._line, self._data, self._kind = bytearray(), bytearray(), b""
        self._id = self.last_id
        self._after_cr = False

    def feed(self, chunk: bytes) -> list[Event]:
        """Raises ProtocolError past the limit of a message."""
        if self._after_cr:
            chunk = chunk.removeprefix(b"\n")
        self._after_cr = chunk.endswith(b"\r")
        *ends, rest = chunk.replace(b"\r\n", b"\n").replace(b"\r", b"\n").split(b"\n")
        events = []
        for end in ends:
            line, self._line = bytes(extended(self._line, end)), bytearray()
            if line := line.removeprefix(_BOM):
                self._field(line)
                continue
            self.last_id = self._id
            if data := self._data[:-1]:
                events.append(Event(self._kind or b"message", bytes(data)))
            else:
                self._throttle.charge(0)
            self._data, self._kind = bytearray(), b""
        extended(self._line, rest)
        return events

    def _field(self, line: bytes) -> None:
        name, _, value = line.partition(b":")
        value = value.removeprefix(b" ")
        if name == b"data":
            extended(self._data, value + b"\n")
        elif name == b"event":
            self._kind = value
        elif name == b"id" and b"\0" not in value and len(value) <= _MAX_ID_LENGTH:
            self._id = value.decode(errors="replace")
        elif name == b"retry" and value.isdigit() and len(value) < 10:
            self.retry_seconds = int(value) / 1000
        # An event's first line of data is what was asked for. The rest is overhead.
        if name != b"data":
            self._throttle.charge(len(line))
        elif len(self._data) > len(value) + 1:
            self._throttle.charge(0, lines=0.05)

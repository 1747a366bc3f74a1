"""One streaming RPC on an HTTP/2 connection of its own (RFC 9113)."""

import struct
import threading
from _socket import AF_UNIX, MSG_NOSIGNAL, socket  # `socket` takes 3 ms to make its enums
from collections.abc import Iterable, Iterator
from contextlib import suppress
from queue import SimpleQueue

from sandboxd.base import locations
from sandboxd.base.errors import SandboxdError, UnavailableError
from sandboxd.client.light import hpack

_PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
_DATA, _HEADERS, _RST_STREAM, _SETTINGS, _PING, _WINDOW_UPDATE, _CONTINUATION = 0, 1, 3, 4, 6, 8, 9
_ACK, _END_HEADERS = 0x1, 0x4
_INITIAL_WINDOW_SIZE, _MAX_FRAME_SIZE = 4, 5
_CONNECTION, _STREAM = 0, 1
_DEFAULT_WINDOW, _DEFAULT_FRAME = 65535, 16384
_WINDOW = 1 << 20  # how far the daemon may get ahead of the output's reader


class Rpc:
    """A thread reads frames, so that a caller whose output has stalled can still send a signal."""

    def __init__(self) -> None:
        """Connects, and starts the daemon if need be."""
        found = locations.find()
        locations.make_private(found.state, found.runtime)  # refuses another user's daemon
        self._socket = socket(AF_UNIX)
        if self._socket.connect_ex(address := locations.socket_address(found.runtime)):
            from sandboxd.base.paths import Dirs
            from sandboxd.client import starter

            starter.ensure(Dirs.find())
            if self._socket.connect_ex(address):
                raise UnavailableError("the daemon stopped as soon as it had started; try again")
        self._sending = threading.Lock()
        self._window_grew = threading.Condition()
        self._windows = [_DEFAULT_WINDOW, _DEFAULT_WINDOW]  # of the connection and the stream
        self._initial_window = _DEFAULT_WINDOW
        self._data: SimpleQueue[bytes | None] = SimpleQueue()
        self._headers = b""

    def call(self, method: str, requests: Iterable[bytes]) -> Iterator[bytes]:
        """The responses. Raises SandboxdError unless the call ends well."""
        headers = {":method": "POST", ":scheme": "http", ":path": method, ":authority": "localhost"}
        headers |= {"content-type": "application/grpc", "te": "trailers"}
        settings = struct.pack(">HIHI", _INITIAL_WINDOW_SIZE, _WINDOW, _MAX_FRAME_SIZE, _WINDOW)
        self._send(
            _PREFACE
            + _frame(_SETTINGS, 0, _CONNECTION, settings)
            + _window_update(_CONNECTION, _WINDOW)
            + _frame(_HEADERS, _END_HEADERS, _STREAM, hpack.encode(headers))
        )
        threading.Thread(target=self._send_requests, args=[requests], daemon=True).start()
        threading.Thread(target=self._read_frames, daemon=True).start()
        buffer, taken = bytearray(), 0
        for data in iter(self._data.get, None):
            buffer += data
            while len(buffer) >= (end := 5 + int.from_bytes(buffer[1:5])):
                yield bytes(buffer[5:end])
                del buffer[:end]
            if (taken := taken + len(data)) >= _WINDOW // 4:
                self._send(_window_update(_CONNECTION, taken) + _window_update(_STREAM, taken))
                taken = 0
        if (trailers := hpack.decode(self._headers)).get("grpc-status") != "0":
            raise _failure(trailers)

    def _send(self, frames: bytes) -> None:
        with self._sending, suppress(OSError):  # the reader finds out how it ended
            self._socket.sendall(frames, MSG_NOSIGNAL)

    def _send_requests(self, requests: Iterable[bytes]) -> None:
        for request in requests:
            rest = memoryview(struct.pack(">BI", 0, len(request)) + request)
            while rest:
                with self._window_grew:
                    self._window_grew.wait_for(lambda: min(self._windows) > 0)
                    size = min(len(rest), _DEFAULT_FRAME, *self._windows)
                    self._windows = [window - size for window in self._windows]
                self._send(_frame(_DATA, 0, _STREAM, bytes(rest[:size])))
                rest = rest[size:]

    def _read_frames(self) -> None:
        try:
            with suppress(OSError), open(self._socket.fileno(), "rb", closefd=False) as incoming:
                while len(head := incoming.read(9)) == 9:
                    size, kind, flags, stream = struct.unpack(">IBBI", b"\0" + head)
                    if len(payload := incoming.read(size)) < size or kind == _RST_STREAM:
                        return
                    self._take(kind, flags, stream, payload)
        finally:
            self._data.put(None)

    def _take(self, kind: int, flags: int, stream: int, payload: bytes) -> None:
        if kind == _DATA:
            self._data.put(payload)
        elif kind in (_HEADERS, _CONTINUATION):
            self._headers += payload
            if flags & _END_HEADERS and "grpc-status" in hpack.decode(self._headers):
                self._data.put(None)
        elif kind == _WINDOW_UPDATE:
            self._grow(stream, int.from_bytes(payload))
        elif kind == _PING and not flags & _ACK:
            self._send(_frame(_PING, _ACK, _CONNECTION, payload))
        elif kind == _SETTINGS and not flags & _ACK:
            before, settings = self._initial_window, dict(struct.iter_unpack(">HI", payload))
            self._initial_window = settings.get(_INITIAL_WINDOW_SIZE, before)
            self._grow(_STREAM, self._initial_window - before)
            self._send(_frame(_SETTINGS, _ACK, _CONNECTION, b""))

    def _grow(self, stream: int, amount: int) -> None:
        with self._window_grew:
            self._windows[stream] += amount
            self._window_grew.notify()


def _frame(kind: int, flags: int, stream: int, payload: bytes) -> bytes:
    return struct.pack(">IBBI", len(payload), kind, flags, stream)[1:] + payload


def _window_update(stream: int, amount: int) -> bytes:
    return _frame(_WINDOW_UPDATE, 0, stream, amount.to_bytes(4))


def _failure(trailers: dict[str, str]) -> SandboxdError:
    from urllib.parse import unquote

    import grpc

    from sandboxd.client.connector import error_from_status

    codes = {str(code.value[0]): code for code in grpc.StatusCode}
    status = codes.get(trailers.get("grpc-status", ""), grpc.StatusCode.UNAVAILABLE)
    message = unquote(trailers.get("grpc-message", "it ended the call without a report"))
    return error_from_status(status, message, trailers)

"""Masks secrets in what a WebSocket server sends, however it divides its messages."""

from sandboxd.egress.redact import Redactor

_FINAL, _CONTROL, _MAX_CONTROL_BYTES = 0x80, 0x08, 125


class FrameRedactor:
    """Parses frames and writes new ones, since the redactor may hold back the end of one."""

    def __init__(self, redactor: Redactor) -> None:
        self._redactor = redactor
        self._input = b""
        self._left = 0  # of the current data frame's payload
        self._final = False
        self._opcode = 0  # of the next frame to be written; 0 continues a message

    def feed(self, data: bytes) -> bytes:
        self._input += data
        output = bytearray()
        while self._input:
            if not self._left:
                first, size, start = _header(self._input)
                is_control = first & _CONTROL
                if len(self._input) < start + (size if is_control else 0):
                    break
                self._input = self._input[start:]
                if is_control:
                    output += _frame(first, self._redactor.whole(self._take(size)))
                    continue
                self._left, self._final = size, bool(first & _FINAL)
                self._opcode |= first & ~_FINAL
            payload = self._take(self._left)
            self._left -= len(payload)
            output += self._pass_on(payload, ends=self._final and not self._left)
        return bytes(output)

    def _take(self, size: int) -> bytes:
        taken, self._input = self._input[:size], self._input[size:]
        return taken

    def _pass_on(self, payload: bytes, ends: bool) -> bytes:
        masked = self._redactor.feed(payload) + (self._redactor.flush() if ends else b"")
        if not masked and not ends:
            return b""
        first, self._opcode = self._opcode | (_FINAL if ends else 0), 0
        return _frame(first, masked)


def _header(data: bytes) -> tuple[int, int, int]:
    """The first byte, the payload's size and where it starts, which may be past the data."""
    size = int.from_bytes(data[1:2])
    if size > (_MAX_CONTROL_BYTES if data[0] & _CONTROL else 127):
        raise ConnectionError("the server sent a malformed WebSocket frame")
    start = {126: 4, 127: 10}.get(size, 2)
    return data[0], size if start == 2 else int.from_bytes(data[2:start]), start


def _frame(first: int, payload: bytes) -> bytes:
    size = len(payload)
    if size < 126:
        return bytes([first, size]) + payload
    marker, width = (126, 2) if size < 65536 else (127, 8)
    return bytes([first, marker]) + size.to_bytes(width) + payload

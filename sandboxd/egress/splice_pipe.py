"""A pipe through which splice(2) moves bytes between two sockets, without copying them."""

import fcntl
import os
import socket
from contextlib import suppress
from typing import Self

import anyio

PIPE_BYTES = 1 << 20
# Past fs.pipe-user-pages-soft, 64 MiB by default, the user's other programs would get tiny pipes.
MAX_PIPES = 8
_FLAGS = os.SPLICE_F_MOVE | os.SPLICE_F_NONBLOCK


class SinkError(OSError):
    """The receiving side has gone."""


class SplicePipe:
    _open = 0

    def __init__(self) -> None:
        self._read, self._write = os.pipe()
        SplicePipe._open += 1
        with suppress(OSError):  # it is then only slower
            fcntl.fcntl(self._write, fcntl.F_SETPIPE_SZ, PIPE_BYTES)

    @classmethod
    def take(cls) -> Self | None:
        return cls() if SplicePipe._open < MAX_PIPES else None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        SplicePipe._open -= 1
        os.close(self._read)
        os.close(self._write)

    def fill(self, source: socket.socket, limit: float) -> int:
        """0 at the end of the stream. Raises BlockingIOError if nothing is waiting."""
        return os.splice(source.fileno(), self._write, int(min(limit, PIPE_BYTES)), flags=_FLAGS)

    async def empty(self, sink: socket.socket, size: int) -> None:
        while size:
            try:
                size -= os.splice(self._read, sink.fileno(), size, flags=_FLAGS)
            except BlockingIOError:
                await anyio.wait_writable(sink)
            except OSError as error:
                raise SinkError(*error.args) from None

"""A command that runs beside others in one sandbox."""

import os
import socket
from contextlib import suppress
from typing import Self

import anyio

from sandboxd.base.errors import HostError
from sandboxd.launcher import protocol
from sandboxd.sandbox.usage.limit_monitor import ExitReport


class Job:
    """Leaving its `with` block, or `close`, kills its process group if it is still running."""

    def __init__(self, control: socket.socket) -> None:
        self._control = control
        self._last_packet: bytes | None = None
        self._reading = anyio.Lock(fast_acquire=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def signal(self, number: int) -> None:
        """To its process group."""
        with suppress(OSError):  # it has ended
            protocol.send(self._control, b"%d" % number)

    async def wait(self) -> ExitReport:
        """Until its first process ends. Raises HostError if it never began, or the sandbox ends."""
        async with self._reading:
            if self._last_packet is None:
                self._last_packet = await self._read()
        if report := ExitReport.parse(self._last_packet):
            return report
        if self._last_packet.startswith(b"error "):
            cause = os.fsdecode(self._last_packet.split(b" ", 2)[-1])
            raise HostError(f"cannot start the command: {cause}")
        raise HostError("the command's parent was killed, or its sandbox ended")

    def close(self) -> None:
        if self._control.fileno() >= 0:
            anyio.notify_closing(self._control)
            self._control.close()

    async def _read(self) -> bytes:
        with suppress(OSError, ValueError, anyio.ClosedResourceError):
            await anyio.wait_readable(self._control)
            with suppress(ConnectionResetError):  # it left a signal unread; its packet comes next
                return self._control.recv(4096)
            return self._control.recv(4096)
        return b""

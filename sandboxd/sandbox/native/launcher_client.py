"""The daemon's side of the launcher: keeps one running, and reads its sandboxes' packets."""

import errno
import logging
import os
import socket
import subprocess
from collections.abc import Sequence
from contextlib import ExitStack

import anyio

from sandboxd.base.errors import HostError
from sandboxd.launcher import protocol
from sandboxd.sandbox.backend import Interrupted
from sandboxd.sandbox.native.diagnosis import FixableError, likely_cause

_REFUSALS = (errno.EPERM, errno.EACCES, errno.ENOSPC, errno.ENOSYS, errno.EINVAL)

_log = logging.getLogger(__name__)


class Launcher:
    """A process that takes payloads. Started on first use, and again if found dead."""

    def __init__(self, *command: str) -> None:
        self._command = command
        self._running: tuple[subprocess.Popen[bytes], socket.socket] | None = None

    def ask(self, launch: bytes, fds: Sequence[int]) -> None:
        if self._running is None:
            ours, theirs = packet_pair()
            with theirs:
                fd = theirs.fileno()
                process = subprocess.Popen(
                    self._command, stdin=fd, stdout=2, env={}, cwd="/", start_new_session=True
                )
            self._running = process, ours
        try:
            protocol.send_payload(self._running[1], launch, fds)
        except ConnectionError:
            _log.warning("the launcher died; starting another")
            self.close()
            raise Interrupted("the launcher keeps dying; see the daemon's log") from None

    def close(self) -> None:
        if self._running:
            (process, channel), self._running = self._running, None
            channel.close()
            process.kill()
            process.wait()


def packet_pair() -> tuple[socket.socket, socket.socket]:
    """The daemon's end, which never blocks, and the other."""
    ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    ours.setblocking(False)
    return ours, theirs


async def expect(
    control: socket.socket, word: bytes, stack: ExitStack
) -> tuple[list[int], list[int]]:
    """The numbers and descriptors of the next packet. `stack` closes the descriptors."""
    await anyio.wait_readable(control)
    packet, fds = protocol.receive(control)
    for fd in fds:
        stack.callback(os.close, fd)
    kind, _, rest = packet.partition(b" ")
    if kind == word:
        return [int(number) for number in rest.split()], fds
    raise failure(rest) if kind == b"error" else Interrupted("the sandbox died while it was built")


def is_refusal(packet: bytes) -> bool:
    """Whether the kernel has denied the launcher something."""
    return packet.startswith(tuple(b"error %d " % code for code in _REFUSALS))


def failure(report: bytes) -> HostError:
    """From what follows "error" in a packet."""
    number, _, text = os.fsdecode(report).partition(" ")
    message = f"cannot build the sandbox: {text}"
    if number == str(errno.ESTALE):
        return Interrupted(message)
    if number in map(str, _REFUSALS) and (cause := likely_cause()):
        return FixableError(f"{message}; likely {cause.what}", cause.fix)
    return HostError(f"{message}; `sandboxd doctor` shows what this machine lacks")

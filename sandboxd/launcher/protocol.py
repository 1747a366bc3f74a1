"""The packets between the daemon, the launcher and a sandbox. All sockets are SOCK_SEQPACKET.

To the launcher:    a payload (a LaunchSpec, encoded as spec.py says), with the sandbox's ends of
                    `control`, `start` and the three streams, and a descriptor for each cgroup
On `start`:         a payload (directory, argc, argv and environment, each ended by NUL), perhaps
                    with three other streams, or one or two descriptors to be 3 and 4. Once, unless
                    argc is 0. Then any number of jobs follow: the same payload, with a `control`
                    of its own and three streams
On `control`, in:   a signal's number. SIGKILL is for every process, others for the tool's group.
                    "0": from now on, wait for every process, and send each signal to all of them
                    an address family, with a socket: answer there with a TCP socket made inside
On `control`, out:  "ready PORTS RSS_KIB", with a pidfd of PID 1; without a cgroup, the three
                        files of /proc/sysvipc; /scratch and /proc; if a bind is supervised, / and
                        the mount namespace; the DNS socket, the refusals socket, PORTS listeners,
                        and the seccomp listener if any
                    "exit CODE CPU_MICROSECONDS RSS_KIB LEFT_BEHIND BLOCKS_WRITTEN", once every
                        process is dead
                    "error ERRNO TEXT", if the sandbox could not be set up

A payload travels in a memfd, since a packet is small. A sandbox ends when `control` closes.
"""

from __future__ import annotations

import os
import socket
from array import array
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from . import linux

_MAX_PACKET, _MAX_PAYLOAD = 4096, 128 << 20
_MAX_RIGHTS = socket.CMSG_SPACE(4 * 128)
_RIGHTS = (int(socket.SOL_SOCKET), int(socket.SCM_RIGHTS))
_NO_SIGNAL, _CLOSE_ON_EXEC = int(socket.MSG_NOSIGNAL), int(socket.MSG_CMSG_CLOEXEC)


class Command(NamedTuple):
    directory: bytes
    argv: Sequence[bytes]
    environment: Sequence[bytes]  # NAME=VALUE

    def encode(self) -> bytes:
        words = [self.directory, b"%d" % len(self.argv), *self.argv, *self.environment]
        if any(b"\0" in word for word in words):
            raise ValueError("an argument or a variable contains a NUL character")
        return b"\0".join(words) + b"\0"


def send(channel: socket.socket, packet: bytes, fds: Sequence[int] = ()) -> None:
    rights = [(*_RIGHTS, array("i", fds))] if fds else []
    channel.sendmsg([packet[:_MAX_PACKET]], rights, _NO_SIGNAL)


def receive(channel: socket.socket) -> tuple[bytes, list[int]]:
    """The packet is empty once the other end has closed."""
    packet, rights, _, _ = channel.recvmsg(_MAX_PACKET, _MAX_RIGHTS, _CLOSE_ON_EXEC)
    return packet, [fd for *kind, data in rights if (*kind,) == _RIGHTS for fd in array("i", data)]


def send_payload(channel: socket.socket, payload: bytes, fds: Sequence[int] = ()) -> None:
    memory = linux.memfd_create("payload")
    try:
        os.write(memory, payload)
        send(channel, b"%d" % len(payload), [memory, *fds])
    finally:
        os.close(memory)


def receive_payload(channel: socket.socket) -> tuple[bytes, list[int]]:
    size, fds = receive(channel)
    if not size:
        raise EOFError
    payload = os.pread(fds[0], min(int(size), _MAX_PAYLOAD), 0)
    os.close(fds[0])
    return payload, fds[1:]


def send_error(control: int, error: BaseException) -> None:
    text = f"0 {error!r}"
    if isinstance(error, OSError) and error.errno:
        where = f"{os.fsdecode(error.filename)}: " if error.filename else ""
        text = f"{error.errno} {where}{error.strerror}"
    with suppress(OSError):  # the daemon no longer wants this sandbox
        os.write(control, b"error " + os.fsencode(text)[: _MAX_PACKET - 6])

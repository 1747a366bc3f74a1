"""Relays a sandbox's requests to the caller's SSH agent: to list keys and to sign, and no more.

The agent itself would also load libraries, drop its keys or be locked if a tool asked.
"""

import asyncio
import hashlib
import os
import socket
import struct
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from sandboxd.sandbox.mounts.agents import SSH_SOCKET
from sandboxd.sandbox.spec import Mount, Spec

_LIST, _SIGN, _EXTENSION, _FAILURE = b"\x0b", b"\x0d", b"\x1b", b"\x05"
_BIND = b"session-bind@openssh.com"  # by which an agent keeps a key to certain destinations
_ALLOWED = (_LIST, _SIGN, _EXTENSION + struct.pack(">I", len(_BIND)) + _BIND)
_MAX_MESSAGE, _MAX_CONNECTIONS = 256 << 10, 64


class SshAgents:
    def __init__(self) -> None:
        self._relays: dict[Path, asyncio.Server] = {}
        self._connections = 0
        self._opening = asyncio.Lock()

    async def added_to(self, spec: Spec) -> Spec:
        agent = dict(spec.environment).get("SSH_AUTH_SOCK", "")
        if not spec.profile.ssh_agent or not agent.startswith("/"):
            return spec
        name = hashlib.sha256(os.fsencode(agent)).hexdigest()[:16]
        path = spec.snapshot.dirs.state / "agents" / name
        async with self._opening:
            if path not in self._relays or not path.exists():
                relay = partial(self._relay, agent)
                self._relays[path] = await asyncio.start_unix_server(relay, sock=_bound(path))
        return replace(spec, mounts=(*spec.mounts, Mount(str(path), SSH_SOCKET, writable=False)))

    def close(self) -> None:
        while self._relays:
            path, server = self._relays.popitem()
            server.close()
            path.unlink(missing_ok=True)

    async def _relay(
        self, agent: str, requests: asyncio.StreamReader, tool: asyncio.StreamWriter
    ) -> None:
        self._connections += 1
        try:
            with closing(tool), suppress(OSError, EOFError, asyncio.CancelledError):
                if self._connections <= _MAX_CONNECTIONS:
                    replies, real = await asyncio.open_unix_connection(agent)
                    with closing(real):
                        while request := await _receive(requests):
                            if is_allowed := request.startswith(_ALLOWED):
                                await _send(real, request)
                            await _send(tool, await _receive(replies) if is_allowed else _FAILURE)
        finally:
            self._connections -= 1


def _bound(path: Path) -> socket.socket:
    path.parent.mkdir(0o700, parents=True, exist_ok=True)
    path.unlink(missing_ok=True)
    listener = socket.socket(socket.AF_UNIX)
    directory = os.open(path.parent, os.O_PATH)
    try:  # through a descriptor, because the path may be too long for a socket address
        listener.bind(f"/proc/self/fd/{directory}/{path.name}")
    finally:
        os.close(directory)
    path.chmod(0o666)  # for a root daemon's tool; the directory keeps everyone else out
    return listener


async def _receive(stream: asyncio.StreamReader) -> bytes:
    (length,) = struct.unpack(">I", await stream.readexactly(4))
    if length > _MAX_MESSAGE:
        raise EOFError
    return await stream.readexactly(length)


async def _send(stream: asyncio.StreamWriter, message: bytes) -> None:
    stream.write(struct.pack(">I", len(message)) + message)
    await stream.drain()

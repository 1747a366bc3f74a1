"""MCP over standard input and output, which front ends (front.py) relay through a unix socket."""

import asyncio
import gc
import logging
import socket
import sys
from contextlib import closing, suppress
from contextvars import ContextVar

import anyio

from sandboxd.base.paths import Dirs
from sandboxd.client.asynchronous import AsyncConnector
from sandboxd.client.connector import Connector
from sandboxd.rpc.v1.caller_pb2 import Caller
from sandboxd.shim import front, lines
from sandboxd.shim.server import log_to

log = logging.getLogger(__name__)

_front: ContextVar[asyncio.StreamWriter] = ContextVar("front")


def serve_all(dirs: Dirs, listener: socket.socket) -> None:
    """Returns when the last front end has left."""

    async def accept_all() -> None:
        present = 0

        async def serve(connection: socket.socket) -> None:
            nonlocal present
            await _serve_front(dirs, connection)
            gc.collect()  # a cancelled call is in a cycle, and keeps its closed channel's socket
            if not (present := present - 1):
                tasks.cancel_scope.cancel()

        async with anyio.create_task_group() as tasks:
            while True:
                await anyio.wait_readable(listener)
                present += 1
                tasks.start_soon(serve, listener.accept()[0])

    log_to(_FrontsStderr())
    anyio.run(accept_all)


def serve_one(dirs: Dirs, connection: socket.socket) -> None:
    log_to(sys.stderr)
    anyio.run(_serve_front, dirs, connection)


async def _serve_front(dirs: Dirs, connection: socket.socket) -> None:
    """Raises nothing, since one front end's trouble must not end the others."""
    reader, writer = await asyncio.open_unix_connection(sock=connection)
    _front.set(writer)
    incoming = lines.read(reader)

    async def send(line: bytes) -> None:
        writer.write(line)
        await writer.drain()

    with closing(writer):
        try:
            if hello := await anext(incoming, b""):
                writer.write(front.READY)
                caller = Caller.FromString(bytes.fromhex(hello.decode()))
                await lines.serve(AsyncConnector(Connector(dirs)), caller, incoming, send)
                writer.write(front.DONE)
        except* ConnectionError:
            pass  # the front end has gone
        except* Exception:
            log.exception("the shim failed")
    with suppress(OSError):
        await writer.wait_closed()


class _FrontsStderr:
    """The standard error of the front end whose request is being served."""

    def write(self, text: str) -> None:
        if (writer := _front.get(None)) and not writer.is_closing():
            said = text.encode(errors="backslashreplace").splitlines()
            writer.write(b"".join(front.LOG + line + b"\n" for line in said))
        else:
            sys.stderr.write(text)

"""MCP over standard input and output for a remote daemon: one process, on any operating system."""

import asyncio
import os
import select
import sys
import threading
from contextlib import suppress
from typing import NoReturn

import anyio

from sandboxd.client.asynchronous import AsyncConnector
from sandboxd.client.remote.connector import RemoteConnector
from sandboxd.client.remote.target import Target
from sandboxd.rpc.v1.caller_pb2 import Caller
from sandboxd.shim import lines
from sandboxd.shim.server import log_to


def serve(target: Target, caller: bytes) -> NoReturn:
    log_to(sys.stderr)
    daemon = AsyncConnector(RemoteConnector(target, stays=True))
    anyio.run(_serve, daemon, Caller.FromString(caller))
    os._exit(0)


async def _serve(daemon: AsyncConnector, caller: Caller) -> None:
    reader, loop, writing = asyncio.StreamReader(), asyncio.get_running_loop(), anyio.Lock()

    async def write(line: bytes) -> None:
        async with writing:
            await anyio.to_thread.run_sync(_write, line)

    # Threads, since an event loop on Windows cannot wait for these pipes.
    threading.Thread(target=_copy_input, args=[reader, loop], daemon=True).start()
    await lines.serve(daemon, caller, lines.read(reader), write)


def _copy_input(reader: asyncio.StreamReader, loop: asyncio.AbstractEventLoop) -> None:
    with suppress(OSError):
        while True:
            try:
                if not (data := os.read(0, 1 << 16)):
                    break
                loop.call_soon_threadsafe(reader.feed_data, data)
            except BlockingIOError:
                select.select([0], [], [])
    loop.call_soon_threadsafe(reader.feed_eof)


def _write(line: bytes) -> None:
    rest = memoryview(line)
    while rest:
        try:
            rest = rest[os.write(1, rest) :]
        except BlockingIOError:
            select.select([], [1], [])
        except OSError:
            os._exit(0)  # the host has gone

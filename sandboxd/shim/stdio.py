"""MCP over standard input and output."""

import anyio
from mcp.server.stdio import stdio_server

from sandboxd.client.asynchronous import AsyncLink
from sandboxd.client.link import Link
from sandboxd.rpc.v1.caller_pb2 import Caller
from sandboxd.shim.ancestry import host_process
from sandboxd.shim.server import Shim, log_to_stderr


def serve(link: Link, caller: Caller) -> None:
    log_to_stderr()
    caller.host_process = host_process()
    anyio.run(_serve, AsyncLink(link), caller)


async def _serve(daemon: AsyncLink, caller: Caller) -> None:
    shim = Shim(daemon, caller)
    try:
        async with stdio_server() as (incoming, outgoing):
            await shim.run(incoming, outgoing, shim.create_initialization_options())
    except* BrokenPipeError:
        pass  # the host has gone
    finally:
        shim.close()
        await daemon.aclose()

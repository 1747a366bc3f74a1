"""MCP over standard input and output."""

import os
from pathlib import Path

import anyio
import psutil
from mcp.server.stdio import stdio_server

from sandboxd.client.asynchronous import AsyncLink
from sandboxd.client.link import Link
from sandboxd.rpc.v1.caller_pb2 import Caller
from sandboxd.shim.server import Shim, log_to_stderr

# Programs that a host starts anew for each of its servers, and that stay in between.
_WRAPPERS = {"sh", "dash", "bash", "zsh", "env", "nice", "timeout", "uv", "uvx", "pipx", "poetry"}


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


def host_process() -> str:
    """The same for every shim of one host, and never again for another process."""
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    try:
        host = psutil.Process(os.getppid())
        while host.name() in _WRAPPERS:
            host = psutil.Process(host.ppid())
        # In ticks since boot. psutil's figure moves whenever the clock is set.
        started = Path(f"/proc/{host.pid}/stat").read_bytes().rpartition(b")")[2].split()[19]
    except (psutil.Error, OSError):
        # Hosts that cannot be told apart count as one, which errs on the side of caution.
        return boot
    return f"{boot}:{host.pid}:{int(started)}"

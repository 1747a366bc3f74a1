"""`/livez` and `/readyz` over plain HTTP, for a prober without TLS. The status is all it tells."""

import asyncio
import re
from collections.abc import Callable
from contextlib import closing, suppress

from sandboxd.base.errors import HostError, os_error_as
from sandboxd.parsing.hostnames import split_port

_MAX_OPEN, _MAX_REQUEST_BYTES, _SECONDS = 64, 8192, 2


async def serve(address: str, is_ready: Callable[[], bool]) -> asyncio.Server:
    waiting: dict[asyncio.StreamWriter, None] = {}  # oldest first

    async def answer(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        if len(waiting) >= _MAX_OPEN:  # idle connections must not keep the prober out
            del waiting[oldest := next(iter(waiting))]
            oldest.close()
        waiting[writer] = None
        with closing(writer), suppress(OSError, EOFError, asyncio.LimitOverrunError):
            try:
                request = await asyncio.wait_for(reader.readuntil(b"\r\n\r\n"), _SECONDS)
            finally:
                waiting.pop(writer, None)
            if not (asked := re.match(rb"(?:GET|HEAD) /(livez|readyz)[ ?]", request)):
                status = b"404 Not Found"
            else:
                is_well = asked[1] == b"livez" or is_ready()
                status = b"200 OK" if is_well else b"503 Service Unavailable"
            writer.write(b"HTTP/1.1 %s\r\nContent-Length: 0\r\nConnection: close\r\n\r\n" % status)

    hostname, port = split_port(address)
    # As for gRPC, either wildcard means both families.
    where = None if hostname in ("0.0.0.0", "::") else hostname
    with os_error_as(HostError, f"listen.probes: cannot listen on {address}"):
        return await asyncio.start_server(answer, where, port, limit=_MAX_REQUEST_BYTES)

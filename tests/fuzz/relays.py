"""Targets for what stands between a tool and a server of the user's or the daemon's."""

import asyncio
import socket
import struct
from contextlib import ExitStack, suppress
from functools import cache
from ipaddress import ip_address
from unittest.mock import patch

from sandboxd.sandbox.ssh_agent import SshAgents
from sandboxd.supervisor.broker import sockets
from sandboxd.supervisor.broker.dns import DnsRelay
from tests.fuzz.target import chunks, target


def _waiting(end):
    with suppress(BlockingIOError):
        while packet := end.recv(4096, socket.MSG_DONTWAIT):
            yield packet


@target(b"\0\1first\xff\0\1same id\xff\0\1and again\xffx")
def dns_relay(data):
    """Two sockets take turns to ask. The server echoes, last query first, and each twice."""
    queries = [query[:512] for query in data.split(b"\xff")[:8]]
    with ExitStack() as stack:
        server, near = map(stack.enter_context, socket.socketpair(type=socket.SOCK_SEQPACKET))
        relay = DnsRelay(near)
        stack.enter_context(relay.events)
        with relay.stand_in() as one, relay.stand_in() as other:
            for number, query in enumerate(queries):
                (one, other)[number % 2].send(query)
                relay.relay()
            asked = list(_waiting(server))
            for answer in [*reversed(asked), *asked]:
                server.send(answer)
                relay.relay()
            answers = [list(_waiting(end)) for end in (one, other)]
        for _ in range(2):  # A socket closes late if another process is reading our /proc/PID/fd.
            if relay._ends and relay.events.poll(5):
                relay.relay()
    yield
    assert len({query[:2] for query in asked}) == len(asked)
    assert answers == [list(filter(None, queries[turn::2]))[::-1] for turn in (0, 1)]
    assert not relay._ends


def _string(data):
    return struct.pack(">I", len(data)) + data


def _strings(data):
    """The whole ones, up to one that is empty or longer than OpenSSH's agent takes."""
    at = 0
    while 0 < (size := int.from_bytes(data[at : at + 4])) <= min(len(data) - at - 4, 256 << 10):
        yield data[at + 4 : (at := at + 4 + size)]


class _Writer:
    def __init__(self, echo=None):
        self.written, self.is_closed, self._echo = bytearray(), False, echo

    def write(self, data):
        self.written += data
        if self._echo:
            self._echo.feed_data(data)

    async def drain(self):
        pass

    def close(self):
        self.is_closed = True


async def _through_the_ssh_relay(data):
    requests, replies = asyncio.StreamReader(), asyncio.StreamReader()
    tool, agent = _Writer(), _Writer(echo=replies)

    async def connect(_):
        return replies, agent

    with patch.object(asyncio, "open_unix_connection", connect):
        relaying = asyncio.create_task(SshAgents()._relay("", requests, tool))
        for chunk in chunks(data):
            requests.feed_data(chunk)
            await asyncio.sleep(0)
        requests.feed_eof()
        await relaying
    return tool, agent


_loop = cache(asyncio.new_event_loop)
_BIND = _string(b"session-bind@openssh.com")


@target(
    b"".join(map(_string, [b"\x0b", b"\x13", b"\x0d" + _string(b"key"), b"\x14lib.so"])),
    b"".join(map(_string, [b"\x1b" + _BIND + b"x", b"\x1b" + _string(b"query"), b"", b"\x0b"])),
)
def ssh_agent_relay(data):
    """The agent echoes. It is asked only to list (11), to sign (13) and to bind a session (27)."""
    tool, agent = _loop().run_until_complete(_through_the_ssh_relay(data))
    yield
    allowed, replies = b"", b""
    for request in _strings(data):
        if request[0] in (11, 13) or (request[0] == 27 and request[1:29] == _BIND):
            allowed += _string(request)
            replies += _string(request)
        else:
            replies += _string(b"\5")
    assert (agent.written, tool.written) == (allowed, replies)
    assert tool.is_closed
    assert agent.is_closed


_V4, _V6 = (struct.pack("=H", family) for family in (socket.AF_INET, socket.AF_INET6))


@target(
    _V4 + b"\1\xbb\xc0\0\2\1" + bytes(8),
    _V6 + b"\0\x35" + bytes(14) + b"\xff\xff\xc0\0\2\1" + bytes(4),
    errors=(OSError,),
)
def socket_addresses(data):
    address, port = sockets._parse(data)
    yield
    assert port.to_bytes(2) == data[2:4]
    if data.startswith(_V4):
        assert str(address) == socket.inet_ntoa(data[4:8])
    else:
        assert data.startswith(_V6)
        text = socket.inet_ntop(socket.AF_INET6, data[8:24])
        is_mapped = text.startswith("::ffff:") and "." in text
        assert address == ip_address(text.removeprefix("::ffff:") if is_mapped else text)

"""Detects connections that the sandbox's kernel refused because the port has no listener."""

import struct
from contextlib import suppress
from ipaddress import IPv4Address
from itertools import islice, takewhile

from cachetools.func import ttl_cache

_RST_ACK = 0x14
_LISTENING = "0A"


def refused_endpoint(packet: bytes) -> tuple[IPv4Address, int] | None:
    """Where a connection was going, if this IPv4 packet is the reset that answered its SYN."""
    with suppress(struct.error, IndexError, ValueError):
        port, sequence, flags = struct.unpack_from("!H2xI5xB", packet, (packet[0] & 0xF) * 4)
        # The reset of an established connection has a sequence number.
        if flags == _RST_ACK and sequence == 0:
            return IPv4Address(packet[12:16]), port
    return None


def machine_listens_on(port: int) -> bool:
    return port in _listening_ports()


@ttl_cache(ttl=0.1)
def _listening_ports() -> set[int]:
    ports: set[int] = set()
    for table in ("/proc/net/tcp", "/proc/net/tcp6"):
        with suppress(OSError), open(table) as lines:
            rows = map(str.split, islice(lines, 1, None))
            listeners = takewhile(lambda row: row[3] == _LISTENING, rows)  # they come first
            ports.update(int(row[1].rpartition(":")[2], 16) for row in listeners)
    return ports

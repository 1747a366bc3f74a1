"""The sandbox's network: only `lo`, where every address is local and the daemon listens."""

from __future__ import annotations

import ctypes
import fcntl
import os
import socket
import struct

from . import seccomp

DNS_ADDRESS = "127.0.0.53"
HOSTNAME = "sandbox"

_SIOCSIFFLAGS, _LO_UP, _LO_INDEX = 0x8914, struct.pack("16sH22x", b"lo", 1), 1
_RTM_NEWROUTE, _REQUEST_ACK_CREATE = 24, 0x405
_RT_TABLE_LOCAL, _RTPROT_BOOT, _RT_SCOPE_HOST, _RTN_LOCAL, _RTA_OIF = 255, 3, 254, 2, 4
_SO_ATTACH_FILTER = 26
_ONLY_RESETS = ctypes.create_string_buffer(
    b"".join(
        struct.pack("HBBI", *instruction)
        for instruction in (
            (0xB1, 0, 0, 0),  # X = the length of the IP header
            (0x50, 0, 0, 13),  # A = the TCP flags
            (0x45, 0, 1, 4),  # is RST set?
            (0x06, 0, 0, 128),  # keep the headers
            (0x06, 0, 0, 0),  # drop
        )
    ),
    40,
)


def open_listeners(ports: list[int]) -> list[int]:
    """The DNS socket, the refusals socket, and a listener for each port."""
    socket.sethostname(HOSTNAME)
    dns = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
    fcntl.ioctl(dns, _SIOCSIFFLAGS, _LO_UP)
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, socket.NETLINK_ROUTE) as netlink:
        if error := _route_everything_here(netlink, socket.AF_INET):
            raise OSError(error, f"adding a route: {os.strerror(error)}")
        ipv6 = bool(ports) and not _route_everything_here(netlink, socket.AF_INET6)
    dns.bind((DNS_ADDRESS, 53))
    # A connection to a port with no listener is reset at once. The reset names its destination.
    refusals = socket.socket(socket.AF_INET, socket.SOCK_RAW, socket.IPPROTO_TCP)
    refusals.setsockopt(socket.SOL_SOCKET, _SO_ATTACH_FILTER, seccomp.sock_fprog(_ONLY_RESETS))
    family = socket.AF_INET6 if ipv6 else socket.AF_INET
    return [dns.detach(), refusals.detach(), *(_listen(family, port) for port in ports)]


def _listen(family: int, port: int) -> int:
    listener = socket.socket(family)
    if family == socket.AF_INET6:
        listener.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
    listener.bind(("", port))
    listener.listen(socket.SOMAXCONN)
    return listener.detach()


def _route_everything_here(netlink: socket.socket, family: int) -> int:
    """`ip route add local default dev lo`. Returns an errno, or 0."""
    kind = (_RT_TABLE_LOCAL, _RTPROT_BOOT, _RT_SCOPE_HOST, _RTN_LOCAL)
    route = struct.pack("8BIHHI", family, 0, 0, 0, *kind, 0, 8, _RTA_OIF, _LO_INDEX)
    header = struct.pack("IHHII", 16 + len(route), _RTM_NEWROUTE, _REQUEST_ACK_CREATE, 0, 0)
    netlink.send(header + route)
    return -int(struct.unpack_from("i", netlink.recv(256), 16)[0])

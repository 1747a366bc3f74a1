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
        netlink.send(route_request(socket.AF_INET))
        if error := route_error(netlink):
            raise OSError(error, f"adding a route: {os.strerror(error)}")
        ipv6 = ports and netlink.send(route_request(socket.AF_INET6)) and not route_error(netlink)
    dns.bind((DNS_ADDRESS, 53))
    refusals = socket.socket(socket.AF_INET, socket.SOCK_RAW, socket.IPPROTO_TCP)
    watch_resets(refusals)
    family = socket.AF_INET6 if ipv6 else socket.AF_INET
    return [dns.detach(), refusals.detach(), *(listen(socket.socket(family), p) for p in ports)]


def route_request(family: int) -> bytes:
    """`ip route add local default dev lo`."""
    kind = (_RT_TABLE_LOCAL, _RTPROT_BOOT, _RT_SCOPE_HOST, _RTN_LOCAL)
    route = struct.pack("8BIHHI", family, 0, 0, 0, *kind, 0, 8, _RTA_OIF, _LO_INDEX)
    return struct.pack("IHHII", 16 + len(route), _RTM_NEWROUTE, _REQUEST_ACK_CREATE, 0, 0) + route


def route_error(netlink: socket.socket) -> int:
    """An errno, or 0."""
    return -int(struct.unpack_from("i", netlink.recv(256), 16)[0])


def watch_resets(raw: socket.socket) -> None:
    """A connection to a port with no listener is reset at once. The reset names its destination."""
    raw.setsockopt(socket.SOL_SOCKET, _SO_ATTACH_FILTER, seccomp.sock_fprog(_ONLY_RESETS))


def listen(listener: socket.socket, port: int) -> int:
    if listener.family == socket.AF_INET6:
        listener.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
    listener.bind(("", port))
    listener.listen(1024)
    return listener.detach()

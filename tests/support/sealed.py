"""A network namespace with no way out, so that a broken guard reaches nothing.

As a script, runs a command in one: `python tests/support/sealed.py COMMAND...`.
"""

import ctypes
import fcntl
import ipaddress
import os
import socket
import struct
import sys
from pathlib import Path

# Routed to `lo` but assigned to no interface: a mock that binds one looks like a public host.
PUBLIC_NETWORK = ipaddress.IPv4Network("93.184.216.0/24")

CLONE_NEWUSER, CLONE_NEWNET = 0x10000000, 0x40000000
SIOCSIFFLAGS, IFF_UP = 0x8914, 1
RTM_NEWROUTE, NLM_F_REQUEST, NLM_F_ACK, NLM_F_CREATE = 24, 1, 4, 0x400
RT_TABLE_LOCAL, RTPROT_BOOT, RT_SCOPE_HOST, RTN_LOCAL, RTA_DST, RTA_OIF = 255, 3, 254, 2, 1, 4
LINUX_CAPABILITY_VERSION_3 = 0x20080522

_libc = ctypes.CDLL(None, use_errno=True)


def seal():
    """Moves this process, which must have one thread, keeping its ids and its privileges."""
    uid, gid = os.geteuid(), os.getegid()
    # From a user namespace, a daemon could not read the memory of a root engine's containers.
    if is_sealed_by_root():
        return
    _check(_libc.unshare(CLONE_NEWNET | (CLONE_NEWUSER if uid else 0)))
    if uid:
        Path("/proc/self/setgroups").write_text("deny")
        Path("/proc/self/uid_map").write_text(f"{uid} {uid} 1")
        Path("/proc/self/gid_map").write_text(f"{gid} {gid} 1")
    with socket.socket() as any_socket:
        fcntl.ioctl(any_socket, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))
    _route_locally(PUBLIC_NETWORK)
    # Each network namespace has its own copy of this setting.
    Path("/proc/sys/net/ipv4/ip_unprivileged_port_start").write_text("0")
    if uid:
        # Creating the user namespace gave us every capability in it.
        header = (ctypes.c_uint32 * 2)(LINUX_CAPABILITY_VERSION_3, 0)
        _check(_libc.capset(header, (ctypes.c_uint32 * 6)()))


def is_sealed_by_root():
    """As `tests.support.engine` does for another user's container tests."""
    has_engines = os.geteuid() and os.environ.get("SANDBOXD_TEST_ENGINES")
    return bool(has_engines) and [name for _, name in socket.if_nameindex()] == ["lo"]


def _route_locally(network):
    """`ip route add local NETWORK dev lo`, which as a child would lack our capabilities."""
    kind = (RT_TABLE_LOCAL, RTPROT_BOOT, RT_SCOPE_HOST, RTN_LOCAL)
    route = struct.pack("8BI", socket.AF_INET, network.prefixlen, 0, 0, *kind, 0)
    route += struct.pack("HH4s", 8, RTA_DST, network.network_address.packed)
    route += struct.pack("HHI", 8, RTA_OIF, socket.if_nametoindex("lo"))
    flags = NLM_F_REQUEST | NLM_F_ACK | NLM_F_CREATE
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, socket.NETLINK_ROUTE) as netlink:
        netlink.send(struct.pack("IHHII", 16 + len(route), RTM_NEWROUTE, flags, 0, 0) + route)
        (error,) = struct.unpack_from("i", netlink.recv(1024), 16)
    if error:
        raise OSError(-error, os.strerror(-error))


def _check(result):
    if result:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


if __name__ == "__main__":
    seal()
    os.execvp(sys.argv[1], sys.argv[1:])

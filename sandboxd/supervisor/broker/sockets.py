"""Makes, binds and connects the tool's sockets. No address of the tool's reaches the kernel.

The supervisor keeps a copy of each new socket until it is connected or listens. TCP goes to the
sandbox's own listeners, or else to the daemon's gateway. UDP is only a stand-in that reaches DNS.
"""

import errno
import hashlib
import os
import socket
import stat
import struct
import sys
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from ipaddress import IPv4Address, IPv6Address
from itertools import islice, takewhile
from typing import Any

from sandboxd.base.pathnames import ancestors
from sandboxd.supervisor.broker.dns import DnsRelay
from sandboxd.supervisor.broker.rights import Rights
from sandboxd.supervisor.files import Files, error
from sandboxd.supervisor.notifications import Syscall
from sandboxd.supervisor.operations import WouldBlock

MAX_KEPT = 512
_INTERNET = (socket.AF_INET, socket.AF_INET6)
_INT, _LISTENING = 0x7FFFFFFF, "0A"


class NotAllowed(Exception):
    """The daemon refuses it, and names it in the report."""


class Sockets:
    def __init__(
        self,
        rights: Rights,
        files: Files,
        sources: Mapping[str, str],
        loopback: str,
        ports: Collection[int],
        gateway: socket.socket,
        dns: DnsRelay,
        closing: Callable[[int], int],
    ) -> None:
        """`sources` has the machine's path for each mount, and `loopback` stands for 127.0.0.1."""
        self._rights, self._files, self._sources = rights, files, sources
        self._loopback, self._ports, self._gateway, self._dns = loopback, ports, gateway, dns
        self._closing, self._salt = closing, os.urandom(16)
        self._kept: dict[int, socket.socket] = {}  # by inode, the oldest first
        self._listeners: dict[int, int] = {}  # the port of each TCP listener, or else 0, by inode
        self._has_address: dict[int, bool] = {}  # TCP sockets that were bound here, by inode
        self._bound: dict[tuple[int, int], int] = {}  # held open, so that no inode is reused
        self._aliases: dict[bytes, bytes] = {}  # what getsockname says, and the path that it means

    def create(self, family: int, kind: int, protocol: int) -> tuple[int, int]:
        family, kind, protocol, flags = family & _INT, kind & 0xF, protocol & _INT, kind
        if family in _INTERNET and kind == socket.SOCK_DGRAM and protocol in (0, 17):
            made = self._dns.stand_in()
        elif (
            (family in _INTERNET and kind == socket.SOCK_STREAM and protocol in (0, 6))
            or (family == socket.AF_UNIX and kind in (socket.SOCK_STREAM, socket.SOCK_SEQPACKET))
            or (family == socket.AF_NETLINK and protocol == socket.NETLINK_ROUTE)
        ):
            made = socket.socket(family, kind, protocol)
            _put(self._kept, os.fstat(made.fileno()).st_ino, made.dup())
        elif family == socket.AF_UNIX:  # datagrams go wherever their sender says
            raise error(errno.EPROTONOSUPPORT)
        else:
            raise NotAllowed
        os.set_blocking(made.fileno(), not flags & socket.SOCK_NONBLOCK)
        return self._closing(made.detach()), flags & os.O_CLOEXEC

    def bind(self, call: Syscall, fd: int, pointer: int, size: int) -> None:
        inode, address = self._read(call, fd, pointer, size)
        if not (own := self._kept.get(inode)):
            if inode not in self._dns:
                raise error(errno.EINVAL)
        elif own.family == socket.AF_NETLINK:
            self._kept.pop(inode).bind((0, 0))
        elif own.family == socket.AF_UNIX:
            self._bind_unix(call, own, address[2:])
        else:
            self._bind_address(own, self._own_address(own, _parse(address)[1]))
            _put(self._has_address, inode, True)

    def listen(self, call: Syscall, fd: int, backlog: int) -> None:
        inode, _ = self._read(call, fd, 0, 0)
        if own := self._kept.get(inode):
            is_tcp = own.family in _INTERNET
            # A port proves nothing: after a failed connect it shows one, and has all addresses.
            if is_tcp and inode not in self._has_address:
                own.bind(self._own_address(own, 0))
                _put(self._has_address, inode, True)
            own.listen(backlog & _INT)
            with self._kept.pop(inode):  # or closing it would not free its address
                _put(self._listeners, inode, own.getsockname()[1] if is_tcp else 0)
        elif inode not in self._listeners:
            raise error(errno.EINVAL)

    def connect(self, call: Syscall, fd: int, pointer: int, size: int) -> None:
        inode, address = self._read(call, fd, pointer, size)
        if inode in self._dns:
            if _parse(address)[1] != 53:
                raise error(errno.ENETUNREACH)
        elif not (own := self._kept.get(inode)):
            raise error(errno.EISCONN)
        elif own.family != socket.AF_NETLINK:
            if own.family == socket.AF_UNIX:
                self._connect_unix(call, own, address[2:])
            else:
                self._connect_tcp(own, *_parse(address))
            with self._kept.pop(inode):
                if own.family in _INTERNET and not os.get_blocking(own.fileno()):
                    raise error(errno.EINPROGRESS)  # as the kernel says, even on loopback

    def _read(self, call: Syscall, fd: int, pointer: int, size: int) -> tuple[int, bytes]:
        try:
            info = os.stat(f"{call.thread}/fd/{fd & _INT}")
        except FileNotFoundError:
            raise error(errno.EBADF) from None
        if not stat.S_ISSOCK(info.st_mode):
            raise error(errno.ENOTSOCK)
        address = call.read(pointer, min(size & _INT, 128)) if pointer else b""
        call.check()
        return info.st_ino, address

    def _bind_address(self, own: socket.socket, address: tuple[str, int] | bytes) -> None:
        """A program finds a free port by binding and closing a socket, whose copy is still here."""
        try:
            return own.bind(address)
        except OSError as failure:
            if failure.errno != errno.EADDRINUSE:
                raise
        for inode in self._kept.keys() - self._rights.open_sockets():
            if _port_or_name(self._kept[inode].getsockname()) == _port_or_name(address):
                self._kept.pop(inode).close()
        return own.bind(address)

    def _own_address(self, own: socket.socket, port: int) -> tuple[str, int]:
        if own.family == socket.AF_INET:
            return self._loopback, port
        with suppress(OSError):  # once it is bound
            own.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
        return f"::ffff:{self._loopback}", port

    def _connect_tcp(
        self, own: socket.socket, address: IPv4Address | IPv6Address, port: int
    ) -> None:
        is_local = address.is_loopback or address.is_unspecified
        if is_local and self._listens_on(port):
            return _connect(own, self._own_address(own, port))
        said = f"{address} {port}".encode()
        if port not in self._ports:
            with suppress(OSError):
                self._gateway.send(said, socket.MSG_DONTWAIT)
            raise error(errno.ECONNREFUSED)
        with socket.create_server((self._loopback, 0)) as door:
            _connect(own, self._own_address(own, door.getsockname()[1]))
            door.settimeout(5)
            accepted, peer = door.accept()
        with accepted:
            host, own_port = own.getsockname()[:2]
            if peer != (host.removeprefix("::ffff:"), own_port):  # another program came first
                raise error(errno.ECONNREFUSED)
            socket.send_fds(self._gateway, [said], [accepted.fileno()], socket.MSG_DONTWAIT)
        return None

    def _listens_on(self, port: int) -> bool:
        """Now. Once it has closed, a service of the machine's could be listening there."""
        wanted = {str(inode) for inode, one in self._listeners.items() if one == port and port}
        for table in ("net/tcp", "net/tcp6") if wanted else ():
            with suppress(FileNotFoundError), open(table) as lines:
                rows = map(str.split, islice(lines, 1, None))
                if any(row[9] in wanted for row in takewhile(lambda r: r[3] == _LISTENING, rows)):
                    return True
        return False

    def _bind_unix(self, call: Syscall, own: socket.socket, name: bytes) -> None:
        if not name[:1].strip(b"\0"):
            self._bind_address(own, self._abstract(name or os.urandom(8)))
            _put(self._aliases, own.getsockname(), own.getsockname())
            return
        path = self._real_path(call, name, follow=False)
        self._rights.require_write(path)
        with self._files.parent(path) as (directory, last):
            before = os.umask(call.umask())
            try:
                own.bind(alias := os.fsencode(f"/proc/self/fd/{directory}/{last}"))
            finally:
                os.umask(before)
            made = os.open(last, os.O_PATH | os.O_NOFOLLOW, dir_fd=directory)
        if not _is_silent(made, own.type):  # the tool has moved another's socket there
            os.close(made)
            raise error(errno.EADDRINUSE)
        _put(self._aliases, alias, os.fsencode(path))
        if (dropped := _put(self._bound, _identity(made), made)) is not None:
            os.close(dropped)

    def _connect_unix(self, call: Syscall, own: socket.socket, name: bytes) -> None:
        if not name[:1].strip(b"\0"):
            return _connect(own, self._aliases.get(name) or self._abstract(name))
        name = name.partition(b"\0")[0]
        path = os.fsdecode(self._aliases.get(name, b"")) or self._real_path(call, name, follow=True)
        call.paths = (path,)
        found = self._closing(self._files.open(path, os.O_PATH))
        if _identity(found) not in self._bound and self._rights.of(path) != "socket":
            raise error(errno.EACCES)
        return _connect(own, f"/proc/self/fd/{found}")

    def _abstract(self, name: bytes) -> bytes:
        return b"\0" + hashlib.sha256(self._salt + name).hexdigest().encode()

    def _real_path(self, call: Syscall, name: bytes, follow: bool) -> str:
        """The tracer does not translate these."""
        path = os.fsdecode(name.partition(b"\0")[0])
        if path.startswith("/"):
            path = os.path.normpath(path)
            top = next((one for one in (path, *ancestors(path)) if one in self._sources), "")
            path = self._sources[top] + path.removeprefix(top)
        else:
            path = f"{os.readlink(f'{call.thread}/cwd')}/{path}"
        return self._files.resolve(path, follow)[0]


def _put(table: dict[Any, Any], key: object, value: object) -> Any:
    """Returns the oldest value, if that had to make room."""
    table[key] = value
    return table.pop(next(iter(table))) if len(table) > MAX_KEPT else None


def _port_or_name(address: Any) -> object:
    return address[1] if isinstance(address, tuple) else address


def _identity(fd: int) -> tuple[int, int]:
    return (info := os.fstat(fd)).st_dev, info.st_ino


def _is_silent(file: int, kind: int) -> bool:
    """Whether nothing listens at a socket's file, as is so for one that was bound just now."""
    with socket.socket(socket.AF_UNIX, kind | socket.SOCK_NONBLOCK) as probe:
        return probe.connect_ex(f"/proc/self/fd/{file}") == errno.ECONNREFUSED


def _parse(address: bytes) -> tuple[IPv4Address | IPv6Address, int]:
    family = int.from_bytes(address[:2], sys.byteorder)
    if family not in _INTERNET or len(address) < (8 if family == socket.AF_INET else 24):
        raise error(errno.EAFNOSUPPORT)
    (port,) = struct.unpack_from("!H", address, 2)
    if family == socket.AF_INET:
        return IPv4Address(address[4:8]), port
    return (found := IPv6Address(address[8:24])).ipv4_mapped or found, port


@contextmanager
def _without_blocking(own: socket.socket) -> Iterator[None]:
    was_blocking = os.get_blocking(own.fileno())
    os.set_blocking(own.fileno(), False)
    try:
        yield
    finally:
        os.set_blocking(own.fileno(), was_blocking)


def _connect(own: socket.socket, address: Any) -> None:
    """On loopback it is done at once, unless the listener's queue is full."""
    with _without_blocking(own):
        if (code := own.connect_ex(address)) == errno.EINPROGRESS:
            code = own.connect_ex(address)
    if code in (errno.EAGAIN, errno.EALREADY):
        raise WouldBlock
    if code:
        raise error(code)

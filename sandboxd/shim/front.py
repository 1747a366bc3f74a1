"""The process that an MCP host starts. It copies lines to and from the host's shared shim.

The SDK and gRPC take 60 MiB, so a host's servers share one process that has them (shared.py).
That process is only a client of the daemon, and each front end tells it who is calling.
"""

import errno
import fcntl
import os
import select
import socket
import sys
import threading
import zlib
from contextlib import ExitStack, suppress
from typing import NoReturn

from sandboxd.base.errors import HostError, SandboxdError
from sandboxd.base.paths import Dirs
from sandboxd.client import running, starter

# A front end sends its `Caller` as a line of hex digits, and then the host's bytes. It gets READY,
# then lines of MCP and lines that start with LOG, and DONE after the host's last message.
READY, LOG, DONE = b"+", b"#", b".\n"

_ATTEMPTS = 3
_HEAD_START_SECONDS = 1
_PREFIX = "shim-"


def serve(dirs: Dirs, host: str, caller: bytes) -> NoReturn:
    hello = caller.hex().encode() + b"\n"
    shim = _join_shared(dirs, host, hello) or _start_own(dirs, hello)
    with suppress(OSError):
        if not running.exists(dirs):  # it gets this process's environment, not the shared one's
            start_daemon(dirs).join(_HEAD_START_SECONDS)
    threading.Thread(target=_copy_input, args=[shim], daemon=True).start()
    with suppress(ConnectionResetError), shim.makefile("rb") as lines:
        for line in lines:
            if line == DONE:
                os._exit(0)
            if line.startswith(LOG):
                with suppress(OSError):
                    _write(2, line[1:])
            elif line.endswith(b"\n"):
                try:
                    _write(1, line)
                except BrokenPipeError:
                    os._exit(0)  # the host has gone
    raise HostError(f"the shared shim process ended (see {dirs.log}); reconnect this server")


def start_daemon(dirs: Dirs) -> threading.Thread:
    """In the background, while the SDK is imported."""

    def start() -> None:
        with suppress(SandboxdError):  # the first request tries again, and tells the host
            starter.ensure(dirs)

    (thread := threading.Thread(target=start, daemon=True)).start()
    return thread


def _join_shared(dirs: Dirs, host: str, hello: bytes) -> socket.socket | None:
    # Not across hosts: closing one may kill its cgroup. After an upgrade the name is another.
    sharers = repr((host, dirs, sys.executable, __file__, os.stat(__file__).st_ctime_ns)).encode()
    name = f"{_PREFIX}{zlib.crc32(sharers):08x}{zlib.adler32(sharers):08x}.sock"
    for _ in range(_ATTEMPTS):  # it may be leaving, as its last front end just has
        with suppress(OSError, HostError), ExitStack() as on_failure:
            shim = on_failure.enter_context(socket.socket(socket.AF_UNIX))
            _connect(shim, dirs, name)
            shim.sendall(hello)
            if shim.recv(1) == READY:
                on_failure.pop_all()
                return shim
    return None


def _connect(shim: socket.socket, dirs: Dirs, name: str) -> None:
    dirs.create()
    directory = os.open(dirs.runtime, os.O_DIRECTORY)
    short = f"/proc/self/fd/{directory}"  # the path may be too long for a socket address
    try:
        fcntl.flock(directory, fcntl.LOCK_EX)
        if not shim.connect_ex(f"{short}/{name}"):
            return
        _remove_dead_sockets(short)
        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind(f"{short}/{name}")
            listener.listen()
            shim.connect(f"{short}/{name}")
            _spawn(dirs, listener, name)
    finally:
        fcntl.flock(directory, fcntl.LOCK_UN)
        os.close(directory)
    start_daemon(dirs)


def _remove_dead_sockets(directory: str) -> None:
    for name in os.listdir(directory):
        if name.startswith(_PREFIX):
            with socket.socket(socket.AF_UNIX) as probe, suppress(FileNotFoundError):
                probe.setblocking(False)
                if probe.connect_ex(f"{directory}/{name}") == errno.ECONNREFUSED:
                    os.unlink(f"{directory}/{name}")


def _spawn(dirs: Dirs, listener: socket.socket, name: str) -> None:
    """As nobody's child, since a host may kill one server's process tree."""
    command = [sys.executable, "-P", "-m", "sandboxd.shim.shared", name]
    environment = starter.environment_for(dirs)
    with dirs.log.open("ab") as log:
        if child := os.fork():
            with suppress(ChildProcessError):  # the host ignores SIGCHLD
                os.waitpid(child, 0)
            return
        try:
            os.setsid()
            os.chdir("/")
            for target, source in enumerate((listener.fileno(), log.fileno(), log.fileno())):
                os.dup2(source, target)
            os.closerange(3, max(map(int, os.listdir("/proc/self/fd"))) + 1)
            os.posix_spawn(sys.executable, command, environment)
        finally:
            os._exit(0)


def _start_own(dirs: Dirs, hello: bytes) -> socket.socket:
    """As with a runtime directory that cannot be used, which the host must still be told of."""
    from sandboxd.shim import stdio

    ours, theirs = socket.socketpair()
    threading.Thread(target=stdio.serve_one, args=[dirs, theirs], daemon=True).start()
    ours.sendall(hello)
    ours.recv(len(READY))
    return ours


def _copy_input(shim: socket.socket) -> None:
    with suppress(OSError):
        try:
            while select.select([0], [], []) and (data := os.read(0, 1 << 16)):
                shim.sendall(data)
        finally:
            shim.shutdown(socket.SHUT_WR)


def _write(fd: int, data: bytes) -> None:
    rest = memoryview(data)
    while rest:
        try:
            rest = rest[os.write(fd, rest) :]
        except BlockingIOError:
            select.select([], [fd], [])

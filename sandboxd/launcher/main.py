"""The launcher's loop: for each blueprint, one clone into new namespaces."""

from __future__ import annotations

import gc
import marshal
import os
import signal
import socket
import sys
from functools import lru_cache
from typing import cast

from . import filesystem, identity, linux, protocol
from .blueprint import Blueprint
from .confine import confine, execute
from .protocol import Channels, Command

_NAMESPACES = (
    linux.CLONE_NEWUSER
    | linux.CLONE_NEWNS
    | linux.CLONE_NEWPID
    | linux.CLONE_NEWNET
    | linux.CLONE_NEWIPC
    | linux.CLONE_NEWUTS
    | linux.CLONE_NEWCGROUP
)


def main() -> None:
    # A tool inherits all this, so it starts as a program expects, whatever the daemon inherited.
    for number in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}:
        signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    os.umask(0o022)
    sys.path.clear()  # inside a sandbox, these paths may hold what a tool wrote
    linux.write_file("/proc/self/oom_score_adj", b"1000")  # a host short of memory ends tools first
    execute(serve(socket.socket(fileno=os.dup(0))))


def serve(daemon: socket.socket) -> Command:
    """Exits with the daemon. It returns only in a tool's process, with what that is to run."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # the kernel reaps ended sandboxes
    gc.freeze()  # a collection in a child would copy every page
    while True:
        try:
            payload, fds = protocol.receive_payload(daemon)
        except (EOFError, ConnectionError):
            os._exit(0)
        channels = Channels.of(fds)
        try:
            if command := _launch(_blueprint(payload), channels):
                daemon.detach()  # its number was closed with the rest, and may be in use again
                return command
        except OSError as error:
            _report(channels, error)
        channels.close()


@lru_cache(maxsize=16)
def _blueprint(payload: bytes) -> Blueprint:
    return cast(Blueprint, marshal.loads(payload))


def _launch(blueprint: Blueprint, channels: Channels) -> Command | None:
    user, trees = blueprint["user"], None
    if identity.is_foreign(user):
        os.setgroups([])
        trees = filesystem.copy_host_trees(blueprint)  # only the host's root can idmap a mount
    wait, go = os.pipe()
    ours = [wait, go, *(trees or {}).values()]
    pid = None
    try:
        pid, pidfd = linux.clone(_NAMESPACES)
        if pid == 0:
            return _in_sandbox(blueprint, channels, trees, wait, go)
        ours.append(pidfd)
        identity.map_user(pid, user["uid"], user["gid"], user["host_uid"], user["host_gid"])
        protocol.send(channels.control, b"born %d" % pid, [pidfd])
        os.write(go, b"!")
        return None
    finally:
        if pid != 0:
            for fd in ours:
                os.close(fd)


def _in_sandbox(
    blueprint: Blueprint, channels: Channels, trees: dict[int, int] | None, wait: int, go: int
) -> Command:
    """No failure leads back into the launcher's loop, or on to the tool."""
    try:
        os.close(go)
        if os.read(wait, 1):
            signal.signal(linux.SIGCHLD, signal.SIG_DFL)
            return confine(blueprint, channels, trees)
    except BaseException as error:
        _report(channels, error)
    os._exit(1)


def _report(channels: Channels, error: BaseException) -> None:
    try:
        protocol.send_error(channels.control, error)
    except OSError:
        return  # the daemon no longer wants this sandbox

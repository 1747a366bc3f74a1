"""The launcher's loop: for each LaunchSpec, one clone into new namespaces."""

from __future__ import annotations

import gc
import os
import signal
import socket
import sys
from functools import lru_cache

from . import filesystem, identity, linux, protocol
from .confine import confine
from .init import Start, prefault, run_init
from .protocol import Channels, Command
from .spec import LaunchSpec, decode

_NAMESPACES = (
    linux.CLONE_NEWUSER
    | linux.CLONE_NEWNS
    | linux.CLONE_NEWPID
    | linux.CLONE_NEWNET
    | linux.CLONE_NEWIPC
    | linux.CLONE_NEWUTS
    | linux.CLONE_NEWCGROUP
)
_decode = lru_cache(maxsize=16)(decode)


def main() -> None:
    os.umask(0o022)
    sys.path.clear()  # inside a sandbox, these paths may hold what a tool wrote
    linux.write_file("/proc/self/oom_score_adj", b"1000")  # the OOM killer takes tools first
    serve(socket.socket(fileno=os.dup(0)), _spawn)


def _spawn(command: Command) -> int:
    for variable in command.environment:
        if variable.startswith(b"PATH="):
            os.putenv(b"PATH", variable[5:])  # where the program is looked for
    return linux.posix_spawnp(command.argv, command.environment)


def serve(daemon: socket.socket, start: Start) -> Command:
    """Exits with the daemon. It returns only in a child for which `start` returns 0."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # the kernel reaps ended sandboxes
    gc.freeze()  # a collection in a child would copy every page
    while True:
        try:
            payload, fds = protocol.receive_payload(daemon)
        except (EOFError, ConnectionError):
            os._exit(0)
        try:
            if command := _launch(_decode(payload), fds, start):
                daemon.detach()  # its number was closed with the rest, and may be in use again
                return command
        except OSError as error:
            protocol.send_error(fds[0], error)
        for fd in fds:
            os.close(fd)


def _launch(spec: LaunchSpec, fds: list[int], start: Start) -> Command | None:
    user, trees = spec["user"], None
    if identity.is_foreign(user):
        os.setgroups([])
        trees = filesystem.copy_host_trees(spec)  # only the machine's root can idmap a mount
    wait, go = os.pipe()
    fds_to_close, pid = [wait, go, *(trees or {}).values()], None
    try:
        if (pid := linux.clone(_NAMESPACES)) == 0:
            os.close(go)
            return _in_sandbox(spec, fds, trees, wait, start)
        identity.map_user(pid, user["uid"], user["gid"], user["host_uid"], user["host_gid"])
        os.write(go, b"!")
        return None
    finally:
        for fd in fds_to_close if pid != 0 else ():
            os.close(fd)


def _in_sandbox(
    spec: LaunchSpec, fds: list[int], trees: dict[int, int] | None, wait: int, start: Start
) -> Command:
    """No failure leads back into the launcher's loop, or on to the tool."""
    try:
        linux.signal_default(linux.SIGCHLD)
        channels = Channels.of(fds)
        if start is _spawn:  # a template's forks start no program, and are already filtered
            prefault()
        if os.read(wait, 1):
            handed_over = confine(spec, channels, trees)
            return run_init(channels, handed_over, len(spec["ports"]), start)
    except BaseException as error:
        protocol.send_error(fds[0], error)
    os._exit(1)

"""Starts a sandbox's tracer as a child, since Yama lets only an ancestor read a tool's memory."""

import os
import socket
import subprocess
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

from sandboxd.launcher import PROGRAM, protocol
from sandboxd.supervisor.broker.handlers import Broker


@contextmanager
def traced(settings: Mapping[str, Any], fds: list[int]) -> Iterator[tuple[Broker, socket.socket]]:
    """Also gives the socket on which the daemon then asks for a supervisor, as for any sandbox."""
    control, start, daemon, dns, gateway, *rest = fds
    root = settings["root"]
    os.makedirs(os.path.dirname(root), 0o700, exist_ok=True)
    os.mkdir(root, 0o700)
    os.chmod(root, 0o700)  # drops the set-group-ID bit that a pod's volumes pass down
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    tracer = 0
    try:
        with ours, theirs:
            stdin = [(os.POSIX_SPAWN_DUP2, theirs.fileno(), 0)]
            tracer = os.posix_spawn(PROGRAM, [PROGRAM, "--trace", root], {}, file_actions=stdin)
            protocol.send_payload(ours, settings["launch"], [control, start, *rest])
        for fd in (control, start, *rest):
            os.close(fd)
        yield Broker(settings, dns, gateway), socket.socket(fileno=daemon)
    finally:
        # The tracer ends once the daemon has let go. Until then, a waiting syscall fails.
        os.closerange(3, 1 << 16)
        with suppress(ChildProcessError):
            os.waitpid(tracer or -1, 0)
        _remove(root)


def _remove(root: str) -> None:
    """A tool can close directories, and nest them deeper than Python recurses."""
    script = 'rm -rf -- "$0" 2>/dev/null || { chmod -R u+rwx -- "$0"; rm -rf -- "$0"; }'
    subprocess.run(["/bin/sh", "-c", script, root], env={"PATH": os.defpath}, check=False)

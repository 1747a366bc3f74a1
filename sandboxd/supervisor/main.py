"""Forks a supervisor (loop.py) for each sandbox.

The daemon sends a payload (launcher/protocol.py) of marshalled `Settings` with these descriptors:
`control`, `notices`, the seccomp listener, the sandbox's root, a lock file, and either the
sandbox's mount namespace or the source of each mask in `git_configs`. Both sockets are
SOCK_SEQPACKET.

For a sandbox without namespaces, a payload with "launch" comes first. See broker/start.py.
"""

import gc
import marshal
import os
import signal
import socket
import sys
import time
import traceback
from contextlib import ExitStack
from functools import lru_cache
from typing import Any

from sandboxd.launcher import protocol
from sandboxd.supervisor.broker.start import traced
from sandboxd.supervisor.files import Files, machine_root
from sandboxd.supervisor.loop import Supervisor
from sandboxd.supervisor.references import References

_HOME_SECONDS = 30


def main() -> None:
    sys.path.clear()  # inside a sandbox, these paths may hold what a tool wrote
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    os.chdir("/proc")
    daemon = socket.socket(fileno=0)
    gc.freeze()
    while True:
        try:
            payload, fds = protocol.receive_payload(daemon)
        except (EOFError, ConnectionError):
            return
        try:
            settings = marshal.loads(payload)
            home = settings["home"]
            references = (
                _references_of(home, _version_of(home))
                if home
                else References(Files(machine_root()), "")
            )
            if os.fork() == 0:
                daemon.close()
                _run(settings, references, fds)
        except OSError as error:
            protocol.send_error(fds[0], error)
        for fd in fds:
            os.close(fd)


def _run(settings: Any, references: References, fds: list[int]) -> None:
    try:
        with ExitStack() as stack:
            broker = None
            if "launch" in settings:
                broker, daemon = stack.enter_context(traced(settings, fds))
                payload, fds = protocol.receive_payload(daemon)
                settings = marshal.loads(payload) | {"supervised": broker.supervised}
            supervisor = Supervisor(settings, references, broker, *fds)
            supervisor.serve()
    except (EOFError, ConnectionError, SystemExit):
        pass
    except BaseException as error:
        traceback.print_exc()
        protocol.send_error(fds[0], error)
    os._exit(0)


@lru_cache(maxsize=1)
def _references_of(home: str, _version: object) -> References:
    """Looked for before the fork, so that many sandboxes share the work."""
    references = References(Files(machine_root()), home)
    references.inspect_home()
    return references


def _version_of(home: str) -> object:
    paths = (home, f"{home}/.gitconfig", f"{home}/.config", f"{home}/.config/git/config")
    times = [os.stat(path).st_ctime_ns for path in paths if os.path.exists(path)]
    return time.monotonic() // _HOME_SECONDS, *times

"""Becomes the one daemon of a set of places."""

import fcntl
import os
import resource
import time
from contextlib import ExitStack, suppress
from pathlib import Path

from sandboxd.client import running, starter
from sandboxd.errors import HostError
from sandboxd.places import Places

_PATIENCE_SECONDS = 60
_MAX_DESCRIPTORS = 1 << 20


def serve(places: Places) -> None:
    """Returns when the daemon has stopped. Raises HostError if another one is running."""
    with _wait_for_locks(places):
        os.chdir("/")
        _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, _MAX_DESCRIPTORS), hard))
        # grpcio reads these on import, which the starts that lose the race never pay for.
        os.environ["GRPC_ENABLE_FORK_SUPPORT"] = "0"
        os.environ.setdefault("GRPC_VERBOSITY", "ERROR")
        from sandboxd.daemon import lifetime

        lifetime.main(places)


def _wait_for_locks(places: Places) -> ExitStack:
    """A daemon that doesn't listen is starting or stopping, so wait to see which."""
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while True:
        places.create()
        with ExitStack() as held:
            locked = _lock(places.lock, held) and _lock(places.socket_lock, held)
            if locked and not running.lockless_daemon(places):
                with suppress(OSError):  # a full disk must not stop the daemon
                    places.lock.write_bytes(bytes(places.socket))
                places.socket.unlink(missing_ok=True)  # it may be a link to an earlier daemon's
                return held.pop_all()
        if starter.listener(places) is not None:
            raise HostError("a daemon is already running; `sandboxd stop` ends it")
        if time.monotonic() > deadline:
            raise HostError(f"another daemon uses {places.state} and does not answer")
        time.sleep(0.05)


def _lock(path: Path, held: ExitStack) -> bool:
    try:
        lock = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
        held.callback(os.close, lock)
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError as error:
        raise HostError(f"cannot use {path}: {error.strerror}") from error
    return True

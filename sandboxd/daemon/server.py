"""Becomes the one daemon of a set of places."""

import fcntl
import os
import resource
import socket
import time

from sandboxd.errors import HostError
from sandboxd.places import Places

_PATIENCE_SECONDS = 60
_MAX_DESCRIPTORS = 1 << 20


def serve(places: Places) -> None:
    """Returns when the daemon has stopped. Raises HostError if another one is running."""
    places.create()
    lock = _take_lock(places)
    try:
        os.chdir("/")
        _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, _MAX_DESCRIPTORS), hard))
        # grpcio reads these on import, which the starts that lose the race never pay for.
        os.environ["GRPC_ENABLE_FORK_SUPPORT"] = "0"
        os.environ.setdefault("GRPC_VERBOSITY", "ERROR")
        from sandboxd.daemon import lifetime

        lifetime.main(places)
    finally:
        os.close(lock)


def _take_lock(places: Places) -> int:
    """A holder that doesn't listen is starting or stopping, so wait to see which."""
    deadline = time.monotonic() + _PATIENCE_SECONDS
    try:
        lock = os.open(places.lock, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
    except OSError as error:
        raise HostError(f"cannot use {places.lock}: {error.strerror}") from error
    while True:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            if _is_listening(places):
                raise HostError("a daemon is already running; `sandboxd stop` ends it") from None
            if time.monotonic() > deadline:
                raise HostError(f"a process holds {places.lock} and does not answer") from None
            time.sleep(0.05)
        else:
            return lock


def _is_listening(places: Places) -> bool:
    directory = os.open(places.runtime, os.O_PATH)  # the whole path may be too long for a socket
    try:
        with socket.socket(socket.AF_UNIX) as probe:
            return probe.connect_ex(f"/proc/self/fd/{directory}/{places.socket.name}") == 0
    finally:
        os.close(directory)

"""Takes the daemon's lock and runs it, so that a state directory has only one daemon."""

import fcntl
import gc
import os
import resource
import time
from contextlib import ExitStack, suppress
from pathlib import Path

from sandboxd.base.errors import HostError
from sandboxd.base.paths import Dirs
from sandboxd.client import running, starter

_PATIENCE_SECONDS = 60
_MAX_DESCRIPTORS = 1 << 20


def serve(dirs: Dirs) -> None:
    """Returns when the daemon has stopped. Raises HostError if another one is running."""
    with _wait_for_locks(dirs):
        os.chdir("/")
        _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, _MAX_DESCRIPTORS), hard))
        # grpcio reads these on import, which the starts that lose the race never pay for.
        os.environ["GRPC_ENABLE_FORK_SUPPORT"] = "0"
        os.environ.setdefault("GRPC_VERBOSITY", "ERROR")
        gc.disable()  # imports allocate much and free nothing
        from sandboxd.daemon import lifetime

        gc.freeze()
        gc.enable()
        lifetime.main(dirs)


def _wait_for_locks(dirs: Dirs) -> ExitStack:
    """A daemon that doesn't listen is starting or stopping, so wait to see which."""
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while True:
        dirs.create()
        with ExitStack() as held:
            locked = _lock(dirs.lock, held) and _lock(dirs.socket_lock, held)
            if locked and not running.lockless_daemon(dirs):
                with suppress(OSError):  # a full disk must not stop the daemon
                    dirs.lock.write_bytes(bytes(dirs.socket))
                dirs.socket.unlink(missing_ok=True)  # it may be a link to an earlier daemon's
                return held.pop_all()
        if starter.listener(dirs) is not None:
            raise HostError("a daemon is already running; `sandboxd stop` ends it")
        if time.monotonic() > deadline:
            raise HostError(f"another daemon uses {dirs.state} and does not answer")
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

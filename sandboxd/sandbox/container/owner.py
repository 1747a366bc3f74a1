"""Labels containers by daemon, so that a daemon removes its own leftovers and no others.

A process that makes containers locks a directory of its own, and labels them with its path.
"""

import fcntl
import logging
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from sandboxd.base.errors import HostError
from sandboxd.base.paths import Dirs
from sandboxd.sandbox.container.engine import Engine

LABEL = "sandboxd.owner"

_log = logging.getLogger(__name__)


class Owner:
    def __init__(self, dirs: Dirs, engine: Engine) -> None:
        self.engine = engine
        with _all_owners(dirs) as parent:
            self.directory = Path(tempfile.mkdtemp(prefix="", dir=parent))
            (self.directory / "engine").symlink_to(engine.path)
            self._lock = os.open(self.directory, os.O_DIRECTORY)
            fcntl.flock(self._lock, fcntl.LOCK_EX)

    def close(self) -> None:
        self.engine.close()
        _clear(self.directory)
        os.close(self._lock)


def sweep(dirs: Dirs) -> None:
    """Removes what dead owners left."""
    with suppress(OSError), _all_owners(dirs) as parent:
        for directory in parent.iterdir():
            with suppress(OSError), _locked(directory, fcntl.LOCK_NB):
                _clear(directory)


def _clear(directory: Path) -> None:
    """While the engine is away the directory stays, as a reminder."""
    try:
        with (
            suppress(FileNotFoundError),
            closing(Engine(os.readlink(directory / "engine"))) as engine,
        ):
            for container in engine.labelled(f"{LABEL}={directory}"):
                engine.remove(container["Id"])
    except HostError as error:
        _log.warning("leftover containers will be looked for later: %s", error)
    else:
        shutil.rmtree(directory, ignore_errors=True)


@contextmanager
def _all_owners(dirs: Dirs) -> Iterator[Path]:
    """Locked, so that a sweep never sees a new owner that has yet to lock its own directory."""
    parent = dirs.state.resolve() / "containers"
    parent.mkdir(0o700, exist_ok=True)
    with _locked(parent):
        yield parent


@contextmanager
def _locked(directory: Path, flags: int = 0) -> Iterator[None]:
    fd = os.open(directory, os.O_DIRECTORY)
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | flags)
        yield
    finally:
        os.close(fd)

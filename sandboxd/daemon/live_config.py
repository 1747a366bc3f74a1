"""The config in force, which follows its file."""

import logging
import os
from collections.abc import Callable
from pathlib import Path

import anyio

from sandboxd.daemon import logs
from sandboxd.daemon.requests import explained
from sandboxd.errors import ConfigError, SandboxdError
from sandboxd.policy.config import Config, parse
from sandboxd.store import config_file
from sandboxd.store.administration import ADMINISTRATION

# While an editor saves, the file is briefly empty or missing, and that is a valid, laxer config.
# The pause also outlasts a tick of the clock that stamps files, so no later change goes unseen.
_SETTLE_SECONDS = 0.02


class LiveConfig:
    def __init__(self, path: Path) -> None:
        self.config = parse("", str(path))  # serves no call unless `usable`
        self.usable = False
        self.error = ""  # why the file is not in force
        self.followers: list[Callable[[Config], None]] = []
        self._path = path
        self._stamp: object = None
        self._lock = anyio.Lock()

    async def require(self) -> None:
        """Catches up with the file. Raises ConfigError if no config is in force."""
        await self.refresh()
        if not self.usable:
            raise ConfigError(self.error)

    async def refresh(self, *, force: bool = False) -> None:
        if not force and self._look() == self._stamp:
            return
        async with self._lock:
            while (stamp := self._look()) != self._stamp or force:
                await anyio.sleep(_SETTLE_SECONDS)
                try:
                    found: Config | SandboxdError = config_file.load(self._path)
                except Exception as error:
                    found = explained(error)
                if self._look() == stamp:
                    self._stamp = stamp
                    self._adopt(found)
                    return

    def _adopt(self, found: Config | SandboxdError) -> None:
        if isinstance(found, SandboxdError):
            self.error = str(found)
            logs.event("config_refused", logging.ERROR, error=self.error, old_in_force=self.usable)
            return
        try:
            for follow in self.followers:
                follow(found)
        except Exception as error:
            self.usable = False  # half of the old config and half of the new is neither
            self._adopt(explained(error))
        else:
            self.config, self.usable, self.error = found, True, ""
            logs.event("config_loaded", path=str(self._path))

    def _look(self) -> object:
        return _stamp(self._path), ADMINISTRATION.stamp()


def _stamp(path: Path) -> object:
    try:
        status = os.stat(path)
    except OSError as error:
        return error.errno, os.path.islink(path)
    return status.st_dev, status.st_ino, status.st_size, status.st_ctime_ns

"""Reloads the config when its file changes."""

import logging
import os
from collections.abc import Callable
from pathlib import Path

import anyio

from sandboxd.base.errors import ConfigError, SandboxdError
from sandboxd.base.events import event
from sandboxd.base.paths import Dirs
from sandboxd.call.result import explained
from sandboxd.config import loading
from sandboxd.config.config import parse
from sandboxd.config.system_config import SYSTEM_CONFIG
from sandboxd.sandbox.config_snapshot import ConfigSnapshot

# While an editor saves, the file is briefly empty, and that is a valid, laxer config.
# The pause also outlasts a tick of the clock that stamps files, so no later change goes unseen.
_SETTLE_SECONDS = 0.02
# Some editors move the file away before they write the new one.
_MISSING_SECONDS = 1


class LiveConfig:
    def __init__(self, dirs: Dirs) -> None:
        # The last sound config. It serves no call while there is an `error`.
        self.snapshot = ConfigSnapshot.of(dirs, parse("", str(dirs.config)))
        self.error = ""  # why the file is not in force
        self.reloaded: Callable[[ConfigSnapshot], None] = lambda _: None
        self._dirs = dirs
        self._path = dirs.config
        self._stamp: object = None
        self._lock = anyio.Lock()

    async def require(self) -> ConfigSnapshot:
        """Catches up with the file. Raises ConfigError if it is broken."""
        await self.refresh()
        if self.error:
            raise ConfigError(self.error)
        return self.snapshot

    async def refresh(self, *, force: bool = False) -> None:
        if not force and self._stat_files() == self._stamp:
            return
        async with self._lock:
            while (stamp := self._stat_files()) != self._stamp or force:
                await self._settle()
                text = None
                try:
                    text = loading.read(self._path)
                    config = loading.load(self._path, text)
                    found: ConfigSnapshot | SandboxdError = ConfigSnapshot.of(
                        self._dirs, config, self.snapshot
                    )
                except Exception as error:
                    found = explained(error)
                if self._stat_files() == stamp:
                    self._stamp = stamp
                    if text is not None:
                        loading.remember(self._dirs, text)
                    self._adopt(found)
                    return

    async def _settle(self) -> None:
        await anyio.sleep(_SETTLE_SECONDS)
        deadline = anyio.current_time() + _MISSING_SECONDS
        while self._is_lost() and anyio.current_time() < deadline:  # noqa: ASYNC110
            await anyio.sleep(_SETTLE_SECONDS)

    def _is_lost(self) -> bool:
        return not os.path.exists(self._path) and os.path.exists(self._dirs.config_marker)

    def _adopt(self, found: ConfigSnapshot | SandboxdError) -> None:
        if isinstance(found, SandboxdError):
            self.error = str(found)
            event("config_refused", logging.ERROR, error=self.error, old_in_force=False)
        else:
            self.snapshot, self.error = found, ""
            self.reloaded(found)
            event("config_loaded", path=str(self._path))

    def _stat_files(self) -> object:
        return _stamp(self._path), SYSTEM_CONFIG.stamp()


def _stamp(path: Path) -> object:
    try:
        status = os.stat(path)
    except OSError as error:
        return error.errno, os.path.islink(path)
    return status.st_dev, status.st_ino, status.st_size, status.st_ctime_ns

"""Keeps an exporter running while the config or the ceiling asks for one."""

import json
import logging
import os
import subprocess
import sys
import time
from contextlib import suppress

import anyio

from sandboxd.daemon.daemon import Daemon
from sandboxd.sandbox.config_snapshot import ConfigSnapshot

log = logging.getLogger(__name__)

_RESTART_SECONDS = 5
_STOP_SECONDS = 4


class Exporter:
    def __init__(self, daemon: Daemon) -> None:
        self._daemon = daemon
        self._snapshot: ConfigSnapshot | None = None
        self._wanted = b""
        self._process: subprocess.Popen[bytes] | None = None
        self._started = 0.0

    async def update(self) -> None:
        """A broken ceiling changes nothing, so that the refusals that it causes are sent too."""
        snapshot = self._daemon.live_config.snapshot
        if snapshot is not self._snapshot and not (snapshot.ceiling_error and self._wanted):
            self._snapshot = snapshot
            if (wanted := _settings(snapshot)) != self._wanted:
                await self.stop()
                self._wanted, self._started = wanted, 0.0
        is_running = self._process and self._process.poll() is None
        if self._wanted and not is_running and time.monotonic() > self._started + _RESTART_SECONDS:
            await self.stop()
            self._started = time.monotonic()
            try:
                self._start(snapshot)
            except OSError as error:
                log.warning("cannot start the exporter: %s", error)

    async def stop(self) -> None:
        """It sends what is left, for a moment. The rest waits in the record."""
        if process := self._process:
            self._process = None
            assert process.stdin
            with suppress(OSError):
                process.stdin.close()
            with anyio.CancelScope(shield=True):
                try:
                    await anyio.to_thread.run_sync(process.wait, _STOP_SECONDS)
                except subprocess.TimeoutExpired:
                    process.kill()
                    await anyio.to_thread.run_sync(process.wait)

    def _start(self, snapshot: ConfigSnapshot) -> None:
        # This claims the cgroup, which works only while the daemon is alone in it.
        self._daemon.sandboxes.layers(snapshot)
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "sandboxd.export"],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            # The SDK's variables could turn off what the ceiling demands.
            env={name: value for name, value in os.environ.items() if not name.startswith("OTEL_")},
        )
        assert self._process.stdin
        self._process.stdin.write(self._wanted)
        self._process.stdin.flush()


def _settings(snapshot: ConfigSnapshot) -> bytes:
    if not snapshot.exports:
        return b""
    settings = {
        "record": str(snapshot.dirs.database),
        "hashes": snapshot.hashes,
        "destinations": [one.model_dump(exclude_unset=True) for one in snapshot.exports],
    }
    return json.dumps(settings).encode() + b"\n"

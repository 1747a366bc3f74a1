"""What each MCP host process has been shown."""

import time

from sandboxd.policy.exposure import Exposure, Witness
from sandboxd.store.lazy import LazyStore

# A host may outlive the daemon, and says nothing when it exits.
KEPT_SECONDS = 30 * 86400


class ExposureStore(LazyStore):
    FILE = "exposure.db"
    MIGRATIONS = (
        [
            """CREATE TABLE exposures (
                host TEXT NOT NULL,
                kind TEXT NOT NULL,
                call_id TEXT NOT NULL,
                tool TEXT NOT NULL,
                time REAL NOT NULL,
                PRIMARY KEY (host, kind)
            ) WITHOUT ROWID"""
        ],
    )
    # No host process outlives a power cut.
    DURABLE = False

    def of(self, host: str) -> dict[Exposure, Witness]:
        rows = self._rows("SELECT kind, call_id, tool FROM exposures WHERE host = ?", host)
        return {Exposure(kind): Witness(call_id, tool) for kind, call_id, tool in rows}

    def add(self, host: str, kind: Exposure, witness: Witness) -> None:
        row = (host, kind, witness.call_id, witness.tool, time.time())
        with self._writing() as connection:
            connection.execute("INSERT OR REPLACE INTO exposures VALUES (?, ?, ?, ?, ?)", row)

    def prune(self) -> None:
        if self.path.exists():
            with self._writing() as connection:
                cutoff = time.time() - KEPT_SECONDS
                connection.execute("DELETE FROM exposures WHERE time < ?", (cutoff,))

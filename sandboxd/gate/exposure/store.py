"""Stores which MCP host processes have seen private data or untrusted content."""

import time

from sandboxd.base.lazy_store import LazyStore
from sandboxd.gate.exposure.combination import ExposingCall, Exposure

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
        [
            """CREATE TABLE approved_hosts (
                host TEXT NOT NULL,
                name TEXT NOT NULL,
                time REAL NOT NULL,
                PRIMARY KEY (host, name)
            ) WITHOUT ROWID"""
        ],
    )
    # No host process outlives a power cut.
    DURABLE = False

    def of(self, host: str) -> dict[Exposure, ExposingCall]:
        rows = self._rows("SELECT kind, call_id, tool FROM exposures WHERE host = ?", host)
        return {Exposure(kind): ExposingCall(call_id, tool) for kind, call_id, tool in rows}

    def add(self, host: str, kind: Exposure, exposing: ExposingCall) -> None:
        row = (host, kind, exposing.call_id, exposing.tool, time.time())
        with self._writing() as connection:
            connection.execute("INSERT OR REPLACE INTO exposures VALUES (?, ?, ?, ?, ?)", row)

    def approved_hosts(self, host: str) -> set[str]:
        """The host names that the user lets this process send to."""
        return {
            row[0] for row in self._rows("SELECT name FROM approved_hosts WHERE host = ?", host)
        }

    def approve_host(self, host: str, name: str) -> None:
        row = (host, name, time.time())
        with self._writing() as connection:
            connection.execute("INSERT OR REPLACE INTO approved_hosts VALUES (?, ?, ?)", row)

    def prune(self) -> None:
        if self.path.exists():
            with self._writing() as connection:
                cutoff = time.time() - KEPT_SECONDS
                for table in ("exposures", "approved_hosts"):
                    connection.execute(f"DELETE FROM {table} WHERE time < ?", (cutoff,))

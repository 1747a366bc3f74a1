"""Stores the pinned definitions of each server."""

import json
from collections.abc import Mapping

from sandboxd.base.lazy_store import LazyStore


class PinStore(LazyStore):
    FILE = "pins.db"
    MIGRATIONS = (
        [
            # A server chooses the names, and SQLite takes only valid UTF-8: they are JSON too.
            """CREATE TABLE pins (
                server TEXT NOT NULL,
                name TEXT NOT NULL,
                definition TEXT NOT NULL,
                PRIMARY KEY (server, name)
            )"""
        ],
    )

    def of(self, server: str) -> dict[str, str]:
        """Empty only for a server that was never seen."""
        rows = self._rows("SELECT name, definition FROM pins WHERE server = ?", server)
        return {json.loads(name): definition for name, definition in rows}

    def pin(self, server: str, definitions: Mapping[str, str]) -> None:
        """An empty definition removes its pin."""
        rows = [(server, json.dumps(name), text) for name, text in definitions.items()]
        with self._writing() as connection:
            connection.executemany("INSERT OR REPLACE INTO pins VALUES (?, ?, ?)", rows)
            connection.execute("DELETE FROM pins WHERE definition = ''")

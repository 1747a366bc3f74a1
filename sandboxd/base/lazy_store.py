"""The base of SQLite stores whose file is created on the first write."""

import sqlite3
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, ClassVar

from sandboxd.base.database import Database, Migration


class LazyStore:
    """Thread-safe. Every failure is a HostError."""

    FILE: ClassVar[str]
    MIGRATIONS: ClassVar[Sequence[Migration]]
    DURABLE: ClassVar[bool] = True

    def __init__(self, directory: Path) -> None:
        self.path = directory / self.FILE
        self._database: Database | None = None
        self._lock = threading.Lock()

    def close(self) -> None:
        with self._lock:
            if self._database:
                self._database.close()
                self._database = None

    @contextmanager
    def _writing(self) -> Iterator[sqlite3.Connection]:
        with self._lock, self._open().writing() as connection:
            yield connection

    def _rows(self, query: str, *values: object) -> list[Any]:
        with self._lock:
            if not self._database and not self.path.exists():
                return []
            with self._open().reading() as connection:
                return connection.execute(query, values).fetchall()

    def _open(self) -> Database:
        if not self._database:
            self._database = Database.open(self.path, self.MIGRATIONS, durable=self.DURABLE)
        return self._database

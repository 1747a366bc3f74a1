"""Opens a store's SQLite file: private, and migrated to the current schema."""

import os
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from sandboxd.base.errors import HostError

# The statements that take a schema from one version to the next. A store's list only ever grows.
Migration = Sequence[str]

_DAMAGED = "the file is damaged; restore it from a backup, or move it away to start afresh"
_CAUSES = {
    sqlite3.SQLITE_FULL: "the disk is full; free some space and try again",
    sqlite3.SQLITE_IOERR: "the disk reported an error; it may be full, over quota or failing",
    sqlite3.SQLITE_BUSY: "another program has it locked",
    sqlite3.SQLITE_READONLY: "it or its directory is read-only",
    sqlite3.SQLITE_CANTOPEN: "it cannot be opened; check its owner and its directory",
    sqlite3.SQLITE_CORRUPT: _DAMAGED,
    sqlite3.SQLITE_NOTADB: _DAMAGED,
}
# The index of a write-ahead log is shared memory, which other machines would not see.
_REMOTE = {"nfs", "nfs4", "cifs", "smb3", "9p", "afs", "ceph", "lustre", "fuse.sshfs"}


class LockedError(HostError):
    """Another connection is writing."""


class Database:
    """One connection. Any thread may use it, one at a time. Every failure is a HostError."""

    def __init__(self, path: Path, *, read_only: bool = False, lock_timeout: float = 1.0) -> None:
        """Connects to a file as it is. Stores begin with `open` or `open_to_read`."""
        self.path = path
        with _explained(path):
            self._connection = sqlite3.connect(
                f"{path.absolute().as_uri()}?mode={'ro' if read_only else 'rw'}",
                uri=True,
                timeout=lock_timeout,
                isolation_level=None,
                check_same_thread=False,
            )

    @classmethod
    def open(
        cls, path: Path, migrations: Sequence[Migration], *, durable: bool = False
    ) -> "Database":
        """Creates or migrates the file.

        A commit always survives a crash of the process. A `durable` one waits for the disk, and
        so survives a power cut too.
        """
        # Only a new file is opened here: closing a descriptor drops the process's locks on a file.
        with _explained(path), suppress(FileExistsError):
            path.touch(0o600, exist_ok=False)
        database = cls(path)
        with database._closed_on_error() as connection:
            version = database._version(migrations)
            for name in (path, Path(f"{path}-wal"), Path(f"{path}-shm")):
                with suppress(FileNotFoundError):
                    name.chmod(0o600)
            if version == 0:
                connection.execute("PRAGMA auto_vacuum = INCREMENTAL")
            connection.execute(f"PRAGMA journal_mode = {'TRUNCATE' if _is_remote(path) else 'WAL'}")
            connection.execute(f"PRAGMA synchronous = {'FULL' if durable else 'NORMAL'}")
            if version < len(migrations):
                with database.writing():
                    # Another process may have migrated it before the lock was ours.
                    migrate(connection, migrations, database._version(migrations))
        return database

    @classmethod
    def open_to_read(cls, path: Path, migrations: Sequence[Migration]) -> "Database | None":
        """Opens the file read-only, without migrating it. None if nothing has been stored yet."""
        with _explained(path):
            if not path.exists():
                return None
        database = cls(path, read_only=True, lock_timeout=5.0)
        with database._closed_on_error():
            if database._version(migrations) > 0:
                return database
        database.close()
        return None

    @contextmanager
    def writing(self) -> Iterator[sqlite3.Connection]:
        """A transaction, committed unless the block raises."""
        with _explained(self.path), self._connection:
            self._connection.execute("BEGIN IMMEDIATE")
            yield self._connection

    @contextmanager
    def reading(self) -> Iterator[sqlite3.Connection]:
        """A read transaction. Keep it short: the write-ahead log grows while it lasts."""
        with _explained(self.path), self._connection:
            self._connection.execute("BEGIN")
            yield self._connection

    def pragma(self, setting: str) -> None:
        """Runs a pragma to its end, outside any transaction."""
        with _explained(self.path):
            self._connection.executescript(f"PRAGMA {setting}")

    def close(self) -> None:
        self._connection.close()

    def _version(self, migrations: Sequence[Migration]) -> int:
        version: int
        version, tables = self._connection.execute(
            "SELECT user_version, (SELECT count(*) FROM sqlite_master) FROM pragma_user_version"
        ).fetchone()
        if version > len(migrations):
            raise HostError(
                f"{self.path} was written by a newer sandboxd (format {version}; this one reads up"
                f" to {len(migrations)}); upgrade sandboxd"
            )
        if version <= 0 and tables:
            raise HostError(f"{self.path} is some other program's database; move it away")
        return max(version, 0)

    @contextmanager
    def _closed_on_error(self) -> Iterator[sqlite3.Connection]:
        try:
            with _explained(self.path):
                yield self._connection
        except BaseException:
            self.close()
            raise


def used_bytes(connection: sqlite3.Connection) -> int:
    (size,) = connection.execute(
        "SELECT (page_count - freelist_count) * page_size"
        " FROM pragma_page_count, pragma_freelist_count, pragma_page_size"
    ).fetchone()
    return int(size)


def migrate(connection: sqlite3.Connection, migrations: Sequence[Migration], version: int) -> None:
    for migration in migrations[version:]:
        for statement in migration:
            connection.execute(statement)
    connection.execute(f"PRAGMA user_version = {len(migrations)}")


@contextmanager
def _explained(path: Path) -> Iterator[None]:
    try:
        yield
    except sqlite3.Error as error:
        primary_code = getattr(error, "sqlite_errorcode", 0) & 0xFF
        kind = LockedError if primary_code == sqlite3.SQLITE_BUSY else HostError
        raise kind(f"cannot use {path}: {_CAUSES.get(primary_code, error)}") from error
    except OSError as error:
        raise HostError(f"cannot use {path}: {error.strerror}") from error


def _is_remote(path: Path) -> bool:
    device = path.stat().st_dev
    rows = map(str.split, Path("/proc/self/mountinfo").read_text("latin-1").splitlines())
    own = f"{os.major(device)}:{os.minor(device)}"
    return any(row[2] == own and row[row.index("-") + 1] in _REMOTE for row in rows)

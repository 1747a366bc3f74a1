"""One client's login at one server, which the daemon and the command line share.

A private file says where the tokens are: in the keyring or, without one, in that file. Every write
changes the file, so a reader asks the keyring only when there is something new.
"""

import fcntl
import json
import os
import secrets
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

from anyio.to_thread import run_sync

from sandboxd.base.errors import HostError, os_error_as
from sandboxd.base.paths import Dirs
from sandboxd.call.connection import Json
from sandboxd.servers import state_files
from sandboxd.servers.launch import digest
from sandboxd.servers.remote.keyring import KeyringError, KeyringItem, session_bus

T = TypeVar("T")
_Values = dict[str, list[Any]]  # each a text and when it expires, if it does


class LoginStore:
    """An `OAuthStore` for the SDK, with notes of our own that hold nothing secret."""

    def __init__(self, dirs: Dirs, server: str, client: str) -> None:
        self.path = dirs.state / "logins" / server / f"{digest(client)}.json"
        self._server, self._client = server, client
        self._cached: tuple[object, _Values] = (None, {})

    @staticmethod
    def clients(dirs: Dirs, server: str) -> list[str]:
        """Those that have anything stored for a server."""
        paths = (dirs.state / "logins" / server).glob("*.json")
        return sorted(record["client"] for path in paths if (record := state_files.read(path)))

    @property
    def notes(self) -> Json:
        """Raises HostError."""
        return state_files.read(self.path) or {}

    @property
    def login_id(self) -> str:
        """New with each login, and empty while there is none."""
        try:
            return str(self.notes.get("login_id", ""))
        except HostError:
            return "unreadable"  # whoever wants the tokens is told why

    @property
    def place(self) -> str:
        return "the keyring" if self.notes.get("keyring") else str(self.path)

    async def note(self, **notes: object) -> None:
        def change() -> None:
            with self._locked():
                self._write(self.notes | notes)

        if self.notes | notes != self.notes:
            await run_sync(change)

    async def get(self, key: object, /) -> str | None:
        version, values = self._cached
        if version != self.notes.get("version"):
            values = await run_sync(self._read_values)
        return _current(values, str(key))

    async def compare_and_set(
        self, key: object, expected: str | None, value: str | None, ttl: int | None, /
    ) -> bool:
        def change() -> bool:
            with self._locked():
                record = self.notes
                values = self._values_of(record)
                if _current(values, str(key)) != expected:
                    return False
                values = {k: v for k, v in values.items() if k != str(key) and _current(values, k)}
                if value is not None:
                    values[str(key)] = [value, ttl and time.time() + ttl]
                self._save(record, values)
                return True

        return await run_sync(change)

    async def is_readable(self) -> bool:
        try:
            await run_sync(self._read_values)
        except KeyringError:
            return False
        return True

    def delete(self) -> bool:
        """False if the tokens stay behind in a keyring that is locked or absent."""
        is_gone = True
        with self._locked():
            record = self.notes
            try:  # also if the file has them now, as older ones may have stayed there
                self._in_keyring(record, KeyringItem.delete)
            except KeyringError:
                is_gone = not record.get("keyring")
            with os_error_as(HostError, f"cannot remove {self.path}"):
                self.path.unlink(missing_ok=True)
        return is_gone

    def _read_values(self) -> _Values:
        with self._locked():
            return self._values_of(self.notes)

    def _values_of(self, record: Json) -> _Values:
        version, values = self._cached
        if version != record.get("version"):
            values = record.get("values", {})
            if record.get("keyring"):
                values = json.loads(self._in_keyring(record, KeyringItem.read) or "{}")
            self._cached = record.get("version"), values
        return values

    def _save(self, record: Json, values: _Values) -> None:
        """If the keyring fails, the file takes over: a rotated refresh token must not be lost."""

        def write(item: KeyringItem) -> str:
            item.write(json.dumps(values))
            return item.bus

        bus, record = record.get("keyring"), record | {"version": secrets.token_hex(8)}
        record |= {"keyring": None, "values": values}
        with suppress(KeyringError):
            record |= {"keyring": self._in_keyring({"keyring": bus}, write), "values": {}}
        self._write(record)
        self._cached = record["version"], values

    def _in_keyring(self, record: Json, action: Callable[[KeyringItem], T]) -> T:
        """A daemon that an MCP host started may not know the bus, so the record names it too."""
        label = f"sandboxd: {self._server}" + (f" for {self._client}" if self._client else "")
        failure = KeyringError("the keyring cannot be reached")
        for bus in filter(None, dict.fromkeys([record.get("keyring"), session_bus()])):
            try:
                return action(KeyringItem(bus, digest(str(self.path)), label))
            except KeyringError as error:
                failure = error
        raise failure

    def _write(self, record: Json) -> None:
        state_files.write(self.path, record | {"client": self._client})

    @contextmanager
    def _locked(self) -> Iterator[None]:
        directory: Path = self.path.parent
        with os_error_as(HostError, f"cannot use {directory}"):
            directory.mkdir(0o700, parents=True, exist_ok=True)
            descriptor = os.open(directory, os.O_RDONLY | os.O_DIRECTORY)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            yield
        finally:
            os.close(descriptor)


def _current(values: _Values, key: str) -> str | None:
    value, expires = values.get(key, (None, None))
    return None if expires and expires < time.time() else value

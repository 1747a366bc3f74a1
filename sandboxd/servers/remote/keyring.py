"""Keeps one text in the desktop's keyring, through the Secret Service on D-Bus."""

import os
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import partial
from typing import Any
from urllib.parse import quote

from sandboxd.base.errors import HostError

_SECONDS = 5.0


class KeyringError(HostError):
    """The keyring is absent or locked."""


def session_bus() -> str | None:
    """The address of this process's session bus."""
    if address := os.environ.get("DBUS_SESSION_BUS_ADDRESS"):
        return address
    path = os.path.join(os.environ.get("XDG_RUNTIME_DIR", ""), "bus")
    return f"unix:path={quote(path)}" if path != "bus" and os.path.exists(path) else None


class KeyringItem:
    """Its methods block, and raise KeyringError. None of them prompts for a password."""

    def __init__(self, bus: str, key: str, label: str) -> None:
        self.bus, self._label = bus, label
        self._attributes = {"application": "sandboxd", "login": key}

    def read(self) -> str | None:
        with self._collection() as collection:
            for item in collection.search_items(self._attributes):
                return str(item.get_secret().decode())
        return None

    def write(self, text: str) -> None:
        with self._collection() as collection:
            collection.create_item(self._label, self._attributes, text.encode(), replace=True)

    def delete(self) -> None:
        with self._collection() as collection:
            for item in collection.search_items(self._attributes):
                item.delete()

    @contextmanager
    def _collection(self) -> Iterator[Any]:
        import secretstorage
        from jeepney import DBusErrorResponse
        from jeepney.io.blocking import open_dbus_connection

        try:
            with closing(open_dbus_connection(self.bus)) as bus:
                # The library would wait for ever on a keyring that hangs.
                bus.send_and_get_reply = partial(bus.send_and_get_reply, timeout=_SECONDS)
                collection = secretstorage.Collection(bus)
                if collection.is_locked():
                    raise KeyringError("the keyring is locked")
                yield collection
        except (
            *(OSError, ValueError, RuntimeError, KeyError),
            *(DBusErrorResponse, secretstorage.SecretStorageException),
        ):
            raise KeyringError("the keyring cannot be reached") from None

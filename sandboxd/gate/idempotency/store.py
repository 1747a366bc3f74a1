"""The first result of each call that has an idempotency key.

A result may echo a sensitive argument. So it is encrypted under a digest of its call, which is
not stored: only a caller who repeats the call can have it opened.
"""

import hashlib
import os
import time
from dataclasses import dataclass
from typing import TYPE_CHECKING

from sandboxd.base.database import used_bytes
from sandboxd.base.errors import HostError
from sandboxd.base.lazy_store import LazyStore

if TYPE_CHECKING:
    from cryptography.hazmat.primitives.ciphers.aead import AESGCM

# Past this, new keys are refused: to drop an old one would let its call run twice.
MAX_BYTES = 1 << 30
_NONCE_BYTES = 12


@dataclass(frozen=True)
class Slot:
    """`request` is a digest of all that makes two calls the same."""

    client: str
    key: bytes
    request: bytes

    @property
    def fingerprint(self) -> bytes:
        return hashlib.sha256(b"fingerprint" + self.key + self.request).digest()

    def cipher(self) -> "AESGCM":
        from cryptography.hazmat.primitives.ciphers.aead import AESGCM

        return AESGCM(hashlib.sha256(b"result" + self.key + self.request).digest())


@dataclass(frozen=True)
class FirstCall:
    """The call that took a key. It has no result unless it was the same request, and finished."""

    call_id: str
    same_request: bool
    result: bytes | None


class ResultStore(LazyStore):
    """Every write waits for the disk: use a worker thread."""

    FILE = "results.db"
    MIGRATIONS = (
        [
            """CREATE TABLE results (
                client TEXT NOT NULL,
                key BLOB NOT NULL,
                fingerprint BLOB NOT NULL,
                call_id TEXT NOT NULL,
                expires REAL NOT NULL,
                result BLOB,
                PRIMARY KEY (client, key)
            )""",
            "CREATE INDEX results_by_expiry ON results (expires)",
        ],
    )

    def first(self, slot: Slot) -> FirstCall | None:
        from cryptography.exceptions import InvalidTag

        rows = self._rows(
            "SELECT call_id, fingerprint, result FROM results"
            " WHERE client = ? AND key = ? AND expires > ?",
            slot.client,
            slot.key,
            time.time(),
        )
        if not rows:
            return None
        call_id, fingerprint, sealed = rows[0]
        if fingerprint != slot.fingerprint or sealed is None:
            return FirstCall(call_id, fingerprint == slot.fingerprint, None)
        nonce, sealed = sealed[:_NONCE_BYTES], sealed[_NONCE_BYTES:]
        try:
            return FirstCall(
                call_id, True, slot.cipher().decrypt(nonce, sealed, slot.client.encode())
            )
        except (InvalidTag, ValueError):
            raise HostError(f"the result of call {call_id} in {self.path} is damaged") from None

    def claim(self, slot: Slot, call_id: str, lifetime: float) -> None:
        self.prune()
        with self._writing() as connection:
            if used_bytes(connection) > MAX_BYTES:
                raise HostError("stored results fill their 1 GiB; wait for some to expire")
            connection.execute(
                "INSERT INTO results VALUES (?, ?, ?, ?, ?, NULL)",
                (slot.client, slot.key, slot.fingerprint, call_id, time.time() + lifetime),
            )

    def finish(self, slot: Slot, result: bytes, lifetime: float) -> None:
        nonce = os.urandom(_NONCE_BYTES)
        sealed = nonce + slot.cipher().encrypt(nonce, result, slot.client.encode())
        with self._writing() as connection:
            connection.execute(
                "UPDATE results SET result = ?, expires = ? WHERE client = ? AND key = ?",
                (sealed, time.time() + lifetime, slot.client, slot.key),
            )

    def release(self, slot: Slot) -> None:
        """For a call that never started."""
        with self._writing() as connection:
            query = "DELETE FROM results WHERE client = ? AND key = ?"
            connection.execute(query, (slot.client, slot.key))

    def prune(self) -> None:
        if self.path.exists():
            with self._writing() as connection:
                connection.execute("DELETE FROM results WHERE expires <= ?", (time.time(),))

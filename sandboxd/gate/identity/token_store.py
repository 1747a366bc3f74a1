"""Stores bearer tokens by hash. Each is 256 random bits, so plain SHA-256 is enough."""

import hashlib
import secrets
import time
from typing import NamedTuple

from sandboxd.base.lazy_store import LazyStore

PREFIX = "sbxd_"


class Token(NamedTuple):
    id: str
    client: str
    created: float
    expires: float | None


class TokenStore(LazyStore):
    FILE = "tokens.db"
    MIGRATIONS = (
        [
            """CREATE TABLE tokens (
                id TEXT PRIMARY KEY,
                client TEXT NOT NULL,
                created REAL NOT NULL,
                expires REAL,
                hash TEXT NOT NULL UNIQUE
            )"""
        ],
    )

    def create(self, client: str, lifetime: float | None) -> tuple[Token, str]:
        now = time.time()
        token = Token(secrets.token_hex(4), client, now, lifetime and now + lifetime)
        secret = f"{PREFIX}{token.id}_{secrets.token_hex(32)}"
        with self._writing() as connection:
            connection.execute("INSERT INTO tokens VALUES (?, ?, ?, ?, ?)", (*token, _hash(secret)))
        return token, secret

    def find(self, secret: str) -> Token | None:
        """Looks a token up by its value. None if it is unknown or has expired."""
        rows = self._rows(
            "SELECT id, client, created, expires FROM tokens"
            " WHERE hash = ? AND (expires IS NULL OR expires > ?)",
            _hash(secret),
            time.time(),
        )
        return Token(*rows[0]) if rows else None

    def all(self) -> list[Token]:
        rows = self._rows("SELECT id, client, created, expires FROM tokens ORDER BY created")
        return [Token(*row) for row in rows]

    def revoke(self, token_id: str) -> bool:
        with self._writing() as connection:
            return connection.execute("DELETE FROM tokens WHERE id = ?", (token_id,)).rowcount > 0


def _hash(secret: str) -> str:
    return hashlib.sha256(secret.encode()).hexdigest()

"""The audit record's schema and events. Every later release must be able to read them."""

import hashlib
import json
from collections.abc import Sequence
from enum import StrEnum
from typing import Any, NamedTuple

from sandboxd.base.database import Migration
from sandboxd.base.json_values import deeper_than

MIGRATIONS: Sequence[Migration] = [
    [
        """CREATE TABLE events (
            sequence INTEGER PRIMARY KEY,
            time INTEGER NOT NULL,
            kind TEXT NOT NULL,
            call_id TEXT,
            started INTEGER,
            client TEXT,
            tool TEXT,
            outcome TEXT,
            body TEXT NOT NULL,
            hash TEXT NOT NULL
        )""",
        "CREATE INDEX events_by_call ON events (call_id)",
        # It covers every filter, so the worst look-up is one pass over this narrow index.
        """CREATE INDEX finished_calls ON events (started, sequence, client, tool, outcome)
            WHERE outcome IS NOT NULL""",
        "CREATE TABLE running (sequence INTEGER PRIMARY KEY)",
    ],
]

GENESIS = "0" * 64
INTERRUPTED = "interrupted"
# Values of the `tool` column that no real tool can have: an ad-hoc command, and what a server
# does outside calls, which is followed by a space and the server's name.
RUN = "(run)"
DOWNLOAD, START, BETWEEN_CALLS, LOGIN = "(download)", "(start)", "(between calls)", "(login)"
SERVER_ACTIVITY = DOWNLOAD, START, BETWEEN_CALLS, LOGIN

MAX_ARGUMENT_BYTES = 64 * 1024
_MAX_ARGUMENT_DEPTH = 200
_MAX_CUT_NAMES = 64
MAX_NAME_LENGTH = 256

encode = json.JSONEncoder(separators=(",", ":"), default=repr).encode
_encode_strictly = json.JSONEncoder(allow_nan=False, default=repr).encode
# `default=list` keeps a blob that replaced a text from hashing the same.
_encode_columns = json.JSONEncoder(separators=(",", ":"), default=list).encode


class Kind(StrEnum):
    BEGUN = "begun"
    ENDED = "ended"
    REFUSED = "refused"
    APPROVED = "approved"
    DECLINED = "declined"
    PRUNED = "pruned"


class Event(NamedTuple):
    """The columns between `sequence` and `hash`. Times are microseconds since 1970, in UTC."""

    time: int
    kind: str
    call_id: str | None = None
    started: int | None = None
    client: str | None = None
    tool: str | None = None
    outcome: str | None = None
    body: str = "{}"

    def hash(self, previous: str, sequence: int) -> str:
        return hashlib.sha256(_encode_columns([previous, sequence, *self]).encode()).hexdigest()


COLUMNS = ", ".join(Event._fields)


def stored_arguments(arguments: Any) -> dict[str, Any]:
    """The arguments as members of an event's body: whole, or cut with their size and hash."""
    try:
        text = encode(arguments)
    except (RecursionError, ValueError):
        return {"arguments": None, "arguments_cut": {}}
    if _fits(arguments, text, MAX_ARGUMENT_BYTES):
        return {"arguments": arguments}
    kept: Any
    if isinstance(arguments, dict) and len(arguments) <= _MAX_CUT_NAMES:
        # Each gets its share, so that a long argument cannot push the others out of the record.
        share = MAX_ARGUMENT_BYTES // len(arguments)
        kept = {name[:MAX_NAME_LENGTH]: _cut(value, share) for name, value in arguments.items()}
    else:
        kept = _cut(arguments, MAX_ARGUMENT_BYTES)
    whole = {"bytes": len(text), "sha256": hashlib.sha256(text.encode()).hexdigest()}
    return {"arguments": kept, "arguments_cut": whole}


def _cut(value: Any, limit: int) -> Any:
    text = encode(value)
    return value if _fits(value, text, limit) else text[:limit] + "..."


def _fits(value: Any, text: str, limit: int) -> bool:
    """Whether it is small enough, and JSON that any reader of an export can parse."""
    if len(text) > limit:
        return False
    try:
        _encode_strictly(value)
    except ValueError:
        return False
    return not deeper_than(_MAX_ARGUMENT_DEPTH - 1, value)

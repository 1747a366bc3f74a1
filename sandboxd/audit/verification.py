"""Checks that the audit record is as the daemon wrote it."""

import json
import sqlite3
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sandboxd.audit.format import COLUMNS, GENESIS, INTERRUPTED, MIGRATIONS, Event, Kind
from sandboxd.base.database import Database, migrate
from sandboxd.base.errors import HostError


@dataclass
class Verdict:
    """The result of `verify`. The counts cover the part of the chain that is intact."""

    problem: str | None = None
    events: int = 0
    pruned: int = 0
    sequence: int = 0
    head: str = GENESIS
    interrupted: int = 0  # calls whose daemon never recorded their end
    running: int = 0  # calls with no end so far


class _Altered(Exception):
    pass


def verify(path: Path, head: str | None = None) -> Verdict:
    """Checks the record up to its first problem. `head` is a hash that it must contain."""
    verdict = Verdict()
    head_found = head in (None, GENESIS)
    try:
        if database := Database.open_to_read(path, MIGRATIONS):
            with closing(database), database.reading() as connection:
                _check_schema(connection)
                head_found |= _check_chain(connection, verdict, head)
                _check_indexes(connection)
        if not head_found:
            pruned = f", unless it was one of the {verdict.pruned} pruned" if verdict.pruned else ""
            raise _Altered(f"no event has that hash: the record was cut or rewritten{pruned}")
    except (_Altered, HostError) as error:
        verdict.problem = str(error)
    return verdict


def _check_schema(connection: sqlite3.Connection) -> None:
    """Checks the schema: an index, view or trigger could hide calls without breaking the chain."""
    (version,) = connection.execute("PRAGMA user_version").fetchone()
    with closing(sqlite3.connect(":memory:")) as fresh:
        migrate(fresh, MIGRATIONS[:version], 0)
        changed = {name for name, _ in _schema(fresh) ^ _schema(connection)}
    if changed:
        raise _Altered(f"the schema was changed: {', '.join(sorted(changed))}")


def _schema(connection: sqlite3.Connection) -> set[tuple[str, str]]:
    rows = connection.execute("SELECT name, sql FROM sqlite_master")
    # ANALYZE adds statistics, which change no result.
    return {
        (str(name), " ".join(str(sql).split()))
        for name, sql in rows
        if not str(sql).startswith("CREATE TABLE sqlite_stat")
    }


def _check_chain(connection: sqlite3.Connection, verdict: Verdict, head: str | None) -> bool:
    """Checks every event's hash. Returns whether `head` is in the chain."""
    verdict.pruned, verdict.head = _anchor(connection)
    verdict.sequence = verdict.pruned
    head_found = head == verdict.head
    running: dict[Any, int] = {}
    query = f"SELECT sequence, hash, {COLUMNS} FROM events ORDER BY sequence"
    for sequence, stored_hash, *columns in connection.execute(query):
        event, expected = Event(*columns), verdict.sequence + 1
        if sequence > expected:
            raise _Altered(f"event {expected} is missing; the next is {sequence}")
        if sequence < expected or event.hash(verdict.head, sequence) != stored_hash:
            raise _Altered(f"event {sequence} (call {event.call_id}) was edited or moved")
        verdict.events += 1
        verdict.sequence, verdict.head = sequence, stored_hash
        head_found |= stored_hash == head
        if event.kind == Kind.BEGUN:
            running[event.call_id] = sequence
        elif event.kind == Kind.ENDED:
            running.pop(event.call_id, None)
            verdict.interrupted += event.outcome == INTERRUPTED
    verdict.running = len(running)
    listed = {sequence for (sequence,) in connection.execute("SELECT sequence FROM running")}
    if differing := listed ^ set(running.values()):
        raise _Altered(f"the list of running calls is wrong about event {min(differing)}")
    return head_found


def _anchor(connection: sqlite3.Connection) -> tuple[int, str]:
    """The sequence and hash of the last event that retention removed."""
    row = connection.execute(
        "SELECT sequence, body FROM events WHERE call_id IS NULL AND kind = ?"
        " ORDER BY sequence DESC LIMIT 1",
        (Kind.PRUNED,),
    ).fetchone()
    if not row:
        return 0, GENESIS
    try:
        body = json.loads(row[1])
        return int(body["through"]), str(body["hash"])
    except (ValueError, TypeError, KeyError, OverflowError, RecursionError):
        raise _Altered(f"event {row[0]} was edited") from None


def _check_indexes(connection: sqlite3.Connection) -> None:
    """Checks the indexes, since listings read the copies of the columns in them."""
    (finding,) = connection.execute("PRAGMA integrity_check(1)").fetchone()
    if finding != "ok":
        raise _Altered(f"the file is damaged: {finding}")

"""Checks that the audit record is as the daemon wrote it."""

import json
import sqlite3
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from hashlib import sha256
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

from sandboxd.audit.format import COLUMNS, GENESIS, INTERRUPTED, MIGRATIONS, Event, Kind
from sandboxd.base.database import Database, migrate
from sandboxd.base.errors import HostError

_BATCH = 500
# Every blob sorts after every other value. Newer SQLites could read one as JSON.
_HAS_NO_BLOB = " AND ".join(f"ifnull({name}, 0) < x''" for name in ("hash", *Event._fields))
_BATCH_QUERY = f"""
    SELECT group_concat(json_array(sequence, {COLUMNS}), char(10)),
        json_group_array(hash), json_group_array(kind), json_group_array(call_id),
        count(CASE WHEN outcome = '{INTERRUPTED}' AND kind = '{Kind.ENDED}' THEN 1 END)
    FROM events WHERE sequence >= ? AND sequence < ?
        AND {_HAS_NO_BLOB}
"""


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
    kept_seconds: float | None = None  # the age of the newest event that retention last removed


class _Run(NamedTuple):
    """Consecutive events."""

    first: int
    hashes: list[str]
    kinds: list[str]
    call_ids: list[Any]
    interrupted: int


class _Altered(Exception):
    pass


def verify(path: Path, head: str | None = None) -> Verdict:
    """Checks the record up to its first problem. `head` is a hash that it must contain."""
    verdict = Verdict()
    head_found = head in (None, GENESIS)
    try:
        if database := Database.open_to_read(path, MIGRATIONS):
            with closing(database), database.reading() as connection, ThreadPoolExecutor() as other:
                _check_schema(connection)
                indexes = other.submit(_check_indexes, path)
                head_found |= _check_chain(connection, verdict, head)
                indexes.result()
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
    verdict.kept_seconds = _kept_seconds(connection) if verdict.pruned else None
    head_found = head == verdict.head
    running: dict[Any, int] = {}
    for sequence, hashes, kinds, call_ids, interrupted in _intact_runs(connection, verdict):
        verdict.events += len(hashes)
        verdict.sequence, verdict.head = sequence + len(hashes) - 1, hashes[-1]
        verdict.interrupted += interrupted
        head_found |= head in hashes
        for number, kind, call_id in zip(count(sequence), kinds, call_ids):
            if kind == "begun":
                running[call_id] = number
            elif kind == "ended":
                running.pop(call_id, None)
    verdict.running = len(running)
    listed = {sequence for (sequence,) in connection.execute("SELECT sequence FROM running")}
    if differing := listed ^ set(running.values()):
        raise _Altered(f"the list of running calls is wrong about event {min(differing)}")
    return head_found


def _intact_runs(connection: sqlite3.Connection, verdict: Verdict) -> Iterator[_Run]:
    """Each continues the chain from where `verdict` then stands. Raises at the first break."""
    (first,) = connection.execute("SELECT min(sequence) FROM events").fetchone()
    query = f"SELECT sequence, hash, {COLUMNS} FROM events WHERE sequence >= ? ORDER BY 1 LIMIT ?"
    while first is not None:
        if first == verdict.sequence + 1 and (run := _whole_batch(connection, first, verdict.head)):
            yield run
        else:
            rows = connection.execute(query, (first, _BATCH)).fetchall()
            for sequence, stored_hash, *columns in rows:
                event, expected = Event(*columns), verdict.sequence + 1
                if sequence > expected:
                    raise _Altered(f"event {expected} is missing; the next is {sequence}")
                if sequence < expected or event.hash(verdict.head, sequence) != stored_hash:
                    raise _Altered(f"event {sequence} (call {event.call_id}) was edited or moved")
                was_cut = (event.kind, event.outcome) == (Kind.ENDED, INTERRUPTED)
                yield _Run(sequence, [stored_hash], [event.kind], [event.call_id], was_cut)
            if not rows:
                return
        first = verdict.sequence + 1


def _whole_batch(connection: sqlite3.Connection, first: int, previous: str) -> _Run | None:
    """SQLite writes the hashed text much faster. Where it spells it otherwise, this gives None."""
    try:
        *texts, interrupted = connection.execute(_BATCH_QUERY, (first, first + _BATCH)).fetchone()
        lines, hashes, kinds, call_ids = texts[0].split("\n"), *map(json.loads, texts[1:])
    except (sqlite3.Error, AttributeError, ValueError):
        return None
    chained = zip([previous, *hashes], lines, strict=False)
    found = [sha256(f'["{before}",{line[1:]}'.encode()).hexdigest() for before, line in chained]
    is_whole = found == hashes and len(hashes) == _BATCH
    return _Run(first, hashes, kinds, call_ids, interrupted) if is_whole else None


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


def _kept_seconds(connection: sqlite3.Connection) -> float | None:
    (age,) = connection.execute(
        "SELECT (time - json_extract(body, '$.written')) / 1e6 FROM events"
        " WHERE call_id IS NULL AND kind = ? ORDER BY sequence DESC LIMIT 1",
        (Kind.PRUNED,),
    ).fetchone()
    return None if age is None else float(age)


def _check_indexes(path: Path) -> None:
    """Checks the indexes, since listings read the copies of the columns in them."""
    with closing(Database(path, read_only=True, lock_timeout=5)) as database:
        database.pragma(f"mmap_size = {1 << 31}")  # it reads at random
        with database.reading() as connection:
            (finding,) = connection.execute("PRAGMA integrity_check(1)").fetchone()
    if finding != "ok":
        raise _Altered(f"the file is damaged: {finding}")

"""Reads the audit record as calls. It needs no daemon and never writes."""

import heapq
import json
import sqlite3
import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from operator import itemgetter
from pathlib import Path
from typing import Any

from sandboxd.audit import mentions
from sandboxd.audit.format import COLUMNS, INTERRUPTED, MIGRATIONS, SERVER_ACTIVITY, Event, Kind
from sandboxd.base.database import Database
from sandboxd.base.errors import HostError, RequestError
from sandboxd.base.report import Outcome
from sandboxd.base.text import printable

RUNNING = "running"
OUTCOMES = (*Outcome, INTERRUPTED, RUNNING)

# A call as `audit --json` prints it.
Call = dict[str, Any]

# No transaction is open between pages, so a paused reader doesn't hold up checkpoints.
PAGE = 500
_POLL_SECONDS = 0.25
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MICROSECOND = timedelta(microseconds=1)
_RUNNING = "running CROSS JOIN events USING (sequence)"
_FINISHED = "events INDEXED BY finished_calls WHERE outcome IS NOT NULL"
_LIKE_HOST = "(name GLOB ? OR name GLOB ? OR name GLOB ? OR name GLOB ?)"
_HAS_HOST = f"""(
    instr(body, '"host":') AND EXISTS (
        SELECT 1 FROM (
            SELECT json_extract(value, '$.host') || ':' || json_extract(value, '$.port') AS name
            FROM json_each(events.body, '$.hosts')
        ) WHERE {_LIKE_HOST})
    OR instr(body, '"kind":"network"') AND EXISTS (
        SELECT 1 FROM (
            SELECT json_extract(value, '$.target') AS name
            FROM json_each(events.body, '$.report.denials')
            WHERE json_extract(value, '$.kind') = 'network'
        ) WHERE {_LIKE_HOST}))"""
_NAMES_PATH = """EXISTS (SELECT 1 FROM events AS part WHERE part.call_id = events.call_id
    AND instr(part.body, ?) AND names_path(part.body, ?))"""
_HAS_FLAG = """instr(body, '"flags":')
    AND EXISTS (SELECT 1 FROM json_each(events.body, '$.report.flags') WHERE {})"""
_FLAG_IS = "json_extract(value, '$.kind') GLOB ?"


@dataclass(frozen=True)
class Filter:
    """Selects calls. `client` and `tool` are globs. `since` <= the call's start < `until`."""

    client: str | None = None
    tool: str | None = None
    outcomes: Sequence[str] = ()
    since: datetime | None = None
    until: datetime | None = None
    server_activity: bool = True  # include downloads, starts and the time between calls
    host: str | None = None  # a glob for a hostname that it reached or was refused, or HOST:PORT
    path: str | None = None
    flags: Sequence[str] = ()  # globs; any one will do

    def sql(self) -> tuple[str, list[Any]]:
        """The WHERE clause and its values, without `since`, which callers use to seek."""
        values: dict[str, Any] = {
            "client GLOB ?": self.client and printable(self.client),
            "tool GLOB ?": self.tool and printable(self.tool),
            "started < ?": self.until and microseconds(self.until),
        }
        values = {condition: value for condition, value in values.items() if value is not None}
        conditions = ["1", *values]
        if not self.server_activity:
            conditions += [f"tool NOT GLOB '{prefix} *'" for prefix in SERVER_ACTIVITY]
        if self.outcomes:
            marks = ",".join("?" * len(self.outcomes))
            conditions.append(f"coalesce(outcome, '{RUNNING}') IN ({marks})")
        bound = [*values.values(), *self.outcomes]
        if self.host:
            conditions.append(_HAS_HOST)
            glob = printable(self.host).lower()
            bound += [glob, f"{glob}:[0-9]*", f"{glob}/*", f"[[]{glob}]*"] * 2
        if self.path:
            conditions.append(_NAMES_PATH)
            bound += [mentions.needle(self.path), printable(self.path)]
        if self.flags:
            conditions.append(_HAS_FLAG.format(" OR ".join([_FLAG_IS] * len(self.flags))))
            bound += map(printable, self.flags)
        return " AND ".join(conditions), bound

    @property
    def latest(self) -> int:
        return microseconds(self.until) if self.until else 2**63 - 1

    @property
    def earliest(self) -> int:
        return microseconds(self.since) if self.since else -(2**63)


def calls(path: Path, wanted: Filter, limit: int | None = None) -> Iterator[Call]:
    """The recorded calls in the order they started: all that match, or the last `limit`."""
    if database := _open(path):
        with closing(database):
            where, values = wanted.sql()
            query = f"{_RUNNING} WHERE started >= ? AND {where} ORDER BY started"
            with database.reading() as connection:
                newest = _newest(connection)
                running = _select(connection, query, wanted.earliest, *values)
            finished = _finished(database, wanted, newest, limit)
            merged = heapq.merge(finished, running, key=itemgetter("started"))
            yield from merged if limit is None else deque(merged, limit)


def follow(path: Path, wanted: Filter, limit: int | None) -> Iterator[Call]:
    """The last few finished calls, then each one as it finishes, for ever."""
    seen = 0
    if database := _open(path):
        with closing(database):
            with database.reading() as connection:
                seen = _newest(connection)
            yield from _finished(database, wanted, seen, limit)
    where, values = wanted.sql()
    query = (
        "events NOT INDEXED WHERE sequence > ? AND sequence <= ?"
        f" AND outcome IS NOT NULL AND started >= ? AND {where} ORDER BY sequence"
    )
    while True:
        page: list[Call] = []
        newest = 0
        # Reopen each time: the file may not exist yet, or may have been replaced.
        if database := _open(path):
            with closing(database), database.reading() as connection:
                newest = _newest(connection)
                page = _select(connection, query, seen, seen + PAGE, wanted.earliest, *values)
        yield from page
        seen = 0 if newest < seen else min(newest, seen + PAGE)
        if seen == newest:
            time.sleep(_POLL_SECONDS)


def find(path: Path, call_id: str) -> Call:
    """The call with this id, or the only one whose id starts so."""
    prefix = printable(call_id.strip())
    if prefix and (database := _open(path)):
        with closing(database), database.reading() as connection:
            rows = connection.execute(
                "SELECT call_id, max(sequence) FROM events WHERE call_id BETWEEN ? AND ?"
                " AND started IS NOT NULL GROUP BY call_id ORDER BY call_id LIMIT 2",
                (prefix, prefix + "\U0010ffff"),
            ).fetchall()
            if len(rows) > 1 and rows[0][0] != prefix:
                raise RequestError(f"several call ids start with {prefix}; give more of it")
            if rows:
                return _select(connection, "events WHERE sequence = ?", rows[0][1])[0]
    raise RequestError(f"no call '{prefix}' is on record; `sandboxd audit` lists the recent ones")


def timestamp(count: int) -> str:
    moment = _EPOCH + count * _MICROSECOND
    return moment.isoformat(timespec="microseconds").replace("+00:00", "Z")


def microseconds(moment: datetime) -> int:
    return (moment - _EPOCH) // _MICROSECOND


def _open(path: Path) -> Database | None:
    if database := Database.open_to_read(path, MIGRATIONS):
        with database.reading() as connection:
            connection.create_function("names_path", 2, mentions.names_path, deterministic=True)
    return database


def _newest(connection: sqlite3.Connection) -> int:
    return int(connection.execute("SELECT max(sequence) FROM events").fetchone()[0] or 0)


def _finished(database: Database, wanted: Filter, newest: int, limit: int | None) -> Iterator[Call]:
    where, values = wanted.sql()
    matching = f"{_FINISHED} AND (started, sequence) > (?, ?) AND +sequence <= ? AND {where}"
    after = (wanted.earliest, 0)
    if limit is not None:
        # One pass over the index, however few calls match.
        with database.reading() as connection:
            last_few = connection.execute(
                f"SELECT sequence FROM {matching} ORDER BY started DESC, sequence DESC LIMIT ?",
                (*after, newest, *values, limit),
            ).fetchall()
        for sequence in reversed(last_few):
            with database.reading() as connection:
                # Empty if retention has just removed it.
                page = _select(connection, "events WHERE sequence = ?", *sequence)
            yield from page
        return
    while True:
        with database.reading() as connection:
            rows = connection.execute(
                f"SELECT started, sequence, {COLUMNS} FROM {matching}"
                " ORDER BY started, sequence LIMIT ?",
                (*after, newest, *values, PAGE),
            ).fetchall()
            page = [_call(connection, Event(*row[2:])) for row in rows]
        yield from page
        if len(rows) < PAGE:
            return
        after = rows[-1][:2]


def _select(connection: sqlite3.Connection, source: str, *values: object) -> list[Call]:
    rows = connection.execute(f"SELECT {COLUMNS} FROM {source}", values).fetchall()
    return [_call(connection, Event(*row)) for row in rows]


def _call(connection: sqlite3.Connection, last: Event) -> Call:
    earlier = connection.execute(
        "SELECT kind, time, body FROM events WHERE call_id = ? AND outcome IS NULL"
        " ORDER BY sequence",
        (last.call_id,),
    ).fetchall()
    try:
        # Once a call's first event is pruned, these are unknown.
        facts: dict[str, Any] = dict.fromkeys(
            ("arguments", "profile", "project", "decision", "rule")
        )
        approvals = []
        for kind, written, body in earlier:
            if kind == Kind.BEGUN:
                facts |= json.loads(body)
            elif kind in (Kind.APPROVED, Kind.DECLINED):
                approvals.append(json.loads(body) | {"time": timestamp(written)})
        facts |= json.loads(last.body)
        report = facts.pop("report", {})
        call = {
            "call_id": str(last.call_id),
            "started": timestamp(last.started or 0),
            "ended": None if last.outcome in (None, INTERRUPTED) else timestamp(last.time),
            "client": str(last.client),
            "tool": str(last.tool),
            "outcome": str(last.outcome or RUNNING),
            "usage": dict(report.get("usage", {})),
            "denials": list(report.get("denials", ())),
            "hosts": list(facts.get("hosts", ())),
            "approvals": approvals,
        }
        return call | {key: value for key, value in (report | facts).items() if key not in call}
    except (ValueError, TypeError, AttributeError, OverflowError, RecursionError) as error:
        damaged = f"the record of call {printable(str(last.call_id))} is damaged"
        raise HostError(f"{damaged}; run `sandboxd audit verify`") from error

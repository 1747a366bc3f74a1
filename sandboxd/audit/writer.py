"""Writes the audit record: append-only events, each hashed with the one before it."""

import logging
import sqlite3
import threading
import time
from collections import deque
from collections.abc import Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field
from operator import itemgetter
from pathlib import Path
from typing import Any

from sandboxd.audit.disk_reserve import DiskReserve
from sandboxd.audit.format import (
    COLUMNS,
    GENESIS,
    INTERRUPTED,
    MAX_NAME_LENGTH,
    MIGRATIONS,
    Event,
    Kind,
    encode,
    stored_arguments,
)
from sandboxd.base.database import Database, LockedError, used_bytes
from sandboxd.base.errors import HostError
from sandboxd.base.report import Report
from sandboxd.base.text import printable

log = logging.getLogger(__name__)

RESERVE_BYTES = 4 << 20
MAX_WAITING_REFUSALS = 256
PRUNE_BATCH = 200
_RETRY_SECONDS = 1.0
_EVENTS_PER_CHECKPOINT = 1000
_MAX_LOG_PAGES = 10_000
_NEWEST = "SELECT sequence, hash FROM events ORDER BY sequence DESC LIMIT 1"


@dataclass(frozen=True)
class CallInfo:
    """Who called what, and what policy decided. The caller removes secrets first."""

    call_id: str
    client: str
    tool: str
    arguments: Any
    profile: str
    project: str | None
    decision: str
    rule: str | None
    facts: Mapping[str, Any] = field(default_factory=dict)  # shared by many calls of a tool
    particulars: Mapping[str, Any] = field(default_factory=dict)


class AuditWriter:
    """Any thread may call it; `close` it when done.

    An append waits neither for the disk nor for a lock. A thread of its own does what must wait:
    checkpoints, and retries of events that were held up. The daemon is one `writer`; the command
    line is another while it tries a server.
    """

    def __init__(self, path: Path, writer: str = "") -> None:
        self._database = Database.open(path, MIGRATIONS)
        # A fallback for when calls never pause long enough for the thread's checkpoint.
        self._database.pragma(f"wal_autocheckpoint = {_MAX_LOG_PAGES}")
        self._database.pragma(f"journal_size_limit = {_MAX_LOG_PAGES * 4096}")
        self._database.pragma("busy_timeout = 0")
        with self._database.reading() as connection:
            self._head: tuple[int, str] = connection.execute(_NEWEST).fetchone() or (0, GENESIS)
        self._inode = path.stat().st_ino
        self._reserve = DiskReserve(Path(f"{path}-reserve{writer and f'-{writer}'}"), RESERVE_BYTES)
        with suppress(HostError):
            self._reserve.hold()
        self.policy: dict[str, str] = {}  # its hashes, for the events of retention
        self._running: dict[str, Event] = {}
        self._waiting: deque[tuple[Event, ...]] = deque()
        self._lock = threading.Lock()
        self._wake = threading.Event()
        self._closed = False
        self._maintenance = threading.Thread(target=self._maintain, name="audit", daemon=True)
        self._maintenance.start()

    def begun(self, call: CallInfo) -> None:
        """Records a call's start. Raises HostError unless it is written and its end will fit."""
        event = _first_event(Kind.BEGUN, call)
        with self._lock:
            self._append_or_refuse(event)
            self._running[call.call_id] = event

    def answered(self, call_id: str, details: Mapping[str, Any], *, approved: bool = True) -> None:
        """Records an approval or a refusal by the user. Raises HostError unless it is written."""
        kind = Kind.APPROVED if approved else Kind.DECLINED
        event = Event(_now(), kind, _name(call_id), body=encode(dict(details)))
        with self._lock:
            self._append_or_refuse(event)

    def ended(self, report: Report, hosts: Sequence[Mapping[str, Any]] = ()) -> None:
        """Records the end of a call that has `begun`. A failed write is retried later."""
        body = {"report": report.to_json(), "hosts": [dict(host) for host in hosts]}
        with self._lock:
            self._end(self._running.pop(report.call_id), report.outcome, body)

    def refused(self, call: CallInfo, report: Report) -> None:
        """Records a call that never began. A failed write is retried later."""
        self._append_or_wait(_first_event(Kind.REFUSED, call, report))

    def happened(self, call: CallInfo, report: Report, hosts: Sequence[Mapping[str, Any]]) -> None:
        """Records the start and the end of something that is already over."""
        begun = _first_event(Kind.BEGUN, call)
        if report.usage.wall_ms:
            begun = begun._replace(started=begun.time - int(report.usage.wall_ms * 1000))
        body = encode({"report": report.to_json(), "hosts": [dict(host) for host in hosts]})
        self._append_or_wait(
            begun, begun._replace(kind=Kind.ENDED, outcome=report.outcome, body=body)
        )

    def recover(self) -> int:
        """Marks the calls that an earlier daemon left unfinished as interrupted. Call it first."""
        with self._lock:
            with self._database.reading() as connection:
                query = f"SELECT {COLUMNS} FROM running CROSS JOIN events USING (sequence)"
                rows = connection.execute(query).fetchall()
            for columns in rows:
                self._end(Event(*columns), INTERRUPTED, {})
        return len(rows)

    def prune(
        self, max_age_seconds: float | None, max_bytes: int | None, exported: int | None = None
    ) -> int:
        """Removes the oldest events until both limits hold, and returns how many.

        No event after `exported` is removed. Run it in a worker thread: appends get their turn
        between its batches.
        """
        cutoff = 0 if max_age_seconds is None else _now() - max_age_seconds * 1e6
        newest = self._head[0] if exported is None else min(exported, self._head[0])
        removed = 0
        while count := self._prune_batch(cutoff, max_bytes, newest):
            removed += count
            time.sleep(0.002)
        return removed

    @property
    def is_busy(self) -> bool:
        """Whether another thread is writing, as while it prunes."""
        return self._lock.locked() or bool(self._waiting)

    def head(self) -> tuple[int, str]:
        """The newest event's sequence number and hash, to be kept somewhere else."""
        return self._head

    def close(self) -> None:
        if self._closed:
            return
        self._closed = True
        self._wake.set()
        self._maintenance.join()
        with self._lock:
            self._reserve.release()
            with suppress(HostError):
                self._database.pragma("busy_timeout = 5000")
                self._append_waiting()
            for *_, event in self._waiting:
                lost = "call %s (%s, %s) is lost from the audit record"
                log.error(lost, event.call_id, event.kind, event.outcome)
            self._database.close()

    def _append_or_refuse(self, event: Event) -> None:
        try:
            self._check_file_is_in_place()
            self._reserve.hold()
            self._append_waiting()
            self._append(event)
        except HostError as error:
            if not isinstance(error, LockedError):
                self._reserve.release()
                self._wake.set()
            raise type(error)(f"the call cannot be audited, so it was not run: {error}") from error

    def _check_file_is_in_place(self) -> None:
        # SQLite would go on writing to a deleted file, where nobody could read it.
        with suppress(OSError):
            if self._database.path.stat().st_ino == self._inode:
                return
        raise HostError(f"{self._database.path} was moved or deleted; run `sandboxd stop`")

    def _end(self, begun: Event, outcome: str, body: Mapping[str, Any]) -> None:
        event = begun._replace(time=_now(), kind=Kind.ENDED, outcome=outcome, body=encode(body))
        error = self._try_append(event)
        if error and self._reserve.held and not isinstance(error, LockedError):
            self._reserve.release()
            error = self._try_append(event)
        if error:
            self._wait(event)

    def _append_or_wait(self, *events: Event) -> None:
        with self._lock:
            # The space freed from the reserve is only for calls that ran.
            if self._reserve.held and not self._try_append(*events):
                return
            if len(self._waiting) < MAX_WAITING_REFUSALS:
                self._wait(*events)
            else:
                log.error("call %s is lost from the audit record", events[0].call_id)

    def _wait(self, *events: Event) -> None:
        self._waiting.append(events)
        self._wake.set()

    def _append_waiting(self) -> None:
        while self._waiting:
            self._append(*self._waiting[0])
            self._waiting.popleft()

    def _try_append(self, *events: Event) -> HostError | None:
        try:
            self._append(*events)
        except HostError as error:
            log.warning("the audit record of call %s must wait: %s", events[0].call_id, error)
            return error
        return None

    def _append(self, *events: Event) -> None:
        with self._database.writing() as connection:
            for event in events:
                head = self._insert(connection, event)
                if event.kind == Kind.BEGUN:
                    connection.execute("INSERT INTO running VALUES (?)", head[:1])
                elif event.kind == Kind.ENDED:
                    begun = "SELECT sequence FROM events WHERE call_id = ?"
                    connection.execute(
                        f"DELETE FROM running WHERE sequence IN ({begun})", (event.call_id,)
                    )
        self._advance(head)

    def _insert(self, connection: sqlite3.Connection, event: Event) -> tuple[int, str]:
        # Another writer may have added events. A tail that was cut off must leave a gap.
        before, previous = max(
            self._head, connection.execute(_NEWEST).fetchone() or self._head, key=itemgetter(0)
        )
        sequence = before + 1
        digest = event.hash(previous, sequence)
        connection.execute(
            f"INSERT INTO events (sequence, {COLUMNS}, hash) VALUES (?,?,?,?,?,?,?,?,?,?)",
            (sequence, *event, digest),
        )
        return sequence, digest

    def _advance(self, head: tuple[int, str]) -> None:
        self._head = head
        if head[0] % _EVENTS_PER_CHECKPOINT == 0:
            self._wake.set()

    def _prune_batch(self, cutoff: float, max_bytes: int | None, newest: int) -> int:
        with self._lock:
            if self._closed:
                return 0
            with self._database.writing() as connection:
                doomed = _expired(connection, cutoff, max_bytes, newest)
                if not doomed:
                    return 0
                through, digest, written = doomed[-1]
                connection.execute("DELETE FROM events WHERE sequence <= ?", (through,))
                connection.execute("DELETE FROM running WHERE sequence <= ?", (through,))
                # Record where the chain now starts, so that `verify` can tell pruning from
                # tampering.
                body = encode(
                    {"through": through, "hash": digest, "written": written} | self.policy
                )
                head = self._insert(connection, Event(_now(), Kind.PRUNED, body=body))
            self._advance(head)
            self._database.pragma("incremental_vacuum")
        self._wake.set()
        return len(doomed)

    def _maintain(self) -> None:
        while not self._closed:
            self._wake.wait(_RETRY_SECONDS if self._waiting else None)
            self._wake.clear()
            # What fails here is tried again, and the next call's refusal names the cause.
            with (
                suppress(HostError),
                closing(Database(self._database.path, lock_timeout=0)) as database,
            ):
                self._check_file_is_in_place()
                database.pragma("wal_checkpoint(PASSIVE)")
                if not self._reserve.held:
                    with self._lock:
                        database.pragma("wal_checkpoint(TRUNCATE)")
            with suppress(HostError), self._lock:
                self._reserve.hold()
                self._append_waiting()


def _expired(
    connection: sqlite3.Connection, cutoff: float, max_bytes: int | None, newest: int
) -> list[tuple[int, str, int]]:
    """The sequence, hash and time of the next batch to prune, oldest first."""
    excess = 0 if max_bytes is None else used_bytes(connection) - max_bytes
    oldest = "SELECT sequence, hash, time, length(body) FROM events WHERE sequence <= ?"
    rows = connection.execute(f"{oldest} ORDER BY sequence LIMIT ?", (newest, PRUNE_BATCH))
    batch = []
    for sequence, digest, written, length in rows.fetchall():
        if excess <= 0 and written >= cutoff:
            break
        batch.append((sequence, digest, written))
        excess -= length
    return batch


def _first_event(kind: Kind, call: CallInfo, report: Report | None = None) -> Event:
    body = {
        "profile": call.profile,
        "project": call.project,
        "decision": call.decision,
        "rule": call.rule,
        **call.facts,
        # The replay decides once for all bodies that are equal up to here.
        **stored_arguments(call.arguments),
        **call.particulars,
    }
    if report:
        body["report"] = report.to_json()
    now = _now()
    call_id, client, tool = _name(call.call_id), _name(call.client), _name(call.tool)
    outcome = report.outcome if report else None
    return Event(now, kind, call_id, now, client, tool, outcome, encode(body))


def _name(text: str) -> str:
    """Makes a name safe to store: callers choose it, and SQLite takes only valid UTF-8."""
    return printable(text[:MAX_NAME_LENGTH])


def _now() -> int:
    return time.time_ns() // 1000

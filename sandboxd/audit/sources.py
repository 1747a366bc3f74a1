"""Opens a record that a user names: a copy of `sandboxd.db`, or the output of `audit --json`."""

import json
import sqlite3
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from datetime import datetime
from pathlib import Path
from typing import Any

from sandboxd.audit.format import COLUMNS, MIGRATIONS, Event, Kind, encode
from sandboxd.audit.reader import RUNNING, microseconds
from sandboxd.base.database import Database
from sandboxd.base.errors import HostError, RequestError, os_error_as

BATCH = 20_000  # events in one query, which bounds the memory that SQLite sorts in
_MAX_LINE = 16 << 20
_REPORT = ("usage", "denials", "enforced", "exit_code", "reason", "flags", "changes")
_PARTICULARS = (
    "arguments",
    "arguments_cut",
    "traceparent",
    "tracestate",
    "machine",
    "user",
    "grants",
    "would_override",
)
_COLUMNS = ("call_id", "started", "ended", "client", "tool", "outcome")
_ELSEWHERE = {*_REPORT, *_PARTICULARS, *_COLUMNS, "hosts", "approvals", "approval_id", "replay_of"}


def expand(paths: list[Path]) -> list[Path]:
    """A directory stands for the records beneath it."""
    found = []
    for path in paths:
        if not path.is_dir():
            found.append(path)
        elif inside := sorted(one for one in path.rglob("*") if _is_named_as_record(one)):
            found += inside
        else:
            raise RequestError(f"{path} holds no record: no *.db and no *.jsonl")
    return list({path.resolve(): path for path in found}.values())


def _is_named_as_record(path: Path) -> bool:
    """In a state directory, the other stores are *.db too."""
    beside_record = path.name != "sandboxd.db" and path.with_name("sandboxd.db").exists()
    return path.suffix in (".db", ".jsonl") and not beside_record and path.is_file()


@contextmanager
def opened(path: Path) -> Iterator[Database | None]:
    """None if it is empty. Raises SandboxdError, also for damage that the block comes across."""
    with os_error_as(RequestError, f"cannot read {path}"), path.open("rb") as file:
        start = file.read(16)
    with ExitStack() as stack:
        source = path
        if start != b"SQLite format 3\0":
            source = Path(stack.enter_context(tempfile.TemporaryDirectory())) / "record.db"
            _convert(
                path, "utf-16" if start[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig", source
            )
        if database := Database.open_to_read(source, MIGRATIONS):
            stack.enter_context(closing(database))
        try:
            yield database
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
            raise HostError(f"{path} is damaged; `sandboxd audit verify` says where") from error


def batches(database: Database) -> Iterator[tuple[sqlite3.Connection, int, int]]:
    """Ranges of `sequence`, each in a short transaction, so that a daemon can go on writing."""
    with database.reading() as connection:
        (last,) = connection.execute("SELECT max(sequence) FROM events").fetchone()
    done = -1
    while last is not None and done < last:
        with database.reading() as connection:
            query = "SELECT min(sequence) FROM events WHERE sequence > ?"
            if (first := connection.execute(query, (done,)).fetchone()[0]) is None:
                return
            done = min(first + BATCH - 1, last)
            yield connection, first, done


def _convert(path: Path, encoding: str, target: Path) -> None:
    insert = f"INSERT INTO events ({COLUMNS}, hash) VALUES (?,?,?,?,?,?,?,?,'')"
    with (
        closing(Database.open(target, MIGRATIONS)) as database,
        database.writing() as connection,
        path.open(encoding=encoding, errors="replace") as file,
    ):
        for number, line in enumerate(iter(lambda: file.readline(_MAX_LINE), ""), start=1):
            try:
                if line.strip():
                    connection.executemany(insert, _events(json.loads(line)))
            except (ValueError, TypeError, KeyError, RecursionError, sqlite3.ProgrammingError):
                raise RequestError(
                    f"{path}:{number}: is not a call as `sandboxd audit --json` prints it; "
                    "give that output, or a copy of sandboxd.db"
                ) from None


def _events(call: dict[str, Any]) -> Iterator[Event]:
    started = microseconds(datetime.fromisoformat(call["started"]))
    names = call["call_id"], started, call["client"], call["tool"]
    first = {key: value for key, value in call.items() if key not in _ELSEWHERE}
    first |= {key: call[key] for key in _PARTICULARS if key in call}
    yield Event(started, Kind.BEGUN, *names, None, encode(first))
    if call["outcome"] != RUNNING:
        report = {key: call[key] for key in _REPORT if key in call}
        body = encode({"report": report, "hosts": call["hosts"]})
        yield Event(started, Kind.ENDED, *names, call["outcome"], body)

"""Reads the record as events that each stand alone, and checks the chain on the way."""

import json
import sqlite3
import time
from contextlib import closing
from dataclasses import dataclass, field
from enum import IntEnum
from functools import cached_property
from pathlib import Path
from typing import Any

from sandboxd.audit.format import COLUMNS, GENESIS, INTERRUPTED, MIGRATIONS, RUN, Event, Kind
from sandboxd.base.database import Database
from sandboxd.base.json_values import map_strings
from sandboxd.base.text import printable
from sandboxd.export.cursor import Cursor

BATCH = 500
_BATCH_BYTES = 512 * 1024  # collectors take 4 MiB by default, and the encoding adds to it
REWRITTEN = "rewritten"
_LIMITS = ("timeout", "cpu_limit", "out_of_memory")


class Severity(IntEnum):
    """With OpenTelemetry's numbers."""

    INFO = 9
    WARN = 13
    ERROR = 17
    FATAL = 21


# Any other flag is a warning.
_SEVERITIES = {
    "record_altered": Severity.FATAL,
    "refused": Severity.ERROR,
    "dangerous_combination": Severity.ERROR,
}


@dataclass
class Exported:
    """An event, with what its call's first event said."""

    sequence: int
    hash: str
    previous: str
    event: Event
    facts: dict[str, Any] = field(default_factory=dict)
    altered: str | None = None  # how it fails to continue the chain

    @property
    def report(self) -> dict[str, Any]:
        return dict(self.facts.get("report") or {})

    @property
    def hosts(self) -> list[dict[str, Any]]:
        return list(self.facts.get("hosts", ()))

    @property
    def method(self) -> str:
        """The MCP method, or `run` or `activity` for what is none."""
        if self.facts.get("kind") == "command" or self.event.tool == RUN:
            return "run"
        if self.facts.get("kind") == "activity":
            return "activity"
        return str(self.facts.get("method", "tools/call"))

    @property
    def name(self) -> str:
        """A resource's URI is the caller's choice, and so as private as an argument."""
        name = self.event.tool or ""
        is_uri = self.facts.get("kind") == "resource" or self.method.startswith("resources/")
        is_uri |= "://" in name
        return name.partition(":")[0] + ":" if is_uri and "arguments" not in self.facts else name

    @cached_property
    def findings(self) -> list[str]:
        """What an alert can match on."""
        outcome, report = self.event.outcome, self.report
        found = {
            "record_altered": self.altered,
            "refused": outcome == "denied",
            "denial": report.get("denials"),
            "limit": outcome in _LIMITS,
            "declined": self.event.kind == Kind.DECLINED,
            "interrupted": outcome == INTERRUPTED,
            "sandbox_error": outcome == "sandbox_error",
        }
        flags = [flag["kind"] for flag in report.get("flags", ())]
        return [name for name, holds in found.items() if holds] + flags

    @property
    def severity(self) -> Severity:
        levels = (_SEVERITIES.get(one, Severity.WARN) for one in self.findings)
        return max(levels, default=Severity.INFO)

    @property
    def message(self) -> str:
        if self.altered:
            return f"the audit record was altered: {self.altered}"
        if self.event.kind == Kind.PRUNED:
            return f"retention removed the events through {self.facts.get('through')}"
        notes = f" ({', '.join(self.findings)})" if self.findings else ""
        return f"{self.name} {self.event.outcome or self.event.kind}{notes}"

    @cached_property
    def attributes(self) -> dict[str, Any]:
        """Flat, with OpenTelemetry's names where it has one."""
        event, facts, report = self.event, self.facts, self.report
        found = {
            "sequence": self.sequence,
            "head": self.hash,
            "previous": self.previous,
            "kind": event.kind,
            "call_id": event.call_id,
            "client": event.client,
            "tool": self.name,
            "outcome": event.outcome,
            "findings": self.findings,
            "server.name": facts.get("server"),
            "server.version": facts.get("server_version"),
            "backend": report.get("enforced", {}).get("backend"),
            "exit_code": report.get("exit_code"),
            # Any other reason may quote an argument or the tool's output.
            "reason": report.get("reason") if event.outcome == "denied" else None,
            "hosts": [f"{one['host']}:{one['port']}" for one in self.hosts],
            "denials": [f"{one['kind']} {one['target']}" for one in report.get("denials", ())],
            "flags": [f"{one['kind']}: {one['message']}" for one in report.get("flags", ())],
            "flag_calls": [call for one in report.get("flags", ()) for call in one["calls"]],
            "pruned_through": facts.get("through"),
            **{f"usage.{name}": value for name, value in report.get("usage", {}).items()},
        }
        for key in ("policy", "ceiling", "candidate", "profile", "project", "decision", "rule"):
            found[key] = facts.get(key)
        for key in ("approval_id", "answer", "answered_in", "would_override"):
            found[key] = facts.get(key, report.get(key))
        named = {f"sandboxd.{key}": value for key, value in found.items()}
        if event.tool and "/" in self.method:
            named["mcp.method.name"] = self.method
            if self.method == "tools/call":
                named |= {"gen_ai.tool.name": self.name, "gen_ai.operation.name": "execute_tool"}
            elif self.method == "prompts/get":
                named["gen_ai.prompt.name"] = self.name
            elif self.method.startswith("resources/") and "arguments" in facts:
                named["mcp.resource.uri"] = self.name
        if event.outcome not in (None, "ok"):
            named["error.type"] = "tool_error" if event.outcome == "failed" else event.outcome
        if facts.get("arguments") is not None:
            named["gen_ai.tool.call.arguments"] = json.dumps(facts["arguments"])
        return {key: value for key, value in named.items() if value not in (None, "", [])}


def after(path: Path, cursor: Cursor, *, arguments: bool, limit: int = BATCH) -> list[Exported]:
    """The next events. If the record no longer holds the cursor's, one that says so."""
    if not (database := Database.open_to_read(path, MIGRATIONS)):
        return []
    with closing(database), database.reading() as connection:
        sequence, head = cursor.sequence, cursor.hash
        start = _start(connection)
        stored = connection.execute("SELECT hash FROM events WHERE sequence = ?", (sequence,))
        if sequence < start[0]:  # retention came before export was turned on
            sequence, head = start
        elif (sequence, head) != start and stored.fetchone() != (head,):
            cause = f"event {sequence} was sent with hash {head}, and is now gone or different"
            notice = Event(time.time_ns() // 1000, REWRITTEN)
            # Its place is the record's start, from where everything is then sent again.
            return [Exported(*start, head, notice, altered=cause)]
        query = f"SELECT sequence, hash, {COLUMNS} FROM events WHERE sequence > ? ORDER BY 1"
        batch: list[Exported] = []
        size = 0
        for number, digest, *columns in connection.execute(query, (sequence,)):
            one = Exported(number, str(digest), head, event := Event(*columns))
            if number != sequence + 1:
                one.altered = f"events {sequence + 1} to {number - 1} are missing"
            elif event.hash(head, number) != digest:
                one.altered = f"event {number} was edited"
            batch.append(one := _standing_alone(connection, one, arguments))
            sequence, head = number, one.hash
            size += len(str(one.attributes))
            if len(batch) >= limit or size > _BATCH_BYTES:
                break
        return batch


def newest(path: Path) -> int:
    if not (database := Database.open_to_read(path, MIGRATIONS)):
        return 0
    with closing(database), database.reading() as connection:
        return int(connection.execute("SELECT max(sequence) FROM events").fetchone()[0] or 0)


def _start(connection: sqlite3.Connection) -> tuple[int, str]:
    """The last event that retention removed."""
    row = connection.execute(
        "SELECT json_extract(body, '$.through'), json_extract(body, '$.hash') FROM events"
        " WHERE call_id IS NULL AND kind = ? AND json_valid(body) ORDER BY sequence DESC LIMIT 1",
        (Kind.PRUNED,),
    ).fetchone()
    return (row[0], str(row[1])) if row and isinstance(row[0], int) else (0, GENESIS)


def _standing_alone(connection: sqlite3.Connection, one: Exported, arguments: bool) -> Exported:
    event, first = one.event, None
    if event.call_id and event.kind not in (Kind.BEGUN, Kind.REFUSED):
        first = connection.execute(
            "SELECT client, tool, body FROM events WHERE call_id = ? AND kind IN (?, ?)",
            (event.call_id, Kind.BEGUN, Kind.REFUSED),
        ).fetchone()
    try:
        facts = json.loads(event.body)
        if first:
            facts = {k: v for k, v in json.loads(first[2]).items() if k != "report"} | facts
            event = event._replace(client=first[0], tool=first[1])
        given = facts.pop("arguments", None)
        # Protobuf takes only valid UTF-8, and a SIEM's console may obey control characters.
        one.facts = map_strings(facts, printable) | ({"arguments": given} if arguments else {})
        one.event = event
        json.dumps([one.attributes, event.time + (event.started or 0)])
    except (ValueError, TypeError, AttributeError, KeyError, RecursionError):
        # One damaged event must not stop all those after it.
        damaged = Event(time.time_ns() // 1000, "damaged")
        return Exported(one.sequence, one.hash, one.previous, damaged, altered="it is unreadable")
    return one

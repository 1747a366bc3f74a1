"""Sums up audit records. SQLite counts the plain calls, and Python reads only the notable ones."""

import fnmatch
import json
import sqlite3
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any

from sandboxd.audit import sources
from sandboxd.audit.format import SERVER_ACTIVITY
from sandboxd.audit.reader import Filter
from sandboxd.base.errors import SandboxdError
from sandboxd.config.config import Config
from sandboxd.parsing.hostnames import WEB_PORTS, HostnameRule
from sandboxd.policy.compare import HOME, PROJECT, grants_of

MAX_ROWS = 10_000  # of each table. Tools and callers choose the keys
OTHERS = "(others)"
HOUR = 3600 * 10**6
# For each limit: the figure of a report that it bounds, and that figure's units in one of its own.
USAGE = {
    "time": ("wall_ms", 1000),
    "cpu_time": ("cpu_ms", 1000),
    "memory": ("peak_memory_bytes", 1),
    "processes": ("peak_processes", 1),
    "scratch": ("scratch_bytes", 1),
    "net_sent": ("net_sent_bytes", 1),
}
STOPS = {"timeout": "time", "cpu_limit": "cpu_time", "out_of_memory": "memory"}

_FINISHED = """FROM events NOT INDEXED WHERE sequence BETWEEN :first AND :last
    AND outcome IS NOT NULL AND started >= :since AND started < :until"""
# The subquery keeps SQLite from sorting whole bodies and parsing each of them twice.
_FIGURES = [*(figure for figure, _ in USAGE.values()), "written_bytes"]
_COLUMNS = ", ".join(f"json_extract(body, '$.report.usage.{one}') AS {one}" for one in _FIGURES)
_TOTALS = f"""
    SELECT started / {HOUR}, tool, outcome, profile, count(*),
        {", ".join(f"max({one})" for one in _FIGURES)}
    FROM (SELECT started, tool, outcome, {_COLUMNS},
        json_extract(body, '$.report.enforced.profile') AS profile {_FINISHED} LIMIT -1)
    GROUP BY 1, 2, 3, 4
"""
EVENTFUL = " OR ".join(
    f"json_array_length(body, '$.{key}')" for key in ("hosts", "report.denials", "report.flags")
)
_NOTABLE = f"""
    SELECT call_id, tool, outcome, body {_FINISHED} AND (outcome = 'denied' OR {EVENTFUL})
"""
_DESCRIBED = """
    SELECT body FROM events NOT INDEXED WHERE sequence BETWEEN :first AND :last
        AND started < :until AND kind != 'ended' AND body GLOB '*"machine":*'
"""


@dataclass
class Row:
    count: int = 0
    figures: Counter[str] = field(default_factory=Counter)
    tools: set[str] = field(default_factory=set)  # a few
    machines: int = 0
    example: str = ""  # a call's id
    _last_machine: int = -1


class Table(dict[tuple[str, ...], Row]):
    def add(self, key: tuple[str, ...], machine: int, count: int, tool: str, call: str = "") -> Row:
        if key not in self and len(self) >= MAX_ROWS:
            key = (OTHERS, *[""] * (len(key) - 1))
        if (row := self.get(key)) is None:
            row = self[key] = Row()
        row.count += count
        row.example = call or row.example
        if len(row.tools) < 4:
            row.tools.add(tool)
        if row._last_machine != machine:
            row.machines, row._last_machine = row.machines + 1, machine
        return row

    def largest(self) -> list[tuple[tuple[str, ...], Row]]:
        return sorted(self.items(), key=lambda item: (-item[1].count, item[0]))


@dataclass
class Machine:
    """One record."""

    name: str
    policy: str = ""
    ceiling: str = ""
    counts: Counter[str] = field(default_factory=Counter)


@dataclass
class Summary:
    machines: list[Machine] = field(default_factory=list)
    hours: defaultdict[int, Counter[str]] = field(default_factory=lambda: defaultdict(Counter))
    tools: Table = field(default_factory=Table)
    hosts: Table = field(default_factory=Table)
    refusals: Table = field(default_factory=Table)  # by what, target and fix
    report_only: Table = field(default_factory=Table)  # by flag and message
    chains: Table = field(default_factory=Table)  # by machine, flag, tool and message
    # By tool and limit: the share of the limit, the peak and the limit, where the share is highest.
    usage: dict[tuple[str, str], tuple[float, float, float]] = field(default_factory=dict)
    stopped: Counter[tuple[str, str]] = field(default_factory=Counter)
    granted: Table = field(default_factory=Table)  # by profile, key and entry
    used: set[tuple[str, ...]] = field(default_factory=set)

    def unused(self) -> list[tuple[tuple[str, ...], Row]]:
        return sorted(item for item in self.granted.items() if item[0] not in self.used)


def summarize(paths: list[Path], wanted: Filter, config: Config | None) -> Summary:
    """`config` gives the grants and limits of the profiles that a record does not spell out."""
    summary = Summary()
    for path in paths:
        reading = _Reading(summary, Machine(str(path)), config)
        with sources.opened(path) as database:
            for connection, first, last in sources.batches(database) if database else ():
                bounds = {"since": wanted.earliest, "until": wanted.latest}
                reading.add(connection, bounds | {"first": first, "last": last})
            reading.finish()
    return summary


class _Reading:
    def __init__(self, summary: Summary, machine: Machine, config: Config | None) -> None:
        self._summary, self._machine, self._number = summary, machine, len(summary.machines)
        summary.machines.append(machine)
        self._config = config
        self._grants = dict(_configured(config)) if config else {}
        self._called: set[str] = set()
        self._peaks: dict[tuple[str, str], list[float]] = {}  # by tool and profile
        self._reached = lru_cache(maxsize=MAX_ROWS)(self._note_host)

    def add(self, connection: sqlite3.Connection, bounds: dict[str, int]) -> None:
        summary, machine = self._summary, self._machine
        for (body,) in connection.execute(_DESCRIBED, bounds):
            if "machine" in (facts := json.loads(body)):
                machine.name = f"{facts['user']}@{facts['machine']}"
                machine.policy, machine.ceiling = facts["policy"], facts.get("ceiling", "")
                for line in facts.get("would_override", ()):
                    summary.report_only.add(("would_override", line), self._number, 0, "")
                if facts.get("grants") not in (None, self._grants.get(facts["profile"])):
                    self._grants[facts["profile"]] = facts["grants"]
                    self._reached.cache_clear()
        for hour, tool, outcome, profile, count, *peaks in connection.execute(_TOTALS, bounds):
            if profile and ((key := (tool, profile)) in self._peaks or len(self._peaks) < MAX_ROWS):
                known = self._peaks.setdefault(key, [-1.0] * len(peaks))
                for index, peak in enumerate(peaks):
                    if peak is not None and peak > known[index]:
                        known[index] = peak
            if not tool.startswith(SERVER_ACTIVITY):
                summary.hours[hour][outcome] += count
                machine.counts[outcome] += count
                summary.tools.add((tool,), self._number, count, tool).figures[outcome] += count
                if outcome in STOPS and len(summary.stopped) < MAX_ROWS:
                    summary.stopped[tool, STOPS[outcome]] += count
        for call_id, tool, outcome, body in connection.execute(_NOTABLE, bounds):
            self._add_notable(connection, call_id, tool, outcome, json.loads(body))

    def _add_notable(
        self, connection: sqlite3.Connection, call: str, tool: str, outcome: str, facts: Any
    ) -> None:
        summary, number, report = self._summary, self._number, facts["report"]
        for host in facts.get("hosts", ()):
            name, port = host["host"], host["port"]
            row = summary.hosts.add((f"{name}:{port}",), number, 1, tool, call)
            row.figures["sent"] += host.get("sent_bytes", 0)
            row.figures["received"] += host.get("received_bytes", 0)
            profile = report.get("enforced", {}).get("profile")
            self._reached(profile or _first(connection, call).get("profile"), name, port)
        for denial in report.get("denials", ()):
            key = denial["kind"], denial["target"], denial["hint"]
            summary.refusals.add(key, number, 1, tool, call)
        if outcome == "denied":
            rule = (facts if "rule" in facts else _first(connection, call)).get("rule")
            reason = "" if report.get("flags") else report.get("reason", "")
            summary.refusals.add(("call", tool, _fix(rule, reason)), number, 1, tool, call)
        for flag in report.get("flags", ()):
            if flag["kind"].startswith("would_"):
                summary.report_only.add((flag["kind"], flag["message"]), number, 1, tool, call)
            else:
                chain = self._machine.name, flag["kind"], tool, flag["message"]
                summary.chains.add(chain, number, 1, tool, call).figures[outcome] += 1
                self._machine.counts["flagged"] += 1

    def _note_host(self, profile: str | None, name: str, port: int) -> None:
        grants = self._grants.get(profile or "", {})
        self._called.add(profile or "")
        for entry in grants.get("network", ()):
            if HostnameRule.parse(entry, WEB_PORTS).matches(name, port):
                self._summary.used.add((profile or "", "network", entry))
        for secret, hosts in grants.get("secrets", {}).items():
            if any(HostnameRule.parse(one).matches(name, port) for one in hosts):
                self._summary.used.add((profile or "", "secrets", secret))

    def _offered(self) -> Iterator[tuple[str, str, bool]]:
        """The config's tools, servers and `allow` entries, and whether a call's name fits each."""
        if not self._config:
            return
        settings, names = self._config.settings, [name for (name,) in self._summary.tools]
        for name in self._config.tools.keys() & self._config.document.data.get("tools", {}).keys():
            yield "tools", name, name in names
        for name, server in settings.servers.items():
            if server.enabled:
                yield "servers", name, any(n.startswith(server.prefix_for(name)) for n in names)
        for name, client in settings.clients.items():
            for pattern in client.allow:
                if not set(pattern) & set("@:"):
                    yield f"clients.{name}.allow", pattern, bool(fnmatch.filter(names, pattern))

    def finish(self) -> None:
        summary, written = self._summary, set()
        for (tool, profile), (*peaks, written_bytes) in self._peaks.items():
            self._called.add(profile)
            if written_bytes:  # also -1, where it was not measured
                written.add(profile)
            limits = self._grants.get(profile, {}).get("limits", {})
            for (name, (_, unit)), peak in zip(USAGE.items(), peaks, strict=True):
                key, is_call = (tool, name), not tool.startswith(SERVER_ACTIVITY)
                has_room = key in summary.usage or len(summary.usage) < MAX_ROWS
                if is_call and has_room and peak >= 0 and (limit := limits.get(name)):
                    found = peak / unit / limit, peak / unit, limit
                    summary.usage[key] = max(found, summary.usage.get(key, found))
        for table, entry, is_used in self._offered():
            summary.granted.add(("", table, entry), self._number, 1, "")
            if is_used:
                summary.used.add(("", table, entry))
        own = self._config.document.data.get("profiles", {}) if self._config else {}
        for profile, grants in self._grants.items():
            if profile not in self._called and profile not in own:
                continue
            for kind in ("network", "secrets", "write", "overlay", "read"):
                for entry in grants.get(kind, ()):
                    summary.granted.add((profile, kind, entry), self._number, 1, "")
                    # Reads are not observed, and writes only as a sum.
                    is_read = kind in ("read", "overlay") and profile in self._called
                    if is_read or (kind == "write" and profile in written):
                        summary.used.add((profile, kind, entry))


def _configured(config: Config) -> Iterator[tuple[str, dict[str, Any]]]:
    for name in config.profile_names:
        try:
            yield name, grants_of(config.profile(name, home=HOME, project=PROJECT))
        except SandboxdError:
            continue


def _first(connection: sqlite3.Connection, call_id: str) -> Any:
    query = "SELECT body FROM events WHERE call_id = ? AND kind = 'begun'"
    row = connection.execute(query, (call_id,)).fetchone()
    return json.loads(row[0]) if row else {}


def _fix(rule: str | None, reason: str) -> str:
    rule = rule or ""
    if rule == "ceiling":
        return f"narrow the profile, or widen the ceiling: {reason}"
    if rule.endswith(".allow"):
        return f"add it to {rule}"
    if ".deny = " in rule or ".rate = " in rule or rule.startswith("trust."):
        return f"change {rule}"
    return reason or rule

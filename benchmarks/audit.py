"""A million calls on record: a call is no slower, and a filtered look-up stays quick."""

import random
import tempfile
import time
from contextlib import closing
from pathlib import Path

from benchmarks.frame import sandboxed, spawn
from sandboxd.audit.format import COLUMNS, GENESIS, MIGRATIONS, Event, Kind, encode
from sandboxd.base.database import Database
from tests.release.releases import Release
from tests.support import ROOT
from tests.support.daemon import BIN, Daemon

DAYS = 30
RELEASE = "d6a5aaf"


def run(bench):
    count = bench.size(1_000_000, 2000)
    with bench.daemon() as empty, Daemon() as full:
        full.configure('[daemon]\naudit_max_size = "16GiB"')
        full.dirs.create()
        last = _fill(full.dirs.database, count)
        bench.figure(f"size of {count:,} calls", full.dirs.database.stat().st_size / 2**20, "MiB")
        full.start()
        records = {"empty": empty, f"{count:,} calls": full}
        callers = {name: sandboxed(one.client(), ["true"]) for name, one in records.items()}
        before, after = bench.compare("A call", callers, rounds=20, calls=20, pause=0.02).values()
        bench.target("a call, full record over empty", after.median / before.median, at_most=1.1)

        lookups = {
            "the last 20": [],
            "by client and tool": ["--client", "client-3", "--tool", "tool_7"],
            "by outcome and time": ["--outcome", "timeout", "--since", "20d", "--until", "19d"],
            "no match, so every call is tried": ["--tool", "*absent*"],
            "one call": ["show", last],
        }
        commands = {
            name: spawn([BIN / "sandboxd", "audit", *words], env=full.env)
            for name, words in lookups.items()
        }
        timings = bench.compare("`sandboxd audit`, as a process", commands, rounds=5)
        slowest = max(timing.median for timing in timings.values())
        bench.target("the slowest look-up, in seconds", slowest / 1000, at_most=1)
        _verify(bench, full)


def _verify(bench, daemon):
    with tempfile.TemporaryDirectory() as directory:
        release = Release(ROOT / f"tests/release/{RELEASE}.tar.xz", Path(directory))
        programs = {RELEASE: release.program, "sandboxd": BIN / "sandboxd"}
        commands = {n: spawn([p, "audit", "verify"], env=daemon.env) for n, p in programs.items()}
        timings = bench.compare("`sandboxd audit verify`", commands, rounds=1)
    bench.ratio("verify", timings, RELEASE, at_most=1 / 3)


def _fill(path, count):
    """Writes a valid chain in one transaction, and returns the last call's id."""
    with closing(Database.open(path, MIGRATIONS)) as database:
        database.pragma("cache_size = -262144")
        with database.writing() as connection:
            insert = f"INSERT INTO events (sequence, {COLUMNS}, hash) VALUES (?,?,?,?,?,?,?,?,?,?)"
            head = GENESIS
            for sequence, event in enumerate(_events(count), start=1):
                head = event.hash(head, sequence)
                connection.execute(insert, (sequence, *event, head))
    return event.call_id


def _events(count):
    chance = random.Random(0)
    span = DAYS * 86400 * 10**6
    first = time.time_ns() // 1000 - span
    for number in range(count):
        call_id, started = chance.randbytes(8).hex(), first + number * span // count
        names = call_id, started, f"client-{chance.randrange(10)}", f"tool_{chance.randrange(100)}"
        intent = {"profile": "default", "project": "/project", "decision": "allow", "rule": None}
        body = encode(intent | {"arguments": {"path": f"notes/{number}.md"}})
        yield Event(started, Kind.BEGUN, *names, None, body)
        outcome = chance.choices(["ok", "failed", "timeout"], [950, 49, 1])[0]
        usage = {"wall_ms": 3.1, "cpu_ms": 1.2, "peak_memory_bytes": 1 << 20, "peak_processes": 1}
        report = {"call_id": call_id, "outcome": outcome, "usage": usage, "denials": []}
        yield Event(started + 3100, Kind.ENDED, *names, outcome, encode({"report": report}))

"""A million calls on record: calls, look-ups, the report and the replay. And export's cost."""

import random
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

from benchmarks.frame import sandboxed, spawn
from sandboxd.audit.format import COLUMNS, GENESIS, MIGRATIONS, Event, Kind, encode
from sandboxd.base.database import Database
from tests.export.collector import Collector
from tests.release.releases import Release
from tests.support import ROOT
from tests.support.daemon import BIN, Daemon

DAYS = 30
RELEASE = "d6a5aaf"
CANDIDATE = """
[profiles.default]
network = ["*.allowed.test"]
[servers.s]
command = ["s"]
prefix = "tool_"
""" + "".join(
    f'[clients.client-{n}]\nallow = ["tool_*"]\nask = ["@destructive"]\n'
    'deny = [{ tool = "tool_7", argument = "path", matches = ["*7.md"] }]\n'
    for n in range(10)
)
# A child's peak starts at its parent's, so a small process stands between.
_PEAK = """
import resource, subprocess, sys
status = subprocess.call(sys.argv[1:], stdout=subprocess.DEVNULL)
print(status, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


def run(bench):
    _export(bench)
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
        _questions(bench, full, count)


def _export(bench):
    with tempfile.TemporaryDirectory() as directory, Collector(Path(directory)) as collector:
        export = f'[export]\notlp = "{collector.start().url}"'
        with (
            bench.daemon() as off,
            bench.daemon(f'{export}\nocsf = "{directory}/events.jsonl"') as on,
            bench.daemon('[export]\notlp = "http://127.0.0.1:9"') as down,
        ):
            daemons = {"off": off, "OTLP and OCSF": on, "collector down": down}
            callers = {name: sandboxed(one.client(), ["true"]) for name, one in daemons.items()}
            timings = bench.compare("A call, by export", callers, rounds=30, calls=20, pause=0.02)
        assert collector.got("logs")
    for name in list(daemons)[1:]:
        ratio = timings[name].median / timings["off"].median
        bench.target(f"a call, {name} over off", ratio, at_most=1.05)


def _questions(bench, full, count):
    (candidate := full.home / "candidate.toml").write_text(CANDIDATE)
    commands = {
        "verify": ["audit", "verify"],
        "report": ["audit", "report", "-o", full.home / "report.html"],
        "replay": ["profile", "replay", "--config", candidate],
    }
    peaks = {}

    def measured(daemon, name):
        def contestant():
            argv = [sys.executable, "-IS", "-c", _PEAK, BIN / "sandboxd", *commands[name]]
            status, peak = map(int, subprocess.check_output(argv, env=daemon.env).split())
            assert status == (name == "replay")  # which finds differences
            peaks[daemon, name] = peak / 1024

        return contestant

    contestants = {name: measured(full, name) for name in commands}
    timings = bench.compare(f"Reading {count:,} calls", contestants, rounds=1)
    with Daemon() as tenth:
        tenth.dirs.create()
        _fill(tenth.dirs.database, count // 10)
        for name in ("report", "replay"):
            ratio = timings[name].median / timings["verify"].median
            bench.target(f"{name} over verify", ratio, at_most=2)
            measured(tenth, name)()
            bench.figure(f"{name}, peak memory", peaks[full, name], "MiB")
            growth = peaks[full, name] / peaks[tenth, name]
            bench.target(
                f"{name}'s memory, over that for a tenth of the calls", growth, at_most=1.2
            )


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
        destructive = names[3].endswith("99")
        intent |= {"policy": "0" * 64, "kind": "tool", "server": "s", "server_version": "1.0"}
        intent |= {"read_only": not destructive, "destructive": destructive}
        body = encode(intent | {"arguments": {"path": f"notes/{number}.md"}})
        yield Event(started, Kind.BEGUN, *names, None, body)
        outcome = chance.choices(["ok", "failed", "timeout"], [950, 49, 1])[0]
        usage = {"wall_ms": 3.1, "cpu_ms": 1.2, "peak_memory_bytes": 1 << 20, "peak_processes": 1}
        report = {"call_id": call_id, "outcome": outcome, "usage": usage, "denials": []}
        report["enforced"] = {"backend": "process", "profile": "default", "layers": ["seccomp"]}
        host, luck = f"host-{chance.randrange(200)}", chance.random()
        reached = {"host": f"{host}.allowed.test", "port": 443, "sent_bytes": 900}
        if luck > 0.98:  # a tenth of the calls reach a host, and a fiftieth are refused one
            hint = f'to allow it, add "{host}.test" to the profile\'s `network`'
            report["denials"] = [
                {"kind": "network", "target": f"{host}.test", "count": 1, "hint": hint}
            ]
        body = encode({"report": report, "hosts": [reached] * (luck < 0.1)})
        yield Event(started + 3100, Kind.ENDED, *names, outcome, body)

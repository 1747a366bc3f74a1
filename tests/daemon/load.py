"""A mixed load whose every reply can be checked, and a census of what a daemon holds."""

import os
import random
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import count
from pathlib import Path

import grpc
import psutil

from sandboxd.sandbox.native.cgroups import directories_of
from tests.daemon.wire import Wire

CONFIG = """
[profiles.default]
limits = { time = "5m", output = "64KiB" }
[profiles.small]
limits.memory = "32MiB"

[tools.echo]
command = ["echo", "--", "{word}"]
arguments.word = { type = "string" }

[tools.hog]
command = ["tail", "/dev/zero"]
profile = "small"
"""


def echo(wire, word):
    reply = wire.call("echo", {"word": word})
    return reply.report, "ok", reply.text == f"-- {word}\n"


def pipe(wire, word):
    run = wire.start("cat > f; cat f; exit 3")
    run.send(stdin=word.encode() * 1000)
    run.close()
    return run.finish().report, "failed", run.stdout == word.encode() * 1000


def wrong_arguments(wire, word):
    reply = wire.call("echo", {word: 1})
    return reply.report, "failed", word in reply.text


def flood(wire, word):
    reply = wire.shell(f"yes {word} | head -c 5M")
    return reply.report, "ok", reply.text.startswith(word) and "bytes cut" in reply.text


def time_out(wire, word):
    return wire.run("sleep 600 & sleep 600", timeout_seconds=0.05).report, "timeout", True


def hog(wire, word):
    return wire.call("hog").report, "out_of_memory", True


def cancel(wire, word):
    """At any stage, from before the daemon has seen it to after it has started."""
    rpc = wire.begin("run_shell", {"command": "setsid sleep 600 & sleep 600"})
    time.sleep(random.Random(word).expovariate(20))
    rpc.cancel()
    return None, None, True


MIX = {echo: 55, pipe: 20, wrong_arguments: 5, flood: 5, time_out: 5, cancel: 7, hog: 3}


class Load:
    """What the callers saw. The nth call is the same for a given seed."""

    def __init__(self, daemon, seed):
        self.replies = {}  # call id -> outcome
        self.wrong = []  # (kind, report)
        self.lost = []  # gRPC errors
        self.made = Counter()
        self.halted = False
        self._daemon = daemon
        self._seed = seed
        self._numbers = count()

    def run(self, calls, callers):
        numbers = iter(range(calls))
        with ThreadPoolExecutor(callers) as pool:
            list(pool.map(self._call, [numbers] * callers))

    def _call(self, numbers):
        with Wire(self._daemon) as wire:
            for _ in numbers:
                if self.halted:
                    return
                word = f"w{self._seed}x{next(self._numbers)}"
                (kind,) = random.Random(word).choices(list(MIX), MIX.values())
                try:
                    report, outcome, right = kind(wire, word)
                except grpc.RpcError as error:
                    self.lost.append(error)
                    return
                self.made[kind.__name__] += 1
                if report:
                    self.replies[report.call_id] = report.outcome
                    if report.outcome != outcome or not right:
                        self.wrong.append((kind.__name__, report))


def descendants(pid):
    return psutil.Process(pid).children(recursive=True)


def alive(processes):
    found = []
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            if process.is_running() and process.status() != "zombie":
                found.append(process)
    return found


def cgroups_of(pid):
    """Those that a daemon started from this process has made, by their names."""
    parents = map(Path, set(directories_of("self").values()))
    branches = [branch for parent in parents for branch in parent.glob(f"sandboxd-*-{pid}-*")]
    return [*branches, *(path for branch in branches for path in branch.iterdir() if path.is_dir())]


def _descriptors(daemon, pid):
    """From its first checkpoint on, SQLite keeps a second one for the audit record."""
    process, database = psutil.Process(pid), os.path.realpath(daemon.dirs.database)
    return process.num_fds() - min(2, sum(file.path == database for file in process.open_files()))


def census(daemon):
    """Of a daemon with no call running. A reload first drops its parked sandboxes."""
    daemon.configure(CONFIG)
    with Wire(daemon) as wire:
        wire.until_idle()
    pid = daemon.pid  # once, since asking opens a connection that would be counted
    last = None
    while True:
        now = {
            "descriptors": _descriptors(daemon, pid),
            "processes": len(descendants(pid)),
            "cgroups": len(cgroups_of(pid)),
        }
        if now == last:
            return now
        last = now
        time.sleep(0.3)

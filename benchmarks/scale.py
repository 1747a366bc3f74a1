"""What stays flat as data, open calls and configured tools grow."""

import itertools
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

from benchmarks.frame import sandboxed

MEGABYTE = bytes(1_000_000)
FLAT = 1.25
TOOL = """
[tools.tool_{n}]
description = "Does nothing with a word."
command = ["true", "--", "{{word}}"]
arguments.word = {{ type = "string" }}
"""


def run(bench):
    _streams(bench)
    _open_calls(bench)
    _tools(bench)


def _streams(bench):
    small = bench.size(100, 2)
    config = '[profiles.default.limits]\ntime = "10m"\ncpu_time = "10m"'
    # A daemon each, since a peak of memory is never forgotten.
    with bench.daemon(config) as first, bench.daemon(config) as second:
        contestants = {f"{n} MB": _cat(d, n) for d, n in ((first, small), (second, 10 * small))}
        short, long = bench.compare("Through `cat` and back", contestants, rounds=3).values()
        peaks = [_peak_mebibytes(daemon.pid) for daemon in (first, second)]
    bench.figure("rate", 10 * small / long.median * 1000, "MB/s")
    for name, peak in zip(contestants, peaks, strict=True):
        bench.figure(f"daemon's peak memory, {name}", peak, "MiB")
    bench.target("ten times the data, time per byte", long.median / 10 / short.median, at_most=FLAT)
    bench.target("ten times the data, daemon's peak memory", peaks[1] / peaks[0], at_most=FLAT)


def _cat(daemon, megabytes):
    client = daemon.client()

    def contestant():
        sizes = []
        chunks = itertools.repeat(MEGABYTE, megabytes)
        client.run(["cat"], stdin=chunks, on_stdout=lambda data: sizes.append(len(data))).check()
        assert sum(sizes) == megabytes * len(MEGABYTE)

    return contestant


def _peak_mebibytes(pid):
    return int(Path(f"/proc/{pid}/status").read_text().split("VmHWM:")[1].split()[0]) / 1024


def _open_calls(bench):
    count = bench.size(200, 10)
    config = '[profiles.default.limits]\ntime = "10m"'
    with bench.daemon(config) as idle, bench.daemon(config) as busy:
        contestants = {
            "none open": sandboxed(idle.client(), ["true"]),
            f"{count} open": sandboxed(busy.client(), ["true"]),
        }
        with _held_open(bench, busy.client(), count):
            _flat(bench, f"`true` beside {count} open calls", contestants)
        print(f"  all {count} open calls succeeded")


@contextmanager
def _held_open(bench, client, count):
    running, finish = threading.Semaphore(0), threading.Event()

    def hold():
        def stdin():
            yield b"x"
            finish.wait()

        client.run(["cat"], stdin=stdin(), on_stdout=lambda _: running.release()).check()

    with ThreadPoolExecutor(count) as threads:
        start = time.perf_counter()
        calls = [threads.submit(hold) for _ in range(count)]
        try:
            assert all(running.acquire(timeout=60) for _ in calls), "not every call started"
            bench.figure(f"opening {count} calls", time.perf_counter() - start, "s")
            yield
        finally:
            finish.set()
            for call in calls:
                call.result()


def _tools(bench):
    count = bench.size(500, 20)
    configs = ["".join(TOOL.format(n=n) for n in range(size)) for size in (1, count)]
    with bench.daemon(configs[0]) as few, bench.daemon(configs[1]) as many:
        contestants = {"1 tool": _each_tool(few, 1), f"{count} tools": _each_tool(many, count)}
        for _ in range(count):
            contestants[f"{count} tools"]()
        _flat(bench, f"a call among {count} configured tools", contestants)
        print(f"  all {count} tools succeeded")


def _each_tool(daemon, count):
    client, numbers = daemon.client(), itertools.cycle(range(count))
    return lambda: client.call(f"tool_{next(numbers)}", {"word": "hello"}).check()


def _flat(bench, title, contestants):
    base, grown = bench.compare(title, contestants, rounds=10, calls=25, pause=0.02).values()
    bench.target(title, grown.median / base.median, at_most=FLAT)

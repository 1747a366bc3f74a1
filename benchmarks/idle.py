"""What a daemon costs while it waits, after some use and with a host connected."""

import time

import psutil

from tests.daemon.wire import Wire


def run(bench):
    with bench.daemon() as daemon, Wire(daemon) as wire:
        wire.caller.connection_id = wire.connect().id
        for _ in range(bench.size(100, 2)):
            assert wire.shell("true").report.outcome == "ok"
        time.sleep(1)
        process = psutil.Process(daemon.pid)
        family = [process, *process.children(recursive=True)]
        seconds = bench.size(30, 1)
        before = _cpu_seconds(family)
        time.sleep(seconds)
        share = 100 * (_cpu_seconds(family) - before) / seconds
        bench.target("the daemon's resident MiB", process.memory_info().rss / 2**20, at_most=100)
        bench.target("% of a core, with its launcher and parked sandboxes", share, at_most=0.5)


def _cpu_seconds(processes):
    return sum(sum(process.cpu_times()[:2]) for process in processes)

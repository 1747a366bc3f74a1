"""Calls for each second of CPU time, as in a pod: over TLS, with no namespaces and no cgroups."""

import os
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

import sandboxd
from tests.support import wait_until
from tests.support.engine import own_cgroups
from tests.support.tls import Site

CONFIG = '[daemon]\ncgroups = "off"\n[profiles.default]\nbackend = "landlock"'
CALLERS = 4
WORK = {
    "`true`": (500, lambda client: client.run(["true"])),
    "`run_shell`": (500, lambda client: client.call("run_shell", {"command": "echo hello"})),
    "`run_python`": (200, lambda client: client.call("run_python", {"code": "print(6 * 7)"})),
}


def run(bench):
    with tempfile.TemporaryDirectory() as directory, _cgroup() as cgroup:
        if not cgroup:
            return bench.absent("a cgroup of ours that counts CPU time")
        site = Site(Path(directory))
        with bench.daemon(site.config(CONFIG)) as daemon, sandboxd.Client(**site.options) as client:
            process = psutil.Process(daemon.pid)
            # The daemon first, so that what it starts meanwhile begins in the cgroup.
            (cgroup / "cgroup.procs").write_text(str(process.pid))
            for child in process.children(recursive=True):
                with suppress(ProcessLookupError):
                    (cgroup / "cgroup.procs").write_text(str(child.pid))
            for name, (count, call) in WORK.items():
                _measure(
                    bench, name, bench.size(count, 4), lambda _, c=call: c(client), process, cgroup
                )
    return None


def _measure(bench, name, count, call, daemon, cgroup):
    def clocks():
        return _cpu_seconds(cgroup), sum(daemon.cpu_times()[:2]), time.process_time()

    with ThreadPoolExecutor(CALLERS) as callers:
        list(callers.map(call, range(2 * CALLERS)))
        before = clocks()
        for result in callers.map(call, range(count)):
            assert result.check().report.enforced.backend == "landlock"
        whole, own, client = (now - then for now, then in zip(clocks(), before, strict=True))
    print(f"\n{name}, {count} calls from {CALLERS} threads")
    bench.figure("the daemon and its children", count / whole, "calls per CPU second")
    bench.figure("the daemon's own process", 1000 * own / count, "ms of CPU a call")
    bench.figure("the client", 1000 * client / count, "ms of CPU a call")


@contextmanager
def _cgroup():
    """Or None. Nobody waits for a sandbox's processes, so only a cgroup keeps their CPU time."""
    for _, own in own_cgroups():
        if (own / "cpuacct.usage").exists() or (own / "cgroup.controllers").exists():
            with suppress(OSError):
                (cgroup := own / f"sandboxd-bench-{os.getpid()}").mkdir()
                break
    else:
        yield None
        return
    try:
        yield cgroup
    finally:
        wait_until(lambda: not (cgroup / "cgroup.procs").read_text())
        cgroup.rmdir()


def _cpu_seconds(cgroup):
    if (cgroup / "cpuacct.usage").exists():
        return int((cgroup / "cpuacct.usage").read_text()) / 1e9
    stat = dict(line.split() for line in (cgroup / "cpu.stat").read_text().splitlines())
    return int(stat["usage_usec"]) / 1e6

"""What sandboxd costs while it waits, with ten servers configured and after some use."""

import json
import time
from contextlib import ExitStack, suppress

import psutil

from tests.support import wait_until
from tests.support.mcp_host import Host, shared_shims
from tests.support.toolbox import find

SERVERS = 10


def run(bench):
    if not (server := find("mcp-server-time")):
        return bench.absent("mcp-server-time")
    names = [f"time{number}" for number in range(bench.size(SERVERS, 2))]
    config = "".join(f"servers.{name}.command = {json.dumps([server])}\n" for name in names)
    with bench.daemon(config) as daemon, ExitStack() as stack:
        with Host(daemon) as first:
            wanted = {f"{name}_convert_time" for name in names}
            wait_until(lambda: wanted <= {tool["name"] for tool in first.tools()})
        # The instances that were asked for their tools wait for a call, until `parked_time` is up.
        bench.figure("just after the first listing ever", _pss(_family(daemon)), "MiB of PSS")
        daemon.stop()
        daemon.start()
        hosts = [stack.enter_context(Host(daemon, "--only", name)) for name in names]
        for host in hosts:
            assert host.tools()
        for _ in range(bench.size(100, 2)):
            daemon.run(["true"]).check()
        time.sleep(bench.size(10, 0))
        family = _family(daemon)
        shims = [psutil.Process(host.process.pid) for host in hosts] + shared_shims(daemon)
        seconds = bench.size(30, 1)
        before = _cpu_seconds(family + shims)
        time.sleep(seconds)
        share = 100 * (_cpu_seconds(family + shims) - before) / seconds
        bench.target("the daemon's resident MiB", family[0].memory_info().rss / 2**20, at_most=100)
        bench.target("MiB of PSS, with its launcher and sandboxes", _pss(family), at_most=150)
        bench.target(f"MiB of PSS of {len(hosts)} servers' shims", _pss(shims), at_most=250)
        return bench.target("% of a core, for all of these", share, at_most=0.5)


def _family(daemon):
    process = psutil.Process(daemon.pid)
    return [process, *process.children(recursive=True)]


def _cpu_seconds(processes):
    return _total(processes, lambda one: sum(one.cpu_times()[:2]))


def _pss(processes):
    return _total(processes, lambda one: one.memory_full_info().pss) / 2**20


def _total(processes, measure):
    total = 0
    for one in processes:
        with suppress(psutil.NoSuchProcess):  # A sandbox may end at any moment.
            total += measure(one)
    return total

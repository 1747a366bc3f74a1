"""A host's first `tools/list` with the daemon stopped, against starting the server directly."""

import json
import statistics
import time

from tests.support import wait_until
from tests.support.mcp_host import Host, shared_shims
from tests.support.toolbox import find


def run(bench):
    if not (server := find("mcp-server-time")):
        return bench.absent("mcp-server-time")
    with bench.daemon(f"servers.time.command = {json.dumps([server])}") as daemon:

        def first_list(*args, **options):
            daemon.stop()
            wait_until(lambda: not shared_shims(daemon))
            start = time.perf_counter()
            with Host(daemon, *args, **options) as host:
                assert host.tools()
                return 1000 * (time.perf_counter() - start)

        bench.figure("once, when the server's tools are unknown", first_list(), "ms")
        rounds = [
            (first_list("--only", "time"), first_list(command=[server]))
            for _ in range(bench.size(9, 1))
        ]
    ours, direct = map(statistics.median, zip(*rounds, strict=True))
    bench.figure("through sandboxd", ours, "ms")
    bench.figure("directly", direct, "ms")
    return bench.target("the first tools/list, over a direct start", ours / direct, at_most=1)

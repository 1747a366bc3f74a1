"""A call to a fresh Python or Node server, against starting that server and calling it."""

import json
import time
from contextlib import ExitStack

from tests.support.mcp_host import Host
from tests.support.toolbox import find

UNSANDBOXED = "start it and call it, no sandbox"
BURST = 5


def run(bench):
    python = [find("mcp-server-time")]
    node = [find("mcp-server-everything")]
    if not all(python + node):
        return bench.absent("mcp-server-time and mcp-server-everything")
    _server(bench, "Python", python, "get_current_time", {"timezone": "UTC"}, sustained=1 / 15)
    return _server(bench, "Node", node, "echo", {"message": "hello"}, sustained=0.6)


def _server(bench, language, command, tool, arguments, sustained):
    config = f'[servers.it]\ncommand = {json.dumps(command)}\nlifetime = "call"'
    with bench.daemon(config) as daemon, Host(daemon) as shim, ExitStack() as started:

        def call(host=shim, name=f"it_{tool}"):
            result = host.call(name, arguments)
            assert not result.get("isError"), result

        def from_cold():
            direct = started.enter_context(Host(daemon, command=command))
            call(direct, tool)
            direct.process.kill()  # its slow exit is no part of a call

        def pause():
            time.sleep(bench.size(6, 0))

        # Apart, since the instances that sandboxd starts ahead would slow the other down.
        title = f"a {language} server"
        (plain,) = bench.compare(title, {UNSANDBOXED: from_cold}, rounds=7).values()
        call()
        slowest = []
        for _ in range(bench.size(3, 1)):
            pause()
            slowest.append(max(_timed(call) for _ in range(BURST)))
        bench.figure(f"the slowest of {BURST} calls after a pause", max(slowest), "ms")
        bench.target(
            f"{language}, a burst over a plain start", max(slowest) / plain.median, at_most=0.2
        )
        for _ in range(bench.size(20, 0)):  # uses up what was started ahead
            call()
        times = [_timed(call) for _ in range(bench.size(40, 2))]
        bench.figure("the mean of calls back to back", mean := sum(times) / len(times), "ms")
        bench.target(
            f"{language}, back to back over a plain start", mean / plain.median, at_most=sustained
        )


def _timed(call):
    start = time.perf_counter()
    call()
    return 1000 * (time.perf_counter() - start)

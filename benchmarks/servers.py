"""A call to a fresh mcp-server-time, against starting that server and calling it."""

import json
from contextlib import ExitStack

from tests.support.mcp_host import Host
from tests.support.toolbox import find

UNSANDBOXED = "start it and call it, no sandbox"
ARGUMENTS = {"timezone": "UTC"}


def run(bench):
    if not (program := find("mcp-server-time")):
        bench.absent("mcp-server-time")
        return
    server = f"command = {json.dumps([program])}"
    config = f"[servers.time]\n{server}\n[servers.forked]\n{server}\npreload = true"
    with bench.daemon(config) as daemon, Host(daemon) as shim:

        def call(host, name):
            result = host.call(name, ARGUMENTS)
            assert not result.get("isError"), result

        def from_cold():
            direct = started.enter_context(Host(daemon, command=[program]))
            call(direct, "get_current_time")
            direct.process.kill()  # its slow exit is no part of a call

        plain = {UNSANDBOXED: from_cold, "sandboxd": lambda: call(shim, "time_get_current_time")}
        forked = {"sandboxd, preload": lambda: call(shim, "forked_get_current_time")}
        with ExitStack() as started:
            title = "mcp-server-time through the shim, a call every two seconds"
            times = bench.compare(title, plain, rounds=4, calls=4, pause=2.0, slow=[UNSANDBOXED])
            ratio = times["sandboxd"].median / times[UNSANDBOXED].median
            bench.target("a fresh sandboxed server / starting it", ratio, at_most=1 / 30)

            # Apart, since the instances that one starts ahead would slow the other down.
            title = "mcp-server-time through the shim, back to back"
            bench.compare(title, plain, rounds=2, calls=8, slow=[UNSANDBOXED])
            contestants = {UNSANDBOXED: from_cold} | forked
            times = bench.compare(
                f"{title}, forked", contestants, rounds=5, calls=20, slow=[UNSANDBOXED]
            )
            ratio = times["sandboxd, preload"].median / times[UNSANDBOXED].median
            bench.target("back to back with preload / starting it", ratio, at_most=1 / 8)

"""What sandboxd adds to a call of a remote server, against one sandboxed `true`."""

import http.client
import itertools
import json
from urllib.parse import urlsplit

from benchmarks.frame import sandboxed
from tests.servers.remote.beds import python_server

ARGUMENTS = {"text": "hello"}


def direct(url):
    """A contestant that does the least that a client can: one POST on an open connection."""
    connection, ids = http.client.HTTPConnection(urlsplit(url).netloc), itertools.count(1)
    headers = {"Content-Type": "application/json", "Accept": "application/json, text/event-stream"}

    def post(method, params, **more):
        body = json.dumps({"jsonrpc": "2.0", "method": method, "params": params, **more})
        connection.request("POST", "/mcp", body.encode(), headers)
        response = connection.getresponse()
        headers["Mcp-Session-Id"] = (
            headers.get("Mcp-Session-Id") or response.headers["Mcp-Session-Id"]
        )
        return response.read()

    def contestant():
        assert b"hello" in post(
            "tools/call", {"name": "echo", "arguments": ARGUMENTS}, id=next(ids)
        )

    hello = {"protocolVersion": "2025-11-25", "capabilities": {}}
    post("initialize", hello | {"clientInfo": {"name": "benchmark", "version": "1"}}, id=0)
    post("notifications/initialized", {})
    return contestant


def run(bench):
    with python_server() as url, bench.daemon(f'[servers.s]\nurl = "{url}/mcp"') as daemon:
        client = daemon.client()

        def through():
            result = client.call("s_echo", ARGUMENTS)
            assert result.report.outcome == "ok", result

        through()
        contestants = {"direct": direct(url), "sandboxd": through}
        contestants["a sandboxed true"] = sandboxed(client, ["true"])
        title = "A call of a server on the Python SDK, over loopback, 20 ms apart"
        times = bench.compare(title, contestants, rounds=10, calls=15, pause=0.02)
        added = times["sandboxd"].median - times["direct"].median
        bench.figure("sandboxd adds", added, "ms")
        ratio = added / times["a sandboxed true"].median
        bench.target("what it adds to a remote call / a sandboxed true", ratio, at_most=1)

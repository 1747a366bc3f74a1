"""Configures the fixture server, and calls it."""

import json
from pathlib import Path

import psutil

SCRIPT = Path(__file__).with_name("fixture_server.py")


def server(name, *options, keys="", grants=""):
    """A `[servers.NAME]` with a profile of the same name."""
    command = ["/usr/bin/python3", "-IS", "-c", SCRIPT.read_text(), f"name={name}", *options]
    return f"""
[profiles.{name}]
{grants}
[servers.{name}]
command = {json.dumps(command)}
profile = "{name}"
{keys}
"""


def run(client, code, tool="s_eval", **options):
    return client.call(tool, {"code": code}, **options)


def value(client, code, tool="s_eval"):
    """`client` is a Client or a Host."""
    result = run(client, code, tool)
    raw = getattr(result, "raw", result)
    assert not raw.get("isError"), raw
    return json.loads(raw["content"][0]["text"])


def instances(daemon, name="s"):
    """The process ids of a fixture server's running copies."""
    found = set()
    for process in psutil.Process(daemon.pid).children(recursive=True):
        try:
            if f"name={name}" in process.cmdline():
                found.add(process.pid)
        except psutil.Error:
            continue
    return found


def parked(daemon):
    """How many sandboxes and instances are ready."""
    from sandboxd.client.control import status

    return status(daemon.dirs)["parked_sandboxes"]


def listing(daemon, **caller):
    """The names and the problems, straight from the daemon."""
    from sandboxd.client.connector import daemon_channel
    from sandboxd.rpc.v1 import sandboxd_pb2, sandboxd_pb2_grpc

    caller = {"project": str(daemon.project), "search_path": daemon.env["PATH"]} | caller
    with daemon_channel() as channel:
        stub = sandboxd_pb2_grpc.SandboxServiceStub(channel)
        answer = stub.ListTools(sandboxd_pb2.ListToolsRequest(caller=caller))
    names = [json.loads(tool)["name"] for tool in answer.tools_json]
    return [name for name in names if not name.startswith("run_")], "\n".join(answer.problems)

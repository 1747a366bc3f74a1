"""Configs and look-ups that the trust tests share."""

import json
import os
import secrets
import subprocess
from contextlib import contextmanager
from pathlib import Path

import grpc

from sandboxd.audit import reader
from sandboxd.client.connector import converted_errors
from sandboxd.rpc.v1.caller_pb2 import Caller
from sandboxd.rpc.v1.sandboxd_pb2 import ListToolsRequest
from sandboxd.rpc.v1.sandboxd_pb2_grpc import SandboxServiceStub
from sandboxd.rpc.v1.trust_pb2_grpc import TrustServiceStub
from tests.support.daemon import BIN
from tests.support.mcp_host import Host

ACCEPT = {"action": "accept", "content": {"approve": True}}

_SERVER = Path(__file__).with_name("server.py").read_text()


def fresh(stem):
    """Pins, keys and rates outlast a test in the daemon that the tests share."""
    return stem + secrets.token_hex(4)


def tool(name, description="Does a thing.", properties=(), **hints):
    schema = {"type": "object", "properties": dict(properties)}
    return {"name": name, "description": description, "inputSchema": schema, "annotations": hints}


def server(name, tools, lines="", **offer):
    command = [
        "/usr/bin/python3",
        "-Sc",
        _SERVER,
        json.dumps({"name": name, "tools": tools} | offer),
    ]
    return f"[servers.{name}]\ncommand = {json.dumps(command)}\n{lines}\n"


class Till:
    """The tool `pay`. Each run adds a line to a ledger, and waits while `hold` exists."""

    def __init__(self, directory):
        self._ledger, self.hold = directory / "ledger", directory / "hold"
        self._ledger.touch()
        script = (
            'cd "$0"; echo "$1" >>ledger; while [ -e hold ]; do sleep 0.02; done; '
            'echo "receipt $(wc -l <ledger) $3"'
        )
        command = ["sh", "-c", script, str(directory), "{amount}", "{order}", "{card}"]
        self.config = f"""
[profiles.till]
write = ["{directory}"]
[tools.pay]
profile = "till"
command = {json.dumps(command)}
arguments.amount = {{ type = "number" }}
arguments.order = {{ type = "string", default = "none" }}
arguments.card = {{ type = "string", default = "", maxLength = 20 }}
"""

    @property
    def paid(self):
        return self._ledger.read_text().split()


class NewHost(Host):
    """One that has been shown nothing. A shim's parent is its host, and `setsid` is a new one."""

    def __init__(self, daemon, **options):
        command = ["setsid", "--fork", "--wait", BIN / "sandboxd", "mcp"]
        super().__init__(daemon, command=command, **options)
        self._is_shim = True


def on_a_terminal(daemon, *arguments, typed):
    keyboard, terminal = os.openpty()
    try:
        os.write(keyboard, typed)
        command = [BIN / "sandboxd", *arguments]
        return subprocess.run(command, stdin=terminal, env=daemon.env, capture_output=True)
    finally:
        os.close(keyboard)
        os.close(terminal)


def on_record(daemon, call_id):
    return reader.find(daemon.dirs.database, call_id)


def last_on_record(daemon):
    """A server may have been started ahead since."""
    calls = reader.calls(daemon.dirs.database, reader.Filter(), 10)
    return [call for call in calls if not call["tool"].startswith("(start) ")][-1]


def stored_bytes(daemon):
    files = (path for path in daemon.dirs.state.iterdir() if path.is_file())
    return b"".join(path.read_bytes() for path in files)


@contextmanager
def service(daemon, stub=TrustServiceStub):
    with grpc.insecure_channel(daemon.dirs.address()) as channel, converted_errors():
        yield stub(channel)


def listing(daemon, **caller):
    with service(daemon, SandboxServiceStub) as stub:
        return stub.ListTools(ListToolsRequest(caller=Caller(**caller)))


class Person:
    """Gives the answers in turn: "no", "once", "remember" or "always"."""

    def __init__(self, *answers):
        self.answers, self.asked = list(answers), []

    def __call__(self, question):
        self.asked.append(question["message"].split("\n")[0])
        answer = self.answers.pop(0)
        return {"action": "accept", "content": {"approve": answer != "no", answer: True}}

"""Speaks to a daemon with nothing but the generated code, as a client in any language would."""

import json
import os
import queue
import sqlite3
from contextlib import closing, contextmanager
from dataclasses import dataclass

import grpc
import psutil
import pytest

from sandboxd.base.report import Report
from sandboxd.rpc.convert import TRANSPORT_OPTIONS, report_from_wire
from sandboxd.rpc.v1 import caller_pb2, sandboxd_pb2_grpc
from sandboxd.rpc.v1 import sandboxd_pb2 as pb
from tests.support import wait_until

# An argument for `sleep` or `yes` by which this test process knows its own tools.
NAP = f"600.{os.getpid()}"
_OPTIONS = [
    *TRANSPORT_OPTIONS,
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.default_authority", "localhost"),
]


@dataclass
class Reply:
    result: dict
    report: Report

    @property
    def text(self):
        return "\n".join(block.get("text", "") for block in self.result["content"])


class Stream:
    """An RPC that streams both ways."""

    def __init__(self, method, request, **options):
        self._request = request
        self._queue = queue.SimpleQueue()
        self.responses = method(iter(self._queue.get, None), **options)
        self.responses.add_done_callback(lambda _: self.close())

    def send(self, **event):
        self._queue.put(self._request(**event))

    def close(self):
        self._queue.put(None)

    def next(self, event):
        """Skips responses of other kinds."""
        return next(getattr(r, event) for r in self.responses if r.WhichOneof("event") == event)


class Run(Stream):
    def finish(self):
        self.stdout, self.stderr, self.files, self.taken = bytearray(), bytearray(), {}, 0
        for response in self.responses:
            self.stdout += response.stdout
            self.stderr += response.stderr
            self.taken += response.stdin_taken
            if response.HasField("file"):
                self.files[response.file.path] = response.file.content
        self.report = report_from_wire(response.report)
        return self


class Wire:
    def __init__(self, daemon):
        self.daemon = daemon
        self.channel = grpc.insecure_channel(f"unix:{daemon.dirs.socket}", _OPTIONS)
        self.stub = sandboxd_pb2_grpc.SandboxServiceStub(self.channel)
        self.caller = caller_pb2.Caller(project=str(daemon.project), search_path=daemon.env["PATH"])

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.channel.close()

    def tools(self):
        listed = self.stub.ListTools(pb.ListToolsRequest(caller=self.caller))
        return {tool["name"]: tool for tool in map(json.loads, listed.tools_json)}

    def begin(self, name, arguments=b"", **options):
        data = arguments if isinstance(arguments, bytes) else json.dumps(arguments).encode()
        request = pb.CallToolRequest(caller=self.caller, name=name, arguments_json=data)
        return self.stub.CallTool(request, **options)

    def call(self, name, arguments=b"", **options):
        return reply_of(self.begin(name, arguments, **options))

    def shell(self, command):
        return self.call("run_shell", {"command": command})

    def start(self, script, deadline=None, **fields):
        """Runs a shell script, or a list of words, with its standard input left open."""
        argv = [b"sh", b"-c", script.encode()] if isinstance(script, str) else script
        run = Run(self.stub.Run, pb.RunRequest, timeout=deadline)
        run.send(command=pb.Command(caller=self.caller, argv=argv, **fields))
        return run

    def run(self, script, **fields):
        run = self.start(script, **fields)
        run.close()
        return run.finish()

    def hold(self, **fields):
        """A command that is running, and ends when its input is closed."""
        run = self.start("echo ready; cat", **fields)
        assert run.next("stdout") == b"ready\n"
        return run

    def connect(self):
        stream = Stream(self.stub.Connect, pb.ConnectRequest)
        stream.send(caller=self.caller)
        stream.id = stream.next("connection_id")
        return stream

    def status(self):
        return self.stub.GetStatus(pb.GetStatusRequest()).status

    def until_idle(self):
        wait_until(lambda: not self.status().calls)


def reply_of(responses):
    *_, last = responses
    return Reply(json.loads(last.reply.result_json), report_from_wire(last.reply.report))


@contextmanager
def refused(code, words=""):
    with pytest.raises(grpc.RpcError) as caught:
        yield caught
    assert caught.value.code().name == code, caught.value.details()
    assert words in caught.value.details()


def outcomes(daemon):
    """The audited outcome of every call, oldest first. None for one that has not ended."""
    with closing(sqlite3.connect(f"file:{daemon.dirs.database}?mode=ro", uri=True)) as database:
        query = "SELECT call_id, outcome FROM events WHERE tool IS NOT NULL ORDER BY sequence"
        return dict(database.execute(query))


def events(daemon, name):
    lines = (line.removeprefix("<6>") for line in daemon.log().splitlines())
    return [e for e in (json.loads(x) for x in lines if x.startswith("{")) if e["event"] == name]


def running():
    """The processes that were given NAP."""
    return [p for p in psutil.process_iter(["cmdline"]) if NAP in (p.info["cmdline"] or ())]

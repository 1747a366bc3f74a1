"""After a reply the clients read the RPC's status, since grpcio leaks one that is cancelled."""

import subprocess
import sys

import grpc
import pytest

from sandboxd.client import asynchronous, blocking
from sandboxd.client.results import CallCollector
from sandboxd.rpc.v1 import sandboxd_pb2 as wire


class Responses:
    """A reply, and then a status that is good or lost."""

    def __init__(self, is_lost):
        self.is_lost, self.events = is_lost, []

    def __iter__(self):
        yield wire.CallToolResponse(reply=wire.Reply(result_json=b"{}"))
        self.events.append("status")
        if self.is_lost:
            raise grpc.RpcError

    async def __aiter__(self):
        for response in self:
            yield response

    def cancel(self):
        self.events.append("cancel")


@pytest.mark.anyio
@pytest.mark.parametrize("is_lost", [False, True])
async def test_the_status_is_read_and_its_loss_costs_no_reply(is_lost):
    blocking._drain(first := Responses(is_lost), one := CallCollector(None))
    await asynchronous._drain(second := Responses(is_lost), other := CallCollector(None))
    assert first.events == second.events == ["status", "cancel"]
    assert one.is_complete
    assert other.is_complete


# `sandboxd run`, which says when it has read a good status.
TELLING = """
import os, sys
from sandboxd.cli import main
from sandboxd.client.light.rpc import Rpc

def call(*arguments, original=Rpc.call):
    yield from original(*arguments)
    os.write(1, b"status")

Rpc.call, sys.argv[1:] = call, ["run", "echo", "ran"]
main()
"""


def test_the_command_line_reads_the_status_too(own_daemon):
    options = {"env": own_daemon.env, "cwd": own_daemon.project, "stdin": subprocess.DEVNULL}
    assert subprocess.check_output([sys.executable, "-c", TELLING], **options) == b"ran\nstatus"

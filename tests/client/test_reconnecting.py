"""A call that comes after the daemon's end succeeds, also if an earlier one found no daemon."""

from contextlib import closing

import grpc
import pytest

from sandboxd.client import requests
from sandboxd.client.asynchronous import AsyncConnector
from sandboxd.client.connector import Connector
from sandboxd.rpc.v1.sandboxd_pb2 import ListToolsRequest
from sandboxd.rpc.v1.sandboxd_pb2_grpc import SandboxServiceStub


@pytest.mark.anyio
@pytest.mark.parametrize("has_pidfd", [True, False])
async def test_channels_that_found_no_daemon_reach_the_next_at_once(
    own_daemon, monkeypatch, has_pidfd
):
    if not has_pidfd:  # as when the first daemon dies before its pidfd is opened
        monkeypatch.delattr("os.pidfd_open")
    request = ListToolsRequest(caller=requests.caller(None, None, is_remote=False))
    own_daemon.start()
    waiting = AsyncConnector(Connector(own_daemon.dirs))
    with closing(Connector(own_daemon.dirs)) as blocking, blocking.channel() as channel:
        blocking.ensure()
        stub, async_stub = SandboxServiceStub(channel), await waiting.stub()
        own_daemon.kill()
        with pytest.raises(grpc.RpcError):
            stub.ListTools(request)
        with pytest.raises(grpc.RpcError):
            await async_stub.ListTools(request)

        own_daemon.start()
        blocking.ensure()
        assert stub.ListTools(request).tools_json
        assert (await (await waiting.stub()).ListTools(request)).tools_json
    await waiting.aclose()

"""A ping that finds a stopping daemon's socket closed would lose the replies not yet read."""

import select
import socket
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from sandboxd.client import connector
from sandboxd.rpc.v1.sandboxd_pb2 import GetStatusRequest
from sandboxd.rpc.v1.sandboxd_pb2_grpc import SandboxServiceStub

# The header of an HTTP/2 PING that answers no other.
PING = bytes([0, 0, 8, 6, 0, 0, 0, 0, 0])


def relay(listener, daemon):
    """Returns all that the client sent."""
    sent = b""
    with listener.accept()[0] as client, socket.socket(socket.AF_UNIX) as server:
        server.connect(str(daemon.dirs.socket))
        while True:
            for source in select.select([client, server], [], [])[0]:
                try:
                    data = source.recv(65536)
                    (server if source is client else client).sendall(data)
                except ConnectionError:
                    return sent
                if not data:
                    return sent
                sent += data if source is client else b""


@pytest.mark.parametrize(("options", "pings"), [(connector._OPTIONS, False), ((), True)])
def test_our_channels_send_no_pings_where_grpcs_default_does(daemon, options, pings):
    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor(1) as threads:
        listener.settimeout(60)
        relayed = threads.submit(relay, listener, daemon)
        with grpc.insecure_channel(f"127.0.0.1:{listener.getsockname()[1]}", options) as channel:
            for _ in range(20):
                SandboxServiceStub(channel).GetStatus(GetStatusRequest())
        assert (PING in relayed.result()) == pings

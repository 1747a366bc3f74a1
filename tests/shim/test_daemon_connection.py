"""A host's connection to the daemon, where the wire cannot set up the moment."""

import asyncio
import os
import signal

from sandboxd.client.asynchronous import AsyncConnector
from sandboxd.client.connector import Connector
from sandboxd.rpc.v1.caller_pb2 import Caller
from sandboxd.shim.daemon_connection import DaemonConnection


def test_a_daemon_that_dies_while_the_shim_connects_is_replaced(own_daemon):
    async def replace(connection):
        await asyncio.sleep(0.5)
        connection.caller = Caller()
        own_daemon.kill()
        own_daemon.start()

    async def listing():
        daemon = AsyncConnector(Connector(own_daemon.dirs, start=False))
        await (await daemon.channel()).channel_ready()
        os.kill(own_daemon.pid, signal.SIGSTOP)
        # More than a socket holds, so the write is under way when the daemon dies.
        caller = Caller(environment={"IGNORED": "x" * 2**21})
        connection = DaemonConnection(daemon, caller, None)
        try:
            listed, _ = await asyncio.gather(connection.list_tools(Caller()), replace(connection))
            return listed
        finally:
            connection.close()
            await daemon.aclose()

    own_daemon.start()
    assert "run_shell" in str(asyncio.run(listing()))

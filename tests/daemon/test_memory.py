"""The daemon frees old configs, replies to cancelled calls, and what a connection kept."""

import asyncio
import gc
import json
import signal
import subprocess
import sys
from collections import Counter
from types import SimpleNamespace

import psutil
import pytest

from sandboxd.daemon.requests import Exchange
from sandboxd.rpc.v1.sandboxd_pb2 import GetStatusRequest
from tests.daemon.wire import Wire
from tests.servers.fixtures import server, value
from tests.support import wait_until
from tests.support.mcp_host import Host

# The daemon, which on a signal prints how many objects of each type it holds, and its heap's size.
COUNTING = """
import collections, ctypes, gc, json, os, signal, sys
from sandboxd.cli import main

class Mallinfo(ctypes.Structure):
    _fields_ = [("figures", ctypes.c_size_t * 10)]

mallinfo = ctypes.CDLL(None).mallinfo2
mallinfo.restype = Mallinfo

def count(*_):
    gc.collect()
    kinds = collections.Counter(type(one).__name__ for one in gc.get_objects())
    kinds["bytes in use"] = mallinfo().figures[7]
    os.write(1, f"{json.dumps(kinds)}\\n".encode())  # `print` is not reentrant

signal.signal(signal.SIGUSR1, count)
sys.argv[1:] = ["serve"]
main()
"""


@pytest.fixture
def objects(own_daemon):
    """Starts the daemon, and gives a function that counts its objects."""

    def count():
        process.send_signal(signal.SIGUSR1)
        return Counter(json.loads(process.stdout.readline()))

    options = {"env": own_daemon.env, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", COUNTING], **options) as process:
        try:
            wait_until(lambda: own_daemon.pid)
            yield count
        finally:
            process.terminate()


def test_old_configs_are_freed_while_a_host_stays_connected(own_daemon, objects):
    def holds_few():
        found = objects()
        return 1 <= found["Config"] <= 4 and 1 <= found["Launch"] <= 12

    with Host(own_daemon) as host:
        for number in range(6):
            grants = f'env.NUMBER = "{number}"'
            kept = server("kept", grants=grants, keys='lifetime = "connection"')
            own_daemon.configure(server("s", grants=grants) + kept)
            for name in ("s_eval", "kept_eval"):
                assert value(host, "os.environ['NUMBER']", name) == str(number)
        wait_until(holds_few)


def test_a_call_whose_deadline_passes_leaves_nothing_in_grpcio(own_daemon, objects):
    client = own_daemon.client()
    client.tools()
    before = objects()["CallbackWrapper"]  # one for each batch of operations that has not ended
    for _ in range(20):
        with pytest.raises(TimeoutError):
            client.call("run_shell", {"command": "sleep 600"}, timeout=0.05)
    with Wire(own_daemon) as wire:
        wait_until(lambda: not wire.status().calls)
    assert before
    wait_until(lambda: objects()["CallbackWrapper"] < before + 5)


@pytest.mark.slow
def test_a_call_that_is_cancelled_before_the_daemon_reads_it_leaks_nothing(own_daemon, objects):
    def cancel_in_bursts(count):
        for _ in range(count // 50):
            # Not a tool call: its record would fill the cache of SQLite.
            calls = [wire.stub.GetStatus.future(GetStatusRequest()) for _ in range(50)]
            for call in calls:
                call.cancel()
            wire.status()

    with Wire(own_daemon) as wire:
        cancel_in_bursts(500)
        before = objects()["bytes in use"]
        cancel_in_bursts(4000)
        wait_until(lambda: objects()["bytes in use"] < before + 4000 * 48)  # a leaked read is 96


@pytest.mark.anyio
async def test_a_read_that_is_given_up_is_not_cancelled_in_grpcio():
    batch = asyncio.get_running_loop().create_future()
    exchange = Exchange(SimpleNamespace(read=lambda: batch), is_remote=False)
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(exchange.receive(), 0.01)
    assert not batch.cancelled()


@pytest.mark.anyio
async def test_the_error_of_a_read_that_was_given_up_is_not_logged():
    async def read():
        await ended.wait()
        raise RuntimeError("RPC already finished")

    ended, logged = asyncio.Event(), []
    asyncio.get_running_loop().set_exception_handler(lambda _, context: logged.append(context))
    receiving = asyncio.create_task(Exchange(SimpleNamespace(read=read), False).receive())
    await asyncio.sleep(0.01)
    receiving.cancel()
    ended.set()
    await asyncio.wait([receiving])
    del receiving
    await asyncio.sleep(0.01)
    gc.collect()
    assert not [one for one in logged if "RPC already finished" in str(one)]


def test_what_a_connection_kept_goes_back_to_the_kernel(own_daemon):
    def mebibytes():
        size = psutil.Process(own_daemon.pid).memory_info()
        return (size.rss - size.shared) >> 20

    def keep_long_results(host, count):
        for _ in range(count):
            host.call("run_shell", {"command": "printf %100000s"})

    with Host(own_daemon) as staying:
        with Host(own_daemon) as leaving:
            keep_long_results(leaving, 100)
            keep_long_results(staying, 10)  # so that the heap cannot shrink from its end
            largest = mebibytes()
        wait_until(lambda: mebibytes() < largest - 5)

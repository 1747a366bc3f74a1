"""Jobs, terminals and connections in one sandbox, without a daemon around it."""

import os
import signal
from contextlib import asynccontextmanager

import anyio
import pytest

from sandboxd.base.errors import HostError
from sandboxd.config.config import parse
from sandboxd.sandbox.config_snapshot import ConfigSnapshot
from sandboxd.sandbox.manager import Sandboxes
from sandboxd.sandbox.spec import Spec

pytestmark = pytest.mark.anyio


@pytest.fixture
def opened(box):
    @asynccontextmanager
    async def open_sandbox():
        box.configure(daemon='cgroups = "off"')
        dirs = box.daemon.dirs
        config = parse(dirs.config.read_text(), "sandboxd.toml")
        snapshot = ConfigSnapshot.of(dirs, config)
        profile = config.profile("default", home="/nowhere", project=None)
        with anyio.fail_after(60):
            async with Sandboxes.open(snapshot) as sandboxes:
                with await sandboxes.take(Spec(snapshot, profile, "sh"), refill=False) as sandbox:
                    yield sandbox

    return open_sandbox


def start(sandbox, script, **options):
    """The job, and a pipe with its output."""
    read, write = os.pipe()
    with open(write, "wb"), open(os.devnull) as nothing:
        job = sandbox.start_job(
            ["sh", "-c", script], stdio=(nothing.fileno(), write, write), **options
        )
    return job, open(read, "rb", 0)


async def run(sandbox, script, **options):
    job, output = start(sandbox, script, **options)
    with job, output:
        return (await job.wait()).code, output.read(4096)


async def read(fd):
    await anyio.wait_readable(fd)
    return os.read(fd, 4096)


async def test_jobs_share_a_sandbox_and_end_one_by_one(opened):
    async with opened() as sandbox:
        sandbox.serve_jobs()
        slow, output = start(sandbox, "echo up; sleep 600")
        with slow, output:
            assert await read(output.fileno()) == b"up\n"
            assert await run(sandbox, "echo $A >a; exit 3", env={"A": "b"}, directory="/tmp") == (
                3,
                b"",
            )
            assert await run(sandbox, "cat /tmp/a") == (0, b"b\n")
            with pytest.raises(HostError, match="/gone: No such file"):
                await run(sandbox, "true", directory="/gone")
            slow.signal(signal.SIGTERM)
            assert (await slow.wait()).code == 128 + signal.SIGTERM
        last, output = start(sandbox, "echo up; sleep 600")
        with last, output:
            await read(output.fileno())
            sandbox.kill()
            assert await sandbox.wait() == 128 + signal.SIGKILL
            assert await read(output.fileno()) == b""


async def test_a_job_is_as_confined_as_a_tool_and_holds_only_its_streams(opened):
    async with opened() as sandbox:
        sandbox.serve_jobs()
        _, said = await run(
            sandbox, "ls /proc/$$/fd; grep -E '^(Seccomp|CapPrm|SigIgn):' /proc/self/status"
        )
        assert (
            said.split()
            == b"0 1 2 SigIgn: 0000000000000000 CapPrm: 0000000000000000 Seccomp: 2".split()
        )


async def test_a_tool_gets_a_terminal_of_the_sandboxs_own(opened):
    async with opened() as sandbox:
        master, slave = sandbox.open_terminal()
        with os.fdopen(master, "r+b", 0) as terminal:
            with os.fdopen(slave, "rb"):
                sandbox.start(
                    ["sh", "-c", "echo $(tty) >/dev/tty; exec sleep 600"], stdio=[slave] * 3
                )
            # Without namespaces it is one of the machine's, where others may be open.
            is_shared = sandbox.enforced.backend == "landlock"
            assert (await read(master)).startswith(b"/dev/pts/" if is_shared else b"/dev/pts/0")
            terminal.write(b"\3")
            assert await sandbox.wait() == 128 + signal.SIGINT


async def test_a_port_inside_can_be_connected_to(opened):
    serve = (
        "import socket; server = socket.create_server(('127.0.0.1', 8123)); print(flush=True); "
        "server.accept()[0].send(b'hi')"
    )
    async with opened() as sandbox:
        sandbox.start(["sh", "-c", 'PATH=$PATH:/usr/bin exec python3 -c "$0"', serve])
        await sandbox.stdout.receive()
        with pytest.raises(ConnectionRefusedError):
            await sandbox.connect(8124)
        with await sandbox.connect(8123) as connection:
            assert await read(connection.fileno()) == b"hi"

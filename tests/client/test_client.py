"""The Python clients, against a real daemon."""

import asyncio
import itertools
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import sandboxd
from sandboxd.client import control
from tests.support import wait_until

BYTES = bytes(range(256)) * 12_000  # more than the window of standard input


def running(daemon):
    return control.status(daemon.dirs)["running_calls"]


def test_importing_the_api_loads_nothing_of_the_daemon():
    code = "from sandboxd import *; import sys; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    parts = {name.split(".")[1] for name in loaded if name.startswith("sandboxd.")}
    assert parts <= {"base", "client", "rpc"}
    assert "mcp" not in loaded


def test_run_returns_both_streams_the_status_and_a_report(daemon):
    result = daemon.sh("echo out; echo err >&2; exit 3")
    assert (result.stdout, result.stderr, result.exit_code) == (b"out\n", b"err\n", 3)
    assert result.report.outcome is sandboxd.Outcome.FAILED
    assert "seccomp" in result.report.enforced.layers


@pytest.mark.parametrize(
    ("stdin", "expected"),
    [(None, b""), (b"", b""), ("é", "é".encode()), (BYTES, BYTES), ([b"a"] * 99, b"a" * 99)],
    ids=["none", "empty", "text", "large", "pieces"],
)
def test_input_arrives_whole(daemon, stdin, expected):
    assert daemon.run(["cat"], stdin=stdin).stdout == expected


def test_endless_input_ends_with_the_command(daemon):
    assert daemon.run(["head", "-c3"], stdin=itertools.repeat(b"y" * 4096)).stdout == b"yyy"


def test_input_that_fails_halfway_is_not_taken_for_the_whole(daemon, tmp_path):
    def pieces():
        yield b"half"
        raise OSError("the disk is gone")

    with pytest.raises(OSError, match="disk is gone"):
        daemon.sh(f"cat && touch {tmp_path}/done", stdin=pieces(), write=[tmp_path])
    assert not (tmp_path / "done").exists()


@pytest.mark.also_root
def test_files_go_in_and_come_back(daemon):
    script = "mkdir -p out; cat in/a b > out/both; printf %s $X"
    files = {"in/a": b"\xff", "b": "text"}
    result = daemon.sh(script, files=files, env={"X": "1"}, return_files=True).check()
    assert (result.files, result.stdout) == ({"both": b"\xfftext"}, b"1")


def test_grants_are_literal_paths_relative_to_the_caller(daemon, tmp_path, monkeypatch):
    odd = tmp_path / "$a {b} *"
    odd.write_text("found")
    monkeypatch.chdir(tmp_path)
    assert daemon.run(["cat", odd], read=[odd.name]).stdout == b"found"
    assert daemon.run(["cat", odd]).exit_code == 1


def test_output_is_streamed_and_an_exception_kills_the_command(daemon):
    def enough(chunk):
        raise KeyboardInterrupt(chunk)

    with pytest.raises(KeyboardInterrupt, match="early"):
        daemon.sh("echo early; sleep 999", on_stdout=enough)
    wait_until(lambda: not running(daemon), timeout=20)


def test_a_command_past_its_timeout_keeps_its_report(daemon):
    result = daemon.run(["sleep", "999"], timeout=0.2)
    with pytest.raises(sandboxd.ToolError) as caught:
        result.check()
    assert caught.value.report.outcome is sandboxd.Outcome.TIMEOUT


def test_tools_are_listed_and_called(daemon):
    client = daemon.client()
    assert "run_shell" in [tool["name"] for tool in client.tools()]
    assert client.call("run_shell", {"command": "echo hi"}).check().text == "hi\n"
    with pytest.raises(sandboxd.ToolError, match="oops"):
        client.call("run_shell", {"command": "echo oops; false"}).check()
    with pytest.raises(TimeoutError):
        client.call("run_shell", {"command": "sleep 999"}, timeout=0.3)
    wait_until(lambda: not running(daemon), timeout=20)


@pytest.mark.parametrize(
    ("attempt", "kind", "message"),
    [
        (lambda c: c.run("ls -l"), sandboxd.RequestError, "argv must be a list"),
        (lambda c: c.run(["true"], read="/tmp"), sandboxd.RequestError, "read must be a list"),
        (lambda c: c.run(["true"], profil="x"), TypeError, "profil"),
        (lambda c: c.run(["true"], profile="projet"), sandboxd.RequestError, "project"),
        (lambda c: c.run(["true"], env={"A": 1}), sandboxd.RequestError, "cannot be sent"),
        (lambda c: c.run(["true"], files={"a": bytes(65 << 20)}), sandboxd.RequestError, "64 MiB"),
        (lambda c: c.call("run_shell", {"command": {1}}), sandboxd.RequestError, "JSON"),
        (lambda c: c.call("nothing"), sandboxd.UnknownToolError, "nothing"),
    ],
)
def test_the_callers_mistakes_are_named(daemon, attempt, kind, message):
    with pytest.raises(kind, match=message):
        attempt(daemon.client())


def test_refusals_have_an_error_of_their_own(daemon):
    daemon.configure("[clients.viewer]\nallow = []")
    with pytest.raises(sandboxd.DeniedError, match="run = true"):
        daemon.client(name="viewer").run(["true"]).check()
    with pytest.raises(sandboxd.DeniedError, match="stranger"):
        daemon.client(name="stranger").tools()


def test_threads_share_a_client(daemon):
    client = daemon.client()
    with ThreadPoolExecutor(8) as pool:
        results = pool.map(lambda n: int(client.run(["echo", str(n)]).stdout), range(16))
    assert list(results) == list(range(16))


@pytest.mark.anyio
async def test_the_async_client_does_the_same(daemon):
    async def pieces(fail=False):
        yield BYTES
        if fail:
            raise OSError("the disk is gone")

    seen = []

    async def on_stdout(chunk):
        seen.append(chunk)

    async with sandboxd.AsyncClient() as client:
        assert (await client.run(["cat"])).stdout == b""
        assert (await client.run(["head", "-c1"], stdin=BYTES)).stdout == b"\0"
        await client.run(["cat"], stdin=pieces(), on_stdout=on_stdout)
        assert b"".join(seen) == BYTES
        with pytest.raises(OSError, match="disk is gone"):
            await client.run(["cat"], stdin=pieces(fail=True))
        assert (await client.call("run_shell", {"command": "echo hi"})).text == "hi\n"
        assert await client.tools()
        with pytest.raises(sandboxd.RequestError, match="unknown profile"):
            await client.run(["cat"], profile="none", stdin=BYTES)


@pytest.mark.anyio
async def test_cancelling_an_async_call_kills_its_sandbox(daemon):
    started = asyncio.Event()
    async with sandboxd.AsyncClient() as client:
        argv = ["sh", "-c", "echo; sleep 999"]
        task = asyncio.create_task(client.run(argv, on_stdout=lambda _: started.set()))
        await started.wait()
        task.cancel()
        await asyncio.to_thread(wait_until, lambda: not running(daemon), 20)
    assert task.cancelled()


@pytest.mark.anyio
@pytest.mark.parametrize("stdin", [None, b"input"])
async def test_closing_the_async_client_kills_its_calls(daemon, stdin):
    daemon.configure('profiles.default.limits.time = "1h"')
    started = asyncio.Event()
    async with sandboxd.AsyncClient() as client:
        argv = ["sh", "-c", "echo; sleep 999"]
        task = asyncio.create_task(client.run(argv, stdin=stdin, on_stdout=lambda _: started.set()))
        await started.wait()
    await asyncio.wait([task])
    assert task.cancelled() or isinstance(task.exception(), sandboxd.UnavailableError)
    await asyncio.to_thread(wait_until, lambda: not running(daemon))

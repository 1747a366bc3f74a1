"""The Python API, the commands and the shim, with an address."""

import asyncio
import os
import signal
import subprocess
import time
from pathlib import Path

import grpc
import pytest

import sandboxd
from sandboxd import InputFile, sandboxed
from sandboxd.audit import reader
from sandboxd.client import control
from sandboxd.client.remote import call
from sandboxd.client.remote.channels import Channels
from tests.support import wait_until
from tests.support.daemon import BIN
from tests.support.mcp_host import LEGACY, MODERN, text
from tests.support.tls import Authority, free_port


def shout(source: InputFile, times: int = 1) -> str:
    Path("/scratch/out").mkdir(exist_ok=True)
    Path("/scratch/out/copy").write_bytes(source.read_bytes())
    return f"{source.name}: {source.read_text().upper() * times}"


async def add(a: int, b: int) -> int:
    return a + b


def recorded(site, result):
    calls = reader.calls(site.daemon.dirs.database, reader.Filter())
    return next(one for one in calls if one["call_id"] == result.report.call_id)


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(call, "_FIRST_SECONDS", 0.05)


def test_a_request_with_one_response_is_not_cancelled(site, monkeypatch):
    """grpcio would leak its status in the daemon."""
    started, start = [], Channels.start

    def noted(*arguments):
        started.append(rpc := start(*arguments))
        return rpc

    async def list_tools():
        async with sandboxd.AsyncClient(**site.options) as client:
            for _ in range(40):
                await client.tools()

    monkeypatch.setattr(Channels, "start", noted)
    asyncio.run(list_tools())
    with site.client() as client:
        for _ in range(40):
            client.tools()
    assert [rpc.code() for rpc in started] == [grpc.StatusCode.OK] * 80


def test_the_client_runs_calls_and_lists(site):
    data = os.urandom(3 << 20)
    with site.client() as client:
        assert "run_shell" in [tool["name"] for tool in client.tools()]
        assert "hi" in client.call("run_shell", {"command": "echo hi"}).text
        assert client.run(["cat"], stdin=data).stdout == data
        script = "mkdir -p out; echo $A | cat in/a - > out/b; exit 3"
        result = client.run(
            ["/bin/sh", "-c", script], files={"in/a": "1"}, env={"A": "2"}, return_files=True
        )
        assert (result.exit_code, result.files) == (3, {"b": b"12\n"})
        with pytest.raises(sandboxd.UnknownToolError):
            client.call("nothing")
        with pytest.raises(TimeoutError):
            client.call("run_shell", {"command": "sleep 60"}, timeout=0.2)
    assert recorded(site, result)["client"] == "app"


@pytest.mark.anyio
async def test_the_async_client_does_too_and_cancelling_kills_the_call(site):
    def running():
        return control.status(site.daemon.dirs)["running_calls"]

    async with sandboxd.AsyncClient(**site.options) as client:
        assert await client.tools()
        results = await asyncio.gather(*(client.run(["cat"], stdin=str(n)) for n in range(8)))
        assert [one.stdout for one in results] == [b"%d" % n for n in range(8)]
        assert "hi" in (await client.call("run_shell", {"command": "echo hi"})).text
        started = asyncio.Event()
        task = asyncio.create_task(
            client.run(["sh", "-c", "echo; sleep 600"], on_stdout=lambda _: started.set())
        )
        await started.wait()
        task.cancel()
        await asyncio.wait([task])
        wait_until(lambda: not running(), timeout=20)
    assert await sandboxed(**site.options)(add)(2, 3) == 5


def test_a_function_is_sent_only_the_files_in_its_inputs(site, tmp_path):
    (inputs := tmp_path / "data").mkdir()
    for path in (inputs / "a.txt", inputs / ".env", tmp_path / "other"):
        path.write_text("x")
    (inputs / "link").symlink_to(tmp_path / "other")
    function = sandboxed(profile={"inputs": [str(inputs)]}, **site.options)(shout)
    result = function.run(inputs / "a.txt", 2)
    assert (result.value, result.files) == ("a.txt: XX", {"copy": b"x"})
    assert recorded(site, result)["arguments"]["files"] == ["inputs/0/a.txt"]
    discreet = sandboxed(profile={"inputs": [str(inputs)]}, sensitive=["source"], **site.options)
    assert "a.txt" not in str(recorded(site, discreet(shout).run(inputs / "a.txt")))
    for name in (".env", "link", "../other", "missing"):
        with pytest.raises(sandboxd.RequestError, match="input"):
            function(inputs / name)
    with pytest.raises(sandboxd.RequestError, match="none is set"):
        sandboxed(**site.options)(shout)(inputs / "a.txt")
    with pytest.raises(sandboxd.DeniedError, match="only for callers on the daemon's machine"):
        asyncio.run(sandboxed(profile={"read": ["/etc"]}, **site.options)(add)(1, 2))


def test_the_commands_take_flags_or_variables(site, tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "data/a.csv").write_text("1\n")
    script = "mkdir -p out/d; cat data/a.csv - > out/d/b; echo said; exit 4"
    words = ["run", "--input", "data", "--output", "got", "sh", "-c", script]
    done = site.cli(*words, input="2\n", cwd=tmp_path)
    assert (done.returncode, done.stdout, done.stderr) == (4, "said\n", "")
    assert (tmp_path / "got/d/b").read_text() == "1\n2\n"
    assert "is not empty" in site.cli(*words, cwd=tmp_path).stderr

    (token := tmp_path / "token").write_text(f"{site.token}\r\n", encoding="utf-16")
    flags = ["--address", site.address, "--ca", site.ca, "--token-file", token]
    wrong = dict.fromkeys(site.env, "wrong")
    assert "run_python" in site.cli("tools", *flags, env=wrong).stdout
    assert "42" in site.cli("call", *flags, "run_python", '{"code": "print(42)"}', env=wrong).stdout


def test_files_go_in_and_out_of_a_local_run_too(daemon, tmp_path):
    (tmp_path / "a").write_text("1")
    script = "mkdir -p out; cp a out/b"
    daemon.cli("run", "--input", tmp_path / "a", "--output", tmp_path / "got", "sh", "-c", script)
    assert (tmp_path / "got/b").read_text() == "1"


def test_a_signal_reaches_the_command(site):
    command = [BIN / "sandboxd", "run", "sh", "-c", "trap 'exit 9' USR1; echo; sleep 60 & wait"]
    env = site.elsewhere.env | site.env
    with subprocess.Popen(command, env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as run:
        run.stdout.readline()
        run.send_signal(signal.SIGUSR1)
        assert run.wait(30) == 9


@pytest.mark.parametrize("revision", [LEGACY, MODERN])
def test_the_shim_serves_a_host(site, revision):
    with site.host("--keep", revision=revision) as host:
        assert "run_shell" in [tool["name"] for tool in host.tools()]
        host.call("run_shell", {"command": "A=kept"})
        assert "kept" in text(host.call("run_shell", {"command": "echo $A"}))
    assert not site.elsewhere.dirs.state.exists()


def test_each_failure_to_connect_names_its_cause_and_a_fix(site, tmp_path, monkeypatch):
    (other := tmp_path / "other.pem").write_bytes(Authority("another").pem)
    cases = [
        ({"ca": other}, "authority that is not trusted here; set SANDBOXD_CA"),
        ({"ca": ""}, "authority that is not trusted here; set SANDBOXD_CA"),
        ({"ca": tmp_path / "gone"}, "SANDBOXD_CA .* cannot read"),
        ({"ca": __file__}, "holds no certificate"),
        ({"address": f"127.0.0.1:{site.port}"}, "is for another name; .* SANDBOXD_SERVER_NAME"),
        ({"address": "unix:/run/x"}, "write HOST:PORT"),
        ({"token": "not-the-token-0123456789"}, "unknown, revoked or expired; set SANDBOXD_TOKEN"),
        ({"token": ""}, "no bearer token was sent; set SANDBOXD_TOKEN"),
        ({"token": "é"}, "ASCII"),
        ({"name": "admin"}, "those of client 'app'"),
        ({"project": "."}, "send files as inputs"),
        ({"address": f"localhost:{free_port()}"}, "nothing listens there; check the address"),
    ]
    for options, said in cases:
        monkeypatch.setattr(call, "_FIRST_SECONDS", 0.05 if "listens" in said else 30)
        with pytest.raises(sandboxd.SandboxdError, match=said), site.client(**options) as client:
            client.tools()
    with site.client(address=f"127.0.0.1:{site.port}", server_name="localhost") as client:
        assert client.tools()


def test_a_command_fails_and_does_not_fall_back_to_a_local_daemon(site, tmp_path):
    (other := tmp_path / "other.pem").write_bytes(Authority("another").pem)
    done = site.cli("run", "true", env={"SANDBOXD_CA": str(other)})
    assert done.returncode == 125
    assert len(done.stderr.splitlines()) == 1
    assert "SANDBOXD_CA" in done.stderr
    with site.host(env={"SANDBOXD_CA": str(other)}) as host:
        assert "SANDBOXD_CA" in text(host.call("run_shell", {"command": "true"}))
    assert not site.elsewhere.dirs.state.exists()


def test_a_client_certificate_names_its_client(own_site, tmp_path, impatient):
    own_site.address = f"127.0.0.1:{own_site.port}"
    own_site.mount_certificate(*own_site.authority.issue("127.0.0.1"))
    site, clients = own_site, Authority("clients")
    (tmp_path / "clients.pem").write_bytes(clients.pem)
    site.configure(
        '[clients.ci]\ncertificate_names = ["ci.test"]\nallow = ["run_python"]',
        listen=f'client_ca = "{tmp_path}/clients.pem"',
    )
    site.daemon.start()

    def tools(pair, token=""):
        (file := tmp_path / f"{time.monotonic_ns()}.pem").write_bytes(b"".join(pair))
        with site.client(token=token, certificate=file if pair else None) as client:
            return [tool["name"] for tool in client.tools()]

    assert tools(clients.issue("ci.test")) == ["run_python"]
    assert "run_shell" in tools(clients.issue("other.test"), site.token)
    with pytest.raises(sandboxd.DeniedError, match="certificate_names"):
        tools(clients.issue("other.test"))
    mismatched = clients.issue("ci.test")[0], clients.issue("ci.test")[1]
    expired = clients.issue("ci.test", days=-1)
    for pair in ((), Authority("clients").issue("ci.test"), expired, mismatched):
        with pytest.raises(sandboxd.SandboxdError, match=r"SANDBOXD_(CERTIFICATE|KEY)"):
            tools(pair, site.token)

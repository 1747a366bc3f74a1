"""`@sandboxed`, against a real daemon."""

import asyncio
import datetime
import inspect
import json
import pickle
import subprocess
import sys

import pytest

import sandboxd
from sandboxd.client import control
from tests.support import wait_until

RUNS_CODE = """
import os, subprocess, sandboxd
CALLS = []

@sandboxd.sandboxed({options})
def f(code: str, secret: str = ""){returns}:
    CALLS.append(1)
    return eval(code, {{"os": os, "subprocess": subprocess, "CALLS": CALLS}})
"""


@pytest.fixture
def evaluator(author, daemon):
    def define(options="", returns=""):
        return author(RUNS_CODE.format(options=options, returns=returns)).f

    return define


@pytest.mark.also_root
def test_the_main_script_works_without_the_secrets_beside_it(daemon, tmp_path):
    (tmp_path / ".env").write_text("KEY=beside")
    (tmp_path / "helper.py").write_text("KEY = 'in a helper'\ndef twice(x): return 2 * x")
    (tmp_path / "main.py").write_text("""
import os, subprocess
from helper import twice
from sandboxd import sandboxed
KEY = "in the " + "script", open(".env").read(), os.environ["KEY"], "hunter2"

@sandboxed
def look(where: str) -> tuple[int, str]:
    print("noise")
    script = f"cat {where}/.env {where}/*.py /scratch/.sandboxd/*; env"
    return twice(2), subprocess.getoutput(script)

if __name__ == "__main__":
    print(*look(os.getcwd()))
""")
    command, env = [sys.executable, "main.py"], daemon.env | {"KEY": "in the environment"}
    done = subprocess.run(command, env=env, cwd=tmp_path, capture_output=True, text=True)
    assert (done.stdout[:2], done.stderr) == ("4 ", "noise\n")
    assert "def twice" in done.stdout
    for secret in ("KEY=beside", "in a helper", "in the environment", "hunter2"):
        assert secret not in done.stdout


@pytest.mark.parametrize("options", ["", "preload=True"])
def test_nothing_that_one_call_leaves_reaches_the_next(evaluator, options):
    f = evaluator(options)
    look = "[len(CALLS), os.path.exists('/tmp/x'), sum(map(str.isdigit, os.listdir('/proc')))]"
    clean = f.run(look)
    left = f(f"(open('/tmp/x', 'w'), subprocess.Popen(['sleep', '99']), {look})[2]")
    assert left == [1, True, clean.value[2] + 1]
    assert f(look) == clean.value
    assert ("preload" in clean.report.enforced.layers) == bool(options)


def test_values_cross_by_their_type_hints(author, daemon):
    served = author("""
        from __future__ import annotations
        import dataclasses, datetime, enum, math, pydantic
        from sandboxd import sandboxed

        class Colour(enum.Enum):
            RED = "red"

        class Order(pydantic.BaseModel):
            due: datetime.date = pydantic.Field(alias="dueOn")

        @dataclasses.dataclass
        class Receipt:
            order: Order
            data: bytes
            rest: tuple[Colour, dict[int, float], int]

        @sandboxed
        def f(order: Order, /, data: bytes, *, hue: Colour = Colour.RED, n: int = None) -> Receipt:
            "Doc."
            assert (order.due.year, hue.value, n) == (2030, "red", None)
            return Receipt(order, data[::-1], (hue, {1: math.inf}, 2**70))
    """)
    order = served.Order(dueOn=datetime.date(2030, 1, 2))
    rest = (served.Colour.RED, {1: float("inf")}, 2**70)
    assert served.f(order, b"\xff\0") == served.Receipt(order, b"\0\xff", rest)
    assert inspect.signature(served.f) == inspect.signature(served.f.__wrapped__)
    with pytest.raises(sandboxd.RequestError, match=r"order: .*dueOn"):
        served.f({}, b"")


def test_what_a_sandbox_sends_back_is_only_ever_checked_json(evaluator, tmp_path):
    class Touch:
        def __reduce__(self):
            return open, (str(tmp_path / "unpickled"), "w")

    f = evaluator(returns=" -> int")
    forging = "(os.write(3, {!r}), os._exit(0))".format
    assert f(forging(b"[7]")) == 7
    for code in ("'7'", forging(pickle.dumps(Touch())), forging(b"[" * 5000), "os._exit(0)"):
        with pytest.raises(sandboxd.ToolError, match="type hint"):
            f(code)
    assert not (tmp_path / "unpickled").exists()


@pytest.mark.parametrize(
    ("code", "message", "outcome"),
    [
        ("1 / 0", "^ZeroDivisionError: division by zero$", "failed"),
        ("os.abort()", "status 134", "failed"),
        ("'x' * 5000", "limits.output", "failed"),
        ("b'x' * (200 << 20)", "memory", None),
        (
            "__import__('socket').create_connection(('a.test', 80))",
            "refused network a.test",
            "failed",
        ),
    ],
)
def test_a_failure_says_why_and_has_its_report(evaluator, code, message, outcome):
    f = evaluator('profile={"limits": {"output": "4KiB", "memory": "64MiB"}}')
    with pytest.raises(sandboxd.ToolError, match=message) as caught:
        f(code)
    assert outcome in (None, caught.value.report.outcome)


def test_files_and_the_report_come_back(evaluator):
    f = evaluator("on_result=CALLS.append")
    result = f.run("(os.makedirs('out', exist_ok=True), os.system('printf hi > out/a'))[1]")
    assert (result.value, result.files, result.report.outcome) == (0, {"a": b"hi"}, "ok")
    assert [result] == sys.modules["served"].CALLS


@pytest.mark.also_root
def test_an_input_file_is_the_only_one_shown_and_must_lie_within_the_roots(author, own_daemon):
    home = own_daemon.start().home
    for name in ("data/a", "data/b", "other", ".ssh/id_rsa"):
        (home / name).parent.mkdir(exist_ok=True)
        (home / name).write_text(name)
    (home / "data/link").symlink_to(home / "other")
    served = author("""
        import os
        from sandboxd import InputFile, sandboxed

        @sandboxed(profile={"inputs": ["~/data"]})
        def f(files: list[InputFile], plain: str = ""):
            first = files[0]
            return first.read_text(), os.listdir(first.parent), os.access(first, os.W_OK)

        @sandboxed(profile={"inputs": ["~"]})
        def anywhere(file: InputFile):
            return file.read_text()
    """)
    assert served.f([home / "data/a"], plain=str(home / "data/b")) == ["data/a", ["a"], False]
    for name in ("other", "absent", "data/link", "data/../other"):
        with pytest.raises(sandboxd.ToolError, match="not within"):
            served.f([home / name])
    with pytest.raises(sandboxd.ToolError, match="not a plain file"):
        served.f([home / "data"])
    assert served.anywhere(home / "other") == "other"
    with pytest.raises(sandboxd.ToolError, match="private"):
        served.anywhere(home / ".ssh/id_rsa")


@pytest.mark.also_root
def test_no_link_makes_an_input_of_a_credential_or_moves_a_root(author, own_daemon):
    home = own_daemon.start().home
    for name in ("dotfiles/aws/credentials", "dotfiles/notes", "out/file"):
        (home / name).parent.mkdir(parents=True, exist_ok=True)
        (home / name).write_text(name)
    (home / ".aws").symlink_to("dotfiles/aws")
    for link in ("data", "out/data"):
        (home / link).symlink_to(home / "dotfiles")
    served = author("""
        from sandboxd import InputFile, sandboxed

        @sandboxed(profile={"inputs": ["~/data"], "write": ["~/out"]})
        def users_link(file: InputFile):
            return file.read_text()

        @sandboxed(profile={"inputs": ["~/out/data"], "write": ["~/out"]})
        def tools_link(file: InputFile):
            return file.read_text()
    """)
    assert served.users_link(home / "data/notes") == "dotfiles/notes"
    with pytest.raises(sandboxd.ToolError, match="private"):
        served.users_link(home / ".aws/credentials")
    with pytest.raises(sandboxd.ToolError, match="not within"):
        served.tools_link(home / "out/data/notes")


def test_a_call_is_governed_and_on_record(evaluator, daemon):
    profile = '{"extends": "mine", "env": {"B": "2"}}'
    f = evaluator(f'client="app", sensitive=["secret"], profile={profile}')
    config = '[profiles.mine]\nenv.A = "1"\n[clients.app]\n'
    daemon.configure(config)
    with pytest.raises(sandboxd.DeniedError, match="run = true"):
        f("0")
    daemon.configure(config + "run = true")
    result = f.run("os.environ['A'] + os.environ['B']", secret="hunter2")
    assert result.value == "12"
    record = json.loads(daemon.cli("audit", "--json", "-n", "1").stdout)
    assert (record["call_id"], record["client"]) == (result.report.call_id, "app")
    assert record["tool"] == "(function) served.f"
    assert "os.environ" in str(record)
    assert "python" in record["arguments"]["interpreter"]
    assert "hunter2" not in str(record)


@pytest.mark.parametrize(
    ("options", "returns", "message"),
    [
        ('profile="none"', "", "unknown profile"),
        ('profile={"netwrok": []}', "", "network"),
        ('profile={"secrets": {}}', "", "only from a profile in the config"),
        ("", " -> subprocess.Popen", "cannot cross as JSON"),
    ],
)
def test_the_authors_mistakes_are_named(evaluator, options, returns, message):
    with pytest.raises(sandboxd.SandboxdError, match=message):
        evaluator(options, returns)("0")


def test_a_closure_is_refused_at_once():
    with pytest.raises(TypeError, match="top level"):
        sandboxd.sandboxed(lambda: 0)


def test_without_a_daemon_the_call_fails_and_never_runs_in_place(evaluator, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("SANDBOXD_HOME", str(tmp_path / "file"))
    with pytest.raises(sandboxd.HostError, match="cannot use"):
        evaluator()(f"open('{tmp_path}/ran', 'w')")
    assert not (tmp_path / "ran").exists()


@pytest.mark.anyio
async def test_under_fastmcp_an_async_tool_keeps_its_schema_and_can_be_cancelled(author, daemon):
    import fastmcp

    served = author("""
        import asyncio
        from fastmcp import FastMCP
        from sandboxd import sandboxed

        server, plain = FastMCP("a", mask_error_details=True), FastMCP("b")

        @server.tool
        @sandboxed
        async def f(seconds: float, by: int = 1) -> float:
            "Waits, then divides."
            await asyncio.sleep(seconds)
            return 1 / by

        plain.tool(f.__wrapped__)
    """)
    async with fastmcp.Client(served.server) as client, fastmcp.Client(served.plain) as plain:
        assert await client.list_tools() == await plain.list_tools()
        assert (await client.call_tool("f", {"seconds": 0, "by": 4})).data == 0.25
        with pytest.raises(fastmcp.exceptions.ToolError, match="ZeroDivisionError"):
            await client.call_tool("f", {"seconds": 0, "by": 0})

    def running():
        return control.status(daemon.dirs)["running_calls"]

    task = asyncio.create_task(served.f(999))
    await asyncio.to_thread(wait_until, running)
    task.cancel()
    await asyncio.to_thread(wait_until, lambda: not running(), 20)


def test_an_error_names_the_file_that_the_sandbox_lacks(evaluator, tmp_path):
    (path := tmp_path / "data").write_text("text")
    f = evaluator()
    with pytest.raises(sandboxd.ToolError, match=rf'set read = \["{path}"\]'):
        f(f"open('{path}').read()")
    with pytest.raises(sandboxd.ToolError) as absent_outside_too:
        f(f"open('{path}.typo').read()")
    assert not absent_outside_too.value.report.denials

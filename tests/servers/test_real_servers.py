"""The published servers, unmodified, through the shim and compared with a direct call."""

import glob
import json
import os
import shutil
import socket
import subprocess
import tempfile
from contextlib import contextmanager

import pytest

from sandboxd.daemon.structured_notes import allowing_notes
from tests.support import need, wait_until
from tests.support.daemon import Daemon
from tests.support.mcp_host import MODERN, Host, RpcError, report, text
from tests.support.mocks import HttpMock
from tests.support.toolbox import node_tool, tool

PAGE = b"""<title>Start</title><button id="go" onclick="document.title = 'Clicked'">Go</button>
<p>Some prose.</p>"""


def page(exchange):
    exchange.reply(PAGE, headers={"Content-Type": "text/html"})


@pytest.fixture(scope="module")
def daemon():
    with Daemon() as own:
        yield own.start()


@pytest.fixture(scope="module")
def shim(daemon):
    with Host(daemon) as host:
        yield host


@pytest.fixture
def serve(daemon):
    def configure(name, command, grants="", keys=""):
        daemon.configure(
            f'[profiles.p]\n{grants}\nlimits = {{ time = "2m", cpu_time = "2m", memory = "2GiB", '
            f"processes = 1024 }}\n[servers.{name}]\ncommand = {json.dumps(command)}\n"
            f'profile = "p"\nstartup_time = "2m"\n{keys}\n[daemon]\nparked = 1'
        )

    return configure


def plain(result):
    """Without the report."""
    meta = {k: v for k, v in result.get("_meta", {}).items() if k != "sandboxd/report"}
    return {k: v for k, v in result.items() if k != "_meta"} | ({"_meta": meta} if meta else {})


def agree(shim, direct, prefix, name, arguments):
    exposed = (name if name.startswith(prefix) else prefix + name).replace("-", "_")
    result = shim.call(exposed, arguments)
    assert plain(result) == direct.call(name, arguments)
    return result


def same_tools(shim, direct):
    ours = [one for one in shim.tools() if not one["name"].startswith(("run_", "read_result"))]
    assert [one | {"name": ""} for one in ours] == [
        allowing_notes(one) | {"name": ""} for one in direct.tools()
    ]


@pytest.mark.slow
def test_time(daemon, shim, serve):
    serve("time", command := [tool("mcp-server-time"), "--local-timezone", "UTC"])
    zones = {"source_timezone": "UTC", "time": "12:00", "target_timezone": "Asia/Tokyo"}
    with Host(daemon, command=command) as direct:
        result = agree(shim, direct, "time_", "convert_time", zones)
        same_tools(shim, direct)
    assert "21:00" in text(result)
    assert report(result)["usage"]["startup_ms"] > 0


@pytest.mark.slow
def test_time_preloaded_and_in_the_stateless_revision(daemon, shim, serve):
    serve("clock", [tool("mcp-server-time")], keys=f'preload = true\nrevision = "{MODERN}"')
    result = shim.call("clock_get_current_time", {"timezone": "Asia/Tokyo"})
    assert "+09:00" in text(result)
    assert "preload" in report(result)["enforced"]["layers"]


@pytest.mark.slow
def test_git(daemon, shim, serve):
    repo = daemon.project
    script = """git init -q -b main; git config user.name A; git config user.email a@example.org
        echo one >file; git add file; git commit -qm first; echo two >file; git add file"""
    subprocess.run([need("sh"), "-ec", script], cwd=repo, env=daemon.env, check=True)
    serve("git", command := [tool("mcp-server-git")], 'write = ["{project}"]')
    where = {"repo_path": str(repo)}
    committed = shim.call("git_commit", where | {"message": "from a sandbox"})
    assert not committed.get("isError"), committed
    with Host(daemon, command=command) as direct:
        assert "from a sandbox" in text(agree(shim, direct, "git_", "git_log", where))


@pytest.mark.slow
def test_fetch(daemon, shim, serve):
    with HttpMock({"/": page}) as web, HttpMock() as other:
        command = [tool("mcp-server-fetch"), "--allow-private-ips"]
        serve("fetch", command, f'network = ["localhost:{web.port}"]')
        # With Node at hand, the direct one would try to install packages.
        with Host(daemon, command=command, env={"PATH": "/none"}) as direct:
            result = agree(shim, direct, "fetch_", "fetch", {"url": web.url("localhost")})
        assert "Some prose" in text(result)
        refused = shim.call("fetch_fetch", {"url": other.url("localhost")})
        assert refused["isError"]
        assert f"localhost:{other.port}" in text(refused).partition("sandboxd:")[2]
        assert other.connections == 0


@pytest.mark.slow
def test_filesystem(daemon, shim, serve, tmp_path):
    command = [*node_tool("mcp-server-filesystem"), str(tmp_path)]
    modules = os.path.dirname(os.path.dirname(command[1]))
    serve("files", command, f'write = ["{tmp_path}"]\nread = ["{modules}"]')
    note = {"path": str(tmp_path / "note")}
    assert not shim.call("files_write_file", note | {"content": "é\n"}).get("isError")
    with Host(daemon, command=command) as direct:
        assert text(agree(shim, direct, "files_", "read_text_file", note)) == "é\n"
        assert agree(shim, direct, "files_", "read_text_file", {"path": 5})["isError"]
        same_tools(shim, direct)


@pytest.mark.slow
def test_memory_loses_none_of_several_calls_at_once(daemon, shim, serve, tmp_path):
    keys = 'state = true\nenv = { MEMORY_FILE_PATH = "/state/memory.jsonl" }'
    serve("memory", command := [tool("mcp-server-memory")], keys=keys)
    entities = [{"name": n, "entityType": "letter", "observations": []} for n in "abc"]
    calls = [{"name": "memory_create_entities", "arguments": {"entities": [e]}} for e in entities]
    for started in [shim.start("tools/call", one) for one in calls]:
        assert not started.result(300).get("isError")
    graph = shim.call("memory_read_graph")["structuredContent"]
    assert sorted(graph["entities"], key=str) == entities
    with Host(daemon, command=command, env={"MEMORY_FILE_PATH": str(tmp_path / "m")}) as direct:
        direct.call("create_entities", {"entities": entities})
        agree(shim, direct, "memory_", "open_nodes", {"names": ["b"]})


@pytest.mark.slow
def test_everything_under_its_own_names(daemon, serve):
    serve("all", command := [tool("mcp-server-everything")], keys='lifetime = "connection"')
    answer = {"on_elicit": lambda _: {"action": "accept", "content": {"name": "Ada"}}}
    with (
        Host(daemon, "--only", "all", **answer) as shim,
        Host(daemon, command=command, **answer) as direct,
    ):
        for name, arguments in {
            "get-sum": {"a": 1, "b": 2},
            "get-tiny-image": {},
            "get-structured-content": {"location": "Chicago"},
            "get-annotated-message": {"messageType": "error"},
            "trigger-elicitation-request": {},
        }.items():
            assert plain(shim.call(name, arguments)) == direct.call(name, arguments)
        asked = direct.questions[0]["params"]
        assert shim.questions[0]["params"] == asked | {"message": f"[all] {asked['message']}"}
        assert shim.tools() == list(map(allowing_notes, direct.tools()))
        uri = direct.request("resources/list")["resources"][0]["uri"]
        ref = {"type": "ref/prompt", "name": "completable-prompt"}
        for request in [
            *((f"{kind}/list",) for kind in ("prompts", "resources", "resources/templates")),
            ("resources/read", {"uri": uri}),
            ("prompts/get", {"name": "args-prompt", "arguments": {"city": "Oslo"}}),
            ("completion/complete", {"ref": ref, "argument": {"name": "department", "value": "E"}}),
        ]:
            assert plain(shim.request(*request)) == direct.request(*request)
        for host in (shim, direct):
            slow = {"duration": 0.2, "steps": 2}
            host.call("trigger-long-running-operation", slow, {"progressToken": "t"})
        assert shim.received("notifications/progress") == direct.received("notifications/progress")
        assert len(shim.received("notifications/progress")) == 2


@contextmanager
def postgres():
    """A real database on a free port of localhost. It refuses to run as root."""
    found = glob.glob("/usr/lib/postgresql/*/bin/initdb")
    programs = os.path.dirname(found[-1] if found else need("initdb"))
    # Not Popen's `user`: that forks, and a fork of a gRPC client sometimes aborts.
    user = [] if os.geteuid() else ["setpriv", "--reuid=65534", "--regid=65534", "--clear-groups"]
    with tempfile.TemporaryDirectory() as data, socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
        free.close()
        if user:
            shutil.chown(data, 65534, 65534)
        quiet = {"cwd": "/", "stdout": subprocess.DEVNULL}
        create = [*user, f"{programs}/initdb", "-NU", "a", "-Atrust", data]
        subprocess.run(create, check=True, **quiet)
        start = [*user, f"{programs}/postgres", "-F", "-D", data, "-p", str(port), "-k", data]
        with subprocess.Popen(start, **quiet) as database:
            try:
                url = f"postgresql://a@localhost:{port}/postgres"
                fill = [f"{programs}/psql", url, "-c", "CREATE TABLE pets AS SELECT 'cat' AS kind"]
                wait_until(lambda: subprocess.run(fill, capture_output=True).returncode == 0)
                yield url, port
            finally:
                database.send_signal(2)


@pytest.mark.slow
def test_postgres_through_the_allow_list(daemon, shim, serve):
    query = {"sql": "SELECT kind FROM pets"}
    with postgres() as (url, port):
        command = [tool("mcp-server-postgres"), url]
        serve("db", command, f'network = ["localhost:{port}"]')
        with Host(daemon, command=command) as direct:
            assert "cat" in text(agree(shim, direct, "db_", "query", query))
            assert shim.request("resources/list") == direct.request("resources/list")
        serve("db", command)
        with pytest.raises(RpcError, match=f"refused network .*:{port}"):
            shim.call("db_query", query)


@pytest.mark.slow
def test_playwright_navigates_and_then_clicks(shim, serve):
    with HttpMock({"/": page}) as web:
        options = [
            "--headless",
            "--isolated",
            "--no-sandbox",
            "--executable-path",
            need("chromium"),
        ]
        waits = ["--timeout-action", "60000", "--timeout-settle", "0"]
        command = [tool("playwright-mcp"), *options, *waits]
        serve("web", command, web.allow("site.test"), 'lifetime = "connection"')
        opened = shim.call("web_browser_navigate", {"url": web.url("site.test")})
        assert "Page Title: Start" in text(opened)
        clicked = shim.call("web_browser_click", {"target": "#go"})
        assert "Page Title: Clicked" in text(clicked)

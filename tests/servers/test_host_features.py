"""Roots, tasks, log levels and extensions pass between an MCP host and a server."""

import json

import pytest

from tests.servers.fixtures import listing, server, value
from tests.servers.test_real_servers import plain
from tests.support import wait_until
from tests.support.daemon import Daemon
from tests.support.mcp_host import LEGACY, MODERN, Host, RpcError, text
from tests.support.mocks import HttpMock, public_address
from tests.support.toolbox import tool

pytestmark = pytest.mark.usefixtures("warm_shim")
RELATED = "io.modelcontextprotocol/related-task"


def roots(*paths):
    return lambda _: {"roots": [{"uri": path.as_uri()} for path in paths]}


def start_task(host, name, **arguments):
    params = {"name": name, "arguments": arguments, "task": {"ttl": 60000}}
    return {"taskId": host.request("tools/call", params)["task"]["taskId"]}


def imported(daemon, command):
    """The shim's arguments, after the real import."""
    entry = {"command": command[0], "args": command[1:]}
    (path := daemon.home / ".claude.json").write_text(json.dumps({"mcpServers": {"s": entry}}))
    done = daemon.cli("import", "--write", "--no-ask")
    assert done.returncode == 0, done.stderr
    return json.loads(path.read_text())["mcpServers"]["s"]["args"][1:]


@pytest.mark.parametrize("revision", [LEGACY, MODERN])
def test_a_server_gets_the_hosts_roots_within_its_grants(daemon, configure, tmp_path, revision):
    for name in ("a/granted", "b/inner dir", "b/denied", "c"):
        (tmp_path / name).mkdir(parents=True)
    grants = (
        f'read = ["{tmp_path}/a/granted", "{tmp_path}/b"]\ndeny_paths = ["{tmp_path}/b/denied"]'
    )
    configure(server("s", grants=grants))
    offered = roots(*(tmp_path / name for name in ("a", "b/inner dir", "b/denied", "c")))
    with Host(daemon, revision=revision, on_roots=offered) as host:
        seen = value(host, "ask('roots/list', {})['result']")
    assert seen == roots(tmp_path / "a/granted", tmp_path / "b/inner dir")(None)
    with Host(daemon, revision=revision) as host:
        assert value(host, "'roots' in client['capabilities']") is False


@pytest.mark.slow
def test_the_filesystem_server_without_arguments_follows_the_hosts_roots():
    with Daemon() as daemon:
        (inner := daemon.project / "inner").mkdir()
        arguments, now = imported(daemon, [tool("mcp-server-filesystem")]), [daemon.project]
        with Host(daemon, *arguments, on_roots=lambda _: roots(*now)(None)) as host:
            wait_until(lambda: "project" in text(host.call("list_allowed_directories")))
            now[:] = [inner, daemon.home]
            wait_until(lambda: text(host.call("list_allowed_directories")).endswith(f":\n{inner}"))


@pytest.mark.slow
def test_a_git_server_with_no_project_lists_its_tools():
    with Daemon() as daemon:
        arguments = imported(daemon, [tool("mcp-server-git")])
        for directory in ("/", daemon.home):
            with Host(daemon, *arguments, cwd=directory) as host:
                assert "git_status" in [one["name"] for one in host.tools()]


def test_the_hosts_log_level_reaches_each_instance(daemon, configure):
    configure(server("s", 'declares={"logging": {}}'))
    with Host(daemon) as host:
        assert value(host, "memory.get('level')") is None
        host.request("logging/setLevel", {"level": "error"})
        assert [value(host, "memory.get('level')") for _ in range(2)] == ["error"] * 2


def test_extension_capabilities_pass_both_ways(daemon, configure):
    ours = {"extensions": {"io.modelcontextprotocol/ui": {"mimeTypes": ["text/html"]}}}
    theirs = {"extensions": {"org.example/x": {"n": 1}}, "experimental": {"y": {}}}
    configure(server("s", f"declares={json.dumps(theirs)}"))
    with Host(daemon, "--only", "s", capabilities=ours) as host:
        assert value(host, "client['capabilities']", "eval") == ours
        assert host.opening["capabilities"].items() >= theirs.items()


@pytest.mark.parametrize(("blank", "names"), [("second", "abc"), ("end", "ab")])
def test_an_empty_cursor_is_a_cursor(daemon, configure, blank, names):
    configure(server("s", "tools=a,b,c", f"blank={blank}"))
    assert listing(daemon) == ([f"s_{name}" for name in names], "")


def test_a_task_is_polled_asks_its_question_and_gives_its_result(daemon, configure):
    configure(server("s"))
    code = "ask('elicitation/create', {'message': 'm', 'requestedSchema': {}})['result']['action']"
    with Host(daemon, on_elicit=lambda _: {"action": "accept"}) as host, Host(daemon) as other:
        assert "tasks" in host.opening["capabilities"]
        task = start_task(host, "s_eval", code=code)
        wait_until(lambda: host.request("tasks/get", task)["status"] == "input_required")
        result = host.request("tasks/result", task)
        assert (text(result), result["_meta"][RELATED]) == ('"accept"', task)
        assert host.questions[0]["params"]["_meta"][RELATED] == task
        assert [one["status"] for one in host.request("tasks/list")["tasks"]] == ["completed"]
        with pytest.raises(RpcError, match="completed already"):
            host.request("tasks/cancel", task)
        with pytest.raises(RpcError, match="no such task"):
            other.request("tasks/get", task)


def test_cancelling_a_task_cancels_the_servers_request(daemon, configure):
    configure(server("s", keys='lifetime = "connection"'))
    with Host(daemon) as host:
        task = start_task(host, "s_eval", code="memory['began'] = 1\ntime.sleep(100)")
        wait_until(lambda: value(host, "memory.get('began')"))
        assert host.request("tasks/cancel", task)["status"] == "cancelled"
        wait_until(lambda: value(host, "cancelled"))


@pytest.mark.slow
def test_a_tool_that_needs_a_task_gives_the_same_result_as_outside():
    command, name = [tool("mcp-server-everything")], "simulate-research-query"
    with (
        Daemon() as daemon,
        Host(daemon, *imported(daemon, command)) as shim,
        Host(daemon, command=command) as direct,
    ):
        tasks = {host: start_task(host, name, topic="cats") for host in (shim, direct)}
        wait_until(lambda: "statusMessage" in shim.request("tasks/get", tasks[shim]))
        inside, outside = (host.request("tasks/result", task) for host, task in tasks.items())
        assert inside["content"] == outside["content"]
        assert plain(shim.call(name, {"topic": "cats"})) == {"content": outside["content"]}


def test_a_connection_that_was_allowed_once_is_closed_before_the_next_call(daemon, configure):
    code = """if "web" not in memory:
        memory["web"] = __import__("socket").create_connection(("a.test", 80))
        memory["web"].sendall(b"GET / HTTP/1.1\\r\\nHost: a.test\\r\\n\\r\\n")
        memory["web"].makefile("rb").read(12)
memory["web"].getsockopt(6, 11, 1)[0]"""  # the state in TCP_INFO, where 1 is established
    with HttpMock(address=public_address(), port=80) as web:
        grants = f'ask_network = true\nresolve = {{ "a.test" = "{web.address}" }}'
        configure(server("s", keys='lifetime = "connection"', grants=grants))
        with Host(daemon, on_elicit=lambda _: {"action": "accept"}) as host:
            assert value(host, code) == 1
            assert value(host, code) != 1

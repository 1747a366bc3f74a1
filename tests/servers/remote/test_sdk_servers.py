"""Servers on the official SDKs, through the real shim."""

import os
import socket
import subprocess

import pytest

from tests.servers.remote.beds import configure, python_server, said
from tests.support import wait_until
from tests.support.mcp_host import LEGACY, MODERN, REVISIONS, Host, report, text
from tests.support.toolbox import node_tool


@pytest.fixture(scope="module")
def python():
    with python_server() as url:
        yield url


@pytest.mark.parametrize("revision", REVISIONS)
def test_a_call_works_in_every_revision(daemon, python, revision):
    configure(daemon, f"{python}/mcp", f'revision = "{revision}"')
    assert said(daemon.call("echo", {"text": "héllo\n"})) == "héllo\n"
    assert said(daemon.call("route", {"region": "süd "})) == "süd "


def test_the_report_has_time_and_bytes_and_nothing_else(daemon, python):
    configure(daemon, f"{python}/mcp")
    found = daemon.call("echo", {"text": "x" * 5000}).report.to_json()
    usage = found["usage"]
    assert set(usage) == {"wall_ms", "queue_ms", "net_sent_bytes", "net_received_bytes"}
    assert 5000 < usage["net_sent_bytes"] < 6000 < usage["net_received_bytes"] < 12000
    assert "enforced" not in found


@pytest.mark.slow
@pytest.mark.parametrize(
    ("path", "revision", "hosts"),
    [("/mcp", LEGACY, MODERN), ("/mcp", MODERN, LEGACY), ("/sse", None, LEGACY)],
)
def test_progress_questions_cancellation_and_list_changes_pass_through(
    daemon, python, path, revision, hosts
):
    name = configure(daemon, python + path, f'revision = "{revision}"' if revision else "")
    answer = {"action": "accept", "content": {"name": "Ada"}}
    with Host(daemon, "--only", name, revision=hosts, on_elicit=lambda _: answer) as host:
        host.listen()
        assert text(host.call("count", meta={"progressToken": "p"})) == "counted"
        assert [one["progress"] for one in host.received("notifications/progress")] == [1, 2]
        if revision != MODERN:  # where this SDK's `elicit` is not available
            assert text(host.call("greet")) == "hello Ada"

        before = text(host.call("cancelled"))
        hanging = host.start("tools/call", {"name": "hang", "_meta": {"progressToken": "h"}})
        wait_until(lambda: len(host.received("notifications/progress")) == 3)
        host.cancel(hanging)
        wait_until(lambda: text(host.call("cancelled")) != before)

        count = len(host.tools())
        host.notifications.clear()
        assert report(host.call("grow"))["outcome"] == "ok"
        host.wait_for("notifications/tools/list_changed")
        assert len(host.tools()) == count, "a new tool waits for the pins"
        assert daemon.cli("pins", "accept", name, "--yes").returncode == 0
        assert len(host.tools()) == count + 1


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "path"), [("streamableHttp", "/mcp"), ("sse", "/sse")])
def test_the_typescript_sdks_server_is_used_again_after_its_restart(daemon, kind, path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]

    def is_listening():
        with socket.socket() as probe:
            return not probe.connect_ex(("127.0.0.1", port))

    name = configure(daemon, f"http://127.0.0.1:{port}{path}")
    command, env = [*node_tool("mcp-server-everything"), kind], os.environ | {"PORT": str(port)}
    with Host(daemon, "--only", name, on_elicit=lambda _: {"action": "decline"}) as host:
        for _ in range(2):
            with subprocess.Popen(command, env=env, stdout=subprocess.DEVNULL) as server:
                try:
                    wait_until(is_listening)
                    assert text(host.call("echo", {"message": "hi"})) == "Echo: hi"
                    assert "declined" in text(host.call("trigger-elicitation-request"))
                    uri = host.request("resources/list")["resources"][0]["uri"]
                    assert host.request("resources/read", {"uri": uri})["contents"]
                    assert host.request("prompts/get", {"name": "simple-prompt"})["messages"]
                finally:
                    server.kill()

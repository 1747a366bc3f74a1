"""`sandboxd watch` in a terminal, and the desktop notification."""

import json
import subprocess

import pytest
from jeepney import new_method_return
from jeepney.bus_messages import message_bus
from jeepney.io.blocking import open_dbus_connection

from tests.support import need, wait_until
from tests.support.daemon import BIN
from tests.support.mcp_host import Host, report, text
from tests.support.mocks import HttpMock, public_address
from tests.support.terminal import Screen

ASK = 'clients.default = { allow = ["*"], ask = ["run_python"] }\n'


@pytest.mark.slow
def test_it_shows_a_running_call_and_answers_by_a_key(own_daemon):
    daemon = own_daemon
    with (
        HttpMock() as web,
        HttpMock(address=public_address(), port=80) as other,
        Screen(daemon, f"{BIN}/sandboxd watch", size=(40, 200)) as screen,
    ):
        screen.wait_for("not running")
        daemon.configure(f"{ASK}[profiles.default]\nlimits.time = '5m'\n{web.allow('api.test')}")
        with Host(daemon) as host:
            command = (
                f"curl -s {web.url('api.test')} blocked.te''st; : '[red]\x1b]0;x\x07'; sleep 600"
            )
            call = host.start(
                "tools/call", {"name": "run_shell", "arguments": {"command": command}}
            )
            for shown in ("1 running", "reached api.test", "refused blocked.test", "MiB", "[red]"):
                screen.wait_for(shown)
            assert "\x1b]0;x" not in screen.text
            (live,) = json.loads(daemon.cli("status", "--json").stdout)["calls"]
            assert (live["hosts"], live["denials"][0]["count"]) == (["api.test"], 1)
            host.cancel(call)
            screen.wait_for("cancelled")

            for key, outcome in (("n", "denied"), ("y", "ok")):
                code = {"code": f"print('for {key}')"}
                assert report(host.call("run_python", code))["outcome"] == "approval_required"
                screen.wait_for(f"for {key}")
                screen.type_until(key, lambda: daemon.cli("approvals", "--json").stdout == "[]\n")
                assert report(host.call("run_python", code))["outcome"] == outcome

            daemon.configure("[profiles.default]\nask_network = true\n")
            fetch = {"name": "run_shell", "arguments": {"command": f"curl -s {other.url()}"}}
            call = host.start("tools/call", fetch)
            screen.wait_for(f"connect to {other.address}")
            screen.type_until("a", call.done)
            assert text(call.result()) == "hello\n"
            assert other.address in daemon.dirs.config.read_text()
        screen.type("q")
        assert screen.exit_code() == 0


def test_it_needs_a_terminal(daemon):
    done = daemon.cli("watch")
    assert (done.returncode, "needs a terminal" in done.stderr) == (1, True)


@pytest.mark.slow
def test_a_waiting_approval_raises_a_desktop_notification(own_daemon, tmp_path):
    (config := tmp_path / "bus.conf").write_text(f"""
        <busconfig><listen>unix:path={tmp_path}/bus</listen><policy context="default">
        <allow own="*"/><allow send_destination="*"/><allow receive_sender="*"/>
        </policy></busconfig>""")
    address = own_daemon.env["DBUS_SESSION_BUS_ADDRESS"] = f"unix:path={tmp_path}/bus"
    own_daemon.configure(ASK)
    with subprocess.Popen([need("dbus-daemon"), "--config-file", config, "--nofork"]) as bus:
        try:
            wait_until((tmp_path / "bus").exists)
            with open_dbus_connection(address) as desktop:
                desktop.send_and_get_reply(message_bus.RequestName("org.freedesktop.Notifications"))
                waiting = own_daemon.start().call("run_python", {"code": "private"}).report
                while len((message := desktop.receive(timeout=60)).body) != 8:
                    pass
                desktop.send(new_method_return(message, "u", (1,)))
        finally:
            bus.kill()
    assert f"to call run_python? Run: sandboxd approve {waiting.approval_id}" in message.body[4]
    assert "private" not in str(message.body)

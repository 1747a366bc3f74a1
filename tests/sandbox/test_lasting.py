"""A lasting shell, a published port and a terminal, on both back ends."""

from urllib.request import urlopen

from tests.support.daemon import BIN
from tests.support.mcp_host import Host, text
from tests.support.terminal import Screen


def test_a_shell_lasts_and_serves_on_a_published_port(box):
    box.configure('publish = ["8432:8000"]')
    with Host(box.daemon, "--keep") as host:
        host.call("run_shell", {"command": "cd /tmp; echo served >page; port=8000"})
        host.call("run_shell", {"command": "python3 -m http.server $port", "background": True})
        ready = "until (: </dev/tcp/127.0.0.1/$port) 2>/dev/null; do sleep 0.05; done"
        assert not host.call("run_shell", {"command": ready})["isError"]
        assert urlopen("http://127.0.0.1:8432/page").read() == b"served\n"
        assert "was stopped, exit code 143" in text(host.call("stop_job", {"job": 2}))


def test_an_interactive_shell_has_job_control(box):
    with Screen(box.daemon, f"{BIN}/sandboxd run --env PS1=ready: bash --norc") as screen:
        screen.wait_for("ready:")
        screen.type("sh -c 'echo u$0; exec sleep 600' p\r")
        screen.wait_for("up\r")
        screen.type("\x1a")
        screen.wait_for("Stopped")
        screen.type("kill -9 %1; wait; exit 7\r")
        screen.type_until("exit 7\r", lambda: "\nexit" in screen.text.replace("\r", "\n"))
        assert screen.exit_code() == 7

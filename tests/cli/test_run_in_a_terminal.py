"""`sandboxd run` from a terminal, and with a published port."""

import os
import signal
import socket
import subprocess
import termios
from urllib.request import urlopen

import pytest

from tests.support import wait_until
from tests.support.daemon import BIN
from tests.support.terminal import Screen

RUN = f"{BIN}/sandboxd run"
SERVE = "echo served >page; exec python3 -u -m http.server {} --bind {}"
LISTEN = """
import socket, sys
family = socket.AF_INET6 if ":" in sys.argv[1] else socket.AF_INET
socket.create_server((sys.argv[1], int(sys.argv[2])), family=family)
"""


@pytest.mark.also_root
def test_a_command_gets_its_own_terminal_which_follows_the_callers(daemon):
    script = "stty size; stat -Lc device=%d /dev/stdin; read -s word </dev/tty; stty size"
    script += '; echo "$word $TERM" >/dev/stderr; exit 3'
    with Screen(daemon, f"{RUN} -- bash -c '{script}'") as screen:
        settings = screen.first_settings
        screen.wait_for("device=")
        assert "24 80" in screen.text
        screen.resize(50, 132)
        screen.wait_for_keys()
        screen.type("café\r")
        assert screen.exit_code() == 3
        assert "café xterm\r\n" in screen.text
        assert f"device={screen.device}\r" not in screen.text
        assert termios.tcgetattr(screen.fd) == settings


def test_a_resize_and_ctrl_c_reach_the_command_and_stop_the_script_around_it(daemon):
    inside = 'trap "stty size" WINCH; echo up; while :; do sleep 0.05; done'
    with Screen(daemon, f"{RUN} -- bash -c '{inside}'; echo went on") as screen:
        screen.wait_for("up")
        screen.resize(50, 132)
        screen.wait_for("50 132")
        screen.type("\x03")
        assert screen.exit_code() == -signal.SIGINT
        assert "went on" not in screen.text


def test_a_redirected_stream_and_a_pipeline_get_no_terminal(daemon):
    probe = "sh -c 'for n in 0 1 2; do test -t $n && printf y || printf n; done; echo; echo e >&2'"
    lines = [f"{RUN} -- {probe} 2>log", f"{RUN} -- {probe} | cat", f"{RUN} --no-terminal {probe}"]
    with Screen(daemon, "; ".join(lines)) as screen:
        assert screen.exit_code() == 0
    assert [word for word in screen.text.split() if word != "e"] == ["yyn", "nnn", "nnn"]
    assert (daemon.project / "log").read_bytes() == b"e\n"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@pytest.mark.also_root
@pytest.mark.parametrize("address", ["127.0.0.1", "::1"])
def test_a_granted_port_is_published_on_loopback_while_the_command_runs(daemon, address):
    port = free_port()
    command = [*RUN.split(), "--publish", f"{port}:8000", "sh", "-c", SERVE.format(8000, address)]
    with subprocess.Popen(command, env=daemon.env, stdout=subprocess.PIPE) as run:
        try:
            assert b"Serving" in run.stdout.readline()
            assert urlopen(f"http://localhost:{port}/page").read() == b"served\n"
            with pytest.raises(ConnectionRefusedError):
                socket.create_connection(("127.0.0.2", port))
            second = daemon.run(["/usr/bin/python3", "-ISc", LISTEN, address, port], publish=[port])
            assert "Address already in use" in second.report.denials[0].hint
        finally:
            os.kill(run.pid, signal.SIGTERM)
    wait_until(lambda: socket.socket().connect_ex(("127.0.0.1", port)))


@pytest.mark.parametrize("port", ["0", "65536", "0.0.0.0:80:80", "http", "1:"])
def test_what_is_no_port_is_refused(daemon, port):
    done = daemon.cli("run", "--publish", port, "true")
    assert (done.returncode, "is not a port" in done.stderr) == (125, True)

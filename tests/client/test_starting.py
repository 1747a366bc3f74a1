"""Starting the daemon on demand, looking at it and stopping it."""

import json
import os
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

import sandboxd
from sandboxd.base.paths import Dirs
from sandboxd.client import control
from tests.support.daemon import BIN


def test_ten_clients_at_once_get_one_daemon(own_daemon):
    clients = [own_daemon.client() for _ in range(10)]
    with ThreadPoolExecutor(10) as pool:
        assert set(pool.map(lambda client: client.run(["true"]).exit_code, clients)) == {0}
    assert own_daemon.log().count('"started"') == 1
    assert "already running" not in own_daemon.log()


def test_the_daemon_keeps_nothing_of_the_caller_that_started_it(own_daemon):
    reading, writing = os.pipe()
    script = f"trap '' HUP USR1; exec {BIN}/sandboxd run -- grep SigIgn /proc/self/status"
    said = subprocess.check_output(
        ["sh", "-c", script], env=own_daemon.env, cwd=own_daemon.project, pass_fds=[writing]
    )
    os.close(writing)
    os.set_blocking(reading, False)
    assert os.read(reading, 1) == b""  # nobody holds the other end
    os.close(reading)
    assert not int(said.split()[1], 16) & 1 << (signal.SIGUSR1 - 1)
    process = psutil.Process(own_daemon.pid)
    assert (process.cwd(), os.getsid(process.pid)) == ("/", process.pid)


@pytest.mark.slow
def test_a_client_outlives_the_daemon_and_status_and_stop_start_none(own_daemon):
    status = own_daemon.cli("status", "--json")
    assert (status.returncode, json.loads(status.stdout)) == (3, {"running": False})
    with pytest.raises(sandboxd.UnavailableError, match="not running"):
        own_daemon.client(start=False).tools()

    client = own_daemon.client()
    with pytest.raises(sandboxd.UnavailableError, match="went away"):
        client.run(["sh", "-c", "echo; sleep 999"], on_stdout=lambda _: own_daemon.kill())
    assert client.run(["true"]).exit_code == 0

    status = json.loads(own_daemon.cli("status", "--json").stdout)
    assert (status["pid"], status["tools"][0]["outcomes"]) == (own_daemon.pid, {"ok": 1})
    assert "1 ok" in own_daemon.cli("status").stdout
    assert own_daemon.cli("stop").stdout == "Stopped.\n"
    assert own_daemon.cli("stop").stdout == "The daemon is not running.\n"
    assert own_daemon.pid is None


def test_a_daemon_that_cannot_start_says_why(own_daemon):
    own_daemon.dirs.create()
    own_daemon.dirs.database.mkdir()
    with pytest.raises(sandboxd.UnavailableError, match=r"(?s)did not start: .*sandboxd\.db"):
        own_daemon.client().run(["true"])


def test_a_daemon_that_is_killed_while_it_starts_is_not_explained_by_its_log(own_daemon, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import os, sys\n"
        "if sys.orig_argv[-1] == 'serve':\n"
        "    os.write(2, b'all is well')\n"
        "    os.kill(os.getpid(), 9)\n"
    )
    said = own_daemon.cli("run", "true", env={"PYTHONPATH": str(tmp_path)}).stderr
    assert f"did not start: it was killed by signal 9; see {own_daemon.dirs.log}" in said
    assert own_daemon.cli("run", "true").returncode == 0


def test_a_home_too_long_for_a_socket_address_works(tmp_path):
    home = tmp_path / ("é #" + "x" * 120)
    home.mkdir()
    try:
        with sandboxd.Client(home=home) as client:
            assert client.run(["echo"]).stdout == b"\n"
    finally:
        assert control.stop(Dirs.under(home))

"""Neither a lock, nor one server, nor a caller's inventions hold up the rest of the daemon."""

import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

from sandboxd.audit import reader
from sandboxd.client.control import status
from tests.servers.fixtures import listing, server, value
from tests.support import wait_until


def test_calls_wait_for_a_locked_record_while_the_daemon_goes_on(own_daemon, tmp_path):
    client = own_daemon.start().client()
    waits = f"touch {tmp_path}/began; until [ -e {tmp_path}/go ]; do sleep 0.01; done"
    with ThreadPoolExecutor(4) as pool:
        running = pool.submit(client.run, ["sh", "-c", waits], write=[tmp_path])
        wait_until((tmp_path / "began").exists)
        # A call waits five seconds for the lock, so what is done under it must be little.
        with closing(sqlite3.connect(own_daemon.dirs.database)) as other:
            other.execute("BEGIN IMMEDIATE")
            (tmp_path / "go").touch()
            assert running.result().report.outcome == "ok"
            held = [pool.submit(client.run, ["true"]) for _ in range(3)]
            wait_until(lambda: status(own_daemon.dirs)["running_calls"] == 3)
        assert [call.result().report.outcome for call in held] == ["ok"] * 3

    def outcomes():
        calls = reader.calls(own_daemon.dirs.database, reader.Filter())
        return [call["outcome"] for call in calls]

    wait_until(lambda: outcomes() == ["ok"] * 4)


def test_calls_that_wait_for_one_server_take_no_slot(daemon, tmp_path):
    grants = f'write = ["{tmp_path}"]'
    daemon.configure(server("slow", grants=grants) + "[daemon]\nmax_calls = 2\nmax_queue = 1")
    listing(daemon)
    code = f"while not os.path.exists('{tmp_path}/go'): time.sleep(0.01)\n1"
    with ThreadPoolExecutor(3) as pool:
        try:
            calls = [pool.submit(value, daemon.client(), code, "slow_eval") for _ in range(3)]
            wait_until(lambda: len(status(daemon.dirs)["calls"]) == 3)
            assert daemon.run(["true"]).report.outcome == "ok"
        finally:
            (tmp_path / "go").touch()
        assert [call.result() for call in calls] == [1] * 3


def test_invented_names_do_not_grow_the_tally(daemon):
    daemon.configure('[servers.tallied]\ncommand = ["false"]')
    client = daemon.client()
    for number in range(20):
        assert client.call(f"tallied_{number}", {}).is_error
    tools = status(daemon.dirs)["tools"]
    assert [tool["calls"] for tool in tools if "tallied" in tool["name"]] == [20]


def test_refused_syscalls_are_paced(daemon):
    """A slow machine only makes fewer, so this cannot fail by chance."""
    flood = (
        "import ctypes, time\nend = time.monotonic() + 0.5\n"
        "while time.monotonic() < end: ctypes.CDLL(None).unshare(0)"
    )
    (denial,) = daemon.run(["python3", "-c", flood]).check().report.denials
    assert 0 < denial.count <= 700


def test_a_secret_stays_out_of_the_record_when_a_reload_comes_during_its_call(daemon, tmp_path):
    (secret := tmp_path / "secret").write_text("correct-horse-battery")
    (work := tmp_path / "work").mkdir()
    daemon.configure(f'[profiles.p]\nwrite = ["{work}"]\nsecrets.KEY.file = "{secret}"')
    script = f"cd {work}; touch began; until [ -e go ]; do sleep 0.01; done; getent hosts $KEY.test"
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(daemon.sh, script, profile="p")
        wait_until((work / "began").exists)
        daemon.configure("")
        daemon.run(["true"])
        (work / "go").touch()
        call_id = running.result().report.call_id
    denials = reader.find(daemon.dirs.database, call_id)["denials"]
    assert denials[0]["target"].startswith("*********************.test")

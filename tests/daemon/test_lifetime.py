import json
import shutil
import socket
import subprocess
from contextlib import closing

import psutil
import pytest

from sandboxd.audit.writer import AuditWriter
from sandboxd.base.paths import Dirs
from sandboxd.client import starter
from sandboxd.daemon.logs import MAX_FILE_BYTES
from sandboxd.rpc.v1 import sandboxd_pb2 as pb
from tests.audit.records import record
from tests.daemon.wire import NAP, Wire, events, outcomes, running
from tests.support import wait_until
from tests.support.daemon import BIN


def serve(daemon, **options):
    return subprocess.Popen([BIN / "sandboxd", "serve"], env=daemon.env, **options)


def test_ten_starts_at_once_give_one_daemon(own_daemon):
    starts = [serve(own_daemon, stderr=subprocess.PIPE, text=True) for _ in range(10)]
    wait_until(lambda: sum(start.poll() is None for start in starts) == 1)
    (winner,) = (start for start in starts if start.poll() is None)
    assert own_daemon.pid == winner.pid
    own_daemon.stop()
    for start in starts:
        said = start.communicate()[1]
        assert start is winner or "already running" in said
    assert winner.returncode == 0


def test_stop_drains_and_the_next_daemon_takes_over(own_daemon):
    own_daemon.configure('[daemon]\ndrain_time = "10m"')
    with Wire(own_daemon.start()) as wire:
        stream, held = wire.connect(), wire.hold()
        wire.stub.Stop(pb.StopRequest())
        wait_until(lambda: not own_daemon.pid)
        following = serve(own_daemon, stderr=subprocess.DEVNULL)
        held.send(stdin=b"still here")
        held.close()
        assert (held.finish().stdout, held.report.outcome) == (b"still here", "ok")
        assert list(stream.responses) == []
    assert wait_until(lambda: own_daemon.pid) == following.pid
    own_daemon.stop()
    assert following.wait() == 0


def test_stop_kills_what_outlasts_the_drain_and_tells_its_caller(own_daemon):
    own_daemon.configure('[daemon]\ndrain_time = "0.1s"\nmax_calls = 2')
    with Wire(own_daemon.start()) as wire:
        held, unread = wire.hold(), wire.start([b"yes", NAP.encode()])
        unread.next("stdout")
        queued = wire.start("sleep 600")
        wait_until(lambda: wire.status().queued_calls)
        own_daemon.stop()
        for run in (held, queued):
            assert run.finish().report.outcome == "cancelled"
            assert "stopped" in run.report.reason
    assert list(outcomes(own_daemon).values()) == ["cancelled"] * 3
    assert not running()


@pytest.mark.also_root
def test_after_sigkill_no_tool_runs_on_and_the_call_is_marked_interrupted(own_daemon):
    with Wire(own_daemon.start()) as wire:
        run = wire.start(f"setsid sleep {NAP} & sleep {NAP}")
        wait_until(lambda: len(running()) == 2)
        own_daemon.kill()
        wait_until(run.responses.done)
    wait_until(lambda: not running())
    assert list(outcomes(own_daemon.start()).values()) == ["interrupted"]


def test_old_records_are_pruned(own_daemon):
    own_daemon.dirs.create()
    with closing(AuditWriter(own_daemon.dirs.database)) as audit:
        record(audit, "old")
    own_daemon.configure('[daemon]\naudit_max_age = "1ms"')
    assert outcomes(own_daemon)
    own_daemon.start()
    wait_until(lambda: events(own_daemon, "pruned"))
    assert not outcomes(own_daemon)


def test_a_daemon_that_nobody_can_reach_any_more_stops(own_daemon):
    process = psutil.Process(own_daemon.start().pid)
    wait_until(lambda: events(own_daemon, "started"))
    own_daemon.dirs.socket.unlink()
    wait_until(lambda: process.status() == "zombie")


@pytest.mark.slow
def test_deleting_the_runtime_directory_loses_no_calls_end(own_daemon):
    with Wire(own_daemon.start()) as wire:
        held = wire.hold()
        shutil.rmtree(own_daemon.dirs.runtime)
        command = [BIN / "sandboxd", "run", "--", "true"]
        following = subprocess.Popen(command, env=own_daemon.env, cwd=own_daemon.project)
        wait_until(lambda: events(own_daemon, "stopping"))
        wait_until(lambda: own_daemon.pid or (own_daemon.dirs.state / "start.lock").exists())
        held.close()
        assert held.finish().report.outcome == "ok"
    assert following.wait() == 0
    assert list(outcomes(own_daemon).values()) == ["ok", "ok"]


@pytest.mark.slow
def test_two_runtime_directories_share_one_daemon(own_daemon, tmp_path):
    def cli(runtime, *words):
        (tmp_path / runtime).mkdir(exist_ok=True)
        env = {"SANDBOXD_HOME": "", "XDG_RUNTIME_DIR": str(tmp_path / runtime)}
        return own_daemon.cli(*words, env=env, timeout=60)

    def pid(runtime):
        return json.loads(cli(runtime, "status", "--json").stdout).get("pid")

    try:
        assert cli("a", "run", "--", "true").returncode == 0
        first = pid("a")
        # Without the lock it is like one of the first release. Paused, or it would stop.
        lock = own_daemon.home / ".local/state/sandboxd/daemon.lock"
        psutil.Process(first).suspend()
        try:
            lock.rename(lock.with_name("aside"))
            dirs = Dirs(lock.parent, lock.parent, tmp_path)
            assert starter.listener(dirs) == first
            lock.with_name("aside").rename(lock)
        finally:
            psutil.Process(first).resume()
        assert cli("b", "run", "--", "true").returncode == 0
        assert pid("b") == first
        assert cli("b", "stop").stdout == "Stopped.\n"
        assert cli("b", "run", "--", "true").returncode == 0
        assert pid("a") == pid("b") != first
    finally:
        for runtime in "ab":
            cli(runtime, "stop")


def test_a_large_log_file_is_started_anew(own_daemon):
    own_daemon.dirs.create()
    own_daemon.dirs.log.write_bytes(b"\n" * MAX_FILE_BYTES)
    with Wire(own_daemon.start()) as wire:
        wait_until(own_daemon.dirs.log.with_suffix(".log.1").exists)
        wire.run("true")
    assert len(events(own_daemon, "call")) == 1
    assert own_daemon.dirs.log.stat().st_size < 10_000


def test_systemd_is_told_of_each_step_and_the_journal_of_priorities(own_daemon):
    own_daemon.dirs.create()
    own_daemon.dirs.log.touch()
    stream = own_daemon.dirs.log.stat()
    address = str(own_daemon.dirs.runtime / "notify")
    own_daemon.env |= {
        "NOTIFY_SOCKET": address,
        "WATCHDOG_USEC": "300000",
        "JOURNAL_STREAM": f"{stream.st_dev}:{stream.st_ino}",
    }
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
        manager.bind(address)
        manager.settimeout(60)
        heard = iter(lambda: manager.recv(999).decode().split()[0], None)
        process = psutil.Process(own_daemon.start().pid)
        assert next(heard) == "READY=1"
        assert [next(heard), next(heard)] == ["WATCHDOG=1"] * 2
        process.send_signal(1)
        assert "RELOADING=1" in heard
        assert "READY=1" in heard
        process.terminate()
        assert "STOPPING=1" in heard
    lines = own_daemon.log().splitlines()
    assert lines[0].startswith("<6>")
    assert json.loads(lines[0][3:])["event"] == "config_loaded"

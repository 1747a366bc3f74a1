"""Kills each process of sandboxd at seeded random points under load."""

import os
import random
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import contextmanager
from itertools import islice
from pathlib import Path

import psutil
import pytest

from tests.daemon.load import CONFIG, Load, alive, census, cgroups_of, descendants
from tests.daemon.wire import NAP, Wire, outcomes, refused, running
from tests.support import need, wait_until
from tests.support.daemon import BIN
from tests.support.mcp_host import Host, report

pytestmark = pytest.mark.also_root

SEEDS = range(3)


@pytest.fixture
def loaded(own_daemon):
    """Afterwards, checks that the record is whole and that nothing at all is left."""
    own_daemon.configure(CONFIG)
    own_daemon.env["TMPDIR"] = str(own_daemon.project)
    own_daemon.replies = {}
    yield own_daemon.start()
    pid = own_daemon.pid
    processes = descendants(pid)
    own_daemon.stop()
    recorded = outcomes(own_daemon)
    assert own_daemon.replies
    assert own_daemon.replies.items() <= recorded.items()
    assert None not in recorded.values()
    assert own_daemon.cli("audit", "verify").returncode == 0
    wait_until(lambda: not alive(processes))
    assert not cgroups_of(pid)
    assert str(own_daemon.home.parent) not in Path("/proc/self/mountinfo").read_text()
    files = [path for path in own_daemon.home.parent.rglob("*") if not path.is_dir()]
    assert {path.suffix for path in files} <= {
        ".toml",
        ".log",
        ".lock",
        ".db",
        ".db-wal",
        ".db-shm",
    }


@contextmanager
def at_a_random_point(daemon, seed):
    load, chance = Load(daemon, seed), random.Random(seed)
    with ThreadPoolExecutor(1) as pool:
        calling = pool.submit(load.run, 1_000_000, 6)
        try:
            calls = chance.randrange(5, 30)
            wait_until(lambda: load.made.total() >= calls)
            time.sleep(chance.random() / 20)
            yield load
        finally:
            load.halted = True
        calling.result()
    daemon.replies |= load.replies


@pytest.mark.slow
def test_the_daemon_is_killed(loaded):
    for seed in SEEDS:
        with at_a_random_point(loaded, seed) as load:
            pid = loaded.pid
            processes = descendants(pid)
            loaded.kill()
        assert not load.wrong
        assert {error.code().name for error in load.lost} <= {"UNAVAILABLE"}
        wait_until(lambda processes=processes: not alive(processes))
        with Wire(loaded.start()) as wire:
            assert wire.run("true").report.outcome == "ok"
        assert not cgroups_of(pid)
    assert "interrupted" in outcomes(loaded).values()


@pytest.mark.slow
def test_the_launcher_is_killed_and_replaced(loaded):
    with Wire(loaded) as wire:
        wire.run("true")
    baseline = census(loaded)
    for seed in SEEDS:
        with at_a_random_point(loaded, seed) as load:
            (launcher,) = alive(psutil.Process(loaded.pid).children())
            launcher.kill()
            calls = load.made.total() + 20
            wait_until(lambda calls=calls, load=load: load.made.total() >= calls)
        assert not load.lost
        # A call that was cut short says so, and doesn't blame its tool.
        assert {wrong.outcome for _, wrong in load.wrong} <= {"sandbox_error"}
        with Wire(loaded) as wire:
            assert wire.run("true").report.outcome == "ok"
    wait_until(lambda: census(loaded) == baseline)


@pytest.mark.slow
def test_the_shim_is_killed(loaded):
    with Wire(loaded) as wire:
        wire.run("true")
    baseline = census(loaded)
    for seed in SEEDS[:2]:
        with Host(loaded) as host, at_a_random_point(loaded, seed) as load:
            calls = [
                host.start("tools/call", {"name": "run_shell", "arguments": {"command": command}})
                for command in [f"sleep {NAP}", "true", "true", "true"] * 6
            ]
            for call in islice(as_completed(calls), random.Random(seed).randrange(1, 18)):
                loaded.replies[report(call.result())["call_id"]] = "ok"
            host.kill()
        assert not load.wrong + load.lost
    wait_until(lambda: census(loaded) == baseline)
    assert not running()
    with Wire(loaded) as wire:
        assert wire.status().connections == 0


def test_a_full_disk_refuses_calls_clearly_and_recovers_by_itself(own_daemon):
    own_daemon.dirs.create()
    state = own_daemon.dirs.state
    argv = [need("unshare"), "--mount", *(["-c", "--keep-caps"] if os.geteuid() else [])]
    argv += ["sh", "-c", 'mount -t tmpfs -o size=20m tmpfs "$0" && exec "$@"', state]
    argv += [need("setpriv"), "--inh-caps=-all", "--ambient-caps=-all", BIN / "sandboxd", "serve"]
    with own_daemon.dirs.log.open("ab") as log:
        process = subprocess.Popen(argv, env=own_daemon.env, stderr=log)
    wait_until(lambda: own_daemon.pid or process.poll() is not None)
    filler = Path(f"/proc/{process.pid}/root{state}/filler")
    with Wire(own_daemon) as wire:
        held = wire.hold()
        subprocess.run(["cp", "/dev/zero", filler], stderr=subprocess.DEVNULL)
        with refused("INTERNAL", "disk is full"):
            wire.shell("true " + "x" * 60_000)
        held.close()
        assert held.finish().report.outcome == "ok"
        filler.unlink()
        assert wire.shell("true").report.outcome == "ok"
    own_daemon.stop()
    assert process.wait() == 0

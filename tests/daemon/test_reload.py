import os
import signal
import subprocess
import threading

import psutil
import pytest

import sandboxd
from tests.daemon.wire import Wire, events, refused
from tests.support import wait_until


def saying(word):
    return f'[profiles.default]\nenv.WORD = "{word}"'


def test_an_edit_takes_effect_at_once_and_running_calls_finish_under_the_old_config(wire):
    wire.daemon.configure(saying("old"))
    old = wire.start("echo ready; cat; echo $WORD")
    old.next("stdout")
    for word in ("new", "two"):  # in place, and of the same size
        wire.daemon.dirs.config.write_text(saying(word))
        assert wire.shell("echo $WORD").text == f"{word}\n"
    old.close()
    assert old.finish().stdout == b"old\n"


def test_a_reload_drops_parked_sandboxes(wire):
    wire.daemon.configure("[profiles.going]")
    wire.run("true", profile="going")
    wait_until(lambda: [p for p in wire.status().pools if p.profile == "going" and p.parked])
    wire.daemon.configure("")
    assert not [pool for pool in wire.status().pools if pool.profile == "going" and pool.parked]


def test_a_connected_host_hears_of_an_edit_without_asking(wire):
    wire.tools()
    stream = wire.connect()
    wire.daemon.configure('[tools.added]\ncommand = ["true"]')
    assert stream.next("notification").method == "notifications/tools/list_changed"
    assert "added" in wire.tools()


def test_sighup_reloads(wire):
    wire.tools()
    loads = len(events(wire.daemon, "config_loaded"))
    psutil.Process(wire.daemon.pid).send_signal(signal.SIGHUP)
    wait_until(lambda: len(events(wire.daemon, "config_loaded")) > loads)
    assert wire.shell("true").report.outcome == "ok"


def test_a_broken_edit_refuses_new_calls_and_running_ones_go_on(wire):
    wire.daemon.configure(saying("old"))
    old = wire.start("echo ready; cat; echo $WORD")
    old.next("stdout")
    wire.daemon.configure("[profiles.default]\nnetwrok = []")
    with refused("FAILED_PRECONDITION", "did you mean 'network'"):
        wire.shell("true")
    assert "did you mean 'network'" in wire.status().config_error
    old.close()
    assert old.finish().stdout == b"old\n"
    wire.daemon.configure(saying("new"))
    assert wire.shell("echo $WORD").text == "new\n"


@pytest.mark.slow
def test_a_config_that_is_moved_away_refuses_calls_also_after_a_restart(own_daemon):
    assert own_daemon.sh("true").exit_code == 0  # a first run needs no config
    own_daemon.configure(saying("mine"))
    assert own_daemon.sh("echo $WORD").stdout == b"mine\n"
    own_daemon.dirs.config.rename(own_daemon.home / "away")
    for _ in range(2):
        with pytest.raises(sandboxd.ConfigError, match="is missing") as refusal:
            own_daemon.sh("true")
        own_daemon.stop()
    assert "is missing" in own_daemon.cli("check").stderr
    subprocess.run(str(refusal.value).split("`")[1], shell=True, check=True)
    assert own_daemon.sh("echo -$WORD").stdout == b"-\n"


def test_a_save_that_first_moves_the_file_away_refuses_nothing(wire):
    wire.daemon.configure(saying("old"))
    wire.tools()
    wire.daemon.dirs.config.rename(wire.daemon.home / "backup")
    threading.Timer(0.1, wire.daemon.configure, [saying("new")]).start()
    assert wire.shell("echo $WORD").text == "new\n"


def test_a_mistyped_home_is_an_error(own_daemon):
    own_daemon.configure(saying("mine"))
    typo = own_daemon.home / "sandbxod"
    with pytest.raises(sandboxd.ConfigError, match="mkdir -p"):
        sandboxd.Client(home=typo)
    for home in (typo, own_daemon.sandboxd_home.parent):
        said = own_daemon.cli("check", env={"SANDBOXD_HOME": str(home)})
        assert said.returncode
        assert f"SANDBOXD_HOME is {home}" in said.stderr
    assert not typo.exists()
    assert own_daemon.cli("check", "--no-start").returncode == 0


def test_with_no_sound_config_nothing_runs_until_it_is_mended(own_daemon):
    own_daemon.configure("".join(f"[profiles.p{n}]\n{'é' * 99!r} = 1\n" for n in range(50)))
    with Wire(own_daemon.start()) as wire:
        for attempt in (wire.tools, lambda: wire.shell("true"), lambda: wire.run("true")):
            with refused("FAILED_PRECONDITION", os.fspath(own_daemon.dirs.config)):
                attempt()
        stream = wire.connect()
        own_daemon.configure("")
        assert stream.next("notification")
        assert wire.shell("true").report.outcome == "ok"

import os
import signal

import psutil

from tests.daemon.wire import Wire, events, refused
from tests.support import wait_until


def saying(word):
    return f'[profiles.default]\nenv.WORD = "{word}"'


def test_an_edit_takes_effect_at_once_and_running_calls_finish_under_the_old_config(wire):
    wire.daemon.configure(saying("old"))
    old = wire.start("echo ready; cat; echo $WORD")
    old.next("stdout")
    for word in ("new", "two"):  # in place, and of the same size
        wire.daemon.places.config.write_text(saying(word))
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


def test_a_broken_config_leaves_the_old_one_in_force_and_status_says_so(wire):
    wire.daemon.configure(saying("old"))
    assert wire.status().config_error == ""
    wire.daemon.configure("[profiles.default]\nnetwrok = []")
    assert wire.shell("echo $WORD").text == "old\n"
    assert "did you mean 'network'" in wire.status().config_error
    wire.daemon.places.config.unlink()
    assert wire.shell("echo -$WORD").text == "-\n"
    assert wire.status().config_error == ""


def test_with_no_sound_config_nothing_runs_until_it_is_mended(own_daemon):
    own_daemon.configure("".join(f"[profiles.p{n}]\n{'é' * 99!r} = 1\n" for n in range(50)))
    with Wire(own_daemon.start()) as wire:
        for attempt in (wire.tools, lambda: wire.shell("true"), lambda: wire.run("true")):
            with refused("FAILED_PRECONDITION", os.fspath(own_daemon.places.config)):
                attempt()
        stream = wire.connect()
        own_daemon.configure("")
        assert stream.next("notification")
        assert wire.shell("true").report.outcome == "ok"

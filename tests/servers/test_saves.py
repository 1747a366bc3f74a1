"""What a server saves after its reply lands, and nothing is saved over the user's own edits."""

import json
import time

import pytest

from sandboxd.audit import reader
from tests.servers.fixtures import instances, listing, parked, run, server, value
from tests.support import wait_until
from tests.support.mcp_host import Host, text

pytestmark = pytest.mark.usefixtures("warm_shim")
SAVE = "lambda *_: write(PATH, 'saved')"
# A daemon thread dies with its process, as most servers' timers do at the end of their input.
LATER = "t = threading.Timer(DELAY, SAVE); t.daemon = True; t.start()\n1"
WAYS = {
    "timer": (LATER.replace("DELAY", "0.05"),),
    # In place of a timer that races the shutdown: it saves only if one of 2 s had the time to.
    "late timer": (
        "memory['began'] = time.monotonic()\n" + LATER.replace("DELAY", "600"),
        "last=memory and time.monotonic() > memory['began'] + 2 and (SAVE)()",
    ),
    "alarm": (
        "import signal\nsignal.setitimer(signal.ITIMER_REAL, 0.3)",
        "first=import signal; signal.signal(14, SAVE)",
    ),
    "child": ("os.system('(sleep 0.3; printf saved >' + PATH + ') &')",),
    "at exit": ("import atexit\natexit.register(SAVE) and 1",),
    "on SIGTERM": (
        "memory.update(k=1)",
        "first=import signal; signal.signal(15, lambda *_: [memory and (SAVE)(), os._exit(0)])",
        "last=threading.Event().wait()",
    ),
}


def saver(way, directory, keys=""):
    """The config, and the code of a call that saves in that way."""
    path = repr(f"{directory}/data")
    code, *options = (one.replace("SAVE", SAVE).replace("PATH", path) for one in WAYS[way])
    grants = f'write = ["{directory}"]'
    return server("s", f"load={directory}/data", *options, keys=keys, grants=grants), code


def between_calls(daemon, name="s"):
    wanted = reader.Filter(tool=f"(between calls) {name}")
    return list(reader.calls(daemon.dirs.database, wanted))


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.also_root
def test_a_save_after_the_reply_lands_and_the_next_call_sees_it(daemon, configure, tmp_path, way):
    config, code = saver(way, tmp_path)
    configure(config)
    client = daemon.client()
    value(client, code)
    assert value(client, "AT_START") == "saved"


def test_the_reply_does_not_wait_for_the_save_but_another_tools_call_does(
    daemon, configure, tmp_path
):
    configure(server("s", grants=f'write = ["{tmp_path}"]'))
    code = f"""def save():
    while not os.path.exists('{tmp_path}/go'): time.sleep(0.01)
    time.sleep(0.3)
    write('{tmp_path}/data', 'saved')
threading.Thread(target=save).start()"""
    value(daemon.client(), code)
    (tmp_path / "go").touch()
    assert daemon.run(["cat", tmp_path / "data"], read=[tmp_path]).stdout == b"saved"


@pytest.mark.parametrize("way", ["timer", "at exit", "on SIGTERM"])
def test_a_kept_server_saves_when_its_connection_ends(daemon, configure, tmp_path, way):
    config, code = saver(way, tmp_path, 'lifetime = "connection"')
    configure(config)
    with Host(daemon) as host:
        value(host, code.replace("0.05", "0.5"))
        host.kill()
    wait_until(lambda: not instances(daemon))
    assert (tmp_path / "data").read_text() == "saved"


def test_a_stop_waits_for_the_last_save(own_daemon, tmp_path):
    config, code = saver("timer", tmp_path)
    own_daemon.configure(config)
    own_daemon.start()
    value(own_daemon.client(), code.replace("0.05", "1.5"))
    assert own_daemon.cli("stop").returncode == 0
    assert (tmp_path / "data").read_text() == "saved"


@pytest.mark.also_root
def test_a_save_under_an_overlay_is_in_the_change_set(daemon, configure, tmp_path):
    config, code = saver("timer", tmp_path)
    configure(config.replace("write = [", "overlay = ["))
    assert run(daemon.client(), code).report.changes.created == (f"{tmp_path}/data",)


def test_a_server_that_has_to_be_killed_is_on_record(daemon, configure, tmp_path):
    stubborn = "first=import signal; signal.signal(15, signal.SIG_IGN)"
    grants = f'write = ["{tmp_path}"]'
    configure(server("stubborn", stubborn, "last=threading.Event().wait()", grants=grants))
    value(daemon.client(), "1", "stubborn_eval")
    (entry,) = wait_until(lambda: between_calls(daemon, "stubborn"))
    assert (entry["outcome"], "had to be killed" in entry["reason"]) == ("failed", True)


@pytest.mark.parametrize("says_so", [True, False])
def test_a_server_that_saves_before_replying_is_ended_at_once(daemon, configure, tmp_path, says_so):
    config, code = saver("at exit", tmp_path, f"saves_before_reply = {json.dumps(says_so)}")
    configure(config)
    value(daemon.client(), code)
    assert (value(daemon.client(), "AT_START") == "saved") is not says_so


def test_a_cancelled_call_finishes_its_write(daemon, configure, tmp_path):
    configure(server("s", grants=f'write = ["{tmp_path}"]'))
    listing(daemon)
    code = f"f = open('{tmp_path}/data', 'w')\nwhile not cancelled: time.sleep(0.01)\n"
    code += "time.sleep(0.3); f.write('whole'); f.close()\n1"
    with Host(daemon) as host:
        call = host.start("tools/call", {"name": "s_eval", "arguments": {"code": code}})
        wait_until((tmp_path / "data").exists)
        host.cancel(call)
        wait_until(lambda: (tmp_path / "data").read_text() == "whole")


def edit_file(root):
    (root / "deep/er/data").write_text("new")


def replace_file(root):
    (root / "next").write_text("new")
    (root / "next").replace(root / "deep/er/data")


def turn_link(root):
    (root / "other").write_text("new")
    (root / "link").unlink()
    (root / "link").symlink_to("other")


@pytest.mark.parametrize(
    ("reads", "edit", "expected"),
    [
        ("read('ROOT/deep/er/data')", edit_file, "new"),
        ("os.chdir('ROOT/deep') or read('er/data')", replace_file, "new"),
        ("read('ROOT/link')", turn_link, "new"),
        ("os.path.exists('ROOT/absent')", lambda root: (root / "absent").touch(), True),
        ("len(os.listdir('ROOT/deep'))", lambda root: (root / "deep/more").touch(), 2),
        ("os.popen('cat ROOT/deep/er/data').read()", edit_file, "new"),
    ],
)
def test_a_parked_instance_is_used_only_while_all_that_it_read_is_unchanged(
    daemon, configure, tmp_path, reads, edit, expected
):
    (tmp_path / "deep/er").mkdir(parents=True)
    (tmp_path / "deep/er/data").write_text("old")
    (tmp_path / "link").symlink_to("deep/er/data")
    first = f"first=SEEN = {reads.replace('ROOT', str(tmp_path))}"
    configure(server("s", first, grants=f'read = ["{tmp_path}"]'), "[daemon]\nparked = 1")
    client = daemon.client()
    value(client, "1")
    wait_until(lambda: parked(daemon) == 1)
    (tmp_path / "unrelated").write_text("is no reason to start afresh")
    asked = time.time()
    assert value(client, "BORN") < asked
    wait_until(lambda: parked(daemon) == 1)
    edit(tmp_path)
    assert value(client, "SEEN") == expected


def test_an_outdated_instance_never_saves_over_the_users_edit(daemon, configure, tmp_path):
    (data := tmp_path / "data").write_text("a")
    rewrites = f"write('{data}', AT_START + memory.get('more', ''))"
    grants = f'write = ["{tmp_path}"]'
    configure(server("s", f"load={data}", f"first={rewrites}", f"last={rewrites}", grants=grants))
    client = daemon.client()
    value(client, "1")
    wait_until(lambda: parked(daemon) == 1)
    data.write_text("a, the user's")
    value(client, "memory.update(more=', b')")
    assert value(client, "AT_START") == "a, the user's, b"


@pytest.mark.also_root
def test_an_instance_started_ahead_writes_nothing_before_its_call(daemon, configure, tmp_path):
    configure(server("s", f"first=write('{tmp_path}/' + ID, '')", grants=f'write = ["{tmp_path}"]'))
    client = daemon.client()
    value(client, "1")
    wait_until(lambda: parked(daemon) == 1)
    before, asked = set(tmp_path.iterdir()), time.time()
    born, identity = value(client, "[BORN, ID]")
    assert born < asked
    assert set(tmp_path.iterdir()) - before == {tmp_path / identity}


def test_a_rotated_secret_retires_a_parked_instance(daemon, configure, tmp_path):
    (secret := tmp_path / "secret").write_text("first-value")
    configure(server("s", keys=f'secrets.KEY.file = "{secret}"'))
    client = daemon.client()
    assert value(client, "len(os.environ['KEY'])") == len("first-value")
    wait_until(lambda: parked(daemon) == 2)
    secret.write_text("the-second-value")
    assert value(client, "len(os.environ['KEY'])") == len("the-second-value")


@pytest.mark.parametrize("path", ["notes.json", "~/.tool/notes.json", "/tmp/notes.json"])
def test_the_text_says_when_a_calls_files_are_discarded(daemon, configure, path):
    made = f"first=P = os.path.expanduser('{path}'); os.makedirs('.tool'); write(P, '[]')"
    configure(server("s", made + "; time.sleep(0.02)"))
    client = daemon.client()
    assert run(client, "1").text == "1"
    told = run(client, "write(P, '[1]')").text
    assert ("was discarded" in told, "notes.json" in told, "state = true" in told) == (True,) * 3


def test_the_text_says_that_a_kept_servers_home_ends_with_the_connection(daemon, configure):
    configure(server("s", keys='lifetime = "connection"'))
    with Host(daemon) as host:
        assert "when the connection ends: /scratch/notes" in text(run(host, "write('notes', 'x')"))
        assert text(run(host, "1")) == "1"


def test_a_reload_lets_a_kept_servers_running_call_finish(daemon, configure, tmp_path):
    def config(grants):
        configure(server("s", keys='lifetime = "connection"', grants=grants))

    config(f'write = ["{tmp_path}"]')
    code = f"os.chdir('{tmp_path}'); write('began', '')\n"
    code += "while not os.path.exists('go'): time.sleep(0.01)\n'finished'"
    with Host(daemon) as host:
        call = host.start("tools/call", {"name": "s_eval", "arguments": {"code": code}})
        wait_until((tmp_path / "began").exists)
        config("")
        assert listing(daemon) == (["s_eval"], "")
        (tmp_path / "go").touch()
        assert text(call.result()) == '"finished"'
        after = text(run(host, f"os.path.exists('{tmp_path}')"))
        assert (after.startswith("false"), "started anew" in after) == (True, True)


@pytest.mark.parametrize("how", ["configured", "replaced"])
@pytest.mark.also_root
def test_a_kept_server_never_sees_a_secrets_file(daemon, configure, tmp_path, how):
    (secret := tmp_path / "secret").write_text("hunter2-hunter2")
    kept = server("s", keys='lifetime = "connection"', grants=f'read = ["{tmp_path}"]')
    naming = f'[profiles.other]\nsecrets.KEY.file = "{secret}"'
    configure(kept, naming if how == "replaced" else "")
    with Host(daemon) as host:
        look = f"'hunter' in read('{secret}')"
        assert value(host, look) is (how == "configured")
        if how == "configured":
            configure(kept, naming)
        for _ in range(2 * (how == "replaced")):  # the second file may get the first one's inode
            (tmp_path / "next").write_text("hunter3-hunter3")
            (tmp_path / "next").replace(secret)
        assert value(host, look) is False

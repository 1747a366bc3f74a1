import json
import signal
import subprocess

import pytest

from sandboxd.base.report import Denial, DenialKind, Outcome, Report
from tests.audit.records import edit, intent, record
from tests.support.daemon import BIN


def test_with_no_record_nothing_is_started_or_made(own_daemon):
    assert own_daemon.cli("audit").stdout == "No calls are on record.\n"
    exported = own_daemon.cli("audit", "--json")
    assert (exported.returncode, exported.stdout) == (0, "")
    assert own_daemon.cli("audit", "verify").returncode == 0
    assert list(own_daemon.sandboxd_home.iterdir()) == []


def test_the_table_is_recent_and_the_export_is_whole(audit, own_daemon):
    for number in range(25):
        record(audit, f"call-{number}", tool="(run)", arguments={"argv": ["echo", "a b"]})
    record(audit, "last", Outcome.DENIED, client="bot")
    table = own_daemon.cli("audit").stdout.splitlines()
    assert len(table) == 21
    assert table[-2].split(maxsplit=9)[2:] == [
        *("call-24", "editor", "(run)", "ok", "3.5", "ms", "-", "echo 'a b'")
    ]
    assert len(own_daemon.cli("audit", "--json").stdout.splitlines()) == 26
    filters = ["--client", "bot", "--tool", "ec*", "--outcome", "Denied,timeout", "--since", "1h"]
    exported = own_daemon.cli("audit", "--json", "--until", "today", *filters).stdout
    assert json.loads(exported)["call_id"] == "last"


def test_stored_text_cannot_drive_the_terminal(audit, own_daemon):
    hostile = "\x1b]0;title\x07\x9b\u202e\udcff\nforged"
    audit.begun(intent("a", hostile, "(run)", {"argv": [hostile]}))
    denials = (Denial(DenialKind.FILE, hostile, 1, hostile),)
    audit.ended(Report("a", Outcome.OK, denials=denials, reason=hostile), [{hostile: hostile}])
    for arguments in ([], ["--json"], ["show", "a"]):
        output = own_daemon.cli("audit", *arguments).stdout
        assert "title" in output
        assert "\nforged" not in output
        assert output.replace("\n", "").isprintable()


def test_verify_exits_with_1_and_names_the_event(audit, path, own_daemon):
    record(audit, "a")
    head = audit.head()[1]
    intact = json.loads(own_daemon.cli("audit", "verify", "--json", "--head", head).stdout)
    assert (intact["ok"], intact["events"], intact["head"]) == (True, 2, head)
    edit(path, "UPDATE events SET client = 'other' WHERE sequence = 2")
    altered = own_daemon.cli("audit", "verify")
    assert altered.returncode == 1
    assert "event 2 (call a) was edited" in altered.stderr


def test_follow_prints_calls_as_they_finish_until_ctrl_c(audit, own_daemon):
    record(audit, "before")
    command = [BIN / "sandboxd", "audit", "--follow", "--json"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    # A test run in the background inherits an ignored SIGINT, and would pass that on.
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    with subprocess.Popen(command, env=own_daemon.env, **pipes) as follower:
        signal.signal(signal.SIGINT, previous)
        try:
            assert json.loads(follower.stdout.readline())["call_id"] == "before"
            record(audit, "after")
            assert json.loads(follower.stdout.readline())["call_id"] == "after"
        finally:
            follower.send_signal(signal.SIGINT)
        assert b"Traceback" not in follower.stderr.read()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--outcome", "fine"], "use one of ok, failed"),
        (["--since", "1h", "--until", "2h"], "not earlier"),
        (["--tool", "x", "verify"], "put options after"),
        (["verify", "--head", "abc"], "64 hexadecimal"),
    ],
)
def test_bad_options_are_explained(own_daemon, arguments, message):
    result = own_daemon.cli("audit", *arguments)
    assert result.returncode == 1
    assert message in result.stderr

import hashlib
import json
import signal
import sqlite3
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from datetime import datetime
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from sandboxd.audit import reader
from sandboxd.audit.reader import Filter, find
from sandboxd.audit.verification import verify
from sandboxd.audit.writer import AuditWriter
from sandboxd.base.errors import HostError, RequestError
from sandboxd.base.report import Outcome, Report
from tests.audit.records import edit, ids, intent, listed, record
from tests.support import ROOT, wait_until


def test_a_call_is_readable_before_it_ends_and_complete_after(audit, path):
    audit.answered("a", {"by": "elicitation"})
    audit.begun(intent("a", arguments={"n": 2**70}))
    assert [(call["outcome"], call["ended"]) for call in listed(path)] == [("running", None)]
    audit.ended(Report("a", Outcome.FAILED, 3), [{"host": "example.org", "port": 443}])
    (call,) = listed(path)
    assert call.pop("approvals")[0]["by"] == "elicitation"
    assert call.pop("started") <= call.pop("ended")
    assert call == {
        "call_id": "a",
        "client": "editor",
        "tool": "echo",
        "arguments": {"n": 2**70},
        "profile": "default",
        "project": "/project",
        "decision": "allow",
        "rule": None,
        "outcome": "failed",
        "exit_code": 3,
        "usage": {},
        "denials": [],
        "hosts": [{"host": "example.org", "port": 443}],
    }


# Without high surrogates: JSON reads one that is followed by a low one as a single character.
TEXT = st.text(st.characters(max_codepoint=0xD7FF) | st.characters(min_codepoint=0xDC00))
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | TEXT,
    lambda inner: st.lists(inner) | st.dictionaries(TEXT, inner),
    max_leaves=8,
)


@settings(max_examples=40, suppress_health_check=list(HealthCheck))
@given(name=TEXT, value=JSON)
def test_any_names_and_arguments_are_stored_and_verify(audit, path, name, value):
    call_id = f"call-{audit.head()[0]}"
    record(audit, call_id, client=name, tool=name + "\0\udcff", arguments={"value": value})
    assert find(path, call_id)["arguments"] == {"value": value}
    assert verify(path).problem is None


def test_a_long_argument_is_cut_and_hides_no_other(audit, path):
    arguments = {"content": "x" * 1_000_000, "path": "/etc/passwd"}
    record(audit, "a", arguments=arguments)
    call = find(path, "a")
    whole = json.dumps(arguments, separators=(",", ":")).encode()
    assert call["arguments_cut"] == {
        "bytes": len(whole),
        "sha256": hashlib.sha256(whole).hexdigest(),
    }
    assert call["arguments"]["path"] == "/etc/passwd"
    assert call["arguments"]["content"].startswith('"xxx')
    assert len(json.dumps(call)) < 70_000


def nested(depth):
    value = []
    for _ in range(depth):
        value = [value]
    return value


@pytest.mark.parametrize(
    "arguments",
    [{"n": float("nan")}, {"n": nested(500)}, nested(100_000), dict.fromkeys(range(50_000))],
    ids=["nan", "deep", "bottomless", "wide"],
)
def test_awkward_arguments_are_recorded_as_valid_json(audit, path, arguments):
    record(audit, "a", Outcome.DENIED, arguments=arguments)
    call = find(path, "a")
    assert "arguments_cut" in call
    assert len(json.dumps(call, allow_nan=False)) < 140_000


def test_calls_cut_off_by_a_kill_are_marked_interrupted_once(path):
    script = """if True:
        import os, pathlib, sys
        from tests.audit.records import *
        from sandboxd.audit.writer import AuditWriter
        audit = AuditWriter(pathlib.Path(sys.argv[1]))
        audit.begun(intent("cut off"))
        record(audit, "finished")
        os.kill(os.getpid(), 9)
    """
    assert (
        subprocess.run([sys.executable, "-c", script, path], cwd=ROOT).returncode == -signal.SIGKILL
    )
    for expected in (1, 0):
        with closing(AuditWriter(path)) as audit:
            assert audit.recover() == expected
    assert [call["outcome"] for call in listed(path)] == ["interrupted", "ok"]
    assert verify(path).problem is None


def test_a_deleted_record_refuses_calls(audit, path):
    record(audit, "a")
    path.unlink()
    with pytest.raises(HostError, match="moved or deleted"):
        audit.begun(intent("b"))


def test_ends_and_refusals_held_up_by_a_lock_are_written_afterwards(audit, path):
    audit.begun(intent("a"))
    with closing(sqlite3.connect(path)) as other:
        other.execute("BEGIN IMMEDIATE")
        with pytest.raises(HostError, match="locked"):
            audit.begun(intent("b"))
        audit.ended(Report("a", Outcome.OK))
        record(audit, "c", Outcome.DENIED)
    wait_until(lambda: ids(path, outcomes=["ok", "denied"]) == ["a", "c"])
    assert ids(path) == ["a", "c"]


def test_pruning_by_age_keeps_the_young(audit, path):
    audit.begun(intent("long"))
    record(audit, "old")
    assert audit.prune(3600, None) == audit.prune(None, None) == 0
    boundary = time.time()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(time, "time_ns", lambda: int((boundary + 7200) * 1e9))
        record(audit, "young")
        assert audit.prune(3600, None) == 3
    audit.ended(Report("long", Outcome.OK))
    assert [(c["call_id"], c["tool"], c["arguments"]) for c in listed(path)] == [
        ("long", "echo", None),
        ("young", "echo", {"text": "hi"}),
    ]
    assert (verify(path).problem, verify(path).pruned) == (None, 3)


def test_pruning_by_size_shrinks_the_file_while_calls_go_on(audit, path):
    for number in range(600):
        record(audit, f"old-{number}", arguments={"text": "x" * 2000})
    with ThreadPoolExecutor() as pool:
        pruning = pool.submit(audit.prune, None, 600_000)
        for number in range(50):
            record(audit, f"new-{number}")
    assert pruning.result() > 0
    audit.close()
    assert 300_000 < path.stat().st_size < 700_000
    assert ids(path, 51) == ["old-599", *(f"new-{number}" for number in range(50))]
    assert verify(path).problem is None


def test_the_chain_goes_on_after_everything_was_pruned(audit, path):
    record(audit, "a")
    audit.prune(0, 0)
    audit.close()
    with closing(AuditWriter(path)) as reopened:
        record(reopened, "b")
        verdict = verify(path)
        assert (verdict.problem, verdict.sequence, verdict.head) == (None, *reopened.head())
    assert ids(path) == ["b"]


def test_filters_combine_across_pages(audit, path, monkeypatch):
    monkeypatch.setattr(reader, "PAGE", 2)
    record(audit, "a", tool="git_log")
    audit.begun(intent("b", tool="git_push"))
    record(audit, "c", Outcome.DENIED, client="bot", tool="git_push")
    record(audit, "d", Outcome.TIMEOUT, client="bot")
    record(audit, "e")
    middle = datetime.fromisoformat(find(path, "c")["started"])
    assert ids(path) == list("abcde")
    assert [ids(path, limit) for limit in (0, 2, 4, 9)] == [[], [*"de"], [*"bcde"], [*"abcde"]]
    assert ids(path, tool="git_*") == list("abc")
    assert ids(path, tool="git_*", client="bot") == ["c"]
    assert ids(path, outcomes=["running", "timeout"]) == list("bd")
    assert ids(path, 1, client="bot") == ["d"]
    assert ids(path, since=middle) == list("cde")
    assert ids(path, until=middle) == list("ab")
    assert ids(path, client="' OR 1 --\udcff") == []


def test_following_gives_each_finished_call_once(audit, path, monkeypatch):
    monkeypatch.setattr(reader, "PAGE", 2)
    record(audit, "a")
    audit.begun(intent("slow"))
    record(audit, "b")
    with closing(reader.follow(path, Filter(client="editor"), 1)) as calls:
        assert next(calls)["call_id"] == "b"
        record(audit, "other", client="bot")
        record(audit, "c")
        audit.ended(Report("slow", Outcome.OK))
        assert [next(calls)["call_id"] for _ in range(2)] == ["c", "slow"]


def test_a_call_is_found_by_an_unambiguous_start_of_its_id(audit, path):
    record(audit, "abc1")
    record(audit, "abd2")
    assert find(path, "abc")["call_id"] == "abc1"
    for text, message in [("ab", "several"), ("x", "no call"), ("", "no call")]:
        with pytest.raises(RequestError, match=message):
            find(path, text)


def test_a_record_of_format_1_opens_verifies_and_grows(path):
    edit(path, Path(__file__).with_name("audit_format_1.sql").read_text("utf-8"))
    head = "b76dbce7dfb776851b9b6dccab82f6f19feb37bea779887243b554d5b8134abd"
    assert verify(path, head).problem is None
    assert [(call["call_id"], call["outcome"]) for call in listed(path)] == [
        ("fetched", "ok"),
        ("refused", "denied"),
        ("crashed", "interrupted"),
        ("unfinished", "running"),
    ]
    fetched = find(path, "fetched")
    assert fetched["arguments"] == {"command": ["curl", "caf\u00e9\udcff"]}
    assert fetched["usage"] == {"wall_ms": 3.5}
    assert fetched["hosts"] == [{"host": "example.org", "port": 443}]
    assert fetched["approvals"][0]["by"] == "terminal"
    with closing(AuditWriter(path)) as audit:
        assert audit.recover() == 1
        record(audit, "new")
    assert verify(path, head).problem is None
    assert ids(path, outcomes=["ok"], tool="echo") == ["new"]

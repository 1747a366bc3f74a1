import hashlib
import json
import sqlite3
from contextlib import closing

import pytest

from sandboxd.audit import verification
from sandboxd.audit.format import GENESIS, Event
from sandboxd.audit.verification import verify
from sandboxd.base.errors import HostError, UnavailableError
from sandboxd.base.report import Outcome
from tests.audit.records import edit, ids, intent, record


@pytest.fixture(autouse=True)
def small_batches(monkeypatch):
    """Only a full batch is checked in one go."""
    monkeypatch.setattr(verification, "_BATCH", 2)


@pytest.fixture(params=["whole", "pruned"])
def head(request, audit, path):
    """Leaves events 3 to 10 on record, and 1 and 2 unless they are pruned."""
    record(audit, "old")
    if request.param == "pruned":
        audit.prune(0, None)
    else:
        record(audit, "refused", Outcome.DENIED)
    record(audit, "a")
    record(audit, "b", Outcome.DENIED)
    audit.answered("c", {"by": "terminal"})
    audit.begun(intent("c"))
    record(audit, "d")
    audit.close()
    assert verify(path, audit.head()[1]).problem is None
    return audit.head()[1]


@pytest.mark.parametrize("column", [*Event._fields, "hash"])
def test_an_edit_to_any_column_is_found(head, path, column):
    edit(path, f"UPDATE events SET {column} = {column} || '1' WHERE sequence = 5")
    assert "event 5 " in verify(path).problem


@pytest.mark.parametrize(
    ("script", "problem"),
    [
        ("DELETE FROM events WHERE sequence = 6", "event 6 is missing"),
        ("DELETE FROM events WHERE sequence = 7", "event 7 is missing"),
        ("DELETE FROM events WHERE sequence <= 3", "event 1 is missing"),
        (
            "UPDATE events SET sequence = -sequence WHERE sequence IN (5, 6);"
            "UPDATE events SET sequence = 11 + sequence WHERE sequence < 0",
            "event 5 (call b) was edited or moved",
        ),
        ("UPDATE events SET body = '{}' WHERE sequence = 3", "event 3"),
        ("UPDATE events SET tool = CAST(tool AS BLOB) WHERE sequence = 5", "event 5"),
        ("UPDATE events SET tool = CAST(x'ff' AS TEXT) WHERE sequence = 5", "UTF-8"),
        ("DELETE FROM running", "running calls is wrong about event 8"),
        ("INSERT INTO running VALUES (4)", "running calls is wrong about event 4"),
        ("DROP INDEX finished_calls", "schema was changed: finished_calls"),
        ("CREATE TRIGGER t BEFORE INSERT ON events BEGIN SELECT RAISE(IGNORE); END", "changed: t"),
    ],
)
def test_a_removed_reordered_or_hidden_event_is_found(head, path, script, problem):
    edit(path, script)
    assert problem in verify(path).problem


def test_a_call_left_out_of_an_index_is_found(head, path):
    condition = " AND sequence < 0"
    rewrite = (
        "PRAGMA writable_schema = ON;"
        "UPDATE sqlite_master SET sql = {} WHERE name = 'finished_calls'"
    )
    edit(path, rewrite.format(f"sql || '{condition}'"))
    edit(path, "REINDEX finished_calls")
    edit(path, rewrite.format(f"substr(sql, 1, length(sql) - {len(condition)})"))
    assert ids(path) == ["c"]
    assert "finished_calls" in verify(path).problem


def test_a_cut_tail_is_found_with_a_head(head, path):
    edit(path, "DELETE FROM events WHERE sequence >= 9")
    assert verify(path).problem is None
    assert "cut or rewritten" in verify(path, head).problem


def test_a_deleted_file_is_found_with_a_head(head, path):
    path.unlink()
    assert verify(path).problem is None
    assert "cut or rewritten" in verify(path, head).problem


def test_a_tail_cut_under_a_running_writer_is_found_without_a_head(audit, path):
    record(audit, "a")
    record(audit, "b")
    edit(path, "DELETE FROM events WHERE call_id = 'b'")
    record(audit, "c")
    assert "event 3 is missing" in verify(path).problem


def test_an_edit_to_where_pruning_stopped_is_found(audit, path):
    record(audit, "a")
    audit.prune(0, None)
    record(audit, "b")
    edit(path, "UPDATE events SET body = replace(body, '\"through\":2', '\"through\":1')")
    assert "event 2 is missing" in verify(path).problem


def test_a_damaged_event_is_named_by_the_listing(head, path):
    edit(path, "UPDATE events SET body = '[' WHERE sequence = 5")
    with pytest.raises(HostError, match="call a is damaged"):
        ids(path)


def test_the_hash_is_as_documented(audit, path):
    record(audit, "a", client="caf\u00e9")
    previous = GENESIS
    with closing(sqlite3.connect(path)) as connection:
        for *columns, stored in connection.execute("SELECT * FROM events ORDER BY sequence"):
            text = json.dumps([previous, *columns], separators=(",", ":"))
            previous = hashlib.sha256(text.encode()).hexdigest()
            assert previous == stored
    assert audit.head() == (2, previous)


def test_a_record_that_lost_the_end_of_a_call_is_not_called_intact(own_daemon):
    own_daemon.run(["true"])
    assert "intact" in own_daemon.cli("audit", "verify").stdout
    with pytest.raises(UnavailableError):
        own_daemon.run(["sh", "-c", "echo; sleep 999"], on_stdout=lambda _: own_daemon.kill())
    for _ in ("before the next daemon has marked the call", "after"):
        said = own_daemon.cli("audit", "verify").stdout
        assert "intact" not in said
        assert "end is lost: 1." in said
        own_daemon.run(["true"])

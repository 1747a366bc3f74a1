import dataclasses
import json

import grpc
import pytest

from sandboxd.base import errors
from sandboxd.base.report import (
    Changes,
    Denial,
    DenialKind,
    Denials,
    Enforced,
    Flag,
    Outcome,
    Report,
    Usage,
)
from sandboxd.rpc.convert import error_of, report_from_wire, report_to_wire, status_of

FULL = Report(
    "id",
    Outcome.OK,
    0,
    Usage(*range(len(dataclasses.fields(Usage)))),
    tuple(Denial(kind, "target", 2, "hint") for kind in DenialKind),
    Enforced("process", "default", ("seccomp",)),
    "reason",
    (Flag("kind", "message", ("earlier",)),),
    "approval",
    "replayed",
    Changes(("/a",), ("/b",), ("/c",), 3),
)


@pytest.mark.parametrize("report", [FULL, *(Report("id", outcome) for outcome in Outcome)])
def test_a_report_crosses_the_wire_unchanged(report):
    assert report_from_wire(report_to_wire(report)) == report


def test_a_reports_json_holds_everything_that_was_measured_and_nothing_else():
    assert FULL.to_json() == json.loads(json.dumps(dataclasses.asdict(FULL)))
    assert Report("id", Outcome.DENIED).to_json() == {
        "call_id": "id",
        "outcome": "denied",
        "usage": {},
        "denials": [],
    }


def test_a_newer_daemons_report_can_be_read():
    newer = report_to_wire(FULL)
    newer.outcome = newer.denials[0].kind = 99
    newer.usage.MergeFromString(b"\xf8\x07\x01")  # field 127
    report = report_from_wire(newer)
    assert (report.outcome, report.usage) == (Outcome.FAILED, FULL.usage)


def test_notes_name_a_few_held_changes_and_count_the_rest():
    changes = Changes(tuple(f"/{n}" for n in range(100)), (), ("/\x1b",), 500)
    (note,) = Report("id", Outcome.OK, changes=changes).notes()
    assert "/8, /9; deleted /\\x1b; and 489 more" in note
    assert "sandboxd changes show id" in note


def test_each_error_keeps_its_kind():
    classes = [k for k in vars(errors).values() if isinstance(k, type)]
    kinds = [k for k in classes if errors.SandboxdError in k.__mro__[1:]]
    assert kinds
    for kind in kinds:
        assert type(error_of(status_of(kind()), "")) is kind


def test_a_method_that_an_older_daemon_lacks_says_what_to_do():
    assert "sandboxd stop" in str(error_of(grpc.StatusCode.UNIMPLEMENTED, "Method not found!"))


def test_a_tool_cannot_flood_the_denials_or_hide_a_limit_among_them():
    denials = Denials()
    for number in range(1000):
        denials.add(DenialKind.NETWORK, f"\x1b{number}" * 1000, "hint")
    denials.add(DenialKind.LIMIT, "memory", "hint")
    found = denials.drain()
    assert len(found) == Denials.MAX_TARGETS + 2
    assert sum(denial.count for denial in found) == 1001
    assert found[-1].target == "memory"
    assert all(denial.target.isprintable() for denial in found)

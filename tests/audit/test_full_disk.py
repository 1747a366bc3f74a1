"""Each scenario runs in a process of its own, on a small tmpfs in a private mount namespace."""

import errno
import os
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

from sandboxd.audit.verification import verify
from sandboxd.audit.writer import AuditWriter
from sandboxd.base.errors import HostError
from sandboxd.base.report import Outcome, Report
from tests.audit.records import ids, intent, record
from tests.support import ROOT, need, wait_until


def fill(disk):
    with (disk / "filler").open("ab", buffering=0) as filler:
        try:
            while True:
                filler.write(bytes(65536))
        except OSError as error:
            if error.errno != errno.ENOSPC:
                raise


def free(disk):
    (disk / "filler").unlink()


def calls_are_refused_until_there_is_room(disk, path, audit):
    record(audit, "before")
    fill(disk)
    for _ in range(3):
        with pytest.raises(HostError, match="disk is full"):
            audit.begun(intent("during", arguments={"text": "x" * 60_000}))
        fill(disk)
    free(disk)
    record(audit, "after")
    assert ids(path) == ["before", "after"]


def running_calls_end_on_record_in_the_reserved_room(disk, path, audit):
    running = [f"call-{number}" for number in range(64)]
    for call_id in running:
        audit.begun(intent(call_id))
    fill(disk)
    for call_id in running:
        audit.ended(Report(call_id, Outcome.OK))
    assert ids(path, outcomes=["ok"]) == running


def what_found_no_room_is_written_unasked_once_there_is(disk, path, audit):
    audit.begun(intent("first"))
    audit.begun(intent("second"))
    fill(disk)
    audit.ended(Report("first", Outcome.OK))
    fill(disk)
    audit.ended(Report("second", Outcome.OK, reason="x" * 5_000_000))
    record(audit, "refused", Outcome.DENIED)
    assert ids(path, outcomes=["running"]) == ["second"]
    free(disk)
    wait_until(lambda: ids(path, outcomes=["ok", "denied"]) == ["first", "second", "refused"])


def a_disk_filled_by_the_log_itself_recovers(disk, path, audit):
    def recorded(call_id):
        try:
            record(audit, call_id)
        except HostError:
            return False
        return True

    # Their pages in the write-ahead log come to several times the disk.
    for number in range(2000):
        wait_until(lambda number=number: recorded(f"call-{number}"))
    wait_until(lambda: len(ids(path, outcomes=["ok"])) == 2000)


@pytest.mark.parametrize(
    "scenario",
    [
        "calls_are_refused_until_there_is_room",
        "running_calls_end_on_record_in_the_reserved_room",
        "what_found_no_room_is_written_unasked_once_there_is",
        "a_disk_filled_by_the_log_itself_recovers",
    ],
)
def test_on_a_full_disk(scenario, tmp_path):
    unshare = [need("unshare"), "--mount", *(["--map-root-user"] if os.geteuid() else [])]
    mount = ["sh", "-c", 'mount -t tmpfs -o size=20m tmpfs "$0" && exec "$@"', tmp_path]
    python = [sys.executable, "-m", "tests.audit.test_full_disk", scenario, tmp_path]
    result = subprocess.run([*unshare, *mount, *python], cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


if __name__ == "__main__":
    mounted = Path(sys.argv[2])
    assert mounted.is_mount()
    with closing(AuditWriter(mounted / "audit.db")) as writer:
        globals()[sys.argv[1]](mounted, mounted / "audit.db", writer)
    assert verify(mounted / "audit.db").problem is None

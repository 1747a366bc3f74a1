"""Makes audit records for the tests."""

import sqlite3
from contextlib import closing

from sandboxd.audit import reader
from sandboxd.audit.writer import CallInfo
from sandboxd.base.report import Outcome, Report, Usage


def intent(call_id, client="editor", tool="echo", arguments=None, decision="allow"):
    arguments = {"text": "hi"} if arguments is None else arguments
    return CallInfo(call_id, client, tool, arguments, "default", "/project", decision, None)


def record(audit, call_id, outcome=Outcome.OK, hosts=(), **fields):
    if outcome is Outcome.DENIED:
        audit.refused(intent(call_id, decision="deny", **fields), Report(call_id, outcome))
    else:
        audit.begun(intent(call_id, **fields))
        audit.ended(Report(call_id, outcome, 0, Usage(wall_ms=3.5)), hosts)


def listed(path, /, limit=None, **conditions):
    return list(reader.calls(path, reader.Filter(**conditions), limit))


def ids(path, /, limit=None, **conditions):
    return [call["call_id"] for call in listed(path, limit, **conditions)]


def edit(path, script):
    with closing(sqlite3.connect(path)) as connection:
        connection.executescript(script)

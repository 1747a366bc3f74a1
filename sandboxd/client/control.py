"""Looks at the daemon and stops it, without ever starting one."""

import time
from contextlib import suppress
from typing import Any

from google.protobuf.json_format import MessageToDict

from sandboxd.base.errors import HostError, UnavailableError
from sandboxd.base.paths import Dirs
from sandboxd.client import running, starter
from sandboxd.client.connector import Connector, converted_errors
from sandboxd.rpc.convert import report_from_wire
from sandboxd.rpc.v1 import sandboxd_pb2 as wire
from sandboxd.rpc.v1.report_pb2 import OUTCOME_UNKNOWN, Report
from sandboxd.rpc.v1.sandboxd_pb2_grpc import SandboxServiceStub

_ANSWER_TIME = 30.0
_EXIT_TIME = 120.0


def status(dirs: Dirs) -> dict[str, Any] | None:
    """The fields of status.proto, or None if no daemon runs."""
    dirs.create()
    if starter.listener(dirs) is None:
        return None
    try:
        with Connector(dirs).channel() as channel, converted_errors():
            stub = SandboxServiceStub(channel)
            found = stub.GetStatus(wire.GetStatusRequest(), timeout=_ANSWER_TIME).status
    except TimeoutError:
        raise HostError(f"the daemon does not answer; see {dirs.log}") from None
    fields = MessageToDict(
        found, always_print_fields_with_no_presence=True, preserving_proto_field_name=True
    )
    # Protobuf's JSON spells 64-bit numbers as strings.
    for figures, tool in zip(fields["tools"], found.tools, strict=True):
        figures.update(calls=tool.calls, outcomes=dict(tool.outcomes))
    for figures, call in zip(fields["calls"], found.calls, strict=True):
        so_far = Report(outcome=OUTCOME_UNKNOWN, usage=call.usage, denials=call.denials)
        as_in_a_report = report_from_wire(so_far).to_json()
        figures.update(usage=as_in_a_report["usage"], denials=as_in_a_report["denials"])
    return fields


def stop(dirs: Dirs) -> bool:
    """Stops the daemon and waits until it is gone. False if none ran."""
    dirs.create()
    if not running.exists(dirs):
        return False
    deadline = time.monotonic() + _EXIT_TIME
    asked = None
    while running.exists(dirs):
        if time.monotonic() > deadline:
            raise HostError(f"the daemon (pid {asked}) has not stopped; see {dirs.log}")
        pid = starter.listener(dirs)
        if asked is None and pid is not None:
            asked = pid
            _ask_to_stop(dirs)
        elif pid not in (None, asked):
            break  # a client has already started the next one
        time.sleep(0.02)
    return True


def _ask_to_stop(dirs: Dirs) -> None:
    gone_or_stuck = suppress(UnavailableError, TimeoutError)
    with gone_or_stuck, Connector(dirs).channel() as channel, converted_errors():
        SandboxServiceStub(channel).Stop(wire.StopRequest(), timeout=_ANSWER_TIME)

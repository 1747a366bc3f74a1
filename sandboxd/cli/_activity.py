"""Gathers what `sandboxd watch` shows, from the record and the daemon. It starts no daemon."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

from sandboxd.audit import reader
from sandboxd.audit.reader import Call
from sandboxd.base.errors import SandboxdError
from sandboxd.base.paths import Dirs
from sandboxd.client import control
from sandboxd.client.connector import Connector, converted_errors
from sandboxd.rpc.v1.trust_pb2 import AnswerApprovalRequest, Approval, ListApprovalsRequest
from sandboxd.rpc.v1.trust_pb2_grpc import TrustServiceStub

_RECENT = 100
_ANSWER_SECONDS = 10


@dataclass
class Snapshot:
    summary: str
    calls: list[Call] = field(default_factory=list)  # those that run first, then the newest
    approvals: list[Approval] = field(default_factory=list)


class Activity:
    def __init__(self, dirs: Dirs) -> None:
        self._dirs = dirs
        self._recorded: list[Call] = []
        self._stamp: object = None

    def read(self) -> Snapshot:
        snapshot, live = Snapshot("The daemon is not running. Any call starts it."), {}
        try:
            if status := control.status(self._dirs):
                live = {call["call_id"]: call for call in status["calls"]}
                snapshot.summary = status["config_error"] or (
                    f"{status['running_calls']} running, {status['queued_calls']} queued, "
                    f"hosts connected: {status['connections']}"
                )
                with self._trust() as trust:
                    listed = trust.ListApprovals(ListApprovalsRequest(), timeout=_ANSWER_SECONDS)
                snapshot.approvals = list(listed.approvals)
            self._read_record()
        except (SandboxdError, TimeoutError) as error:
            snapshot.summary = str(error)
        calls = [_with_live(call, live.get(call["call_id"])) for call in reversed(self._recorded)]
        snapshot.calls = sorted(calls, key=lambda call: call["outcome"] != reader.RUNNING)
        return snapshot

    def answer(self, request: AnswerApprovalRequest) -> None:
        """Raises SandboxdError and TimeoutError."""
        with self._trust() as trust:
            trust.AnswerApproval(request, timeout=_ANSWER_SECONDS)

    def _read_record(self) -> None:
        path, stamp = self._dirs.database, []
        for file in (path, path.with_name(f"{path.name}-wal")):
            with suppress(OSError):
                stamp.append((file.stat().st_mtime_ns, file.stat().st_size))
        is_running = any(call["outcome"] == reader.RUNNING for call in self._recorded)
        if stamp != self._stamp or is_running:
            running = reader.calls(path, reader.Filter(outcomes=[reader.RUNNING]), _RECENT)
            calls = [*running, *reader.calls(path, reader.Filter(), _RECENT)]
            self._recorded, self._stamp = list({c["call_id"]: c for c in calls}.values()), stamp

    @contextmanager
    def _trust(self) -> Iterator[TrustServiceStub]:
        with Connector(self._dirs).channel() as channel, converted_errors():
            yield TrustServiceStub(channel)


def _with_live(call: Call, live: Call | None) -> Call:
    if not live or call["outcome"] != reader.RUNNING:
        return call
    usage = {"wall_ms": 1000 * live["seconds"]} | live["usage"]
    hosts = [{"host": host} for host in live["hosts"]]
    return call | {"usage": usage, "hosts": hosts, "denials": live["denials"]}

"""Reports and errors, to and from their form on the wire."""

import grpc

from sandboxd.base import errors
from sandboxd.base.report import Changes, Denial, DenialKind, Enforced, Flag, Outcome, Report, Usage
from sandboxd.rpc.v1 import report_pb2

MAX_MESSAGE_BYTES = 64 << 20
# For both ends. Probing for bandwidth lets a stream's buffer grow, and costs a ping for each call.
# If that ping finds a stopping daemon's socket closed, gRPC drops the replies that it has not read.
TRANSPORT_OPTIONS = (
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    ("grpc.http2.bdp_probe", 0),
    ("grpc.http2.lookahead_bytes", 1 << 20),
)
# A trailer of UNAVAILABLE. Without it, a call may have run.
NOT_RUN = "sandboxd-not-run"
TOO_OLD = (
    "the running daemon is too old for this request; `sandboxd stop` ends it, "
    "and the next command starts the installed version"
)

_STATUS: dict[type[errors.SandboxdError], grpc.StatusCode] = {
    errors.RequestError: grpc.StatusCode.INVALID_ARGUMENT,
    errors.UnknownToolError: grpc.StatusCode.NOT_FOUND,
    errors.ConfigError: grpc.StatusCode.FAILED_PRECONDITION,
    errors.DeniedError: grpc.StatusCode.PERMISSION_DENIED,
    errors.UnauthenticatedError: grpc.StatusCode.UNAUTHENTICATED,
    errors.HostError: grpc.StatusCode.INTERNAL,
    errors.BusyError: grpc.StatusCode.RESOURCE_EXHAUSTED,
    errors.UnavailableError: grpc.StatusCode.UNAVAILABLE,
}
_ERROR = {status: kind for kind, status in _STATUS.items()}
_OUTCOME = {report_pb2.Outcome.Value(f"OUTCOME_{o.name}"): o for o in Outcome}
_KIND = {report_pb2.DenialKind.Value(f"DENIAL_KIND_{k.name}"): k for k in DenialKind}
_OUTCOME_NUMBER = {outcome: number for number, outcome in _OUTCOME.items()}
_KIND_NUMBER = {kind: number for number, kind in _KIND.items()}


def status_of(error: errors.SandboxdError) -> grpc.StatusCode:
    return next((_STATUS[k] for k in type(error).__mro__ if k in _STATUS), grpc.StatusCode.INTERNAL)


def error_of(status: grpc.StatusCode, message: str) -> errors.SandboxdError:
    if status is grpc.StatusCode.UNIMPLEMENTED:
        return errors.RequestError(TOO_OLD)
    return _ERROR.get(status, errors.HostError)(message)


def wire_text(text: str) -> str:
    """Proto strings must be UTF-8, and a path in a message need not be."""
    return text.encode(errors="backslashreplace").decode()


def report_to_wire(report: Report) -> report_pb2.Report:
    return report_pb2.Report(
        call_id=report.call_id,
        outcome=_OUTCOME_NUMBER[report.outcome],
        exit_code=report.exit_code,
        usage=report_pb2.Usage(**vars(report.usage)),
        denials=[
            report_pb2.Denial(
                kind=_KIND_NUMBER[d.kind], target=d.target, count=d.count, hint=d.hint
            )
            for d in report.denials
        ],
        enforced=report_pb2.Enforced(**vars(report.enforced)) if report.enforced else None,
        reason=wire_text(report.reason or ""),
        flags=[
            report_pb2.Flag(kind=f.kind, message=wire_text(f.message), calls=f.calls)
            for f in report.flags
        ],
        approval_id=report.approval_id or "",
        replay_of=report.replay_of or "",
        changes=_changes_to_wire(report.changes) if report.changes else None,
    )


def _changes_to_wire(changes: Changes) -> report_pb2.Changes:
    return report_pb2.Changes(
        created=map(wire_text, changes.created),
        changed=map(wire_text, changes.changed),
        deleted=map(wire_text, changes.deleted),
        count=changes.count,
    )


def report_from_wire(report: report_pb2.Report) -> Report:
    """A newer daemon's unknown outcome reads as `failed`, and its unknown denial as a limit."""
    enforced, held = report.enforced, report.changes
    return Report(
        call_id=report.call_id,
        outcome=_OUTCOME.get(report.outcome, Outcome.FAILED),
        exit_code=report.exit_code if report.HasField("exit_code") else None,
        usage=Usage(**{field.name: value for field, value in report.usage.ListFields()}),
        denials=tuple(
            Denial(_KIND.get(d.kind, DenialKind.LIMIT), d.target, d.count, d.hint)
            for d in report.denials
        ),
        enforced=Enforced(enforced.backend, enforced.profile, tuple(enforced.layers))
        if report.HasField("enforced")
        else None,
        reason=report.reason or None,
        flags=tuple(Flag(f.kind, f.message, tuple(f.calls)) for f in report.flags),
        approval_id=report.approval_id or None,
        replay_of=report.replay_of or None,
        changes=Changes(tuple(held.created), tuple(held.changed), tuple(held.deleted), held.count)
        if report.HasField("changes")
        else None,
    )

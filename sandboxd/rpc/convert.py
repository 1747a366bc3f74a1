"""Converts reports and errors to and from protobuf messages and gRPC statuses."""

import grpc

from sandboxd.base import errors
from sandboxd.base.json_values import map_strings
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
# Over TCP, where a peer can vanish without closing its connection.
KEEPALIVE_OPTIONS = (
    ("grpc.keepalive_time_ms", 10_000),
    ("grpc.keepalive_timeout_ms", 20_000),
    ("grpc.http2.ping_timeout_ms", 20_000),
    ("grpc.http2.max_pings_without_data", 0),
)
SERVICES = ("sandboxd.v1.SandboxService", "sandboxd.v1.TrustService", "sandboxd.v1.FunctionService")
# A header that a daemon sends over TCP once it is ready for the request. It holds its hostname.
ACCEPTED = "sandboxd-accepted"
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


def status_of(error: errors.SandboxdError) -> grpc.StatusCode:
    return next((_STATUS[k] for k in type(error).__mro__ if k in _STATUS), grpc.StatusCode.INTERNAL)


def error_of(status: grpc.StatusCode, message: str) -> errors.SandboxdError:
    if status is grpc.StatusCode.UNIMPLEMENTED:
        return errors.RequestError(TOO_OLD)
    return _ERROR.get(status, errors.HostError)(message)


def wire_text(text: str) -> str:
    """Escapes what is not UTF-8, such as some paths, since proto strings must be."""
    return text.encode(errors="backslashreplace").decode()


def report_to_wire(report: Report) -> report_pb2.Report:
    """The message has the same fields as the JSON. Only the enums' names differ."""
    fields = map_strings(report.to_json(), wire_text)
    fields["outcome"] = f"OUTCOME_{report.outcome.name}"
    for denial in fields["denials"]:
        denial["kind"] = f"DENIAL_KIND_{denial['kind'].upper()}"
    return report_pb2.Report(**fields)


def report_from_wire(report: report_pb2.Report) -> Report:
    """Converts a report. An unknown outcome becomes `failed`, and an unknown denial a limit."""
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

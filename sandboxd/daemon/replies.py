"""Converts a call's result to its gRPC reply."""

import json
from dataclasses import replace
from typing import Any

from sandboxd.base.report import META_KEY, Outcome, Report
from sandboxd.call.connection import INTERNAL_ERROR, Json
from sandboxd.call.request import CALL_TOOL
from sandboxd.call.result import Result, text_block
from sandboxd.daemon.structured_notes import with_notes
from sandboxd.rpc.convert import MAX_MESSAGE_BYTES, report_to_wire, wire_text
from sandboxd.rpc.v1 import sandboxd_pb2 as wire

_MAX_BODY_BYTES = MAX_MESSAGE_BYTES - (1 << 20)  # the rest is for the report
_SAFE_FROM_CUTS = 8000  # bytes of a result that no host shortens
_encode = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode


def encode(value: Any) -> bytes:
    # Half of a surrogate pair can only stand in a string, where this spells it as JSON does.
    return _encode(value).encode(errors="backslashreplace")


def notification(method: str, params: Json) -> wire.Notification:
    return wire.Notification(method=wire_text(method), params_json=encode(params))


def reply(method: str, result: Result, report: Report, *, to_host: bool = False) -> wire.Reply:
    worth_telling = result.outcome is not Outcome.OK or result.annotate or report.changes
    told = report
    if result.unrelated:
        told = replace(
            report, denials=tuple(d for d in report.denials if d not in result.unrelated)
        )
    message = _body(method, result, told.notes() if worth_telling else [], to_host)
    if (size := message.ByteSize()) > _MAX_BODY_BYTES:
        note = f"the result is {size} bytes, and a reply holds 63 MiB; ask for less"
        message = _body(method, Result(Outcome.FAILED), [note], to_host)
    message.report.CopyFrom(report_to_wire(report))
    return message


def _body(method: str, result: Result, notes: list[str], to_host: bool) -> wire.Reply:
    text = "" if result.has_notes else "\n".join(f"sandboxd: {note}" for note in notes)
    if result.error is not None:
        message = "\n".join(filter(None, [str(result.error.get("message", "")), text]))
        return wire.Reply(error_json=encode(result.error | {"message": message}))
    if result.body is None and method != CALL_TOOL:
        return wire.Reply(error_json=encode({"code": INTERNAL_ERROR, "message": text}))
    body: Json = {"content": [], "isError": True} if result.body is None else dict(result.body)
    if isinstance(meta := body.get("_meta"), dict) and META_KEY in meta:
        body["_meta"] = {key: value for key, value in meta.items() if key != META_KEY}
    if text and isinstance(content := body.get("content"), list):
        goes_first = to_host and len(encode(content)) > _SAFE_FROM_CUTS
        own = text_block(text)
        body["content"] = [own, *content] if goes_first else [*content, own]
    return wire.Reply(result_json=encode(with_notes(body, notes) if to_host else body))

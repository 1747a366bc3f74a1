"""Builds gRPC requests from Python values."""

import json
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypedDict

from sandboxd.base.errors import RequestError
from sandboxd.client import fields
from sandboxd.client.fields import StrPath as StrPath
from sandboxd.client.fields import as_request_error as as_request_error
from sandboxd.rpc.convert import MAX_MESSAGE_BYTES
from sandboxd.rpc.v1 import sandboxd_pb2 as wire
from sandboxd.rpc.v1.caller_pb2 import Caller

# On the wire a stream of one request is a unary request, which needs no thread to send it.
RUN_WITHOUT_INPUT = (
    "/sandboxd.v1.SandboxService/Run",
    wire.RunRequest.SerializeToString,
    wire.RunResponse.FromString,
)


class RunOptions(TypedDict, total=False):
    profile: str | None
    read: Iterable[StrPath]
    write: Iterable[StrPath]
    network: Iterable[str]
    publish: Iterable[int | str]
    env: Mapping[str, str]
    files: Mapping[str, bytes | str]
    return_files: bool
    timeout: float | None
    explain: bool


def caller(
    name: str | None = None, project: StrPath | None = None, *, is_remote: bool = False
) -> Caller:
    with as_request_error():
        return Caller(**fields.caller(name, project, is_remote=is_remote))


def command(who: Caller, argv: Sequence[StrPath | bytes], options: RunOptions) -> wire.RunRequest:
    if unknown := options.keys() - RunOptions.__optional_keys__:
        raise TypeError(f"run() got an unexpected keyword argument {min(unknown)!r}")
    with as_request_error():
        request = wire.RunRequest(
            command=wire.Command(
                caller=who,
                argv=map(os.fsencode, fields.listed("argv", argv)),
                **fields.profile(options),
                files=[
                    wire.File(path=path, content=as_bytes(content))
                    for path, content in options.get("files", {}).items()
                ],
                return_files=options.get("return_files", False),
                timeout_seconds=options.get("timeout"),
                explain=options.get("explain", False),
            )
        )
    check_size(request.ByteSize())
    return request


def tool_call(
    who: Caller,
    tool: str,
    arguments: object,
    meta: Mapping[str, Any] | None,
    idempotency_key: str | None,
    explain: bool,
) -> wire.CallToolRequest:
    if idempotency_key is not None:
        meta = {**(meta or {}), "sandboxd/idempotency-key": idempotency_key}
    with as_request_error():
        request = wire.CallToolRequest(
            caller=who,
            name=tool,
            arguments_json=as_json(arguments),
            meta_json=as_json(meta),
            explain=explain,
        )
    check_size(request.ByteSize())
    return request


def as_bytes(content: bytes | str) -> bytes:
    return content.encode() if isinstance(content, str) else content


def as_json(value: object) -> bytes:
    return b"" if value is None else json.dumps(value, allow_nan=False).encode()


def check_size(size: int) -> None:
    if size > MAX_MESSAGE_BYTES:
        raise RequestError(
            f"the request is over {MAX_MESSAGE_BYTES >> 20} MiB; grant large files with `read`, "
            "or send them on a command's standard input"
        )

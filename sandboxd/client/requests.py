"""Builds gRPC requests from Python values."""

import json
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any, TypedDict

from sandboxd.base import caller_environment
from sandboxd.base.errors import RequestError
from sandboxd.base.pathnames import literal
from sandboxd.rpc.convert import MAX_MESSAGE_BYTES
from sandboxd.rpc.v1 import sandboxd_pb2 as wire
from sandboxd.rpc.v1.caller_pb2 import Caller, ShellOptions

StrPath = str | os.PathLike[str]

STDIN_CHUNK = 64 << 10
# On the wire a stream of one request is a unary request, which needs no thread to send it.
RUN_WITHOUT_INPUT = (
    "/sandboxd.v1.SandboxService/Run",
    wire.RunRequest.SerializeToString,
    wire.RunResponse.FromString,
)
# The daemon always takes this many chunks, so a signal never waits behind them.
STDIN_WINDOW = 16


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


def caller(name: str | None = None, project: StrPath | None = None) -> Caller:
    who = Caller()
    with as_request_error():
        who.client = name or ""
        if project := project or os.environ.get("CLAUDE_PROJECT_DIR"):
            who.project = os.path.abspath(os.path.expanduser(project))
    # A working directory that cannot be sent fails only the calls that need a project.
    with suppress(OSError, ValueError):
        who.project = who.project or os.getcwd()
    who.search_path = os.fsencode(os.environ.get("PATH", "")).decode(errors="replace")
    who.environment.update(caller_environment.to_send(os.environ))
    return who


def command(who: Caller, argv: Sequence[StrPath | bytes], options: RunOptions) -> wire.RunRequest:
    if unknown := options.keys() - RunOptions.__optional_keys__:
        raise TypeError(f"run() got an unexpected keyword argument {min(unknown)!r}")
    with as_request_error():
        request = wire.RunRequest(
            command=wire.Command(
                caller=who,
                argv=map(os.fsencode, _list("argv", argv)),
                profile=options.get("profile") or "",
                read=map(_grant, _list("read", options.get("read", ()))),
                write=map(_grant, _list("write", options.get("write", ()))),
                network=_list("network", options.get("network", ())),
                publish=map(str, _list("publish", options.get("publish", ()))),
                env=options.get("env"),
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


def shell_options(options: RunOptions, *, keep: bool) -> ShellOptions:
    with as_request_error():
        return ShellOptions(
            profile=options.get("profile") or "",
            read=map(_grant, options.get("read", ())),
            write=map(_grant, options.get("write", ())),
            network=options.get("network"),
            publish=map(str, options.get("publish", ())),
            env=options.get("env"),
            keep=keep,
        )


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


def stdin_chunks(stdin: bytes | str | Iterable[bytes]) -> Iterator[wire.RunRequest]:
    for piece in [as_bytes(stdin)] if isinstance(stdin, bytes | str) else stdin:
        for start in range(0, len(piece), STDIN_CHUNK):
            yield wire.RunRequest(stdin=piece[start : start + STDIN_CHUNK])


def as_bytes(content: bytes | str) -> bytes:
    return content.encode() if isinstance(content, str) else content


def as_json(value: object) -> bytes:
    return b"" if value is None else json.dumps(value, allow_nan=False).encode()


def check_size(size: int) -> None:
    if size > MAX_MESSAGE_BYTES:
        raise RequestError(
            f"the request is over {MAX_MESSAGE_BYTES >> 20} MiB; grant large files with `read`"
        )


def _list(name: str, values: Iterable[Any]) -> Iterable[Any]:
    # A string would be read letter by letter, and "/" is one of a path's letters.
    if isinstance(values, str | bytes | os.PathLike):
        raise RequestError(f"{name} must be a list, such as [{values!r}]")
    return values


def _grant(path: StrPath) -> str:
    """Makes a path absolute and escapes it as in the config. A leading `{project}` stays."""
    text = os.fspath(path)
    if not text or text.startswith("{project}"):
        return text
    return literal(os.path.abspath(os.path.expanduser(text)))


@contextmanager
def as_request_error() -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError, RecursionError) as error:
        raise RequestError(f"the request cannot be sent: {error}") from None

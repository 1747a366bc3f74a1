"""Targets for the messages of MCP servers, hosts and the daemon."""

import json
import re
import socket
import struct
from contextlib import suppress
from datetime import datetime
from types import SimpleNamespace
from unittest.mock import patch

from google.protobuf.message import DecodeError

from sandboxd.base.errors import RequestError
from sandboxd.client.functions.values import Values
from sandboxd.client.light import hpack, protobuf, rpc
from sandboxd.parsing import arguments
from sandboxd.rpc.v1 import sandboxd_pb2 as wire
from sandboxd.servers import named_paths, names
from sandboxd.servers.failure import ProtocolError
from sandboxd.servers.protocol import messages
from sandboxd.servers.remote.event_stream import EventStream
from sandboxd.shim import framing
from sandboxd.tools.output import Capture
from sandboxd.tools.tool_index import ToolIndex
from tests.fuzz.target import chunks, target

_RPC = (
    '{"jsonrpc":"2.0","id":1,"method":"tools/call","params":{"a":["\\ud83d","\\\\",1e3,null]}}',
    '[{"jsonrpc":"2.0","id":"x","result":{}},{"jsonrpc":"2.0","method":"initialize"}]',
    'noise {"jsonrpc":"2.0","id":2,"error":{"code":-1,"message":"NaN"}}',
)


def _depth(value):
    children = value.values() if isinstance(value, dict) else value
    return 1 + max(map(_depth, children), default=0) if isinstance(value, dict | list) else 0


@target(*_RPC, '{"a":' + "[" * 127 + '"]\\""' + "]" * 127 + "}", errors=(RequestError,))
def call_arguments(data):
    value = arguments.parse_object(data)
    yield
    assert _depth(value) <= arguments.MAX_DEPTH
    assert value == json.loads(data.decode("utf-8-sig").strip() or "{}")
    json.dumps(value, allow_nan=False)


@target(*_RPC, errors=(ProtocolError,))
def server_lines(data):
    (noise, message), batch = messages.parse(data), messages.parse_body(data)
    yield
    assert data.startswith(noise)
    for one in filter(None, [message, *batch]):
        assert "id" in one or isinstance(one["params"], dict)
        json.dumps(one, allow_nan=False)


@target(*_RPC)
def host_lines(data):
    frame = framing.read(data, framing.BATCH_REVISION)
    yield
    assert frame.messages or frame.errors
    framing.encode(frame.errors)
    if not frame.errors:
        again = framing.with_surrogates(framing.encode(frame.messages))
        sent = json.loads(data.decode("utf-8-sig"))
        assert json.dumps(json.loads(again)) == json.dumps(sent if frame.is_batch else [sent])


def _events(data):
    """As the HTML standard has it, but without empty events, and with a BOM on any line."""
    kind, lines = b"", []
    for line in re.split(rb"\r\n|\r|\n", data)[:-1]:
        if not (line := line.removeprefix(b"\xef\xbb\xbf")):
            if text := b"\n".join(lines):
                yield kind or b"message", text
            kind, lines = b"", []
        elif field := re.fullmatch(rb"(data|event)(?:: ?(.*))?", line):
            if field[1] == b"data":
                lines.append(field[2] or b"")
            else:
                kind = field[2]


@target(
    "\ufeffevent: a\r\ndata: 1\rdata\nid: 7\nretry: 10\n\n: c\ndata:2\r\n\r\n",
    errors=(ProtocolError,),
)
def server_sent_events(data):
    stream = EventStream(messages.Throttle())
    events = [event for chunk in chunks(data) for event in stream.feed(chunk)]
    yield
    assert events == list(_events(data))


# These three read only what the daemon's own grpcio sends, so damage may raise IndexError, and an
# integer of thousands of bytes may be slow.
@target(b"\x88\x40\x0bgrpc-status\x010\xbe\x3f\x01", "a=b c=d", errors=(IndexError,))
def header_blocks(data):
    hpack.decode(data[:256])
    yield
    words = [word[:126] for word in re.findall(r"[!-~]+", data.decode("latin-1"))]
    headers = dict(zip(words[::2], words[1::2], strict=False))
    assert hpack.decode(hpack.encode(headers)) == headers


class _Connected(socket.socket):
    def connect_ex(self, _):
        return 0


_LOCATIONS = SimpleNamespace(
    find=lambda: SimpleNamespace(state="", runtime=""),
    make_private=lambda *_: None,
    socket_address=str,
)


def _frame(kind, payload, flags=0, stream=0):
    return len(payload).to_bytes(3) + bytes([kind, flags]) + stream.to_bytes(4) + payload


def _read_by_the_client(frames):
    """The stream's data, and what the client sends back."""
    daemon, near = socket.socketpair()
    with daemon, _Connected(fileno=near.detach()) as near:
        with patch.multiple(rpc, socket=lambda _: near, locations=_LOCATIONS):
            client = rpc.Rpc()
        daemon.sendall(frames)
        daemon.shutdown(socket.SHUT_WR)
        client._read_frames()
        near.shutdown(socket.SHUT_WR)
        return b"".join(iter(client._data.get, None)), daemon.recv(1 << 16)


@target(
    _frame(4, b"\0\4\0\1\0\0") + _frame(8, b"\0\0\0\1") + _frame(6, bytes(8)) + _frame(0, b"a"),
    _frame(1, b"\x88", 4, 1) + _frame(9, b"\x40\x0bgrpc-status\x010", 4, 1) + _frame(3, bytes(4)),
    errors=(IndexError, struct.error),
)
def http2_frames(data):
    _read_by_the_client(data[:256])
    yield
    pieces = list(chunks(data := data[:256]))[:40]
    pings = [piece[:8].ljust(8) for piece in pieces]
    frames = (_frame(0, one, 0, 1) + _frame(6, one[:8].ljust(8)) for one in pieces)
    cut_short = _frame(0, data + b"x", 0, 1)[:-1]
    received, sent = _read_by_the_client(b"".join(frames) + cut_short)
    assert received == b"".join(pieces)
    assert sent == b"".join(_frame(6, ping, flags=1) for ping in pings)


@target(
    wire.RunResponse(stdout=b"out").SerializeToString(),
    wire.RunResponse(stdin_taken=70000).SerializeToString(),
    wire.RunResponse(report={"call_id": "a", "exit_code": 3}).SerializeToString(),
    errors=(IndexError,),
)
def protobuf_messages(data):
    protobuf.decode(protobuf.RUN_RESPONSE, data[:256])
    yield
    with suppress(DecodeError):
        (real := wire.RunResponse.FromString(data)).DiscardUnknownFields()
        ours = protobuf.decode(protobuf.RUN_RESPONSE, real.SerializeToString())
        assert ours.get("stdout", b"") == real.stdout
        assert ours.get("stdin_taken", 0) == real.stdin_taken
        assert ours.get("report", b"") == real.report.SerializeToString()
    command = {"argv": data.split(b" "), "env": {data.hex(): "x"}, "timeout_seconds": len(data) / 3}
    sent = wire.RunRequest.FromString(protobuf.run_request(command=command))
    assert sent == wire.RunRequest(command=command)


@target("some output\n\xe9")
def tool_output(data):
    capture = Capture(limit := 1 + len(data) % 29)
    for chunk in chunks(data):
        capture.add(chunk)
    text = capture.text(limit)
    yield
    assert capture.whole == (data if len(data) <= limit else None)
    assert ("bytes cut" in text) == (len(data) > limit) or b"bytes cut" in data


@target(
    '{"name": "getHTTPThing", "description": "Reads a file. More", "title": "OR \\"a*", '
    '"inputSchema": {"properties": {"path": {"description": "path to it", "enum": ["a"]}}}}',
    errors=(RequestError,),
)
def tool_definitions(data):
    definition = arguments.parse_object(data)
    definition["name"] = str(definition.get("name"))
    found = ToolIndex([(definition, "server")]).search(data.decode()[:200], 5)
    name = names.qualify("server", definition["name"])
    yield
    assert found in ([], [0])
    assert name.isascii()


@target(
    '{"path": "~/a/../b", "cmd": "cat ./a.txt \'b c/d\'", "x": [{"dir": "file:///a%20b"}]}',
    errors=(RequestError,),
)
def paths_in_arguments(data):
    found = named_paths.find(arguments.parse_object(data), {}, "/home/me", "/work", None)
    yield
    for path, _ in found:
        assert path.startswith("/")
        assert ".." not in path.split("/")


def _typed() -> dict[str, list[datetime | bytes | float | None]]: ...


_RESULTS = Values(_typed)


@target('[{"a": ["2026-01-01T00:00:00Z", "YQ==", 1e3, null]}]', errors=(ValueError,))
def function_results(data):
    result = _RESULTS.decode(data)
    yield
    assert all(type(one) is list for one in result.values())

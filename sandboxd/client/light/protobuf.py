"""The protobuf wire format of a few messages. A test compares the numbers with the protos."""

import struct
from collections.abc import Iterator, Mapping
from typing import Any

from sandboxd.client.fields import Fields, as_request_error

# By name: a field's number, and for a message also its schema.
Schema = Mapping[str, Any]

_VARINT, _DOUBLE, _BYTES, _FIXED32 = 0, 1, 2, 5
_MAP_ENTRY = {"key": 1, "value": 2}
_SHELL = {"profile": 1, "read": 2, "write": 3, "network": 4, "publish": 5, "env": 6, "keep": 7}
_TERMINAL = {"rows": 1, "columns": 2}
CALLER: Schema = {
    "client": 1,
    "project": 2,
    "search_path": 3,
    "only_server": 5,
    "host_process": 6,
    "environment": 9,
    "shell": (20, _SHELL),
    "on_demand": 30,
}
_COMMAND: Schema = {
    "caller": (1, CALLER),
    "argv": 2,
    "profile": 3,
    "read": 4,
    "write": 5,
    "network": 6,
    "env": 7,
    "files": (8, {"path": 1, "content": 2}),
    "timeout_seconds": 9,
    "explain": 10,
    "return_files": 11,
    "publish": 13,
    "terminal": (14, _TERMINAL),
    "merge_stderr": 15,
}
RUN_REQUEST: Schema = {
    "command": (1, _COMMAND),
    "stdin": 2,
    "close_stdin": 3,
    "signal": 4,
    "close_output": 5,
    "resize": (6, _TERMINAL),
}
RUN_RESPONSE = {
    "stdout": 1,
    "stderr": 2,
    "file": 3,
    "report": 4,
    "stdin_taken": 5,
    "note": 6,
    "terminal_ready": 7,
}
# The fields of a report that tell a user nothing. `Report` reads one that has others.
QUIET_REPORT = {"call_id": 1, "outcome": 2, "exit_code": 3, "usage": 4, "enforced": 6}


def encode(schema: Schema, fields: Fields) -> bytes:
    """Leaves out empty values, since an older daemon refuses a field that it does not know."""
    with as_request_error():
        return b"".join(_field(schema[name], value) for name, value in fields.items())


def run_request(**fields: Any) -> bytes:
    return encode(RUN_REQUEST, fields)


def decode(schema: Schema, data: bytes) -> Fields:
    """Integers and bytes by name. Fields that the schema lacks are filed under ""."""
    names = {number: name for name, number in schema.items()}
    return {names.get(number, ""): value for number, value in _read_fields(data)}


def _field(number: Any, value: Any) -> bytes:
    if isinstance(number, tuple):
        messages = value if isinstance(value, list) else [] if value is None else [value]
        return b"".join(_delimited(number[0], encode(number[1], one)) for one in messages)
    if isinstance(value, float):
        return _varint(number << 3 | _DOUBLE) + struct.pack("<d", value)
    if not value:
        return b""
    if isinstance(value, int):
        return _varint(number << 3 | _VARINT) + _varint(value)
    if isinstance(value, dict):
        value = [encode(_MAP_ENTRY, {"key": key, "value": one}) for key, one in value.items()]
    return b"".join(
        _delimited(number, one) for one in (value if isinstance(value, list) else [value])
    )


def _delimited(number: int, value: str | bytes) -> bytes:
    data = value.encode() if isinstance(value, str) else value
    return _varint(number << 3 | _BYTES) + _varint(len(data)) + data


def _varint(value: int) -> bytes:
    return bytes([value]) if value < 0x80 else bytes([value & 0x7F | 0x80]) + _varint(value >> 7)


def read_varint(data: bytes, at: int) -> tuple[int, int]:
    """The value, and where it ends."""
    value = shift = 0
    while True:
        value |= (data[at] & 0x7F) << shift
        at, shift = at + 1, shift + 7
        if data[at - 1] < 0x80:
            return value, at


def _read_fields(data: bytes) -> Iterator[tuple[int, int | bytes]]:
    at = 0
    while at < len(data):
        tag, at = read_varint(data, at)
        if (kind := tag & 7) in (_VARINT, _BYTES):
            value, at = read_varint(data, at)
        else:
            value = 4 if kind == _FIXED32 else 8
        if kind == _VARINT:
            yield tag >> 3, value
        else:
            yield tag >> 3, data[at : (at := at + value)]

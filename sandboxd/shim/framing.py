"""Validates JSON-RPC text before the SDK sees it, as the SDK drops bad messages silently."""

import codecs
import json
import re
import secrets
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import pydantic_core
from mcp_types import INVALID_REQUEST, PARSE_ERROR, JSONRPCNotification, jsonrpc_message_adapter

from sandboxd.shim.payloads import Json

BATCH_REVISION = "2025-03-26"
MAX_BATCH = 1000

_ESCAPES = re.compile(
    rb"\\(?:\\|u[dD][89abAB]\w\w\\u[dD][c-fC-F]\w\w|u([dD][89a-fA-F][0-9a-fA-F]{2}))"
)
# The SDK's parser refuses half a surrogate pair, so its `\u` crosses the SDK as this random word.
# It starts with no hex digit, which would complete a broken escape before it.
_ESCAPE_MARKER = b"x" + secrets.token_hex(8).encode()


@dataclass
class Frame:
    """One line or one HTTP body: the messages to serve, and the replies to invalid ones."""

    messages: list[Json] = field(default_factory=list)
    errors: list[Json] = field(default_factory=list)
    is_batch: bool = False


def read(data: bytes, revision: object) -> Frame:
    data = data.removeprefix(codecs.BOM_UTF8)
    if b"\\ud" in data or b"\\uD" in data:
        data = _ESCAPES.sub(lambda found: _ESCAPE_MARKER + found[1] if found[1] else found[0], data)
    try:
        value = pydantic_core.from_json(data)
    except ValueError as error:
        readable = None
        with suppress(ValueError, RecursionError):  # it may only be nested too deep
            readable = json.loads(data)
        return Frame(errors=[error_reply(readable, f"invalid JSON: {error}", PARSE_ERROR)])
    is_batch = isinstance(value, list)
    if is_batch and revision != BATCH_REVISION:
        cause = f"only MCP {BATCH_REVISION} has batches; send each message by itself"
        return Frame(errors=[error_reply(None, cause)])
    if is_batch and not 0 < len(value) <= MAX_BATCH:
        return Frame(errors=[error_reply(None, f"a batch holds 1 to {MAX_BATCH} messages")])
    frame = Frame(is_batch=is_batch)
    for message in value if is_batch else [value]:
        if not _is_valid(message):
            cause = (
                'invalid request: send an object with "jsonrpc": "2.0", a string as "method", '
                'a string or an integer as "id", and an object as "params"'
            )
            frame.errors.append(error_reply(message, cause))
        elif is_batch and message.get("method") == "initialize":
            frame.errors.append(error_reply(message, "initialize cannot be part of a batch"))
        else:
            frame.messages.append(message)
    return frame


def with_surrogates(data: bytes) -> bytes:
    """JSON text with the halves of surrogate pairs that `read` took out."""
    return data.replace(_ESCAPE_MARKER, b"\\u")


def encode(value: object) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode()


def is_request(message: Json) -> bool:
    return "method" in message and "id" in message


def error_reply(message: Any, cause: str, code: int = INVALID_REQUEST) -> Json:
    # The id of a malformed response belongs to one of our requests, not to one of the host's.
    is_ours = not isinstance(message, dict) or "result" in message or "error" in message
    known = None if is_ours or type(message.get("id")) not in (int, str) else message["id"]
    return {"jsonrpc": "2.0", "id": known, "error": {"code": code, "message": cause}}


def _is_valid(message: Any) -> bool:
    try:
        parsed = jsonrpc_message_adapter.validate_python(message, by_name=False)
    except ValueError:
        return False
    return not (isinstance(parsed, JSONRPCNotification) and "id" in message)

"""Relays elicitation, sampling and roots requests from the daemon to the MCP host."""

import asyncio
import hashlib
import json
import secrets
import time
from dataclasses import dataclass
from typing import Any

from mcp.server.context import ServerRequestContext
from mcp.shared.exceptions import MCPError
from mcp.shared.message import ServerMessageMetadata
from mcp_types import INVALID_PARAMS, ClientCapabilities, Request
from pydantic import RootModel

from sandboxd.base.text import printable
from sandboxd.rpc.v1 import sandboxd_pb2 as wire
from sandboxd.shim.daemon_connection import DaemonConnection, PendingRequest
from sandboxd.shim.payloads import Json, error_object, has, is_modern, load

Context = ServerRequestContext[Any, Any]

_TIMEOUT_SECONDS = 600.0
_MAX_WAITING = 64
_CAPABILITY = {
    "elicitation/create": "elicitation",
    "sampling/createMessage": "sampling",
    "roots/list": "roots",
}
_CAN_ASK_FOR_INPUT = ("tools/call", "prompts/get", "resources/read")
# These say no by themselves where they show no question: Codex under approval_policy = "never",
# and both when they run without a user. A person takes longer to read one.
_DECLINE_UNASKED = ("codex", "claude-code")
_READING_SECONDS = 2.0


def capabilities(ctx: Context) -> Json:
    declared = ctx.session.client_capabilities
    if ctx.method == "initialize":  # the session has them only afterwards
        declared = ClientCapabilities.model_validate((ctx.params or {})["capabilities"])
    found = declared.model_dump(by_alias=True, mode="json", exclude_none=True) if declared else {}
    return {name: value for name, value in found.items() if has(ctx.protocol_version, name)}


def host_name(ctx: Context) -> str:
    client = ctx.session.client_params
    return printable(client.client_info.name[:64]) if client else ""


def can_answer(ctx: Context, question: wire.Question) -> bool:
    """Whether the host declared the capability for a question. The SDK does not check."""
    declared = capabilities(ctx).get(_CAPABILITY.get(question.method, ""))
    if declared is None or (
        is_modern(ctx.protocol_version) and ctx.method not in _CAN_ASK_FOR_INPUT
    ):
        return False
    if question.method != "elicitation/create":
        return True
    return str(load(question.params_json).get("mode", "form")) in (declared or {"form"})


async def ask_during_call(
    ctx: Context,
    connection: DaemonConnection,
    question: wire.Question,
    *,
    related: bool = True,
    meta: Json | None = None,
) -> None:
    """Before 2026-07-28, a question is a request to the host. `related`: `ctx` is still open."""
    params = load(question.params_json)
    if meta:
        params["_meta"] = (own if isinstance(own := params.get("_meta"), dict) else {}) | meta
    if params.get("mode") == "url":
        params.setdefault("elicitationId", question.id)
    asked_at = time.monotonic()
    try:
        answer = await ctx.session.send_request(
            Request[Json, str](method=question.method, params=params),  # type: ignore[arg-type]
            RootModel[Json],
            metadata=ServerMessageMetadata(related_request_id=ctx.request_id if related else None),
        )
        _pass_on(ctx, connection, question, answer.root, asked_at)
    except MCPError as error:
        connection.refuse(question, error.error.model_dump(mode="json", exclude_none=True))
    except ValueError:
        connection.refuse(question, error_object("the host's answer is malformed"))


def _pass_on(
    ctx: Context, connection: DaemonConnection, question: wire.Question, answer: Json, since: float
) -> None:
    """A no that no user gave counts as no answer, so that the daemon asks on a terminal."""
    if (
        answer.get("action") in ("decline", "cancel")
        and time.monotonic() - since < _READING_SECONDS
        and host_name(ctx).startswith(_DECLINE_UNASKED)
        and str(load(question.params_json).get("message")).startswith("sandboxd:")
    ):
        connection.refuse(question, error_object("the host declined without asking its user"))
    else:
        connection.answer(question, answer)


@dataclass(frozen=True)
class _Waiting:
    request: bytes
    pending: PendingRequest
    question: wire.Question
    expiry: asyncio.TimerHandle
    asked_at: float


class WaitingCalls:
    """From 2026-07-28, a question ends the request, and the host repeats it with the answer.

    The call waits here meanwhile. Its `requestState` is a random handle and carries nothing, so it
    cannot be forged. It works once, for the same request of the same host, until it expires.
    """

    def __init__(self, connection: DaemonConnection) -> None:
        self._connection = connection
        self._calls: dict[str, _Waiting] = {}

    def hold(self, ctx: Context, pending: PendingRequest, question: wire.Question) -> Json:
        """Parks the call, and returns the `input_required` result that asks the host."""
        asked = {"method": question.method, "params": load(question.params_json)}
        if len(self._calls) >= _MAX_WAITING:
            self._abandon(next(iter(self._calls)))
        state = secrets.token_urlsafe(32)
        expiry = asyncio.get_running_loop().call_later(_TIMEOUT_SECONDS, self._abandon, state)
        self._calls[state] = _Waiting(
            _fingerprint(ctx), pending, question, expiry, time.monotonic()
        )
        return {
            "resultType": "input_required",
            "inputRequests": {"question": asked},
            "requestState": state,
        }

    def resume(self, ctx: Context) -> PendingRequest | None:
        """The call that this request continues. Answers that come without a state are ignored."""
        params = ctx.params or {}
        if not is_modern(ctx.protocol_version) or params.get("requestState") is None:
            return None
        state = str(params["requestState"])
        waiting = self._calls.get(state)
        if not waiting or waiting.request != _fingerprint(ctx):
            raise MCPError(
                INVALID_PARAMS,
                "this requestState is used up, has expired, or belongs to another request; "
                "make the call again without it",
            )
        self._calls.pop(state).expiry.cancel()
        match params.get("inputResponses"):
            case {"question": dict(answer)}:
                _pass_on(ctx, self._connection, waiting.question, answer, waiting.asked_at)
            case _:
                waiting.pending.events.put_nowait(waiting.question)
        return waiting.pending

    def _abandon(self, state: str) -> None:
        waiting = self._calls.pop(state)
        waiting.expiry.cancel()
        waiting.pending.cancel()


def _fingerprint(ctx: Context) -> bytes:
    params = ctx.params or {}
    request = [ctx.method, params.get("name"), params.get("uri"), params.get("arguments") or {}]
    return hashlib.sha256(json.dumps(request, sort_keys=True).encode()).digest()

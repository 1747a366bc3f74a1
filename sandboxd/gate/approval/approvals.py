"""Pending approval requests. They live in memory, so a restart forgets every approval."""

import json
import secrets
import time
from collections.abc import Hashable
from dataclasses import dataclass, field

import anyio

from sandboxd.audit.thread import AuditThread
from sandboxd.base.errors import BusyError, DeniedError, RequestError
from sandboxd.base.events import event
from sandboxd.base.text import shorten
from sandboxd.call.connection import NoAnswerError
from sandboxd.call.request import Call
from sandboxd.gate import access
from sandboxd.gate.approval import question
from sandboxd.gate.approval.question import Answer

# For each client, so that one cannot crowd out another.
MAX_REQUESTS = 64
_MAX_BYTES = 32 << 20


def new_request_id() -> str:
    return secrets.token_hex(4)


@dataclass
class Request:
    binding: Hashable  # a yes serves only a request with an equal one
    call_id: str
    client: str
    tool: str
    action: str  # completes "allow CLIENT to ..."
    arguments_json: str
    reach: list[str]
    reason: str
    expires: float
    can_remember: bool = False
    id: str = field(default_factory=new_request_id)
    answer: Answer | None = None
    waiting: anyio.CancelScope | None = None  # while the MCP host shows it


class Approvals:
    def __init__(self, audit: AuditThread) -> None:
        self._audit = audit
        self._requests: dict[str, Request] = {}

    def pending(self) -> list[Request]:
        self.prune()
        return [request for request in self._requests.values() if not request.answer]

    def prune(self) -> None:
        now = time.time()
        self._requests = {k: one for k, one in self._requests.items() if one.expires > now}

    def find(self, binding: Hashable) -> Request | None:
        """One that has its answer, or else one that waits for a terminal."""
        self.prune()
        earlier = [r for r in self._requests.values() if r.binding == binding and not r.waiting]
        return min(earlier, key=lambda one: one.answer is None, default=None)

    def open(self, request: Request) -> Request:
        """The request, or an earlier one like it. Raises BusyError."""
        if earlier := self.find(request.binding):
            return earlier
        own = [one for one in self._requests.values() if one.client == request.client]
        size = sum(len(one.arguments_json) for one in own)
        if len(own) >= MAX_REQUESTS or size > _MAX_BYTES:
            raise BusyError(f"{len(own)} calls already wait for approval; see `sandboxd approvals`")
        self._requests[request.id] = request
        return request

    async def answer(self, request_id: str, answer: Answer, lifetime: float) -> None:
        """From the terminal."""
        request = next((one for one in self.pending() if one.id == request_id), None)
        if request is None:
            raise RequestError(f"no request {shorten(request_id, 40)!r} waits for an answer")
        if answer is Answer.ALWAYS and not request.can_remember:
            raise RequestError("this request can only be approved for one call")
        await self._settle(request, answer, "terminal")
        request.expires = time.time() + lifetime
        if request.waiting:
            request.waiting.cancel()

    async def obtain(self, call: Call, request: Request, *, in_host: bool = True) -> Answer | None:
        """Uses up an open request's answer. None if a terminal must give it. Raises DeniedError."""
        caller = call.caller
        settings = access.settings_of(call.snapshot.config.settings.clients, caller.client)
        in_host &= settings.approve_in == "host" and question.can_elicit(caller.capabilities)
        if in_host and caller.connection and not request.answer:
            await self._ask_host(call, request)
        if request.answer:
            self._requests.pop(request.id, None)
            if request.answer is not Answer.NO and request.call_id != call.id:
                await self._record(call.id, request, request.answer, asked_in=request.call_id)
        return request.answer

    async def _ask_host(self, call: Call, request: Request) -> None:
        """Leaves the request unanswered only if the host could not put the question."""
        params = question.elicitation(
            request.id,
            request.client,
            request.action,
            json.loads(request.arguments_json),
            request.reach,
            request.reason,
            can_remember=request.can_remember,
        )
        try:
            with anyio.move_on_after(request.expires - time.time()) as request.waiting:
                reply = await call.ask("elicitation/create", params)
                if not request.answer:
                    await self._settle(request, question.read(reply, request.can_remember), "host")
        except NoAnswerError:
            return
        except BaseException:
            self._requests.pop(request.id, None)
            raise
        finally:
            request.waiting = None
        if not request.answer:
            self._requests.pop(request.id, None)
            raise DeniedError("nobody answered the request for approval in time")

    async def _settle(self, request: Request, answer: Answer, where: str) -> None:
        # On record first: an answer that cannot be written down does not count.
        await self._record(request.call_id, request, answer, answered_in=where)
        request.answer = request.answer or answer

    async def _record(self, call_id: str, request: Request, answer: Answer, **how: str) -> None:
        details = {"approval_id": request.id, "answer": answer, **how}
        await self._audit.answered(call_id, details, approved=answer is not Answer.NO)
        event("approval", call_id=call_id, **details, audit_head=self._audit.head)

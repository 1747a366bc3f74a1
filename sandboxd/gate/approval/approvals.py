"""Pending approval requests. They live in memory, so a restart forgets every approval."""

import json
import math
import secrets
import time
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import anyio
from cachetools import LRUCache

from sandboxd.audit.thread import AuditThread
from sandboxd.base.errors import BusyError, DeniedError, RequestError
from sandboxd.base.events import event
from sandboxd.base.text import shorten
from sandboxd.call.connection import NoAnswerError
from sandboxd.call.request import Call
from sandboxd.config import saving
from sandboxd.config.saving import Edit
from sandboxd.gate import access
from sandboxd.gate.approval import question
from sandboxd.gate.approval.question import Answer
from sandboxd.gate.record import AuditEntry

# For each client, so that one cannot crowd out another.
MAX_REQUESTS = 64
_MAX_BYTES = 32 << 20
# Whoever listed the requests this recently is taken to be watching them.
_WATCHING_SECONDS = 5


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
    can_remember: bool = False  # the answer may be CONNECTION
    edits: Sequence[Edit] = ()  # with any, it may be ALWAYS
    is_within_profile: bool = False  # a yes grants nothing more, so a remote host may give it
    id: str = field(default_factory=lambda: secrets.token_hex(4))
    answer: Answer | None = None
    waiting: anyio.CancelScope | None = None  # while the MCP host shows it
    answered: anyio.Event = field(default_factory=anyio.Event, init=False)
    # The answers that its call had used up. A yes gives them back, for when the call is repeated.
    earlier: "Sequence[Request]" = ()

    @classmethod
    def about(
        cls,
        record: AuditEntry,
        binding: Hashable,
        action: str,
        reason: str,
        *,
        can_remember: bool = True,
        edits: Iterable[Edit | None] = (),
        is_within_profile: bool = False,
    ) -> "Request":
        """For the call that `record` describes. Only a connection can remember an answer."""
        call, authz = record.call, record.authz
        assert authz
        return cls(
            binding,
            call.id,
            call.caller.client,
            authz.subject.name,
            action,
            json.dumps(record.arguments),
            question.reach(authz.require_allowed()),
            reason,
            time.time() + call.snapshot.config.settings.trust.approval_expires,
            can_remember=can_remember and call.caller.connection is not None,
            edits=[edit for edit in edits if edit],
            is_within_profile=is_within_profile,
        )

    @property
    def saves_to(self) -> str:
        return " and ".join(dict.fromkeys(map(str, self.edits)))


class Approvals:
    def __init__(self, audit: AuditThread, config: Path) -> None:
        self._audit, self._config = audit, config
        self._used: LRUCache[str, list[Request]] = LRUCache(MAX_REQUESTS)  # by call
        self._last_listed = -math.inf
        self._requests: dict[str, Request] = {}
        self.opened: Callable[[Request], None] = lambda request: None

    def pending(self) -> list[Request]:
        self.prune()
        return [request for request in self._requests.values() if not request.answer]

    def answered(self) -> list[Request]:
        """Those whose answer no call has used yet."""
        self.prune()
        return [request for request in self._requests.values() if request.answer]

    def listed(self) -> list[Request]:
        """The pending requests, for a person who can answer them."""
        self._last_listed = time.monotonic()
        return self.pending()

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
        self.opened(request)
        return request

    async def answer(self, request_id: str, answer: Answer, lifetime: float) -> None:
        """From the terminal."""
        request = next((one for one in self.pending() if one.id == request_id), None)
        if request is None:
            raise RequestError(f"no request {shorten(request_id, 40)!r} waits for an answer")
        if answer is Answer.CONNECTION and not request.can_remember:
            most = "once or --always" if request.edits else "for one call"
            raise RequestError(f"this request can only be approved {most}")
        if answer is Answer.ALWAYS and not request.edits:
            raise RequestError("this request cannot be approved for always; leave out --always")
        await self._settle(request, answer, "terminal")
        request.expires = time.time() + lifetime
        if answer is Answer.ALWAYS:  # from now on the config decides
            self._requests.pop(request.id, None)
        if answer is not Answer.NO:
            self._requests |= {
                one.id: replace(one, expires=request.expires) for one in request.earlier
            }
        if request.waiting:
            request.waiting.cancel()

    async def obtain(
        self, call: Call, request: Request, *, in_host: bool = True, wait: float = 0
    ) -> Answer | None:
        """Uses up an open request's answer. None if a terminal must give it. Raises DeniedError.

        With `wait`, a terminal gets that many seconds, or longer while somebody is watching.
        """
        if in_host:
            await self.put_to_host(call, request)
        if wait:
            await self._wait_for_terminal(request, time.time() + wait)
        if not request.answer:
            request.earlier = self._used.get(call.id, ())
        else:
            self._requests.pop(request.id, None)
            if request.answer is Answer.ONCE:
                self._used.setdefault(call.id, []).append(request)
            if request.answer is not Answer.NO and request.call_id != call.id:
                await self._record(call.id, request, request.answer, asked_in=request.call_id)
        return request.answer

    async def put_to_host(self, call: Call, request: Request) -> None:
        """Has the MCP host ask, if it can and may. Raises DeniedError."""
        caller = call.caller
        settings = access.settings_of(call.snapshot.config.settings.clients, caller.client)
        places = settings.approve_in, call.snapshot.ceiling.settings.trust.approve_in
        in_host = "terminal" not in places and question.can_elicit(caller.capabilities)
        in_host &= request.is_within_profile or not caller.is_remote
        if in_host and caller.connection and not request.answer:
            await self._ask_host(call, request)

    async def _wait_for_terminal(self, request: Request, until: float) -> None:
        while not request.answer:
            watched_for = self._last_listed + _WATCHING_SECONDS - time.monotonic()
            left = min(max(until - time.time(), watched_for), request.expires - time.time())
            if left <= 0:
                return
            with anyio.move_on_after(left):
                await request.answered.wait()

    async def _ask_host(self, call: Call, request: Request) -> None:
        """Leaves the request unanswered only if the host could not put the question."""
        saves_to = "" if call.caller.is_remote else request.saves_to  # it is not their config
        params = question.elicitation(
            request.id,
            request.client,
            request.action,
            json.loads(request.arguments_json),
            request.reach,
            request.reason,
            can_remember=request.can_remember,
            saves_to=saves_to,
        )
        try:
            with anyio.move_on_after(request.expires - time.time()) as request.waiting:
                reply = await call.ask("elicitation/create", params)
                if not request.answer:
                    answer = question.read(reply, request.can_remember, bool(saves_to))
                    await self._settle(request, answer, "host")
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
        if answer is Answer.ALWAYS and not request.answer:
            saving.save(self._config, request.edits)
        request.answer = request.answer or answer
        request.answered.set()

    async def _record(self, call_id: str, request: Request, answer: Answer, **how: str) -> None:
        details = {"approval_id": request.id, "answer": answer, **how}
        await self._audit.answered(call_id, details, approved=answer is not Answer.NO)
        event("approval", call_id=call_id, **details, audit_head=self._audit.head)

"""Asks a person before a call starts. Requests live in memory: a restart forgets every yes."""

import json
import secrets
import time
from collections.abc import Hashable
from dataclasses import dataclass

import anyio

from sandboxd.daemon.trust.case import Case
from sandboxd.daemon.trust.record import Record
from sandboxd.errors import BusyError, DeniedError, RequestError
from sandboxd.policy import access, approval
from sandboxd.policy.approval import Answer
from sandboxd.policy.idempotency import digest
from sandboxd.policy.profile import Profile
from sandboxd.policy.settings import shorten
from sandboxd.tools.caller import NoAnswerError

# For each client, so that one cannot crowd out another.
MAX_REQUESTS = 64
_MAX_BYTES = 32 << 20


class ApprovalRequiredError(DeniedError):
    """The person must answer on a terminal, and the caller then repeat the call."""


@dataclass
class Request:
    id: str
    call_id: str
    client: str
    tool: str
    arguments_json: str
    reach: list[str]
    reason: str
    can_remember: bool
    binding: Hashable  # all that a repeat must have in common with the call that was shown
    expires: float
    answer: Answer | None = None
    waiting: anyio.CancelScope | None = None  # while the call itself waits for its host


class Approvals:
    def __init__(self, record: Record) -> None:
        self._record = record
        self._requests: dict[str, Request] = {}

    def pending(self) -> list[Request]:
        self.prune()
        return [request for request in self._requests.values() if not request.answer]

    def prune(self) -> None:
        now = time.time()
        self._requests = {k: one for k, one in self._requests.items() if one.expires > now}

    def answer(self, request_id: str, answer: Answer, lifetime: float) -> None:
        """From the terminal."""
        request = next((one for one in self.pending() if one.id == request_id), None)
        if request is None:
            raise RequestError(f"no request {shorten(request_id, 40)!r} waits for an answer")
        if answer is Answer.ALWAYS and not request.can_remember:
            raise RequestError("this request can only be approved for one call")
        self._settle(request, answer, "terminal")
        request.expires = time.time() + lifetime
        if request.waiting:
            request.waiting.cancel()

    async def obtain(self, case: Case, profile: Profile, reason: str, can_remember: bool) -> Answer:
        """Returns only with a yes, which is then used up. Raises DeniedError."""
        call, caller = case.call, case.call.caller
        tool = case.subject.name if case.subject else call.name
        binding = (
            caller.client,
            caller.project,
            profile,
            digest(call.method, tool, call.arguments),
        )
        self.prune()
        earlier = [r for r in self._requests.values() if r.binding == binding and not r.waiting]
        request = min(earlier, key=lambda one: one.answer is None, default=None) or self._add(
            Request(
                id=secrets.token_hex(4),
                call_id=call.id,
                client=caller.client,
                tool=tool,
                arguments_json=json.dumps(self._record.arguments(case)),
                reach=approval.reach(profile),
                reason=reason,
                can_remember=can_remember,
                binding=binding,
                expires=time.time() + case.config.settings.trust.approval_expires,
            )
        )
        settings = access.settings_of(case.config.settings.clients, caller.client)
        in_host = settings.approve_in == "host" and approval.can_elicit(caller.capabilities)
        if in_host and caller.connection and not request.answer:
            await self._ask_host(case, request)
        if not request.answer:
            case.approval_id = request.id
            raise ApprovalRequiredError(approval.instructions(request.id, reason))
        self._requests.pop(request.id, None)
        if request.answer is Answer.NO:
            raise DeniedError("the user did not approve this call; do not retry it unless asked to")
        if request.call_id != call.id:
            self._record.answered(call.id, request.id, request.answer, asked_in=request.call_id)
        return request.answer

    def _add(self, request: Request) -> Request:
        own = [one for one in self._requests.values() if one.client == request.client]
        size = sum(len(one.arguments_json) for one in own)
        if len(own) >= MAX_REQUESTS or size > _MAX_BYTES:
            raise BusyError(f"{len(own)} calls already wait for approval; see `sandboxd approvals`")
        self._requests[request.id] = request
        return request

    async def _ask_host(self, case: Case, request: Request) -> None:
        """Leaves the request unanswered only if the host could not put the question."""
        question = approval.question(
            request.id,
            request.client,
            request.tool,
            json.loads(request.arguments_json),
            request.reach,
            request.reason,
            can_remember=request.can_remember,
        )
        try:
            with anyio.move_on_after(request.expires - time.time()) as request.waiting:
                reply = await case.call.ask("elicitation/create", question)
                if not request.answer:
                    self._settle(request, approval.read(reply, request.can_remember), "host")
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

    def _settle(self, request: Request, answer: Answer, where: str) -> None:
        # On record first: an answer that cannot be written down does not count.
        self._record.answered(request.call_id, request.id, answer, answered_in=where)
        request.answer = answer

"""A remote server's tool, prompt or resource, as the daemon calls it."""

import math
from collections.abc import Hashable
from dataclasses import replace
from functools import cached_property

import anyio

from sandboxd.base.errors import RequestError, SandboxdError
from sandboxd.base.report import Outcome
from sandboxd.call.connection import Json
from sandboxd.call.request import Call, Caller, Permit
from sandboxd.call.result import Result
from sandboxd.config.sections.gate import Labels
from sandboxd.egress.traffic import TrafficCounter
from sandboxd.parsing.arguments import as_object
from sandboxd.parsing.units import format_duration
from sandboxd.policy.profile import Profile
from sandboxd.servers.failure import ServerError
from sandboxd.servers.listing import Listing
from sandboxd.servers.protocol.session import CallerChannel
from sandboxd.servers.remote.errors import RemoteError
from sandboxd.servers.remote.servers import remote_profile
from sandboxd.servers.remote.session import measured
from sandboxd.servers.tool import ServerTool


class RemoteTool(ServerTool):
    is_confined = False

    @cached_property
    def labels(self) -> Labels:
        """Untrusted and sending. With a credential, it also opens private data."""
        launch, settings = self._launch, self._launch.settings
        has_credential = bool(
            settings.secrets
            or settings.headers
            or settings.oauth.client_id
            or self._discovery.remotes.of(launch).login_id
        )
        given = self.settings.labels.model_dump(exclude_none=True)
        return Labels(**{"untrusted": True, "sends": True, "private": has_credential} | given)

    def profile(self, caller: Caller) -> Profile:
        return remote_profile(self._launch)

    def lock_key(self, call: Call, profile: Profile) -> Hashable | None:
        return None

    def paths(self, profile: Profile) -> tuple[str, ...]:
        return ()

    async def run(self, call: Call, permit: Permit) -> Result:
        if call.method == "resources/subscribe" and not call.caller.connection:
            raise RequestError("only an MCP host's connection can hold a subscription")
        limits, began = permit.profile.limits, anyio.current_time()
        counter = TrafficCounter(limits.net_sent)
        clock = _Clock(call, self._launch.name, began + limits.time)
        channel, is_sent = CallerChannel(call.notify, clock.ask), False

        def before_sending(listing: Listing) -> None:
            nonlocal is_sent
            self._check_listed(listing)
            is_sent = True

        try:
            with call.cancellation.interrupts(), clock.scope:
                server = self._discovery.remotes.of(self._launch)
                request = (call.method, self._params(call), call.meta)
                reply = await server.call(*request, channel, counter, before_sending)
            is_late = clock.scope.cancelled_caught
            result = self._timed_out(permit) if is_late else Result.of_reply(reply)
        except ServerError as error:
            result = error.result(call.method)
        except SandboxdError as error:  # as when a secret cannot be read
            result, is_sent = Result.of_error(error), False
        except Exception as error:
            result = Result.of_error(error)
        return measured(replace(result, unsent=result.unsent or not is_sent), counter, began)

    def _check_listed(self, listing: Listing) -> None:
        if self._has_changed_in(listing):
            raise RemoteError(self._launch.name, self._changed_since_listing)

    def _timed_out(self, permit: Permit) -> Result:
        reason = (
            f"server {self.server!r} did not reply within "
            f"{format_duration(permit.profile.limits.time)}, so the call was cancelled; it may "
            "still have taken effect. To wait longer, raise `limits.time` in the server's profile"
        )
        return Result(Outcome.TIMEOUT, reason=reason)


class _Clock:
    """A call's time limit, which stands still while a person is being asked."""

    def __init__(self, call: Call, server: str, deadline: float) -> None:
        self._server = server
        self.scope = anyio.CancelScope(deadline=deadline)
        self._call, self._questions, self._left = call, 0, 0.0

    async def ask(self, method: str, params: Json) -> Json:
        if not self._questions:
            self._left, self.scope.deadline = self.scope.deadline - anyio.current_time(), math.inf
        self._questions += 1
        try:
            return _with_defaults(params, await self._call.ask_for(self._server, method, params))
        finally:
            self._questions -= 1
            if not self._questions:
                self.scope.deadline = anyio.current_time() + self._left


def _with_defaults(question: Json, answer: Json) -> Json:
    """An accepted form has the default of each field that was left out (SEP-1034)."""
    fields = as_object(as_object(question.get("requestedSchema")).get("properties"))
    defaults = {name: one["default"] for name, one in fields.items() if "default" in as_object(one)}
    if answer.get("action") != "accept" or not defaults:
        return answer
    return answer | {"content": defaults | as_object(answer.get("content"))}

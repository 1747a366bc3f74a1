"""Decides whether a server may be started with all its rights, just to list what it offers."""

import re
import time
from collections.abc import Hashable
from fnmatch import fnmatchcase

from sandboxd.audit.format import START
from sandboxd.base.errors import BusyError
from sandboxd.call.request import new_id
from sandboxd.gate import access
from sandboxd.gate.approval import question
from sandboxd.gate.approval.approvals import Approvals, Request
from sandboxd.gate.approval.question import Answer
from sandboxd.servers.launch import Launch


class Starts:
    def __init__(self, approvals: Approvals) -> None:
        self._approvals = approvals

    def is_needed(self, launch: Launch) -> bool:
        """Its tools are not known yet, so a rule counts if it could match one of them."""
        settings = access.settings_of(launch.config.settings.clients, launch.client)
        own = () if launch.settings.full_start else settings.ask
        asking = (rule.tool for rule in (*own, *launch.snapshot.ceiling.ask))
        if any(_may_cover(pattern, launch) for pattern in asking):
            return True
        # Nor may a server do more in a listing than this client could have it do in a call.
        return _is_refused(launch, ignored="@read_only")

    def is_refused(self, launch: Launch) -> bool:
        return _is_refused(launch)

    def is_given(self, launch: Launch) -> bool:
        request = self._approvals.find(_binding(launch))
        return bool(request and request.answer is Answer.ONCE)

    def ask(self, launch: Launch) -> str:
        request = Request(
            _binding(launch),
            new_id(),
            launch.client,
            f"{START} {launch.name}",
            f"start {launch.name}",
            "{}",
            question.reach(launch.profile),
            "the server is to be started with all of its profile, to list what it offers",
            time.time() + launch.config.settings.trust.approval_expires,
        )
        try:
            request = self._approvals.open(request)
        except BusyError as error:
            return str(error)
        if request.answer is Answer.NO:
            return "that is because the user has declined to start it so"
        return f"the user can run `sandboxd approve {request.id}`, and then list the tools again"


def _is_refused(launch: Launch, ignored: str = "") -> bool:
    """Whether the client may use nothing of the server, leaving out one entry of its `allow`."""
    clients = launch.config.settings.clients
    settings = access.settings_of(clients, launch.client)
    refusing = {rule.tool for rule in settings.deny if not rule.argument}
    return bool(clients) and (
        bool(refusing & {"*", f"server:{launch.name}"})
        or not any(_may_cover(pattern, launch) for pattern in settings.allow if pattern != ignored)
    )


def _binding(launch: Launch) -> Hashable:
    return START, launch.client, launch.name, launch.profile, launch.argv


def _may_cover(pattern: str, launch: Launch) -> bool:
    if pattern.startswith("server:"):
        return fnmatchcase(launch.name, pattern.removeprefix("server:"))
    if pattern.startswith("@") or ":" in (name := re.sub("^(tool|prompt):", "", pattern)):
        return True
    start = re.split(r"[*?\[]", name)[0]
    prefix = launch.settings.prefix_for(launch.name)
    return start.startswith(prefix) or prefix.startswith(start)

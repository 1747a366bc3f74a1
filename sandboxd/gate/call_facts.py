"""What the record keeps about a call so that it can be judged, exported and summed up later."""

import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache, partial
from typing import Any

from cachetools import TTLCache

from sandboxd.audit.origin import machine, user
from sandboxd.base.errors import SandboxdError
from sandboxd.base.pathnames import is_within
from sandboxd.base.report import Flag
from sandboxd.call.request import CALL_TOOL, RUN, Call, Caller
from sandboxd.call.result import Result
from sandboxd.call.tool import Tool
from sandboxd.config.config import Config
from sandboxd.config.sections.rules import first_match
from sandboxd.gate.authorization import Authorization, rule_arguments
from sandboxd.policy.compare import HOME, PROJECT, grants_of, with_added
from sandboxd.policy.profile import Profile

_TRACEPARENT = re.compile(
    r"(?!ff)[0-9a-f]{2}-(?!0{32})[0-9a-f]{32}-(?!0{16})[0-9a-f]{16}-[0-9a-f]{2}"
)
_MAX_TRACESTATE = 512
# A profile is spelt out once an hour, so that retention leaves some entry that has it.
_described: TTLCache[tuple[str, str], bool] = TTLCache(1024, 3600)


def facts(call: Call, authz: Authorization | None) -> dict[str, Any]:
    """What most calls of one tool have in common."""
    found: dict[str, Any] = dict(call.snapshot.hashes)
    if call.method not in (CALL_TOOL, RUN):
        found["method"] = call.method
    if call.caller.is_remote:
        found["tcp"] = True
    if not authz:
        return found
    tool, subject = authz.tool, authz.subject
    found["kind"] = "follow_up" if tool.follows else subject.kind
    if subject.kind == "tool" and tool.is_defined:
        found |= {"read_only": subject.read_only, "destructive": subject.destructive}
    if tool.server:
        found["server"] = tool.server
        if subject.kind == "tool" and tool.is_defined:
            found["server_tool"] = tool.own_name[:256]
        if tool.server_version:
            found["server_version"] = tool.server_version
    else:
        if tool.keeps_sandbox:
            found["lasting"] = True
        if tool.preloads:
            found["preload"] = True
        own = call.snapshot.config.tools.get(tool.name)
        if own and not (authz.profile and authz.profile.name != own.profile):
            found["configured"] = True
    if added := _added(call, authz):
        found["added"] = added
    return found


def particulars(call: Call, authz: Authorization | None) -> dict[str, Any]:
    """What differs from call to call."""
    found: dict[str, Any] = {}
    parent, state = call.meta.get("traceparent"), call.meta.get("tracestate")
    if isinstance(parent, str) and (valid := _TRACEPARENT.match(parent.strip())):
        found["traceparent"] = valid[0]
        if isinstance(state, str) and len(state) <= _MAX_TRACESTATE and state.isascii():
            found["tracestate"] = state
    if authz and authz.profile:
        key = call.snapshot.hashes["policy"], authz.profile.name
        if key not in _described:
            _described[key] = True
            found |= {"machine": machine(), "user": user()}
            candidate = call.snapshot.candidate
            if candidate and (floors := candidate.overrides(call.snapshot.config)):
                found["would_override"] = list(map(str, floors))
            with suppress(SandboxdError):
                plain = call.snapshot.config.profile(key[1], home=HOME, project=PROJECT)
                found["grants"] = grants_of(plain)
    return found


def report_only(call: Call, authz: Authorization | None, result: Result) -> tuple[Flag, ...]:
    """What the report-only ceiling would have done with a call that the policy let through."""
    candidate = call.snapshot.candidate
    if not (candidate and authz and authz.profile) or authz.refusal:
        return ()
    tool, caller = authz.tool, call.caller
    try:
        profile = with_added(tool.profile(caller), _added(call, authz))
    except SandboxdError:
        profile = authz.profile
    refusal = candidate.refusal(
        profile,
        call.snapshot.config.settings.servers.get(tool.server or ""),
        caller.project,
        preload=tool.preloads,
        uses=switches(tool, authz.subject.kind, caller),
    ) or candidate.refusal_of_use(
        profile.network, result.hosts, result.enforced.backend if result.enforced else None
    )
    floor = candidate.settings.trust.combination if authz.flags else None
    if floor == "deny" and not refusal:
        refusal = 'the ceiling has trust.combination = "deny"'
    if refusal:
        return (Flag("would_refuse", refusal, ()),)
    if authz.verdict.decision != "ask":
        if rule := first_match(candidate.ask, authz.subject, rule_arguments(call)):
            return (Flag("would_ask", f"the ceiling has ask = [{rule}]", ()),)
        if floor == "ask":
            return (Flag("would_ask", 'the ceiling has trust.combination = "ask"', ()),)
    return ()


def switches(tool: Tool, kind: str, caller: Caller) -> Sequence[str]:
    """The switches of the ceiling that a call depends on."""
    used = {
        "run": kind == "command",
        "lasting_shell": tool.keeps_sandbox and not tool.server,
        "listen": caller.is_remote,
    }
    return [switch for switch, is_used in used.items() if is_used]


def _added(call: Call, authz: Authorization) -> Mapping[str, list[Any]]:
    if not authz.profile:
        return {}
    caller, tool = call.caller, authz.tool
    try:
        asked = tool.profile(caller)
        beyond = _cached_for(call.snapshot.config)
        return beyond(tool.server, caller.home, caller.project, asked, authz.profile)
    except SandboxdError:
        return {}


@lru_cache(maxsize=2)  # so that old configs do not stay in memory
def _cached_for(config: Config) -> Callable[..., Mapping[str, list[Any]]]:
    return lru_cache(maxsize=256)(partial(_beyond_config, config))


def _beyond_config(
    config: Config, server: str | None, home: str, project: str | None, asked: Profile, got: Profile
) -> Mapping[str, list[Any]]:
    """The grants that came from the caller's options or from the call's arguments."""
    settings = config.settings.servers.get(server or "")
    base = config.profile(
        asked.name, home=home, project=project, extra=settings.layer if settings else None
    )

    def is_repository(path: str) -> bool:  # which a ceiling leaves out, and does not refuse
        return base.repository and (is_within(project or "/", path) or "/.git" in path)

    def paths(key: str, *known: str) -> list[str]:
        followed = (path for path in getattr(got, key) if not is_repository(path))
        return [p for p in dict.fromkeys((*getattr(asked, key), *followed)) if p not in known]

    found: dict[str, list[Any]] = {
        "read": paths("read", *base.read, *base.write),
        "write": paths("write", *base.write),
        "network": [str(rule) for rule in asked.network.allow if rule not in base.network.allow],
        "publish": [list(ports) for ports in asked.publish if ports not in base.publish],
    }
    return {key: entries for key, entries in found.items() if entries}

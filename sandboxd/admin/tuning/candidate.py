"""Decides a recorded call again, under a candidate config and ceiling. It starts nothing."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from sandboxd.audit.format import RUN
from sandboxd.audit.masking import MASK
from sandboxd.base.errors import DeniedError, RequestError
from sandboxd.base.json_values import strings_in
from sandboxd.base.pathnames import is_within
from sandboxd.config.ceiling import Ceiling
from sandboxd.config.config import Config
from sandboxd.config.sections.rules import Rule, first_match
from sandboxd.config.sections.servers import ServerSettings
from sandboxd.gate import access, remote_callers
from sandboxd.policy import compare
from sandboxd.policy.profile import Profile
from sandboxd.policy.subjects import Kind, Subject, covers
from sandboxd.servers.names import qualify
from sandboxd.servers.remote.servers import only_network

Facts = Mapping[str, Any]
UNKNOWN = "unknown"
_CLASSES = (True, False), (False, True), (False, False)  # read-only, destructive


class Decision(NamedTuple):
    """`allow`, `ask`, `deny` or `unknown`."""

    name: str
    why: str = ""


@dataclass(frozen=True, eq=False)
class Judged:
    """All that holds for any call by one client of one tool in one project."""

    client: str
    tool: str
    facts: Facts
    decision: Decision | None  # None if it depends on the arguments
    subjects: tuple[Subject, ...] = ()  # several if the record lacks the tool's class
    profile: Profile | None = None
    server: ServerSettings | None = None
    rules: tuple[Rule, ...] = ()  # those that test one of its arguments
    decisions: dict[object, Decision] = field(default_factory=dict)  # by which of them hold


class Candidate:
    def __init__(self, config: Config, ceiling: Ceiling, current: Config | None, home: str) -> None:
        self.config, self.ceiling = ceiling.bind(config), ceiling
        self._current, self._home = current, home
        self._clients = config.settings.clients

    def judge(self, client: str, tool: str, facts: Facts) -> Judged:
        """`facts` are the call's first event, up to its arguments."""
        known = Judged(client, tool, facts, None)
        try:
            access.check_known(self._clients, client)
            if facts.get("kind") == "follow_up":
                return replace(known, decision=Decision("allow"))
            if not (resolved := self._resolve(known)):
                why = "the config has no such tool, and the record does not say whose it was"
                return replace(known, decision=Decision(UNKNOWN, why))
            known = resolved
            self._admit(known)
        except (DeniedError, RequestError) as error:
            return replace(known, decision=Decision("deny", str(error)))
        rules = tuple(rule for rule in self._rules(known) if rule.argument)
        if rules or (tool == RUN and "policy" not in facts):  # whose grants are in its arguments
            always = self._by_rules(known, None)
            return replace(known, rules=rules, decision=always if always.name == "deny" else None)
        return replace(known, decision=self._by_rules(known, {}))

    def with_arguments(self, known: Judged, body: str) -> tuple[Judged, Decision]:
        facts = json.loads(body)
        arguments = facts.get("arguments")
        if known.tool == RUN and isinstance(arguments, dict):
            extra = {k: v for k, v in arguments.items() if k in ("read", "write", "network")}
            if not extra:
                return known, self._by_rules(known, {})
            try:
                known = replace(known, profile=self._profile(facts["profile"], facts, extra))
                self._admit(known)
            except (DeniedError, RequestError) as error:
                return known, Decision("deny", str(error))
            return known, self._by_rules(known, {})
        if facts.get("method") == "prompts/get" and isinstance(arguments, dict):
            arguments = arguments.get("arguments", {})
        for rule in known.rules:
            if rule.argument and (why := _missing(rule.argument, arguments, facts, known)):
                return known, Decision(UNKNOWN, f"a rule tests `{rule.argument}`, {why}")
        holding = tuple(
            rule.holds(one, arguments) for rule in known.rules for one in known.subjects
        )
        if holding not in known.decisions:
            known.decisions[holding] = self._by_rules(known, arguments)
        return known, known.decisions[holding]

    def _rules(self, known: Judged) -> Iterator[Rule]:
        settings = access.settings_of(self._clients, known.client)
        for rule in (*settings.deny, *settings.ask, *self.ceiling.ask):
            if any(covers(rule.tool, subject, in_doubt=True) for subject in known.subjects):
                yield rule

    def _by_rules(self, known: Judged, arguments: Facts | None) -> Decision:
        found = {self._for(known, subject, arguments) for subject in known.subjects}
        if len({one.name for one in found}) > 1:
            return Decision(
                UNKNOWN, "the record does not say whether it is read-only or destructive"
            )
        return min(found)

    def _for(self, known: Judged, subject: Subject, arguments: Facts | None) -> Decision:
        verdict = access.decide(self._clients, known.client, subject, arguments)
        if known.facts.get("tcp") and subject.kind == "command":
            verdict = access.decide_remote_command(self._clients, known.client)
        if verdict.decision != "deny" and (
            rule := first_match(self.ceiling.ask, subject, arguments)
        ):
            return Decision("ask", f"the ceiling has ask = [{rule}]")
        return Decision(verdict.decision.value, verdict.reason)

    def _resolve(self, known: Judged) -> Judged | None:
        """With the subject and the profile that the candidate gives it. Raises DeniedError."""
        tool, facts = known.tool, known.facts
        kind: Kind = facts.get("kind") or ("resource" if ":" in tool else "tool")
        if kind == "command" or tool == RUN or tool.startswith("(function) "):
            profile = self._profile(facts.get("profile") or "default", facts)
            if facts.get("tcp"):
                remote_callers.check_profile_name(self._clients, known.client, profile.name)
            return replace(known, subjects=(Subject("command", tool),), profile=profile)
        is_own = "kind" in facts and "server" not in facts
        name = None if is_own else facts.get("server") or _server_of(self.config, tool)
        if name:
            return self._of_server(known, kind, name)
        if own := self.config.tools.get(tool):
            is_chosen = "kind" in facts and not facts.get("configured")  # by the caller
            chosen = facts.get("profile") if is_chosen else None
            profile = self._profile(chosen or own.profile, facts, own.layer)
            labels, harmless = own.labels, not (profile.write or profile.network.is_enabled)
            read_only = harmless if labels.read_only is None else labels.read_only
            destructive = not read_only if labels.destructive is None else labels.destructive
            subject = Subject(kind, tool, None, read_only, destructive, own.arguments)
            return replace(known, subjects=(subject,), profile=profile)
        was = self._current and (tool in self._current.tools or _server_of(self._current, tool))
        if facts.get("configured") or was:
            raise DeniedError("the config no longer offers it")
        return None

    def _of_server(self, known: Judged, kind: Kind, name: str) -> Judged:
        facts, server = known.facts, self.config.settings.servers.get(name)
        if not (server and server.enabled):
            raise DeniedError(f"the config no longer offers the server {name!r}")
        roots = [root.replace("~", self._home, root.startswith("~")) for root in server.projects]
        if roots and not any(is_within(facts.get("project") or "/", root) for root in roots):
            raise DeniedError(f"servers.{name}.projects leaves its project out")
        prefix = server.prefix_for(name)
        own = facts.get("server_tool") or known.tool.removeprefix(prefix)
        entry = (server.for_tool(own) or server.for_tool(known.tool)) if kind == "tool" else None
        profile = self._profile((entry and entry.profile) or server.profile, facts, server.layer)
        if server.url:
            profile = only_network(profile, frozenset(server.secrets))
        labels = server.overridden_by(entry).labels
        recorded = (
            [(facts["read_only"], facts["destructive"])] if "read_only" in facts else _CLASSES
        )
        tool = qualify(prefix, own) if "server_tool" in facts else known.tool
        subjects = []
        for read_only, destructive in recorded if kind == "tool" else [(False, False)]:
            if labels.read_only not in (None, read_only):
                read_only, destructive = not read_only, read_only
            destructive = destructive if labels.destructive is None else labels.destructive
            subjects.append(Subject(kind, tool, name, read_only, destructive))
        added = facts.get("added", {})
        if not server.ask_paths and (added.get("read") or added.get("write")):
            plain = self.config.profile(
                profile.name, home=self._home, project=facts.get("project"), extra=server.layer
            )
            for path in (*added.get("read", ()), *added.get("write", ())):
                if compare.access(plain, path, self._home) in (None, "deny_paths"):
                    raise DeniedError(f"it named a path, and servers.{name} lacks ask_paths")
        return replace(known, subjects=tuple(subjects), profile=profile, server=server)

    def _profile(self, name: str, facts: Facts, extra: Facts | None = None) -> Profile:
        profile = self.config.profile(
            name, home=self._home, project=facts.get("project"), extra=extra
        )
        return compare.with_added(profile, facts.get("added", {}))

    def _admit(self, known: Judged) -> None:
        assert known.profile
        facts, own = known.facts, self.config.tools.get(known.tool)
        uses = ["run"] * (known.subjects[0].kind == "command")
        uses += ["listen"] * bool(facts.get("tcp"))
        uses += ["lasting_shell"] * bool(facts.get("lasting"))
        preload = bool(own.preload if own else facts.get("preload"))
        self.ceiling.admit(
            known.profile, known.server, facts.get("project"), preload=preload, uses=uses
        )

    def in_force(self, known: Judged) -> Profile | None:
        """The call's profile under today's config, if the record is this user's own."""
        name, project = known.facts.get("profile") or "default", known.facts.get("project")
        if not self._current:
            return None
        try:
            return self._current.profile(name, home=self._home, project=project)
        except RequestError:
            return None

    def lost_access(self, known: Judged) -> str | None:
        """What the profile in force has, the candidate lacks, and the record cannot show in use."""
        before, profile = self.in_force(known), known.profile
        if not (before and profile) or (known.server and known.server.url):
            return None
        seen = ("network", "deny_network", "ask_network", "limits", "requests")
        lost = (
            one for one in compare.excess(before, profile, self._home) if one.key[0] not in seen
        )
        return next((f"its profile no longer {one.what}" for one in lost), None)


def _server_of(config: Config, tool: str) -> str | None:
    """For an entry that does not name its server."""
    prefixes = {name: one.prefix_for(name) for name, one in config.settings.servers.items()}
    fitting = [name for name, prefix in prefixes.items() if tool.startswith(prefix)]
    if tool in config.tools or ":" in tool:
        return None
    return max(fitting, key=lambda name: len(prefixes[name]), default=None)


def _missing(path: str, arguments: Any, facts: Facts, known: Judged) -> str | None:
    if not isinstance(arguments, dict) or "arguments_cut" in facts:
        return "and the arguments were not kept whole"
    if (name := path.partition(".")[0]) not in arguments:
        return "which was left to the server's default" if known.server else None
    return "which is masked" if any(MASK in one for one in strings_in(arguments[name])) else None

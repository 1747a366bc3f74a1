"""Finds the recorded calls that a candidate would have decided differently. It runs nothing."""

import json
from collections import defaultdict, deque
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from sandboxd.admin.reporting.summary import EVENTFUL, STOPS, USAGE
from sandboxd.admin.tuning.candidate import UNKNOWN, Candidate, Decision, Judged
from sandboxd.audit import sources
from sandboxd.audit.reader import Filter
from sandboxd.gate import access
from sandboxd.gate.exposure.combination import FLAG
from sandboxd.parsing.hostnames import HostnameRule, endpoint
from sandboxd.parsing.placeholders import Template
from sandboxd.policy import advice, compare, secret_files
from sandboxd.policy.compare import HOME, PROJECT
from sandboxd.policy.network import NetworkPolicy
from sandboxd.policy.profile import Profile, format_limit

NEVER_SHOWN = (
    "which files a call read, and where it wrote",
    "what a call would have done next, had it been allowed or refused something else",
    "how a person would have answered a new question",
    "whether a server would have matched its pins",
    "combinations that were not flagged then, and hosts' addresses",
)
_MAX_CACHED = 20_000
_MAX_RUNNING = 200_000
_ARGUMENTS = ',"arguments":'
_ABSENT = "not in the sandbox"
_PLAIN: dict[str, Any] = {}


class Difference(NamedTuple):
    """`before` and `after` are `allow`, `ask` or `deny`; `after` may be `unknown`."""

    tool: str
    before: str
    after: str
    why: str


@dataclass(frozen=True, eq=False)
class _Networks:
    """One object for all the tools that share these, so that a host is decided once."""

    candidate: NetworkPolicy
    in_force: NetworkPolicy | None
    is_remote: bool


class Replay:
    """Yields each differing call's id and difference. `calls` counts all that were judged."""

    def __init__(self, candidate: Candidate, paths: list[Path], wanted: Filter, home: str) -> None:
        self.calls = 0
        self._candidate, self._paths, self._wanted, self._home = candidate, paths, wanted, home
        self._judge = lru_cache(_MAX_CACHED)(self._judged)
        self._plain = lru_cache(_MAX_CACHED)(self._of_plain_call)
        self._host = lru_cache(_MAX_CACHED)(self._of_host)
        self._networks = lru_cache(_MAX_CACHED)(self._networks_of)
        self._shared = lru_cache(_MAX_CACHED)(_Networks)
        self._lost = lru_cache(_MAX_CACHED)(candidate.lost_access)
        clients = candidate.config.settings.clients
        self._rates = {name: one.rate for name, one in clients.items() if one.rate}

    def __iter__(self) -> Iterator[tuple[str, Difference]]:
        where, values = self._wanted.sql()
        # An ordinary end decides nothing, so its body stays in SQLite.
        query = f"""
            SELECT call_id, kind, client, tool, started, outcome,
                CASE WHEN kind != 'ended' OR {self._notable()} THEN body END
            FROM events NOT INDEXED WHERE sequence BETWEEN ? AND ? AND started >= ? AND {where}
        """
        for path in self._paths:
            running: dict[str, tuple[Judged, Decision]] = {}
            recent: defaultdict[str, deque[float]] = defaultdict(deque)
            with sources.opened(path) as database:
                for connection, first, last in sources.batches(database) if database else ():
                    rows = connection.execute(query, (first, last, self._wanted.earliest, *values))
                    yield from self._differences(rows, running, recent)
                    while len(running) > _MAX_RUNNING:  # their ends are lost
                        del running[next(iter(running))]

    def _differences(
        self,
        rows: Iterator[Any],
        running: dict[str, tuple[Judged, Decision]],
        recent: defaultdict[str, deque[float]],
    ) -> Iterator[tuple[str, Difference]]:
        judge, plain, rates = self._judge, self._plain, self._rates
        for call_id, kind, client, tool, started, outcome, body in rows:
            if kind != "ended":
                known = judge(client, tool, body.partition(_ARGUMENTS)[0])
                if (decision := known.decision) is None:
                    known, decision = self._candidate.with_arguments(known, body)
                rate = rates and decision.name != "deny" and rates.get(client or "default")
                if rate and access.decide_rate(client, rate, recent[client], started / 1e6):
                    decision = Decision("deny", f'its client has rate = "{rate}"')
                running[call_id] = known, decision
                if kind == "begun":
                    continue
            if not (begun := running.pop(call_id, None)):
                continue  # retention has removed its start
            self.calls += 1
            if body is None:
                found = plain(*begun)
            else:
                found = self._difference(*begun, outcome, json.loads(body))
            if found:
                yield call_id, found

    def _notable(self) -> str:
        """An SQL condition for the ends that could be decided otherwise."""
        config, backends = self._candidate.config, self._candidate.ceiling.settings.backends
        tests = ["outcome NOT IN ('ok', 'failed')", EVENTFUL]
        if backends is not None and "landlock" not in backends:
            tests.append("""instr(body, '"backend":"landlock"')""")
        limits = [
            config.profile(n, home=HOME, project=PROJECT).limits for n in config.profile_names
        ]
        for name, (figure, unit) in USAGE.items():
            if least := min(filter(None, (getattr(one, name) for one in limits)), default=None):
                tests.append(f"json_extract(body, '$.report.usage.{figure}') > {least * unit}")
        return " OR ".join(tests)

    def _judged(self, client: str, tool: str, start: str) -> Judged:
        return self._candidate.judge(client, tool, json.JSONDecoder().raw_decode(start + "}")[0])

    def _of_plain_call(self, known: Judged, decision: Decision) -> Difference | None:
        return self._difference(known, decision, "ok", _PLAIN)

    def _difference(
        self, known: Judged, now: Decision, outcome: str, end: Any
    ) -> Difference | None:
        report, rule = end.get("report", {}), known.facts.get("rule") or ""
        before = known.facts.get("decision")
        if before == "deny" and outcome != "denied":  # bad arguments, or cancelled
            return None
        before = "allow" if before == "replay" else before
        if any(flag["kind"] == FLAG for flag in report.get("flags", ())):
            mode = self._candidate.config.settings.trust.combination
            if (mode, now.name) in (("ask", "allow"), ("deny", "allow"), ("deny", "ask")):
                now = Decision(mode, f'it was flagged, and trust.combination = "{mode}"')
        is_by_rule = rule == "ceiling" or rule.startswith("trust.") or _is_a_clients_refusal(rule)
        if before == "deny" and now.name != "deny" and not is_by_rule:
            # An unknown tool is refused again. Pins and people are beyond the config.
            if now.name == UNKNOWN or rule:
                return None
            return Difference(
                known.tool, before, UNKNOWN, "it was refused before its tool was found"
            )
        ran = before != "deny" and outcome not in ("denied", "approval_required")
        later = self._while_running(known, outcome, end) if ran and now.name != "deny" else None
        if now.name != before and not (later and later.after == "deny"):
            return Difference(known.tool, str(before), *now)
        if later or not ran or now.name == "deny":
            return later
        lost = self._lost(known)
        return Difference(known.tool, "allow", UNKNOWN, lost) if lost else None

    def _while_running(self, known: Judged, outcome: str, end: Any) -> Difference | None:
        """The strictest change to what the call reached, used and was refused."""
        if not (profile := known.profile):
            return None
        found = [
            *self._uses(known, profile, outcome, end),
            *self._refusals(known, profile, outcome, end),
        ]
        order = ("deny", "ask", "allow", UNKNOWN)
        first = min(found, key=lambda one: order.index(one[1]), default=None)
        return first and Difference(known.tool, *first)

    def _uses(
        self, known: Judged, profile: Profile, outcome: str, end: Any
    ) -> Iterator[tuple[str, str, str]]:
        report, ceiling = end.get("report", {}), self._candidate.ceiling
        if report.get("enforced", {}).get("backend") == "landlock" and (
            why := ceiling.refusal_of_use(profile.network, (), "landlock")
        ):
            yield "allow", "deny", why
        for host in end.get("hosts", ()):
            name, port = host["host"], host["port"]
            if changed := self._host(self._networks(known), name, port):
                yield "allow", *changed
            elif profile.network.requests and profile.network.request_limit(name, port):
                requests = host.get("requests")
                for one in requests or ():
                    if not profile.network.decide_request(
                        name, port, one["method"], one["path"]
                    ).allowed:
                        yield "allow", "deny", f"`requests` refuses {one['method']} on {name}"
                if not requests or host.get("requests_omitted"):
                    yield "allow", UNKNOWN, f"not every request to {name} is on record"
        usage = report.get("usage", {})
        reached = [STOPS.get(outcome), *(one["target"] for one in report.get("denials", ()))]
        for name, (figure, unit) in USAGE.items():
            limit = getattr(profile.limits, name)
            if limit and usage.get(figure, 0) > limit * unit and name not in reached:
                yield (
                    "allow",
                    "deny",
                    f"it used more than limits.{name} = {format_limit(name, limit)}",
                )

    def _networks_of(self, known: Judged) -> _Networks:
        assert known.profile
        before, is_remote = self._candidate.in_force(known), bool(known.server and known.server.url)
        return self._shared(known.profile.network, before and before.network, is_remote)

    def _of_host(self, networks: _Networks, name: str, port: int) -> Decision | None:
        policy, before, target = networks.candidate, networks.in_force, endpoint(name, port)
        if not port:
            return Decision(UNKNOWN, "it reached more hosts than the record names")
        if (verdict := policy.decide(name, port)).allowed:
            return None
        if verdict.rule:
            return Decision("deny", f"it reached {target}, and {verdict.reason}")
        if why := self._candidate.ceiling.refusal_of_use(
            policy, [{"host": name, "port": port}], None
        ):
            return Decision("deny", why)
        if policy.wants_registries:
            return Decision(UNKNOWN, f"it reached {target}, which may be one of `@registries`")
        if networks.is_remote:  # such as its authorisation server
            return None
        if not policy.asks:
            return Decision("deny", f"it reached {target}, which `network` lacks")
        if before and before.decide(name, port).allowed:  # or it was asked about then too
            return Decision("ask", f"it reached {target}, which `network` lacks")
        return None

    def _refusals(
        self, known: Judged, profile: Profile, outcome: str, end: Any
    ) -> Iterator[tuple[str, str, str]]:
        report = end.get("report", {})
        if name := STOPS.get(outcome):
            limit, (figure, unit) = getattr(profile.limits, name), USAGE[name]
            if report.get("usage", {}).get(figure, 0) * 1.1 < limit * unit:
                yield (
                    "deny",
                    UNKNOWN,
                    f"it was stopped below limits.{name} = {format_limit(name, limit)}",
                )
        for denial in report.get("denials", ()):
            key, entry = advice.parse(denial["hint"]) or ("", "")
            kind, target = denial["kind"], denial["target"]
            if kind == "syscall" and target in profile.allow_syscalls:
                yield "deny", "allow", f"the syscall {target} is allowed"
            elif kind == "file" and key in ("read", "write"):
                path = Template(entry).fill(str).replace("~", self._home, entry.startswith("~"))
                is_granted = compare.access(profile, path, self._home) in (key, "write", "overlay")
                if is_granted and not (key == "read" and _stays_hidden(profile, path, denial)):
                    yield "deny", "allow", f"it may {key} {entry}"
            elif kind == "network" and (key == "network" or "deny_network" in denial["hint"]):
                try:
                    rule = HostnameRule.parse(entry or target, (443,))
                except ValueError:  # a name that was cut short or masked
                    continue
                verdict = profile.network.decide(rule.pattern, (rule.ports or (443,))[0])
                if verdict.allowed:
                    yield "deny", "allow", f"it may reach {entry or target}"
                elif profile.network.asks and not verdict.rule:
                    before = self._candidate.in_force(known)
                    if before and not before.network.asks:
                        yield "deny", "ask", f"the user is asked about {entry}"


def _stays_hidden(profile: Profile, path: str, denial: Any) -> bool:
    """A secret that was hidden within a grant is shown only if the profile names it."""
    was_hidden = secret_files.kind_of(Path(path).name) and _ABSENT not in denial["hint"]
    return bool(was_hidden) and not (profile.show_secrets or path in profile.read + profile.write)


def _is_a_clients_refusal(rule: str) -> bool:
    return rule.endswith((".allow", ".run = false")) or ".deny = " in rule or ".rate = " in rule

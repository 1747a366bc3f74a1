"""Decides which hostnames, addresses and HTTP requests a profile allows."""

from collections.abc import Container, Iterable
from dataclasses import dataclass, replace
from functools import cached_property

from sandboxd.parsing.addresses import Address, forms, is_internal, is_link_local, parse_address
from sandboxd.parsing.hostnames import LOCALHOST, LOOPBACK, WEB_PORTS, HostnameRule, endpoint
from sandboxd.parsing.request_rules import RequestLimit
from sandboxd.policy import advice
from sandboxd.policy.registries import READING, Endpoint, Registry
from sandboxd.policy.secrets import Secret

_SSH_PORT = 22


def listening_ports(rules: Iterable[HostnameRule]) -> tuple[int, ...]:
    return tuple(sorted({*WEB_PORTS, *(port for rule in rules for port in rule.ports or ())}))


@dataclass(frozen=True)
class Verdict:
    """A decision. `reason` says how to lift a refusal. `rule` is the config line that decided."""

    allowed: bool
    reason: str
    rule: str | None = None
    setting: tuple[tuple[str], str] | None = None  # that line's key and entry, if it is a list


@dataclass(frozen=True)
class NetworkPolicy:
    """A profile's network rules. Every `hostname` is canonical, and no `port` means any."""

    allow: tuple[HostnameRule, ...] = ()
    deny: tuple[HostnameRule, ...] = ()
    resolve: tuple[tuple[str, Address], ...] = ()
    internal: tuple[HostnameRule, ...] = ()
    requests: tuple[RequestLimit, ...] = ()
    secrets: tuple[Secret, ...] = ()
    authorities: tuple[str, ...] = ()
    max_sent: int | None = None  # bytes in one call
    asks: bool = False  # the user is asked about what `allow` lacks
    wants_registries: bool = False  # `network` has "@registries"
    registries: tuple[Registry, ...] = ()  # what that came to for one caller

    @property
    def is_enabled(self) -> bool:
        """Whether anything may be reached at all."""
        return bool(self.allow or self.asks)

    @cached_property
    def ports(self) -> tuple[int, ...]:
        """The TCP ports to listen on. With any, 80 and 443, so that refusals there are seen."""
        if self.asks:
            return tuple(sorted({_SSH_PORT, *listening_ports(self.allow)}))
        return listening_ports(self.allow) if self.allow else ()

    def allowing(self, hostname: str, port: int, *, internal: bool = False) -> "NetworkPolicy":
        """With one more entry in `network` and, if `internal`, in `internal_hosts`."""
        is_name = hostname != LOCALHOST and parse_address(hostname) is None
        return replace(
            self,
            allow=(*self.allow, HostnameRule(hostname, (port,))),
            internal=(*self.internal, *[HostnameRule(hostname)] * (internal and is_name)),
        )

    def reading(self, at: Endpoint, *, internal: bool) -> "NetworkPolicy":
        """With a host of a registry. It is only read from, unless the profile allows more."""
        hostname, port = at
        wider = self.allowing(hostname, port, internal=internal)
        if self.decide(hostname, port).allowed or self.request_limit(hostname, port):
            return wider
        queries = (rule for one in self.registries if one.endpoint == at for rule in one.queries)
        limit = RequestLimit(HostnameRule(hostname, (port,)), (READING, *queries))
        return replace(wider, requests=(*self.requests, limit))

    def is_kept_by(self, newer: "NetworkPolicy") -> bool:
        """Whether a sandbox with this policy may stay, as `newer` only adds what it asks about."""
        if not self.asks:
            return newer == self
        kept = set(self.allow) <= set(newer.allow) and set(self.internal) <= set(newer.internal)
        pairs = zip(self.secrets, newer.secrets, strict=False)
        kept &= all(set(old.hosts) <= set(new.hosts) for old, new in pairs)
        return kept and newer.without_answers() == self.without_answers()

    def without_answers(self) -> "NetworkPolicy":
        """What stays the same when the user's answers are saved to the config."""
        if not self.asks:
            return self
        return replace(
            self,
            allow=(HostnameRule("*", self.ports), *(r for r in self.allow if _is_fixed(r))),
            internal=(),
            secrets=tuple(replace(one, hosts=()) if one.asks else one for one in self.secrets),
        )

    @property
    def opens_tls(self) -> bool:
        has_placeholder = not all(secret.is_exposed for secret in self.secrets)
        return bool(self.requests or self.registries) or has_placeholder

    @property
    def adds_trust(self) -> bool:
        return self.opens_tls or bool(self.authorities)

    def warnings(self) -> list[str]:
        """What is valid but may not be meant, for `sandboxd check`."""
        lines = [
            f"secret {secret.name} has no `hosts`, so the tool gets its real value; "
            "it is only redacted from output"
            for secret in self.secrets
            if secret.is_exposed
        ]
        named = [(f"secret {one.name}", rule) for one in self.secrets for rule in one.hosts]
        named += [("`requests`", limit.hosts) for limit in self.requests]
        return lines + [
            f"{owner} names {rule}, which `network` does not allow"
            for owner, rule in named
            if not (self.asks or any(rule.overlaps(allowed) for allowed in self.allow))
        ]

    def decide(self, hostname: str, port: int | None = None) -> Verdict:
        """Whether a name, or an address dialled as such, may be reached. It comes before DNS."""
        address = parse_address(hostname)
        if denied := self._denial(map(str, forms(address)) if address else [hostname], port):
            return denied
        internal = hostname == LOCALHOST or (address is not None and is_internal(address))
        for rule in sorted(self.allow, key=lambda rule: rule.precision, reverse=True):
            reaches = not (internal and rule.pattern == "*")
            if reaches and rule.matches(hostname, port):
                setting = ("network",), str(rule)
                return Verdict(True, "`network` lists it", f'network = ["{rule}"]', setting)
        wanted = endpoint(hostname, None if port in WEB_PORTS else port)
        return Verdict(False, f"to allow it, {advice.add_hostname('network', wanted)}")

    def names(self, hostname: str, port: int | None = None) -> bool:
        """Whether an entry of `network` allows the hostname without a wildcard."""
        return any("*" not in rule.pattern and rule.matches(hostname, port) for rule in self.allow)

    @cached_property
    def has_wildcard(self) -> bool:
        return any("*" in rule.pattern for rule in self.allow)

    def decide_address(
        self, hostname: str, port: int | None, address: Address, own: Container[Address] = ()
    ) -> Verdict:
        """Whether `hostname` may be reached at an address that it resolved to."""
        verdict = self.decide(hostname, port)
        if not verdict.allowed:
            return verdict
        if denied := self._denial(map(str, forms(address)), port):
            return denied
        if not is_internal(address, own) or (hostname, address) in self.resolve:
            return verdict
        if any(rule.ranges and rule.matches(str(address), port) for rule in self.allow):
            return verdict
        if is_link_local(address) or parse_address(hostname) is not None:
            fix = advice.add_hostname("network", endpoint(str(address), port))
        elif any(rule.matches(hostname, port) for rule in self.internal):
            return verdict
        else:
            fix = advice.add_hostname("internal_hosts", hostname)
        return Verdict(False, f"it is at an internal address; to allow that, {fix}")

    def decide_request(self, hostname: str, port: int, method: str, path: str) -> Verdict:
        """Whether an HTTP request to an allowed hostname is allowed. `path` is normalised."""
        limit = self.request_limit(hostname, port)
        if limit is None:
            return Verdict(True, "no request rule limits the hostname")
        for rule in limit.rules:
            if rule.matches(method, path):
                return Verdict(True, "a rule matches", str(RequestLimit(limit.hosts, (rule,))))
        if self.registries and limit.rules[:1] == (READING,):
            wanted = endpoint(hostname, None if port in WEB_PORTS else port)
            fix = advice.add_hostname("network", wanted)
            return Verdict(False, f"a registry is only read from; to allow more, {fix}")
        return Verdict(False, f"the profile allows only {limit}", str(limit))

    def request_limit(self, hostname: str, port: int) -> RequestLimit | None:
        """The most specific entry of `requests` for the hostname."""
        matching = [limit for limit in self.requests if limit.hosts.matches(hostname, port)]
        return max(matching, key=lambda limit: limit.hosts.precision, default=None)

    def secrets_for(self, hostname: str, port: int) -> list[Secret]:
        return [secret for secret in self.secrets if secret.is_for(hostname, port)]

    def inspects(self, hostname: str, port: int) -> bool:
        return bool(
            self.request_limit(hostname, port)
            or any(secret.asks or secret.is_for(hostname, port) for secret in self.secrets)
            or any(one.endpoint == (hostname, port) for one in self.registries)
        )

    def fixed_addresses(self, hostname: str) -> tuple[Address, ...]:
        """The addresses of a hostname that needs no DNS lookup."""
        if hostname == LOCALHOST:
            return LOOPBACK
        address = parse_address(hostname) or dict(self.resolve).get(hostname)
        return (address,) if address else ()

    def _denial(self, hosts: Iterable[str], port: int | None) -> Verdict | None:
        for hostname in hosts:
            for rule in self.deny:
                # A name that is denied on one port must still resolve, for its other ports.
                if rule.matches(hostname, port) and (port is not None or rule.ports is None):
                    line = f'deny_network = ["{rule}"]'
                    setting = ("deny_network",), str(rule)
                    return Verdict(False, f"the profile has {line}", line, setting)
        return None


def _is_fixed(rule: HostnameRule) -> bool:
    """Whether no question asked during a connection could have led to this rule."""
    return "*" in rule.pattern or any(is_internal(block[0]) for block in rule.ranges)

"""What one sandbox may reach now: its profile, its registries' links and the user's answers."""

from dataclasses import replace

from sandboxd.egress.consent import About, Consent, Need
from sandboxd.egress.own_addresses import own_addresses
from sandboxd.egress.refusal import Refusal
from sandboxd.egress.registry_links import RegistryLinks
from sandboxd.egress.resolver import Resolver
from sandboxd.egress.shared import Egress
from sandboxd.parsing.hostnames import HostnameRule, endpoint
from sandboxd.policy.network import NetworkPolicy


class Permissions:
    def __init__(self, policy: NetworkPolicy, egress: Egress) -> None:
        self.resolver = Resolver(lambda: self.policy, egress)
        self.links = RegistryLinks(policy, egress)
        self.consents: list[Consent] = []  # the newest applies
        self.last_consent: Consent | None = None
        self._widest = policy, policy

    @property
    def consent(self) -> Consent | None:
        return self.consents[-1] if self.consents else self.last_consent

    @property
    def policy(self) -> NetworkPolicy:
        """All that a connection may be for. It goes ahead only once nothing is `lacking`."""
        listed = self.links.policy
        if not (listed.asks and self.consent):
            return listed
        if self._widest[0] is not listed or self._widest[1] is listed:
            anything = HostnameRule("*", listed.ports)
            self._widest = (
                listed,
                replace(listed, allow=(*listed.allow, anything), internal=(anything,)),
            )
        return self._widest[1]

    def lacking(self, hostname: str, port: int | None) -> Need | None:
        """The next thing to ask before connecting. Without a port: before looking the name up."""
        consent, listed = self.consent, self.links.policy
        if consent is None or not self.policy.decide(hostname, port).allowed:
            return None
        needs = []
        if not listed.decide(hostname, port).allowed:
            needs.append(Need(About.HOST, hostname, port))
        elif not listed.names(hostname, port):
            needs.append(Need(About.WILDCARD, hostname, port))
        if listed.asks and port is not None:
            with_it = listed.allowing(hostname, port)
            needs += [
                Need(About.INTERNAL, hostname, port, str(address))
                for address in self.resolver.addresses_of(hostname)
                if not with_it.decide_address(hostname, port, address, own_addresses()).allowed
            ]
        return next((need for need in needs if not consent.is_given(need)), None)

    def is_given(self, need: Need) -> bool:
        return bool(self.consent and self.consent.is_given(need))

    async def require(self, need: Need) -> None:
        """Waits for the user's yes. Raises Refusal."""
        consent = self.consent
        refusal = await consent.ask(need) if consent else "nobody can be asked outside a call"
        if refusal:
            raise Refusal(endpoint(need.hostname, need.port), refusal)

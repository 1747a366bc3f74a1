"""Works out which hostname a connection is for, as several may share the address dialled."""

from dataclasses import dataclass

from sandboxd.egress.permissions import Permissions
from sandboxd.egress.refusal import Refusal
from sandboxd.egress.resolver import Route
from sandboxd.parsing.addresses import Address
from sandboxd.parsing.hostnames import canonical_hostname, endpoint
from sandboxd.policy.network import NetworkPolicy


@dataclass(frozen=True)
class Destination:
    policy: NetworkPolicy
    address: Address
    port: int
    routes: list[Route]
    permissions: Permissions

    @property
    def best_route(self) -> Route:
        return self.routes[0]

    @property
    def is_limited(self) -> bool:
        return any(self.policy.request_limit(route.hostname, self.port) for route in self.routes)

    def unnamed(self) -> Route:
        """The route for a client that names no server: the strictest one at the address."""
        return max(self.routes, key=self._strictness)

    def named(self, claim: str | None, where: str) -> Route:
        """The route for the name in a TLS SNI or a Host header. Raises Refusal."""
        try:
            spelt = str(self.address) if claim is None else claim.encode("ascii").decode()
            hostname = canonical_hostname(spelt)
        except ValueError:
            raise Refusal(str(self.best_route), f"its {where} is not a hostname", 400) from None
        # One address may serve many sites, and the user said yes to one of them.
        if hostname != str(self.address) and self.permissions.lacking(hostname, self.port):
            hint = f"it is the {where} of a connection to {self.best_route}; connect to it by name"
            raise Refusal(endpoint(hostname, self.port), hint)
        strictest = self._strictness(self.unnamed())
        for route in self.routes:
            # Using the address must not bypass the rules of a hostname at that address.
            is_name = hostname != str(self.address)
            if route.hostname == hostname and (is_name or self._strictness(route) == strictest):
                return route
        if claim is None:
            return self.unnamed()
        target = endpoint(hostname, self.port)
        verdict = self.policy.decide(hostname, self.port)
        if not verdict.allowed:
            hint = f"it is the {where} of a connection to {self.best_route}; {verdict.reason}"
            raise Refusal(target, hint)
        if self.policy.inspects(hostname, self.port) or any(strictest):
            raise Refusal(target, f"it is the {where} of a connection to {self.best_route}")
        return self.best_route

    def _strictness(self, route: Route) -> tuple[bool, bool]:
        limit = self.policy.request_limit(route.hostname, self.port)
        return limit is not None, self.policy.inspects(route.hostname, self.port)

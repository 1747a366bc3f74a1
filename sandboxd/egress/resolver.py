"""Resolves hostnames for one sandbox, and maps the addresses it dials back to them."""

import socket
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from ipaddress import IPv4Address

import anyio

from sandboxd.egress.own_addresses import own_addresses
from sandboxd.egress.refusal import Refusal
from sandboxd.egress.shared import Egress
from sandboxd.parsing.addresses import Address, parse_address
from sandboxd.parsing.hostnames import LOCALHOST, LOOPBACK, endpoint
from sandboxd.policy.network import NetworkPolicy
from sandboxd.policy.proxy import Proxy

TTL_SECONDS = 30
MAX_NAMES = 1024
MAX_ADDRESSES = 8  # of each family in an answer, which must fit in 512 bytes
MAX_SHOWN = 64
MAX_ROUTES = 32  # of the names at one address, the most recently resolved
MAX_RESOLVING = 16
# Behind a proxy, the machine's own resolver may never answer for an outside name.
PROXIED_LOOKUP_SECONDS = 1
# A name with no usable IPv4 address gets a synthetic one. Many programs refuse to fetch from a
# reserved range, so only a name for loopback gets one of those. 28.0.0.0/15 has no public services.
_SYNTHETIC_START, _SYNTHETIC_COUNT = IPv4Address("28.0.0.1"), 2**17 - 2
_TO_RESERVED = int(IPv4Address("198.18.0.1")) - int(_SYNTHETIC_START)
# Counted in the threads themselves, which go on waiting after their sandbox has ended.
_resolver_threads = threading.Semaphore(128)


@dataclass(frozen=True)
class Route:
    """An allowed hostname and port. `addresses` are checked, and empty if the proxy resolves it."""

    hostname: str
    port: int
    addresses: tuple[Address, ...]
    proxy: Proxy | None

    def __str__(self) -> str:
        return endpoint(self.hostname, self.port)


@dataclass
class _Name:
    synthetic_address: Address
    addresses: tuple[Address, ...] = ()
    expires: float = 0
    shown: list[Address] = field(default_factory=list)  # clients cache answers past their TTL
    resolving: anyio.Lock = field(default_factory=anyio.Lock)


class Resolver:
    def __init__(self, policy: Callable[[], NetworkPolicy], egress: Egress) -> None:
        self._policy = policy
        self._egress = egress
        self._names: dict[str, _Name] = {}
        self._count = 0
        self._resolving = anyio.Semaphore(MAX_RESOLVING)

    async def resolve(self, name: str) -> list[Address]:
        """The addresses to give the tool for an allowed name. Raises Refusal or socket.gaierror."""
        known = self._remember(name)
        async with known.resolving:
            if anyio.current_time() >= known.expires:
                found = self._policy().fixed_addresses(name) or await self._look_up(name)
                known.addresses = self._permitted(name, None, found)
                known.expires = anyio.current_time() + TTL_SECONDS
        # Inside, a loopback address would mean the sandbox itself.
        real = [address for address in known.addresses if not address.is_loopback]
        four, six = ([a for a in real if a.version == v][:MAX_ADDRESSES] for v in (4, 6))
        is_local = len(real) < len(known.addresses)
        answer = (four or [known.synthetic_address + _TO_RESERVED * is_local]) + six
        known.shown = list(dict.fromkeys(answer + known.shown))[:MAX_SHOWN]
        return answer

    def synthetic_address(self, name: str) -> list[Address]:
        """Makes up an address without a DNS lookup. `resolve` the name before connecting."""
        known = self._remember(name)
        known.shown = list(dict.fromkeys([known.synthetic_address, *known.shown]))[:MAX_SHOWN]
        return [known.synthetic_address]

    def addresses_of(self, name: str) -> tuple[Address, ...]:
        """Empty until it has been resolved."""
        known = self._names.get(name)
        return known.addresses if known else self._policy().fixed_addresses(name)

    def routes(self, address: Address, port: int) -> list[Route]:
        """The allowed hostnames at an address, the likeliest first. Raises Refusal if none."""
        hosts = [
            (name, known.addresses)
            for name, known in reversed(self._names.items())
            if address in known.shown
        ][:MAX_ROUTES]
        if address in LOOPBACK:
            hosts += [(LOCALHOST, LOOPBACK), (str(address), LOOPBACK)]
        elif not any(self._names[name].synthetic_address == address for name, _ in hosts):
            hosts.append((str(address), (address,)))
        routes, refusals = [], []
        for hostname, addresses in hosts:
            try:
                permitted = self._permitted(hostname, port, addresses)
                ordered = tuple(sorted(permitted, key=lambda other: other != address))
                routes.append(Route(hostname, port, ordered, self._proxy(hostname, port, ordered)))
            except Refusal as refusal:
                refusals.append(refusal)
        if not routes:
            raise refusals[0]
        return routes

    def _remember(self, name: str) -> _Name:
        self._count += 1
        known = self._names.pop(name, None) or _Name(
            _SYNTHETIC_START + self._count % _SYNTHETIC_COUNT
        )
        self._names[name] = known
        if len(self._names) > MAX_NAMES:
            del self._names[next(iter(self._names))]
        return known

    async def _look_up(self, name: str) -> tuple[Address, ...]:
        proxied = self._proxy(name, None, ()) is not None
        with anyio.move_on_after(PROXIED_LOOKUP_SECONDS if proxied else None):
            try:
                async with self._resolving:
                    return await look_up(name)
            except socket.gaierror:
                if not proxied:
                    raise
        return ()

    def _permitted(
        self, hostname: str, port: int | None, addresses: tuple[Address, ...]
    ) -> tuple[Address, ...]:
        verdict = self._policy().decide(hostname, port)
        if verdict.allowed and addresses:
            own = own_addresses()
            verdicts = {a: self._policy().decide_address(hostname, port, a, own) for a in addresses}
            addresses = tuple(a for a in verdicts if verdicts[a].allowed)
            verdict = verdict if addresses else next(iter(verdicts.values()))
        if not verdict.allowed:
            raise Refusal(endpoint(hostname, port), verdict.reason)
        return addresses

    def _proxy(
        self, hostname: str, port: int | None, addresses: tuple[Address, ...]
    ) -> Proxy | None:
        if hostname in dict(self._policy().resolve) or any(a.is_loopback for a in addresses):
            return None
        try:
            return self._egress.proxies.choose([hostname, *map(str, addresses)], port)
        except ValueError as error:
            hint = f"the daemon's proxy variable is unusable: {error}"
            raise Refusal(endpoint(hostname, port), hint) from None


async def look_up(hostname: str) -> tuple[Address, ...]:
    """Asks this machine's resolver. Raises socket.gaierror."""
    # Not the shared limiter: a slow resolver must hold up nothing but lookups.
    own = anyio.CapacityLimiter(1)
    return await anyio.to_thread.run_sync(_ask, hostname, abandon_on_cancel=True, limiter=own)


def _ask(hostname: str) -> tuple[Address, ...]:
    if not _resolver_threads.acquire(blocking=False):
        raise socket.gaierror(socket.EAI_AGAIN, "too many lookups are waiting for the resolver")
    try:
        answers = socket.getaddrinfo(hostname, None, type=socket.SOCK_STREAM)
    finally:
        _resolver_threads.release()
    return tuple(address for *_, found in answers if (address := parse_address(str(found[0]))))

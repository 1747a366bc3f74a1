"""The addresses of this machine and of its cluster, which are internal even if they look public."""

import os
from dataclasses import dataclass
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network, ip_network

import psutil
from cachetools.func import ttl_cache

from sandboxd.egress.refusal import Refusal
from sandboxd.parsing.addresses import parse_address

_VARIABLE = "SANDBOXD_INTERNAL_NETWORKS"


@dataclass(frozen=True)
class Networks:
    blocks: tuple[IPv4Network | IPv6Network, ...]

    def __contains__(self, address: object) -> bool:
        return isinstance(address, IPv4Address | IPv6Address) and any(
            address in block for block in self.blocks
        )


@ttl_cache(ttl=1)
def own_addresses() -> Networks:
    """Raises Refusal if the daemon's variable is malformed, since any address could be meant."""
    found = [entry.address for interface in psutil.net_if_addrs().values() for entry in interface]
    found.append(os.environ.get("KUBERNETES_SERVICE_HOST", ""))
    blocks = [ip_network(address) for address in map(parse_address, found) if address]
    for word in os.environ.get(_VARIABLE, "").replace(",", " ").split():
        try:
            blocks.append(ip_network(word, strict=False))
        except ValueError:
            hint = f"the daemon's variable has {word!r}, which is no address or range; correct it"
            raise Refusal(_VARIABLE, hint) from None
    return Networks(tuple(blocks))

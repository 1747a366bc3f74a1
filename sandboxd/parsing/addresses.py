"""Tells public addresses from internal ones."""

from collections.abc import Container
from functools import lru_cache
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network

Address = IPv4Address | IPv6Address

# Listed here because what `ipaddress` calls private changes between Python's patch releases.
_INTERNAL = tuple(
    ip_network(block)
    for block in (
        "0.0.0.0/8",  # this network
        "10.0.0.0/8",
        "34.118.224.0/20",  # the Services of a GKE cluster
        "100.64.0.0/10",  # carrier-grade NAT, and mesh VPNs
        "127.0.0.0/8",
        "168.63.129.16/32",  # Azure's platform services
        "169.254.0.0/16",  # link-local, where clouds serve credentials
        "172.16.0.0/12",
        "192.0.0.0/24",  # protocol assignments
        "192.0.2.0/24",  # documentation
        "192.88.99.0/24",  # 6to4 relays
        "192.168.0.0/16",
        "198.18.0.0/15",  # benchmarking
        "198.51.100.0/24",  # documentation
        "203.0.113.0/24",  # documentation
        "224.0.0.0/3",  # multicast, reserved and broadcast
        "2001:2::/48",  # benchmarking
        "2001:db8::/32",  # documentation
        "3fff::/20",  # documentation
    )
)
_GLOBAL_UNICAST = ip_network("2000::/3")
_NAT64 = ip_network("64:ff9b::/96")
_LONGEST_SPELLING = 45


def parse_address(text: str) -> Address | None:
    """Parses an IP address in standard notation, or returns None. IPv4-mapped becomes IPv4."""
    return _parsed(text) if len(text) <= _LONGEST_SPELLING else None


@lru_cache(maxsize=1024)  # every rule asks, for every request
def _parsed(text: str) -> Address | None:
    try:
        address = ip_address(text)
    except ValueError:
        return None
    if isinstance(address, IPv4Address):
        return address
    return None if address.scope_id else address.ipv4_mapped or address


def forms(address: Address) -> tuple[Address, ...]:
    """The address, and the IPv4 addresses that a translator or a tunnel would turn it into."""
    if isinstance(address, IPv4Address):
        return (address,)
    if address.ipv4_mapped or address in _NAT64:
        return address, IPv4Address(address.packed[-4:])
    if address.sixtofour:
        return address, address.sixtofour
    return address, *(address.teredo or ())


def is_internal(address: Address, own: Container[Address] = ()) -> bool:
    """Whether the address is not public. `own` are this machine's, which count as internal."""
    if isinstance(address, IPv6Address) and not (
        address in _GLOBAL_UNICAST or address in _NAT64 or address.ipv4_mapped
    ):
        return True
    return any(form in own or any(form in block for block in _INTERNAL) for form in forms(address))


def is_link_local(address: Address) -> bool:
    return any(form.is_link_local for form in forms(address))

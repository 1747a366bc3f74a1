"""What the gateways of all sandboxes share."""

import os
import resource
from collections.abc import Callable
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING

from sandboxd.config.config import Config
from sandboxd.egress import ca_bundle
from sandboxd.egress.proxies import Proxies
from sandboxd.egress.redact import Redactor, encodings
from sandboxd.egress.registry_links import Link
from sandboxd.egress.secret_store import SecretStore
from sandboxd.policy.network import NetworkPolicy

if TYPE_CHECKING:
    from sandboxd.egress.certificate_authority import CertificateAuthority


class ConnectionBudget:
    """How many more connections fit. Each takes two descriptors; half of ours stay free."""

    def __init__(self) -> None:
        self.free = resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 4


class Egress:
    """Proxies, secrets and the CA. A sandbox's CA bundle and gateway must share one."""

    def __init__(self, config: Config, previous: "Egress | None" = None) -> None:
        """Calls outlast a reload, so the used secrets and the budget carry over from `previous`."""
        self.proxies = Proxies(config.settings.proxy, os.environ)
        self.secret_store: SecretStore = SecretStore(
            previous.secret_store.used if previous else set()
        )
        self.connections: ConnectionBudget = (
            previous.connections if previous else ConnectionBudget()
        )
        # By a registry's URL: the other hosts that it was seen to use.
        self.registry_links: dict[str, list[Link]] = previous.registry_links if previous else {}
        # Says why a policy is too wide for the administrator's ceiling, if it is.
        self.beyond_ceiling: Callable[[NetworkPolicy], str | None] = lambda _: None

    @cached_property
    def authority(self) -> "CertificateAuthority":
        from sandboxd.egress.certificate_authority import CertificateAuthority

        return CertificateAuthority()

    def trust_files(self, policy: NetworkPolicy) -> dict[str, bytes]:
        """Files for the sandbox, by their path inside. Raises HostError."""
        if not policy.adds_trust:
            return {}
        own = (self.authority.certificate,) if policy.opens_tls else ()
        return ca_bundle.files(own + ca_bundle.read_authorities(policy.authorities))

    def scrub(self, text: str) -> str:
        """Masks every secret that has been used so far, in text that is about to be recorded."""
        if not self.secret_store.used:
            return text
        redactor = _redactor(frozenset(self.secret_store.used))
        return redactor.whole(text.encode(errors="surrogatepass")).decode(errors="surrogatepass")


@lru_cache(maxsize=1)
def _redactor(values: frozenset[bytes]) -> Redactor:
    return Redactor(set().union(*map(encodings, values)))

"""What the gateways of all sandboxes share."""

import os
import resource
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING

from sandboxd.config.config import Config
from sandboxd.egress import ca_bundle
from sandboxd.egress.proxies import Proxies
from sandboxd.egress.redact import Redactor, encodings
from sandboxd.egress.secret_store import SecretStore
from sandboxd.policy.network import NetworkPolicy

if TYPE_CHECKING:
    from sandboxd.egress.certificate_authority import CertificateAuthority


class ConnectionBudget:
    """A connection holds two descriptors. Half of the daemon's stay free for everything else."""

    def __init__(self) -> None:
        self.free = resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 4


class Egress:
    """A sandbox must get its trust files and its gateway from the same one."""

    def __init__(self, config: Config, previous: "Egress | None" = None) -> None:
        """Calls go on through a reload, so what they depend on is shared with `previous`."""
        self.proxies = Proxies(config.settings.proxy, os.environ)
        self.secret_store: SecretStore = SecretStore(
            previous.secret_store.used if previous else set()
        )
        self.connections: ConnectionBudget = (
            previous.connections if previous else ConnectionBudget()
        )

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

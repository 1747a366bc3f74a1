"""One version of the config, with all that is derived from it."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, field

from sandboxd.base.errors import ConfigError, DeniedError
from sandboxd.base.paths import Dirs
from sandboxd.config.ceiling import Ceiling
from sandboxd.config.config import Config
from sandboxd.config.sections.export import ExportSettings
from sandboxd.config.system_config import SYSTEM_CONFIG, policy_digest
from sandboxd.egress.proxies import Proxies
from sandboxd.egress.shared import Egress
from sandboxd.sandbox.mounts.protected import Protected

log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class ConfigSnapshot:
    """A reload builds a new one. A call keeps the one that it began with."""

    dirs: Dirs
    config: Config
    protected: Protected
    egress: Egress
    _ceiling: Ceiling | str  # or why it cannot be used
    candidate: Ceiling | None = None  # a ceiling that only reports
    hashes: Mapping[str, str] = field(default_factory=dict)  # of `policy` and the two ceilings

    @classmethod
    def of(
        cls, dirs: Dirs, config: Config, previous: "ConfigSnapshot | None" = None
    ) -> "ConfigSnapshot":
        try:
            ceiling: Ceiling | str = SYSTEM_CONFIG.ceiling()
        except DeniedError as error:
            ceiling = str(error)
        try:
            candidate = SYSTEM_CONFIG.candidate()
        except ConfigError as error:
            log.warning("the report-only ceiling is not used: %s", error)
            candidate = None
        hashes = {"policy": policy_digest(config)}
        for name, one in (("ceiling", ceiling), ("candidate", candidate)):
            if isinstance(one, Ceiling) and one.digest:
                hashes[name] = one.digest
        config = ceiling.bind(config) if isinstance(ceiling, Ceiling) else config
        egress = Egress(config, previous.egress if previous else None)
        if isinstance(ceiling, Ceiling) and ceiling.digest and ceiling.settings.proxy:
            egress.proxies = Proxies(config.settings.proxy, {})  # or `no_proxy` would lift it
        egress.beyond_ceiling = (
            ceiling.network_refusal if isinstance(ceiling, Ceiling) else lambda _: str(ceiling)
        )
        return cls(dirs, config, Protected.of(dirs, config), egress, ceiling, candidate, hashes)

    @property
    def ceiling_error(self) -> str | None:
        return self._ceiling if isinstance(self._ceiling, str) else None

    @property
    def exports(self) -> list[ExportSettings]:
        """The ceiling's destination, and then the user's own."""
        required = None if isinstance(self._ceiling, str) else self._ceiling.export
        return [one for one in (required, self.config.settings.export) if one and one.is_on]

    @property
    def ceiling(self) -> Ceiling:
        """Raises DeniedError if the administrator's ceiling is broken."""
        if isinstance(self._ceiling, str):
            raise DeniedError(self._ceiling)
        return self._ceiling

"""One version of the config, with all that is derived from it."""

from dataclasses import dataclass

from sandboxd.base.errors import DeniedError
from sandboxd.base.paths import Dirs
from sandboxd.config.ceiling import Ceiling
from sandboxd.config.config import Config
from sandboxd.config.system_config import SYSTEM_CONFIG
from sandboxd.egress.shared import Egress
from sandboxd.sandbox.mounts.protected import Protected


@dataclass(frozen=True, eq=False)
class ConfigSnapshot:
    """A reload builds a new one. A call keeps the one that it began with."""

    dirs: Dirs
    config: Config
    protected: Protected
    egress: Egress
    _ceiling: Ceiling | str  # or why it cannot be used

    @classmethod
    def of(
        cls, dirs: Dirs, config: Config, previous: "ConfigSnapshot | None" = None
    ) -> "ConfigSnapshot":
        try:
            ceiling: Ceiling | str = SYSTEM_CONFIG.ceiling()
        except DeniedError as error:
            ceiling = str(error)
        egress = Egress(config, previous.egress if previous else None)
        egress.beyond_ceiling = (
            ceiling.network_refusal if isinstance(ceiling, Ceiling) else lambda _: str(ceiling)
        )
        return cls(dirs, config, Protected.of(dirs, config), egress, ceiling)

    @property
    def ceiling(self) -> Ceiling:
        """Raises DeniedError if the administrator's ceiling is broken."""
        if isinstance(self._ceiling, str):
            raise DeniedError(self._ceiling)
        return self._ceiling

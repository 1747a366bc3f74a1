"""One version of the config, with all that is derived from it."""

from dataclasses import dataclass

from sandboxd.egress.shared import Egress
from sandboxd.errors import DeniedError
from sandboxd.places import Places
from sandboxd.policy.ceiling import Ceiling
from sandboxd.policy.config import Config
from sandboxd.sandbox.protected import Protected
from sandboxd.store.administration import ADMINISTRATION


@dataclass(frozen=True, eq=False)
class Snapshot:
    """A reload builds a new one. A call keeps the one that it began with."""

    places: Places
    config: Config
    protected: Protected
    egress: Egress
    _ceiling: Ceiling | str  # or why it cannot be used

    @classmethod
    def of(cls, places: Places, config: Config, previous: "Snapshot | None" = None) -> "Snapshot":
        try:
            ceiling: Ceiling | str = ADMINISTRATION.ceiling()
        except DeniedError as error:
            ceiling = str(error)
        egress = Egress(config, previous.egress if previous else None)
        return cls(places, config, Protected.of(places, config), egress, ceiling)

    @property
    def ceiling(self) -> Ceiling:
        """Raises DeniedError if the administrator's ceiling is broken."""
        if isinstance(self._ceiling, str):
            raise DeniedError(self._ceiling)
        return self._ceiling

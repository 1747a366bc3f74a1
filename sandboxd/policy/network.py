"""What a profile lets a sandbox reach."""

from dataclasses import dataclass


@dataclass(frozen=True)
class NetworkPolicy:
    @property
    def ports(self) -> tuple[int, ...]:
        """The TCP ports to listen on. 80 and 443 always, so that refusals there are seen."""
        return (80, 443)

"""Describes a secret: its source and the hostnames that it is sent to, but not its value."""

import hashlib
from dataclasses import dataclass
from typing import Literal

from sandboxd.parsing.hostnames import HostnameRule

Source = Literal["file", "env", "command", "credential"]


@dataclass(frozen=True)
class Secret:
    name: str
    source: Source
    reference: tuple[str, ...]  # a command's words, or the one name of any other source
    hosts: tuple[HostnameRule, ...] = ()
    plain_http: bool = False
    prefix: str = ""
    asks: bool = False  # the user can confirm further hosts

    @property
    def is_exposed(self) -> bool:
        """Whether the tool gets the real value."""
        return not (self.hosts or self.asks)

    @property
    def placeholder(self) -> str:
        """What the tool gets in place of the value. It is stable, so a tool may store it."""
        digest = hashlib.sha256(self.name.encode()).hexdigest()[:24]
        return f"{self.prefix}sandboxd_{self.name}_{digest}"

    def is_for(self, hostname: str, port: int) -> bool:
        return any(rule.matches(hostname, port) for rule in self.hosts)

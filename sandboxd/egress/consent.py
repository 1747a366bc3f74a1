"""How the gateway asks the user while a connection waits."""

from collections.abc import Awaitable, Callable
from enum import Enum, auto
from typing import NamedTuple


class About(Enum):
    WILDCARD = auto()  # only a wildcard allows the hostname, and private data may go there
    HOST = auto()  # the profile does not list the hostname
    INTERNAL = auto()  # the hostname is at an internal address
    SECRET = auto()  # a request holds the placeholder of a secret that is not for its hostname


class Need(NamedTuple):
    about: About
    hostname: str  # canonical
    port: int | None  # None in a DNS query
    detail: str = ""  # the internal address, or the secret's name


class Consent(NamedTuple):
    is_given: Callable[[Need], bool]
    ask: Callable[[Need], Awaitable[str | None]]  # None for a yes, or else what to tell the caller

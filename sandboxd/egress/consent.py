"""A call that may carry private data reaches a host that the config does not name only on a yes."""

from collections.abc import Awaitable, Callable
from typing import NamedTuple


class Consent(NamedTuple):
    """Both take a canonical host name."""

    is_given: Callable[[str], bool]
    ask: Callable[[str], Awaitable[str | None]]  # None for a yes, or else what to tell the caller

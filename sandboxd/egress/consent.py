"""How the gateway asks the user before private data may go to a hostname that is not listed."""

from collections.abc import Awaitable, Callable
from typing import NamedTuple


class Consent(NamedTuple):
    """Two callbacks, which both take a canonical hostname."""

    is_given: Callable[[str], bool]
    ask: Callable[[str], Awaitable[str | None]]  # None for a yes, or else what to tell the caller

"""Cancels a call's waits, while the call itself goes on to report its usage."""

from collections.abc import Iterator
from contextlib import contextmanager

import anyio


class CallCancelledError(Exception):
    """Its text, if any, is the reason."""


class Cancellation:
    def __init__(self) -> None:
        self._reason: str | None = None
        self._scopes: set[anyio.CancelScope] = set()

    def cancel(self, reason: str = "") -> None:
        if self._reason is None:
            self._reason = reason
        for scope in self._scopes:
            scope.cancel()

    @contextmanager
    def interrupts(self) -> Iterator[None]:
        """Raises CallCancelledError from the block's first wait once the call is cancelled."""
        if self._reason is None:
            with anyio.CancelScope() as scope:
                self._scopes.add(scope)
                try:
                    yield
                    return
                finally:
                    self._scopes.remove(scope)
        raise CallCancelledError(self._reason)

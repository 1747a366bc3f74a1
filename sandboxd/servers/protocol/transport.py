"""The interface of a transport, which carries JSON-RPC messages to and from a server."""

from collections.abc import AsyncIterator
from typing import Protocol

from sandboxd.call.connection import Json


class Transport(Protocol):
    def send(self, message: Json) -> None:
        """Never waits, so no cancellation can leave half a message. Raises ProtocolError."""

    def messages(self) -> AsyncIterator[Json]:
        """Until the server is gone. Raises ProtocolError."""

    def wasted(self) -> None:
        """Nobody was waiting for the last message. A flood of such is read slowly."""

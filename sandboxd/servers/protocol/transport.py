"""The interface of a transport, which carries JSON-RPC messages to and from a server."""

from collections.abc import AsyncIterator
from typing import Protocol

from sandboxd.call.connection import Json


class Related(Json):
    """A message from the server that came on the stream of the request with the id `request`."""

    def __init__(self, message: Json, request: int) -> None:
        super().__init__(message)
        self.request = request


class Failed(Json):
    """Takes the place of the reply to one request, while the transport itself goes on."""

    def __init__(self, request: int, error: Exception) -> None:
        super().__init__(id=request)
        self.error = error


class Transport(Protocol):
    def send(self, message: Json) -> None:
        """Never waits, so no cancellation can leave half a message. Raises ProtocolError."""

    def messages(self) -> AsyncIterator[Json]:
        """Until the server is gone. Raises ProtocolError."""

    def wasted(self) -> None:
        """Nobody was waiting for the last message. A flood of such is read slowly."""

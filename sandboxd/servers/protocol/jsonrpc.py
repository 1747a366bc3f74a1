"""JSON-RPC: matches each message from a server with the request that it belongs to."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import count
from typing import Any

import anyio
from anyio.streams.memory import MemoryObjectReceiveStream, MemoryObjectSendStream

from sandboxd.call.connection import Json
from sandboxd.sandbox.pipes import PIPE_CLOSED
from sandboxd.servers.failure import ProtocolError
from sandboxd.servers.protocol.transport import Related, Transport

METHOD_NOT_FOUND = -32601
PROGRESS = "notifications/progress"


class Peer:
    """`unclaimed` sees each request and notification first, and says whether it dealt with it.

    The rest go to the exchange that they are about or, where neither the message nor the
    transport says which that is, to the latest call.
    """

    def __init__(self, transport: Transport, unclaimed: Callable[[Json], bool]) -> None:
        self._transport = transport
        self._unclaimed = unclaimed
        self._ids = count(1)
        self._waiting: dict[int, MemoryObjectSendStream[Json]] = {}
        self._calls: list[int] = []
        self.ended = anyio.Event()
        self.fault: ProtocolError | None = None

    @property
    def is_in_call(self) -> bool:
        return bool(self._calls)

    def send(self, message: Json) -> None:
        try:
            self._transport.send({"jsonrpc": "2.0", **message})
        except ProtocolError as fault:
            self.close(fault)

    def post(self, method: str, params: Json) -> int:
        """Sends a request whose reply is of no interest."""
        self.send({"id": (number := next(self._ids)), "method": method, "params": params})
        return number

    def cancel(self, number: int) -> None:
        self.send({"method": "notifications/cancelled", "params": {"requestId": number}})

    def refuse(self, request: Json, why: str) -> None:
        self.send({"id": request["id"], "error": {"code": METHOD_NOT_FOUND, "message": why}})

    @contextmanager
    def exchange(
        self, method: str, params: Json, *, is_call: bool = False
    ) -> Iterator[MemoryObjectReceiveStream[Json]]:
        """Sends a request. The stream ends with its reply, or without if the server is gone."""
        number = next(self._ids)
        if is_call:
            self._calls.append(number)
            params = params | {"_meta": params.get("_meta", {}) | {"progressToken": number}}
        sender, messages = anyio.create_memory_object_stream[Json]()
        with sender, messages:
            if self.ended.is_set():
                sender.close()
            self._waiting[number] = sender
            self.send({"id": number, "method": method, "params": params})
            try:
                yield messages
            finally:
                if is_call:
                    self._calls.remove(number)
                if self._waiting.pop(number, None):
                    self.cancel(number)

    async def read(self) -> None:
        try:
            async for message in self._transport.messages():
                if not await self._deliver(message):
                    self._transport.wasted()
        except ProtocolError as fault:
            self.close(fault)
        finally:
            self.close()

    def close(self, fault: ProtocolError | None = None) -> None:
        self.ended.set()
        self.fault = self.fault or fault
        for sender in self._waiting.values():
            sender.close()

    async def _deliver(self, message: Json) -> bool:
        """Whether somebody was waiting for it."""
        if "method" not in message:
            sender = self._waiting.pop(_number(message["id"]), None)
        elif self._unclaimed(message):
            return False
        elif message["method"] == PROGRESS:
            sender = self._waiting.get(_number(message["params"].pop("progressToken", None)))
        elif isinstance(message, Related):
            sender = self._waiting.get(message.request)
        else:
            sender = next(filter(None, map(self._waiting.get, reversed(self._calls))), None)
        if sender:
            with suppress(*PIPE_CLOSED):
                await sender.send(message)
                return True
        if "method" in message and "id" in message:
            self.refuse(message, "no call is in progress, so nobody can be asked")
        return False


def _number(value: Any) -> int:
    return value if type(value) is int else 0

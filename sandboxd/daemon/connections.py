"""The `Connect` streams that MCP hosts hold open, for notifications and questions."""

import logging
from dataclasses import replace

import anyio
from anyio.abc import ObjectReceiveStream

from sandboxd.base.errors import BusyError, RequestError
from sandboxd.call.connection import Connection, Json, Message, NoAnswerError
from sandboxd.call.request import Caller
from sandboxd.daemon.replies import encode, notification
from sandboxd.daemon.requests import Exchange, NotRunError
from sandboxd.parsing.arguments import parse_object
from sandboxd.rpc.v1 import sandboxd_pb2 as wire

log = logging.getLogger(__name__)

MAX_CONNECTIONS = 1024
_MAX_UNSENT = 1024
_LISTS = ("tools", "prompts", "resources")


class Connections:
    def __init__(self) -> None:
        self._open: dict[str, tuple[Connection, str]] = {}

    def __len__(self) -> int:
        return len(self._open)

    @property
    def keep_any(self) -> bool:
        """Whether a server or a shell would lose its state if they ended."""
        return any(connection.kept for connection, _ in self._open.values())

    def join(self, connection_id: str, caller: Caller) -> Caller:
        """A connection serves only the client that opened it."""
        connection, client = self._open.get(connection_id, (None, None))
        if client != caller.client:
            raise NotRunError("the connection has ended; connect again")
        return replace(caller, connection=connection)

    def announce(self, method: str) -> None:
        for connection, _ in self._open.values():
            connection.notify(method)

    def announce_new_lists(self) -> None:
        for kind in _LISTS:
            self.announce(f"notifications/{kind}/list_changed")

    def close_all(self) -> None:
        for connection, _ in self._open.values():
            connection.close()

    async def hold(self, caller: Caller, exchange: Exchange) -> None:
        """Serves one stream until either side ends it."""
        if len(self._open) >= MAX_CONNECTIONS:
            raise BusyError(f"{MAX_CONNECTIONS} hosts are connected, which is the limit")
        exchange.is_call = False
        outbox, unsent = anyio.create_memory_object_stream[Message](_MAX_UNSENT)

        def send(message: Message) -> None:
            try:
                if not connection.closed:
                    outbox.send_nowait(message)
            except anyio.WouldBlock:
                log.warning("a host has stopped reading, and loses its connection")
                connection.close()

        with outbox, unsent:
            async with anyio.create_task_group() as tasks:
                connection = Connection(send, tasks.cancel_scope.cancel)
                self._open[connection.id] = connection, caller.client
                try:
                    await exchange.send(wire.ConnectResponse(connection_id=connection.id))
                    tasks.start_soon(_deliver, unsent, exchange)
                    while request := await exchange.receive():
                        connection.answer(request.answer.question_id, _read(request.answer))
                finally:
                    del self._open[connection.id]
                    connection.close()


async def _deliver(messages: ObjectReceiveStream[Message], exchange: Exchange) -> None:
    async for message in messages:
        if message.question_id:
            question = wire.Question(
                id=message.question_id,
                tag=message.tag,
                method=message.method,
                params_json=encode(message.params),
            )
            await exchange.send(wire.ConnectResponse(question=question))
        else:
            news = notification(message.method, message.params)
            await exchange.send(wire.ConnectResponse(notification=news))


def _read(answer: wire.Answer) -> Json | NoAnswerError:
    try:
        if answer.HasField("result_json"):
            return parse_object(answer.result_json, "the answer")
        return NoAnswerError(parse_object(answer.error_json, "the answer"))
    except RequestError as error:
        return NoAnswerError.because(str(error))

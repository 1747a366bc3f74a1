"""The connection that an MCP host holds open."""

import secrets
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, Protocol

import anyio

from sandboxd.base.errors import RequestError

Json = dict[str, Any]

INTERNAL_ERROR = -32603  # of JSON-RPC


class NoAnswerError(Exception):
    """The host answered a question with an error, or cannot be asked."""

    def __init__(self, error: Json) -> None:
        super().__init__(error.get("message"))
        self.error = error  # a JSON-RPC error object

    @classmethod
    def because(cls, message: str) -> "NoAnswerError":
        return cls({"code": INTERNAL_ERROR, "message": message})


@dataclass(frozen=True)
class Message:
    """For the host: a notification, or a question if it has an id."""

    method: str
    params: Json
    question_id: str = ""
    tag: str = ""


@dataclass
class _Question:
    settled: anyio.Event = field(default_factory=anyio.Event)
    answer: Json | NoAnswerError | None = None


class Kept(Protocol):
    """Something that lasts as long as a connection, such as a sandbox."""

    def release(self) -> None: ...


class Connection:
    """`state` is dropped and all that is `kept` released when the host goes, however it goes."""

    def __init__(self, send: Callable[[Message], None], hang_up: Callable[[], None]) -> None:
        self.id = secrets.token_hex(16)
        self.state: dict[Hashable, Any] = {}
        self.kept: dict[Hashable, Kept] = {}
        self.closed = False
        self.host_name = ""  # what the MCP host calls itself
        self._send, self._hang_up = send, hang_up
        self._questions: dict[str, _Question] = {}

    def keep(self, key: Hashable, kept: Kept) -> None:
        """Raises RequestError if the connection has ended meanwhile."""
        if self.closed:
            kept.release()
            raise RequestError("the connection has ended")
        if replaced := self.kept.get(key):
            replaced.release()
        self.kept[key] = kept

    def drop(self, key: Hashable, kept: Kept) -> None:
        """Releases what has ended by itself, unless something else has taken its place."""
        if self.kept.get(key) is kept:
            self.kept.pop(key).release()

    def notify(self, method: str, params: Json | None = None) -> None:
        """Never waits. A host that has stopped reading loses its connection."""
        self._send(Message(method, params or {}))

    async def ask(self, tag: str, method: str, params: Json) -> Json:
        """The host's result. There is no time limit: set one. Raises NoAnswerError."""
        question_id = secrets.token_hex(16)
        question = self._questions[question_id] = _Question()
        try:
            if not self.closed:
                self._send(Message(method, params, question_id, tag))
                await question.settled.wait()
        finally:
            del self._questions[question_id]
        if isinstance(question.answer, dict):
            return question.answer
        raise question.answer or NoAnswerError.because("the host went away without answering")

    def answer(self, question_id: str, answer: Json | NoAnswerError) -> None:
        """Only the first answer to an open question counts."""
        if (question := self._questions.get(question_id)) and not question.settled.is_set():
            question.answer = answer
            question.settled.set()

    def close(self) -> None:
        self.closed = True
        self.state.clear()
        self._hang_up()
        while self.kept:
            self.kept.popitem()[1].release()
        for question in self._questions.values():
            question.settled.set()

"""Streams input and signals to a running command."""

import threading
from collections.abc import Callable, Iterable, Iterator
from queue import SimpleQueue
from typing import Any, Self

STDIN_CHUNK = 64 << 10
# The daemon always takes this many chunks, so a signal never waits behind them.
STDIN_WINDOW = 16
_SIGKILL = 9  # which Windows does not define


class RequestStream:
    """The request stream of one command. A thread reads the input no faster than it is taken."""

    def __init__(
        self, request: Callable[..., Any], command: Any, stdin: bytes | str | Iterable[bytes]
    ) -> None:
        """`request` makes a `RunRequest` from its fields, and `command` is the first."""
        self._request = request
        self._error: Exception | None = None
        stdin = stdin.encode() if isinstance(stdin, str) else stdin
        self._stdin = [stdin] if isinstance(stdin, bytes) else stdin
        self._queue: SimpleQueue[Any] = SimpleQueue()
        self._queue.put(command)
        self._progress = threading.Condition()
        self._taken = 0
        self._closed = False

    def __iter__(self) -> Iterator[Any]:
        threading.Thread(target=self._read, daemon=True).start()
        return iter(self._queue.get, None)

    def send(self, **event: Any) -> None:
        """Queues a request. Safe to call from a signal handler."""
        self._queue.put(self._request(**event))

    def taken(self, count: int) -> None:
        with self._progress:
            self._taken += count
            self._progress.notify()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failed: object, *_: object) -> None:
        """Ends the stream, and raises the error that reading the input met, if any."""
        self._closed = True
        self.taken(0)
        self._queue.put(None)
        if self._error and not failed:
            raise self._error

    def _read(self) -> None:
        sent = 0
        chunk_ends: list[int] = []
        try:
            for chunk in self._chunks():
                self.send(stdin=chunk)
                sent += len(chunk)
                chunk_ends.append(sent)
                if len(chunk_ends) == STDIN_WINDOW and not self._wait_for(chunk_ends.pop(0)):
                    return
        except Exception as error:
            # Kill the command, so that it cannot take half its input for the whole.
            self._error = error
            self.send(signal=_SIGKILL)
        else:
            self.send(close_stdin=True)

    def _chunks(self) -> Iterator[bytes]:
        for piece in self._stdin:
            for start in range(0, len(piece), STDIN_CHUNK):
                yield piece[start : start + STDIN_CHUNK]

    def _wait_for(self, offset: int) -> bool:
        with self._progress:
            self._progress.wait_for(lambda: self._closed or self._taken >= offset)
        return not self._closed

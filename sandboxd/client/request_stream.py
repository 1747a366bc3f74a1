"""Streams input and signals to a running command."""

import signal
import threading
from collections.abc import Iterable, Iterator
from queue import SimpleQueue
from typing import Self

from sandboxd.client.requests import STDIN_WINDOW, stdin_chunks
from sandboxd.rpc.v1 import sandboxd_pb2 as wire


class RequestStream:
    """The request stream of one command. A thread reads the input no faster than it is taken."""

    def __init__(self, command: wire.RunRequest, stdin: bytes | str | Iterable[bytes]) -> None:
        self._error: Exception | None = None
        self._stdin = stdin
        self._queue: SimpleQueue[wire.RunRequest | None] = SimpleQueue()
        self._queue.put(command)
        self._progress = threading.Condition()
        self._taken = 0
        self._closed = False

    def __iter__(self) -> Iterator[wire.RunRequest]:
        threading.Thread(target=self._read, daemon=True).start()
        return iter(self._queue.get, None)

    def send(self, request: wire.RunRequest) -> None:
        """Queues a request. Safe to call from a signal handler."""
        self._queue.put(request)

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
            for chunk in stdin_chunks(self._stdin):
                self.send(chunk)
                sent += len(chunk.stdin)
                chunk_ends.append(sent)
                if len(chunk_ends) == STDIN_WINDOW and not self._wait_for(chunk_ends.pop(0)):
                    return
        except Exception as error:
            # Kill the command, so that it cannot take half its input for the whole.
            self._error = error
            self.send(wire.RunRequest(signal=signal.SIGKILL))
        else:
            self.send(wire.RunRequest(close_stdin=True))

    def _wait_for(self, offset: int) -> bool:
        with self._progress:
            self._progress.wait_for(lambda: self._closed or self._taken >= offset)
        return not self._closed

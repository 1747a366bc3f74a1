"""One RPC to a remote daemon. It is repeated only if it cannot have begun.

A broken connection does not tell how far a call got. So the request is held back until a daemon has
sent ACCEPTED, and whatever fails before then is safe to repeat.
"""

import itertools
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from queue import SimpleQueue
from typing import Any, Self

import grpc

from sandboxd.base.errors import UnavailableError
from sandboxd.client.connector import NotRunError, converted_errors, lost_status_ignored
from sandboxd.client.remote import failures
from sandboxd.client.remote.channels import Channels
from sandboxd.rpc.convert import ACCEPTED, NOT_RUN

# How long to look for a daemon. One that was there before is likely to be on its way back.
_FIRST_SECONDS, _LATER_SECONDS = 3.0, 20.0
_BUSY_ATTEMPTS = 3
_LOST = (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED)


class _Requests:
    """Keeps what was sent until the first response, since a daemon may yet turn the call down."""

    def __init__(self, source: Iterable[bytes]) -> None:
        self.are_taken = False
        self.first_went_on: object = None  # the `accepted` of the last attempt that sent it
        self._source = iter(source)
        self._kept: dict[int, bytes | None] = {}
        self._reading = threading.Lock()

    def after(self, accepted: "SimpleQueue[bool]") -> Iterator[bytes]:
        """gRPC reads this on a thread, which may outlast its attempt: a second value says so."""
        for index in itertools.count() if accepted.get() else ():
            if index not in self._kept:
                with self._reading:
                    if index not in self._kept and accepted.empty():
                        self._kept[index] = next(self._source, None)
            if not accepted.empty() or (request := self._kept.get(index)) is None:
                return
            yield request
            if accepted.empty():
                self.first_went_on = accepted
            if self.are_taken:
                self._kept.pop(index, None)


class RemoteCall:
    """Iterates over the responses, and raises SandboxdError. Any thread may cancel it."""

    def __init__(
        self,
        channels: Channels,
        method: str,
        requests: Iterable[bytes],
        parse: Callable[[bytes], Any] = bytes,
        timeout: float | None = None,
    ) -> None:
        self._channels, self._method, self._parse = channels, method, parse
        self._requests = _Requests(requests)
        self._deadline = None if timeout is None else time.monotonic() + timeout
        self._cancelled = threading.Event()
        self._times_closed = channels.times_closed
        self._rpc: Any = None
        self._accepted: SimpleQueue[bool] = SimpleQueue()
        self._daemon: str | None = None  # the hostname of the one that has accepted it
        self._attempts = 0
        self._errors: list[str] = []
        self._first_failure = 0.0

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        while True:
            try:
                response = next(self._rpc or self._begin())
            except grpc.RpcError as error:
                self._accepted.put(False)
                self._rpc = None
                self._pause_or_raise(error)
            else:
                self._requests.are_taken = True
                return self._parse(response)

    @property
    def is_delivered(self) -> bool:
        """Whether a daemon has the first request, so that a later one would not wait."""
        has_it = self._requests.first_went_on is self._accepted and self._rpc is not None
        return has_it or self._requests.are_taken

    def result(self) -> Any:
        """The only response."""
        try:
            for response in self:
                with lost_status_ignored():
                    next(self, None)
                return response
            raise UnavailableError("the daemon ended the call without a reply")
        finally:
            self.cancel()

    def cancel(self) -> None:
        self._cancelled.set()
        if rpc := self._rpc:
            rpc.cancel()
            self._accepted.put(False)

    def _is_cancelled(self) -> bool:
        return self._cancelled.is_set() or self._times_closed != self._channels.times_closed

    def _begin(self) -> Any:
        self._attempts += 1
        self._accepted = SimpleQueue()
        left = None if self._deadline is None else self._deadline - time.monotonic()
        rpc = self._channels.start(self._method, self._requests.after(self._accepted), left)
        self._rpc = rpc
        if self._is_cancelled():
            rpc.cancel()
        self._daemon = dict(rpc.initial_metadata() or ()).get(ACCEPTED)
        self._channels.have_reached |= self._daemon is not None
        self._accepted.put(self._daemon is not None)
        return rpc

    def _pause_or_raise(self, error: Any) -> None:
        target, status, said = self._channels.target, error.code(), error.details() or ""
        is_refused = NOT_RUN in dict(error.trailing_metadata() or ())
        if self._is_cancelled():
            raise UnavailableError("the call was cancelled by its caller") from None
        if status is grpc.StatusCode.DEADLINE_EXCEEDED:
            with converted_errors():
                raise error
        if self._daemon is not None and not (is_refused and not self._requests.are_taken):
            lost = failures.lost(target, self._daemon, said)
            raise lost if status in _LOST else failures.of_status(target, status, said) from None
        if status is grpc.StatusCode.RESOURCE_EXHAUSTED and is_refused:
            may_repeat = not self._channels.stays and self._attempts < _BUSY_ATTEMPTS
        elif self._daemon is not None and self._channels.stays:
            raise NotRunError(said) from None  # the shim must connect anew
        else:
            may_repeat = status in _LOST or failures.is_reset(status, said)
        if not may_repeat:
            raise failures.of_status(target, status, said) from None
        self._errors.append(said)
        self._first_failure = self._first_failure or time.monotonic()
        patience = _LATER_SECONDS if self._channels.have_reached else _FIRST_SECONDS
        if failures.is_lasting(said) or time.monotonic() > self._first_failure + patience:
            raise failures.unreachable(target, said if is_refused else "", self._errors) from None
        self._cancelled.wait(min(0.01 * 2 ** min(self._attempts - 1, 6), 0.5))

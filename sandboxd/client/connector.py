"""Connects to the daemon, starts it if needed, and converts gRPC errors to ours."""

import os
import select
import threading
import weakref
from collections.abc import Container, Iterator
from contextlib import closing, contextmanager, suppress
from functools import cache
from io import FileIO
from typing import Any, Protocol, cast

import grpc

from sandboxd.base.errors import SandboxdError, UnavailableError
from sandboxd.base.paths import Dirs
from sandboxd.client.fields import StrPath
from sandboxd.client.remote.target import Target
from sandboxd.rpc.convert import NOT_RUN, TRANSPORT_OPTIONS, error_of

_OPTIONS = (
    *TRANSPORT_OPTIONS,
    ("grpc.enable_http_proxy", 0),
    ("grpc.default_authority", "localhost"),
    # A restarted daemon is found at once, whatever became of other channels.
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 100),
    # The calling thread reads a response stream itself, which saves starting one for each call.
    ("SingleThreadedUnaryStream", 1),
)
# A channel that found no daemon fails every call until its next attempt. That is waited for.
RECONNECT_SECONDS = 5


class NotRunError(UnavailableError):
    """The daemon started nothing, so it is safe to try again."""


class UnreachableError(UnavailableError):
    """No remote daemon took the call, for as long as it was worth trying."""


class AnyConnector(Protocol):
    """For the daemon of this machine, or a remote one."""

    def is_up(self) -> bool: ...
    def may_be_up(self) -> bool: ...
    def ensure(self) -> None: ...
    def channel(self) -> grpc.Channel: ...
    def async_channel(self) -> grpc.aio.Channel: ...
    def close(self) -> None: ...


def connector_for(
    target: Target | None, home: StrPath | None = None, *, start: bool = True
) -> AnyConnector:
    if target is None:
        return Connector(Dirs.find(home), start=start)
    from sandboxd.client.remote.connector import RemoteConnector

    return RemoteConnector(target)


class Connector:
    """Starts the daemon on demand and opens channels. Checking a live one costs two syscalls."""

    def __init__(self, dirs: Dirs | None = None, *, start: bool = True) -> None:
        self.dirs = dirs or Dirs.find()
        self._socket = str(self.dirs.socket)
        self._start = start
        self._lock = threading.Lock()
        self._pidfd: FileIO | None = None
        self._was_used = False  # until then, no channel can have failed
        self._channels = weakref.WeakSet[grpc.Channel]()

    def is_up(self) -> bool:
        if not (pidfd := self._pidfd):
            return False
        exited = select.poll()
        exited.register(pidfd, select.POLLIN)
        # A daemon that is stopping has removed its socket.
        return not exited.poll(0) and os.access(self._socket, os.F_OK)

    def may_be_up(self) -> bool:
        """Also if it is not the daemon that was last used. This starts none."""
        from sandboxd.client import starter

        return starter.listener(self.dirs) is not None

    def ensure(self) -> None:
        """Starts the daemon unless it runs, and waits until it listens."""
        if self.is_up():
            return
        from sandboxd.client import starter

        with self._lock:
            pid = starter.ensure(self.dirs, may_start=self._start)
            for channel in list(self._channels) if self._was_used else ():
                with suppress(grpc.RpcError, ValueError):  # no such method, or a closed channel
                    wait: Any = channel.unary_unary("/sandboxd.v1.SandboxService/")
                    wait(b"", timeout=RECONNECT_SECONDS, wait_for_ready=True)
            self._was_used = True
            # Without a pidfd (some builds of Python have none), each call comes through here.
            with suppress(OSError, AttributeError):
                self._pidfd = FileIO(os.pidfd_open(pid or 0))

    def channel(self) -> grpc.Channel:
        self._channels.add(channel := grpc.insecure_channel(self._address(), _OPTIONS))
        return channel

    def async_channel(self) -> grpc.aio.Channel:
        return grpc.aio.insecure_channel(self._address(), _OPTIONS)

    def _address(self) -> str:
        self.dirs.create()
        return _address_of(self.dirs, self.dirs.runtime.stat().st_ino)

    def close(self) -> None:
        pidfd, self._pidfd = self._pidfd, None
        if pidfd:
            pidfd.close()


@cache
def _address_of(dirs: Dirs, _inode: int) -> str:
    """Cached for each directory, since a long address keeps a descriptor open."""
    return dirs.address()


@contextmanager
def converted_errors() -> Iterator[None]:
    try:
        yield
    except grpc.RpcError as error:
        status, message = error.code(), error.details() or ""
        if status is grpc.StatusCode.DEADLINE_EXCEEDED:
            raise TimeoutError("the call was stopped at the caller's timeout") from None
        trailers = [key for key, _ in cast(Any, error.trailing_metadata()) or ()]
        raise error_from_status(status, message, trailers) from None


def error_from_status(
    status: grpc.StatusCode, message: str, trailers: Container[str]
) -> SandboxdError:
    if NOT_RUN in trailers:
        return NotRunError(message)
    if status in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED):
        return UnavailableError(f"the daemon went away during the call: {message}")
    return error_of(status, message)


@contextmanager
def cancelled_on_exit(rpc: Any) -> Iterator[None]:
    """Converts an RPC's errors. Leaving the block cancels it, which kills a running call."""
    try:
        with converted_errors():
            yield
    finally:
        rpc.cancel()


def lost_status_ignored() -> suppress:
    """For the wait that follows a reply. To cancel instead would leak the status in the daemon."""
    return suppress(grpc.RpcError, SandboxdError, TimeoutError)


@contextmanager
def daemon_channel(target: Target | None = None) -> Iterator[grpc.Channel]:
    """A channel for one command. Inside the block, a failed RPC raises a SandboxdError."""
    with closing(connector_for(target)) as connector:
        connector.ensure()
        with connector.channel() as channel, converted_errors():
            yield channel

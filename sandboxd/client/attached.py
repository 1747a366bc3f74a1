"""Runs a sandboxed command with this process's streams and signals passed through."""

import errno
import os
import select
import signal
import stat
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import NoReturn

from sandboxd.base import locations
from sandboxd.base.errors import HostError, SandboxdError, UnavailableError
from sandboxd.client.fields import Fields
from sandboxd.client.light import protobuf
from sandboxd.client.remote.target import Target
from sandboxd.client.request_stream import STDIN_CHUNK, RequestStream
from sandboxd.client.terminal import CallersTerminal

# Not SIGQUIT: it ends this process, and so the sandbox, whatever the command ignores.
_ON_LINUX = {"SIGHUP": 1, "SIGINT": 2, "SIGTERM": 15, "SIGUSR1": 10, "SIGUSR2": 12}
# By this system's numbers, for those that it has.
_FORWARDED = {getattr(signal, name): n for name, n in _ON_LINUX.items() if hasattr(signal, name)}
_ENDING = (1, 2, 15)
_STREAMS = {"stdout": 1, "stderr": 2}  # descriptors, and values of `OutputStream`
_RUN = "/sandboxd.v1.SandboxService/Run"
_STUCK_AFTER = 1.0


class AttachedCommand:
    def __init__(self, command: Fields, *, terminal: bool) -> None:
        """With `terminal`, it gets one of its own if this process is used from one."""
        self._terminal = CallersTerminal.find() if terminal else None
        keys = _standard_input()
        if self._terminal:
            self._terminal.ask_for_one(command)
            keys = self._terminal.watching(keys)
        self._stream = RequestStream(
            protobuf.run_request, protobuf.run_request(command=command), keys
        )
        self.captured = {name: bytearray() for name in _STREAMS}
        self._closed: set[int] = set()
        self._writing: int | None = None
        self._responses: Iterator[bytes] | None = None
        # The signals that this process would have met if it were the command.
        self.signals: set[int] = set()

    def run(
        self,
        target: Target | None,
        *,
        capture: bool,
        on_note: Callable[[str], None],
        on_file: Callable[[bytes], None],
    ) -> bytes:
        """Returns the serialized `Report`. The sandbox does not outlive this process."""
        if terminal := self._terminal:
            signal.signal(signal.SIGWINCH, lambda *_: self._stream.send(resize=terminal.size()))
            signal.signal(signal.SIGQUIT, lambda number, _: self._die_of(number))
        call = _connect(target)
        with terminal or nullcontext(), self._stream:
            # In the background, reading the terminal would stop a command that wants no input.
            if hasattr(signal, "SIGTTIN"):
                signal.signal(signal.SIGTTIN, signal.SIG_IGN)
            for number in _FORWARDED:
                if signal.getsignal(number) != signal.SIG_IGN:
                    signal.signal(number, self._forward)
            self._responses = responses = call(_RUN, iter(self._stream))
            event = Fields()
            while "report" not in event:
                event = protobuf.decode(protobuf.RUN_RESPONSE, _next(responses))
                for name, value in event.items():
                    if name in _STREAMS and capture:
                        self.captured[name] += value
                    elif name in _STREAMS:
                        self._write(_STREAMS[name], value)
                    elif name == "stdin_taken":
                        self._stream.taken(value)
                    elif name == "file":
                        on_file(value)
                    elif name == "note":
                        on_note(value.decode())
                    elif name == "terminal_ready" and terminal:
                        terminal.pass_keys()
            with suppress(SandboxdError):  # to leave before the status would leak it in the daemon
                next(responses, None)
        return bytes(event["report"])

    def line_mode(self) -> AbstractContextManager[None]:
        """For a message of sandboxd's own."""
        return self._terminal.as_it_was() if self._terminal else nullcontext()

    def share_fate(self, number: int) -> None:
        """Dies of the signal that ended the command, if it would have met that in its place."""
        number = next((own for own, there in _FORWARDED.items() if there == number), number)
        if self._terminal and number == signal.SIGINT and self._terminal.was_interrupted:
            # As the terminal would have, so that a script around this process stops too.
            signal.signal(number, signal.SIG_DFL)
            os.killpg(0, number)
        if number in self.signals:
            self._die_of(number)

    def die_if_interrupted(self) -> None:
        """For a command that never began."""
        for number in self.signals:
            if _FORWARDED.get(number) in _ENDING:
                self._die_of(number)

    def _die_of(self, number: int) -> NoReturn:
        """A shell stops a loop or a script only if its child really died of the signal."""
        with self.line_mode():
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)
            os._exit(128 + number)

    def _forward(self, number: int, _: object) -> None:
        # A remote daemon may take seconds to find.
        if self._responses is None or not getattr(self._responses, "is_delivered", True):
            self._die_of(number)
        self.signals.add(number)
        self._stream.send(signal=_FORWARDED[number])
        # If stdout's reader has stalled, we would block and never see the command end.
        if _FORWARDED[number] in _ENDING and os.name == "posix" and (fd := self._writing):
            self._writing = None  # so that another signal does not restart the wait
            if not select.select([], [fd], [], _STUCK_AFTER)[1]:
                self._die_of(number)
            self._writing = fd

    def _write(self, fd: int, data: bytes) -> None:
        rest = memoryview(data)
        self._writing = fd
        while rest and fd not in self._closed:
            try:
                rest = rest[os.write(fd, rest) :]
            except BlockingIOError:
                select.select([], [fd], [])
            except BrokenPipeError:
                self._closed.add(fd)
                if hasattr(signal, "SIGPIPE"):
                    self.signals.add(signal.SIGPIPE)
                self._stream.send(close_output=fd)
            except OSError as error:
                raise HostError(f"cannot write the command's output: {error.strerror}") from None
        self._writing = None


def _connect(target: Target | None) -> Callable[[str, Iterator[bytes]], Iterator[bytes]]:
    if target:
        from sandboxd.client.remote.call import RemoteCall
        from sandboxd.client.remote.channels import Channels

        channels = Channels(target, stays=False)
        return lambda method, requests: RemoteCall(channels, method, requests)
    locations.require_linux()
    from sandboxd.client.light.rpc import Rpc

    return Rpc().call


def _next(responses: Iterator[bytes]) -> bytes:
    if (response := next(responses, None)) is None:
        raise UnavailableError("the daemon ended the call without a report")
    return response


def _standard_input() -> Iterator[bytes]:
    while True:
        try:
            chunk = os.read(0, STDIN_CHUNK)
        except BlockingIOError:
            select.select([0], [], [])
        except OSError as error:
            if error.errno == errno.EIO and stat.S_ISCHR(os.fstat(0).st_mode):
                time.sleep(0.2)  # until the job is in the foreground again
            elif error.errno == errno.EBADF:
                return  # as under nohup
            else:
                raise HostError(f"cannot read standard input: {error.strerror}") from None
        else:
            if not chunk:
                return
            yield chunk

"""One command of a lasting shell, with the output that no call has read yet."""

import os
import signal
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress

import anyio
from anyio.abc import TaskGroup

from sandboxd.base.errors import HostError, RequestError
from sandboxd.sandbox.backend import Streams
from sandboxd.sandbox.pipes import PIPE_CLOSED, Reader
from sandboxd.sandbox.sandbox import Sandbox
from sandboxd.sandbox.terminal import END_OF_FILE, Terminal, plain
from sandboxd.sandbox.usage.limit_monitor import ExitReport
from sandboxd.tools.output import Output
from sandboxd.tools.shell import scripts

_UNREAD_BYTES = 2 << 20  # of a job in the background
_FLOOD_BYTES = 64 << 20
_LAST_OUTPUT_SECONDS = 0.25  # for a child that ends just after the command, as in `> >(tee log)`
_LAST_OUTPUT_STEPS = 25
_QUIET_SECONDS = 0.4
_TERM_SECONDS = 2.0
_WRITE_SECONDS = 10.0
_PIECE_BYTES = 2048
_ROWS, _COLUMNS = 50, 200


class ShellJob:
    """In the background it has a terminal, so that programs print each line at once."""

    def __init__(
        self, sandbox: Sandbox, number: int, command: str, limit: int, *, background: bool
    ) -> None:
        """Raises RequestError and OSError."""
        self.number, self.command = number, command
        self.report: ExitReport | None = None
        self.error: HostError | None = None
        self.was_stopped = False
        self.exited = anyio.Event()  # its first process
        self.ended = anyio.Event()  # and all that held its output open
        self._sandbox, self._output = sandbox, Output(_UNREAD_BYTES if background else limit)
        self._terminal: Terminal | None = None
        self._news, self._is_within_line = anyio.Event(), False
        with ExitStack() as stack, ExitStack() as theirs:
            if background:
                self._terminal = terminal = Terminal(sandbox, stack, _ROWS, _COLUMNS)
                theirs.callback(os.close, terminal.slave)
                terminal.stop_echoing()
                stdio, self.readers = [terminal.slave] * 3, list[Reader]([terminal.output])
            else:
                streams, stdio = Streams.open(stack, sandbox.handles.scratch.owner)
                for fd in stdio:
                    theirs.callback(os.close, fd)
                streams.stdin.close()
                self.readers = [streams.stdout, streams.stderr]
            for reader in self.readers:
                reader.redactor = sandbox.gateway.redactor()
            argv, env = scripts.command(command, number, background=background)
            self._job = stack.enter_context(sandbox.start_job(argv, stdio=stdio, env=env))
            self._resources = stack.pop_all()

    def start(self, tasks: TaskGroup) -> None:
        tasks.start_soon(self._follow)

    @property
    def exit_code(self) -> int:
        return self.report.code if self.report else 128 + signal.SIGKILL

    @property
    def has_output(self) -> bool:
        return bool(self._output.stdout.size or self._output.stderr.size)

    def take_output(self) -> Output:
        output, self._output = self._output, Output(_UNREAD_BYTES)
        if self._terminal:
            output.stdout.clean = plain
        return output

    async def finish(self) -> None:
        await self.exited.wait()
        # In steps, so that a pause of the daemon cannot use the time up with the output unread.
        for _ in range(_LAST_OUTPUT_STEPS):
            if not self.ended.is_set():
                with anyio.move_on_after(_LAST_OUTPUT_SECONDS / _LAST_OUTPUT_STEPS):
                    await self.ended.wait()

    async def wait(self, seconds: float, until: str = "") -> None:
        """Until it ends, or its unread output holds a text."""
        wanted = until.encode(errors="replace")
        await self._wait_for(seconds, lambda: bool(wanted) and self._has_printed(wanted))

    async def settle(self, seconds: float) -> None:
        """Until it has printed something and then paused."""
        with anyio.move_on_after(seconds):
            await self._wait_for(seconds, lambda: self.has_output)
            while not self.ended.is_set():
                with anyio.move_on_after(_QUIET_SECONDS) as quiet:
                    await self._news.wait()
                if quiet.cancelled_caught:
                    return

    async def type(self, text: bytes, *, end: bool) -> None:
        """Raises RequestError."""
        if not (terminal := self._terminal):
            raise RequestError(f"job {self.number} takes no input; start it with `background`")
        sent = 0
        with anyio.move_on_after(_WRITE_SECONDS), suppress(*PIPE_CLOSED):
            while sent < len(text) and not self.ended.is_set():
                piece = text[sent : sent + _PIECE_BYTES]
                piece = piece[: piece.rfind(b"\n") + 1 or None]
                self._is_within_line = not piece.endswith((b"\n", END_OF_FILE))
                # Within a line, this character passes on what was typed, and is no end of file.
                if self._is_within_line and len(piece) == _PIECE_BYTES and terminal.reads_lines:
                    await terminal.input.send(piece + END_OF_FILE)
                    self._is_within_line = False
                else:
                    await terminal.input.send(piece)
                sent += len(piece)
            if end:
                await terminal.input.send(END_OF_FILE * (1 + self._is_within_line))
        if sent < len(text):
            raise RequestError(f"job {self.number} took only about {sent} of {len(text)} bytes")

    async def stop(self, *, gently: bool) -> None:
        """With all that it has started."""
        with anyio.move_on_after(_TERM_SECONDS if gently else 0, shield=True):
            await self._signal(signal.SIGTERM)
            await self.ended.wait()
        with anyio.move_on_after(_TERM_SECONDS, shield=True):
            self._job.signal(signal.SIGKILL)
            await self._signal(signal.SIGKILL)
            await self.finish()

    def _has_printed(self, text: bytes) -> bool:
        return any(text in plain(one.end()) for one in (self._output.stdout, self._output.stderr))

    async def _wait_for(self, seconds: float, condition: Callable[[], bool]) -> None:
        with anyio.move_on_after(seconds):
            while not (self.ended.is_set() or condition()):
                await self._news.wait()

    async def _signal(self, number: int) -> None:
        await anyio.lowlevel.checkpoint()
        if not await run_quietly(self._sandbox, scripts.signal_job(self.number, number)):
            self._job.signal(number)

    async def _follow(self) -> None:
        with self._resources:
            try:
                async with anyio.create_task_group() as reading:
                    for reader, name in zip(self.readers, ("stdout", "stderr"), strict=False):
                        reading.start_soon(self._read, reader, name)
                    try:
                        self.report = await self._job.wait()
                    except HostError as error:
                        self.error = error
                    self.exited.set()
            finally:
                self.exited.set()
                self.ended.set()
                self._tell()

    async def _read(self, reader: Reader, name: str) -> None:
        async for chunk in reader:
            (capture := getattr(self._output, name)).add(chunk)
            self._tell()
            if capture.size > _FLOOD_BYTES and (self._terminal or self.exited.is_set()):
                await anyio.sleep(0.01)  # or a job such as `yes` would keep the daemon busy all day

    def _tell(self) -> None:
        news, self._news = self._news, anyio.Event()
        news.set()


async def run_quietly(
    sandbox: Sandbox, argv: Sequence[str], stdin: int | None = None, stdout: int | None = None
) -> bool:
    """One of sandboxd's own commands. Whether it succeeded. It closes the descriptors."""
    with suppress(HostError, OSError), ExitStack() as stack:
        with ExitStack() as theirs:
            for fd in (stdin, stdout):
                if fd is not None:
                    theirs.callback(os.close, fd)
            nothing = theirs.enter_context(open(os.devnull, "r+b", 0)).fileno()  # noqa: ASYNC230
            stdio = [nothing if fd is None else fd for fd in (stdin, stdout, None)]
            job = stack.enter_context(sandbox.start_job(argv, stdio=stdio, directory="/"))
        return (await job.wait()).code == 0
    return False

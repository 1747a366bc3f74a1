"""An ad-hoc command, with its streams attached to a Run RPC."""

import os
import signal
from contextlib import ExitStack, suppress
from functools import partial

import anyio
from anyio.abc import ByteReceiveStream, ObjectReceiveStream, ObjectSendStream, TaskGroup

from sandboxd.base.errors import HostError, RequestError
from sandboxd.base.report import Denial, DenialKind
from sandboxd.call.connection import Json
from sandboxd.call.request import RUN, Call, Caller, Permit
from sandboxd.call.result import Result
from sandboxd.call.tool import Tool
from sandboxd.config.command_template import check_command_line
from sandboxd.config.config import Config
from sandboxd.daemon.read_ahead import ReadAhead
from sandboxd.daemon.requests import Exchange, understood
from sandboxd.policy.profile import Profile
from sandboxd.rpc.convert import wire_text
from sandboxd.rpc.v1 import sandboxd_pb2 as wire
from sandboxd.sandbox.backend import Streams
from sandboxd.sandbox.hints.sockets import unreachable
from sandboxd.sandbox.manager import Sandboxes
from sandboxd.sandbox.pipes import PIPE_CLOSED
from sandboxd.sandbox.sandbox import Sandbox
from sandboxd.sandbox.terminal import END_OF_FILE, Terminal, plain
from sandboxd.tools.execution import Command, execute
from sandboxd.tools.output import MAX_OUTPUT

STDIN_CHUNKS = 16
_OWN_CLIENT_SECONDS = 2  # a test that starts a server has connected to it by then


class AdHocCommand(Tool):
    name = RUN
    is_confined = True

    def __init__(
        self, command: wire.Command, exchange: Exchange, config: Config, sandboxes: Sandboxes
    ) -> None:
        self.definition = {"name": RUN}
        self.chosen_profile = command.profile or "default"
        self._command = command
        self._exchange = exchange
        self.requests = ReadAhead(exchange)
        self._config = config
        self._sandboxes = sandboxes
        self._streams: Streams | None = None
        self._terminal: Terminal | None = None
        grants = {key: getattr(command, key) for key in ("read", "write", "network", "publish")}
        self._grants = {key: list(values) for key, values in grants.items() if values}

    @property
    def arguments(self) -> Json:
        """For the record. Values of variables and contents of files may be secret."""
        command = self._command
        names = {"env": sorted(command.env), "files": [file.path for file in command.files]}
        argv = [word.decode(errors="backslashreplace") for word in command.argv]
        return {"argv": argv, **self._grants, **{key: v for key, v in names.items() if v}}

    def profile(self, caller: Caller) -> Profile:
        return self._config.profile(
            self.chosen_profile, home=caller.home, project=caller.project, extra=self._grants
        )

    def check(self, call: Call) -> None:
        command = self._command
        check_command_line(command.argv, command.env)
        if command.HasField("timeout_seconds") and not command.timeout_seconds > 0:
            raise RequestError("the timeout must be more than zero")
        for part in (*command.files, command.terminal):
            understood(part)

    async def run(self, call: Call, permit: Permit) -> Result:
        asked, limits = self._command, permit.profile.limits
        program = os.fsdecode(asked.argv[0]) if asked.argv else ""
        if not program and permit.profile.backend != "container":
            raise RequestError("name a command to run")
        # A program's path is mounted from this machine, and a remote caller may not choose one.
        is_path = call.caller.is_remote and "/" in program
        command = Command(
            os.path.basename(program) if is_path else program,
            asked.argv,
            b"" if asked.no_input else self._serve_requests,
            partial(self._relay, "stdout"),
            partial(self._relay, "stderr"),
            max_file_bytes=min(limits.output, MAX_OUTPUT) if asked.return_files else None,
            files=[(file.path, file.content) for file in asked.files],
            env=asked.env,
            seconds=min(asked.timeout_seconds or limits.time, limits.time),
            streams=self._open_streams
            if asked.merge_stderr or asked.HasField("terminal")
            else None,
        )
        result, files = await execute(self._sandboxes, call, permit, command)
        for path, content in files:
            returned = wire.File(path=wire_text(path), content=content)
            await self._exchange.send(wire.RunResponse(file=returned))
        return result

    def _open_streams(self, sandbox: Sandbox, stack: ExitStack) -> list[int]:
        """In place of the three pipes that the sandbox was parked with."""
        asked = self._command
        streams, pipes = Streams.open(stack, sandbox.handles.scratch.owner)
        streams.stdout.redactor = sandbox.stdout.redactor
        streams.stderr.redactor = sandbox.stderr.redactor
        stdin, stdout, stderr = pipes
        stdio: list[int] = []
        try:
            if asked.HasField("terminal"):
                self._terminal = terminal = _open_terminal(sandbox, stack, asked.terminal)
                streams = streams._replace(stdin=terminal.input, stdout=terminal.output)
                stdin = stdout = terminal.slave
            stdio = [stdin, stdout, stdout if asked.merge_stderr else stderr]
        finally:
            for fd in set(pipes).difference(stdio):
                os.close(fd)
        sandbox.stdin, sandbox.stdout, sandbox.stderr = self._streams = streams
        return stdio

    async def _relay(self, field: str, stream: ByteReceiveStream) -> None:
        if self._terminal and field == "stdout":
            await self._exchange.send(wire.RunResponse(terminal_ready=True))
        with suppress(*PIPE_CLOSED):
            async for chunk in stream:
                await self._exchange.send(wire.RunResponse(**{field: chunk}))  # type: ignore[arg-type]
        if self._streams and field == "stdout":
            # The tails are where the cause of a failure is looked for.
            _, stdout, stderr = self._streams
            if self._terminal:
                stdout.tail = plain(stdout.tail)
            if self._command.merge_stderr:
                stderr.tail = stdout.tail

    async def _serve_requests(self, sandbox: Sandbox) -> None:
        async with anyio.create_task_group() as tasks:
            if not self._exchange.is_remote:  # who could not publish it
                sandbox.sockets.on_listen = lambda port: tasks.start_soon(
                    self._tell_of_port, sandbox, port
                )
            try:
                await self._read_requests(sandbox, tasks)
            finally:
                sandbox.sockets.on_listen = None

    async def _tell_of_port(self, sandbox: Sandbox, port: int) -> None:
        """A server runs until it is stopped, so its report would come too late."""
        if not (await sandbox.ends_within(_OWN_CLIENT_SECONDS) or sandbox.sockets.is_own(port)):
            note = Denial(DenialKind.NETWORK, f"port {port}", 1, unreachable(port)).note()
            await self._exchange.send(wire.RunResponse(note=note))

    async def _read_requests(self, sandbox: Sandbox, tasks: TaskGroup) -> None:
        """Another task writes the input, so that a full pipe holds up no signal."""
        queue: ObjectSendStream[bytes] | None = None
        while request := await self.requests.receive():
            match request.WhichOneof("event"):
                case "stdin":
                    if not queue:
                        queue, chunks = anyio.create_memory_object_stream[bytes](STDIN_CHUNKS)
                        tasks.start_soon(self._feed, sandbox, chunks)
                    with suppress(*PIPE_CLOSED):
                        await queue.send(request.stdin)
                case "close_stdin":
                    await (queue.aclose() if queue else self._end_input(sandbox))
                case "resize" if self._terminal:
                    self._terminal.resize(request.resize.rows, request.resize.columns)
                case "signal" if request.signal in signal.valid_signals():
                    sandbox.signal(request.signal)
                case "close_output" if request.close_output == wire.OUTPUT_STREAM_STDOUT:
                    await sandbox.stdout.aclose()
                case "close_output" if request.close_output == wire.OUTPUT_STREAM_STDERR:
                    await sandbox.stderr.aclose()
                case event:
                    raise RequestError(f"a running command cannot take this `{event}`")
        await (queue.aclose() if queue else self._end_input(sandbox))

    async def _feed(self, sandbox: Sandbox, chunks: ObjectReceiveStream[bytes]) -> None:
        async with chunks:
            async for chunk in chunks:
                with suppress(*PIPE_CLOSED):
                    await sandbox.stdin.send(chunk)
                await self._exchange.send(wire.RunResponse(stdin_taken=len(chunk)))
        await self._end_input(sandbox)

    async def _end_input(self, sandbox: Sandbox) -> None:
        if self._terminal:
            with suppress(*PIPE_CLOSED):
                await sandbox.stdin.send(END_OF_FILE)
        await sandbox.stdin.aclose()


def _open_terminal(sandbox: Sandbox, stack: ExitStack, size: wire.Terminal) -> Terminal:
    try:
        return Terminal(sandbox, stack, size.rows, size.columns)
    except OSError as error:
        raise HostError(f"cannot make a terminal: {error}; pass --no-terminal") from None

"""The blocking client."""

import json
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any, Self, Unpack

import grpc

from sandboxd.client import requests
from sandboxd.client.connector import (
    cancelled_on_exit,
    connector_for,
    converted_errors,
    lost_status_ignored,
)
from sandboxd.client.remote.target import RemoteOptions, Target, check_names
from sandboxd.client.request_stream import RequestStream
from sandboxd.client.requests import RunOptions, StrPath
from sandboxd.client.results import (
    CallCollector,
    CallResult,
    OnOutput,
    OnProgress,
    RunCollector,
    RunResult,
)
from sandboxd.rpc.v1 import sandboxd_pb2 as wire
from sandboxd.rpc.v1.sandboxd_pb2_grpc import SandboxServiceStub


class Client:
    """Runs commands and calls tools, each in a fresh sandbox. Threads may share one client.

    `name` is the client's name in the config, `project` is what `{project}` stands for, and `home`
    takes the place of SANDBOXD_HOME. A call starts the daemon if none runs, unless `start` is off.
    With an `address`, or SANDBOXD_ADDRESS, calls go there and never to this machine's daemon.
    """

    def __init__(
        self,
        *,
        name: str | None = None,
        project: StrPath | None = None,
        home: StrPath | None = None,
        start: bool = True,
        **remote: Unpack[RemoteOptions],
    ) -> None:
        target = Target.find(check_names(remote))
        self._caller = requests.caller(name, project, is_remote=target is not None)
        self._connector = connector_for(target, home, start=start)
        self._channel = self._connector.channel()
        self._stub = SandboxServiceStub(self._channel)

    def run(
        self,
        argv: Sequence[StrPath | bytes],
        *,
        stdin: bytes | str | Iterable[bytes] | None = None,
        on_stdout: OnOutput | None = None,
        on_stderr: OnOutput | None = None,
        **options: Unpack[RunOptions],
    ) -> RunResult:
        """Runs a command to its end. An exception on this side, such as Ctrl-C, kills it."""
        command = requests.command(self._caller, argv, options)
        output = RunCollector(on_stdout, on_stderr)
        self._connector.ensure()
        if stdin is None:
            command.command.no_input = True
            _drain(self._run_without_input(command), output)
        else:
            _run_with_input(self._stub, RequestStream(wire.RunRequest, command, stdin), output)
        return output.result()

    def call(
        self,
        tool: str,
        arguments: Mapping[str, Any] | None = None,
        *,
        meta: Mapping[str, Any] | None = None,
        idempotency_key: str | None = None,
        timeout: float | None = None,
        explain: bool = False,
        on_progress: OnProgress | None = None,
    ) -> CallResult:
        """Calls a tool. Past `timeout` seconds it is killed, and TimeoutError is raised."""
        request = requests.tool_call(self._caller, tool, arguments, meta, idempotency_key, explain)
        reply = CallCollector(on_progress)
        self._connector.ensure()
        _drain(self._stub.CallTool(request, timeout=timeout), reply)
        return reply.result()

    def tools(self) -> list[dict[str, Any]]:
        """The MCP definitions of the tools that this client may call."""
        self._connector.ensure()
        with converted_errors():
            listing = self._stub.ListTools(wire.ListToolsRequest(caller=self._caller))
        return [json.loads(tool) for tool in listing.tools_json]

    def close(self) -> None:
        """Kills the calls that are still running. The daemon stays."""
        self._channel.close()
        self._connector.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @cached_property
    def _run_without_input(self) -> "grpc.UnaryStreamMultiCallable[Any, Any]":
        return self._channel.unary_stream(*requests.RUN_WITHOUT_INPUT)


def _run_with_input(stub: SandboxServiceStub, stream: RequestStream, output: RunCollector) -> None:
    responses: Any = stub.Run(iter(stream))
    with stream, cancelled_on_exit(responses):
        for response in responses:
            if response.stdin_taken:
                stream.taken(response.stdin_taken)
            output.add(response)


def _drain(responses: Any, collector: RunCollector | CallCollector) -> None:
    with cancelled_on_exit(responses):
        for response in (stream := iter(responses)):
            collector.add(response)
            if collector.is_complete:
                with lost_status_ignored():
                    next(stream, None)
                return

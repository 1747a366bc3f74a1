"""A command from the config, offered as an MCP tool."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from functools import cached_property

import anyio
from anyio.abc import ByteSendStream

from sandboxd.errors import RequestError
from sandboxd.policy.annotations import of_profile
from sandboxd.policy.arguments import Schema, parse_object
from sandboxd.policy.config import Config
from sandboxd.policy.invocation import Invocation
from sandboxd.policy.profile import Profile
from sandboxd.policy.tools import ToolSettings
from sandboxd.report import Outcome
from sandboxd.sandbox.manager import Sandboxes
from sandboxd.sandbox.sandbox import Sandbox
from sandboxd.sandbox.span import Span
from sandboxd.sandbox.spec import Spec
from sandboxd.tools.caller import Caller, Json
from sandboxd.tools.output import Output
from sandboxd.tools.tool import Call, Result, Tool

PIPE_CLOSED = (anyio.BrokenResourceError, anyio.ClosedResourceError)


class CommandTool(Tool):
    settings: ToolSettings

    def __init__(self, name: str, config: Config, sandboxes: Sandboxes) -> None:
        self.name = name
        self.settings = config.tools[name]
        self.definition = {"name": name, "inputSchema": self.settings.input_schema}
        self.definition["annotations"] = of_profile(config.layers(self.settings.profile))
        if self.settings.description:
            self.definition["description"] = self.settings.description
        if self.settings.output_schema:
            self.definition["outputSchema"] = self.settings.output_schema
        self._config = config
        self._sandboxes = sandboxes

    def profile(self, caller: Caller) -> Profile:
        name, extra = self.settings.profile, self.settings.layer
        return self._config.profile(name, home=caller.home, project=caller.project, extra=extra)

    def check(self, call: Call) -> None:
        self.settings.check(call.arguments)
        self._render(call)

    async def run(self, call: Call, profile: Profile) -> Result:
        invocation = self._render(call)
        output = Output(profile.limits.output)
        async with (
            sandbox_for(self._sandboxes, call, profile, invocation.argv[0]) as sandbox,
            anyio.create_task_group() as tasks,
        ):
            with call.span(sandbox) as span:
                sandbox.start(invocation.argv)
                tasks.start_soon(output.stdout.read, sandbox.stdout)
                tasks.start_soon(output.stderr.read, sandbox.stderr)
                if invocation.stdin:
                    tasks.start_soon(_feed, sandbox.stdin, invocation.stdin)
                else:
                    await sandbox.stdin.aclose()
                exit_code = await sandbox.wait()
                output.files = sandbox.output_files(output.limit)
        call.denials += output.denials()
        result = ending(span, exit_code)
        body: Json = {"content": output.content(exit_code, call.usage.scratch_bytes)}
        if self._output_schema and result.outcome is Outcome.OK:
            try:
                body["structuredContent"] = _structured(output, self._output_schema)
            except RequestError as error:
                result = replace(result, outcome=Outcome.FAILED, reason=str(error))
        body["isError"] = result.outcome is not Outcome.OK
        return replace(result, body=body, annotate=True)

    def _render(self, call: Call) -> Invocation:
        caller = call.caller
        return self.settings.render(call.arguments, home=caller.home, project=caller.project)

    @cached_property
    def _output_schema(self) -> Schema | None:
        return Schema(self.settings.output_schema) if self.settings.output_schema else None


@asynccontextmanager
async def sandbox_for(
    sandboxes: Sandboxes, call: Call, profile: Profile, program: str
) -> AsyncIterator[Sandbox]:
    caller = call.caller
    spec = Spec(profile, program, caller.search_path, caller.client, explain=call.explain)
    async with sandboxes.take(spec) as sandbox:
        call.usage = replace(call.usage, setup_ms=sandbox.setup_ms)
        yield sandbox


def ending(span: Span, exit_code: int) -> Result:
    outcome = span.outcome or (Outcome.FAILED if exit_code else Outcome.OK)
    return Result(outcome, exit_code=exit_code, reason=span.reason)


async def _feed(stdin: ByteSendStream, data: bytes) -> None:
    with suppress(*PIPE_CLOSED):
        await stdin.send(data)
    await stdin.aclose()


def _structured(output: Output, schema: Schema) -> Json:
    if (data := output.stdout.whole) is None:
        raise RequestError("the output was cut, so it cannot be read as JSON")
    value = parse_object(data or b"null", "the output")
    schema.check(value, "output")
    return value

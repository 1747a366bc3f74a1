"""A command from the config, offered as an MCP tool."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

from sandboxd.base.errors import RequestError
from sandboxd.base.report import Outcome, Report
from sandboxd.call.annotations import of_profile
from sandboxd.call.connection import Json
from sandboxd.call.request import Call, Caller, Permit
from sandboxd.call.result import Result
from sandboxd.call.tool import Tool
from sandboxd.config.command_template import Invocation
from sandboxd.config.config import Config
from sandboxd.config.sections.tools import ToolSettings
from sandboxd.parsing.arguments import Schema, parse_object
from sandboxd.policy.profile import Profile
from sandboxd.sandbox.manager import Sandboxes
from sandboxd.sandbox.spec import Preload
from sandboxd.tools.execution import Command, execute
from sandboxd.tools.output import Output
from sandboxd.tools.summary import is_long, summarised


class CommandTool(Tool):
    settings: ToolSettings
    is_confined = True
    is_always_summarised = False  # and not only when its result is long

    def __init__(self, name: str, config: Config, sandboxes: Sandboxes) -> None:
        self.name = name
        self.settings = config.tools[name]
        self._config = config
        self.definition = {"name": name, "inputSchema": self.settings.input_schema}
        self.definition["annotations"] = of_profile(self._layers())
        if self.settings.description:
            self.definition["description"] = self.settings.description
        if self.settings.output_schema:
            self.definition["outputSchema"] = self.settings.output_schema
        self.preloads = bool(self.settings.preload)
        self._sandboxes = sandboxes

    def profile(self, caller: Caller) -> Profile:
        name, extra = self._profile_name(), self._extra()
        return self._config.profile(name, home=caller.home, project=caller.project, extra=extra)

    def check(self, call: Call) -> None:
        self.settings.check(call.arguments)
        self._render(call)

    async def run(self, call: Call, permit: Permit) -> Result:
        invocation = self._render(call)
        output = Output(self._output_limit(call, permit.profile))
        fixed = tuple(invocation.argv[: self.settings.fixed_words])
        preload = Preload(self.name, fixed, tuple(self.settings.preload)) if self.preloads else None
        command = Command(
            fixed[0],
            invocation.argv,
            invocation.stdin,
            output.stdout.read,
            output.stderr.read,
            max_file_bytes=min(output.limit, permit.profile.limits.output),
            preload=preload,
        )
        result, files = await execute(self._sandboxes, call, permit, command)
        if result.exit_code is None:
            return result
        body: Json = {"content": output.content(files, result)}
        if self._output_schema and result.outcome is Outcome.OK:
            try:
                body["structuredContent"] = _structured(output, self._output_schema)
            except RequestError as error:
                result = replace(result, outcome=Outcome.FAILED, reason=str(error))
        body["isError"] = result.outcome is not Outcome.OK
        return replace(result, body=body, annotate=True, denials=result.denials + output.denials())

    def present(self, call: Call, result: Result, report: Report) -> Result:
        """A program gets the streams apart, and a model gets a summary."""
        connection = call.caller.connection
        if not connection or self.settings.output_schema:
            return result
        if not (self.is_always_summarised or is_long(result, connection)):
            return result
        return summarised(result, report, connection, self.profile(call.caller).limits.output)

    def _profile_name(self) -> str:
        return self.settings.profile

    def _extra(self) -> Mapping[str, Any]:
        return self.settings.layer

    def _layers(self) -> list[Mapping[str, Any]]:
        """As they are written. An unknown profile is refused when the tool is called."""
        name = self._profile_name()
        layers = self._config.layers(name) if name in self._config.profile_names else ()
        return [*(layer.values for layer in layers), self._extra()]

    def _output_limit(self, call: Call, profile: Profile) -> int:
        return profile.limits.output

    def _render(self, call: Call) -> Invocation:
        caller = call.caller
        return self.settings.render(call.arguments, home=caller.home, project=caller.project)

    @cached_property
    def _output_schema(self) -> Schema | None:
        return Schema(self.settings.output_schema) if self.settings.output_schema else None


def _structured(output: Output, schema: Schema) -> Json:
    if (data := output.stdout.whole) is None:
        raise RequestError("the output was cut, so it cannot be read as JSON")
    value = parse_object(data or b"null", "the output")
    schema.check(value, "output")
    return value

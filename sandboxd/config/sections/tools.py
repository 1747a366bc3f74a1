"""The `[tools.NAME]` section: a command offered as an MCP tool."""

import json
import re
from collections.abc import Mapping
from functools import cached_property
from typing import Annotated, Any, Self

from pydantic import AfterValidator, Field, JsonValue, model_validator

from sandboxd.config.command_template import Invocation, build_argv, build_stdin
from sandboxd.config.paths import PathVariables, refuse_variables
from sandboxd.config.sections import input_schema
from sandboxd.config.sections.environment import Environment
from sandboxd.config.sections.fields import WORDS, Key, SettingError, Text, matching
from sandboxd.config.sections.gate import GateSettings
from sandboxd.config.sections.secrets import SecretSettings, VariableName
from sandboxd.parsing.arguments import Schema
from sandboxd.parsing.placeholders import NAME, Template
from sandboxd.parsing.scripts import STDIN, scripts
from sandboxd.parsing.suggestions import suggest

# MCP hosts add their own prefix to a name, and some drop the tool if the whole is over 60.
MAX_NAME = 45


def _check_argument_name(name: str) -> str:
    if name == "project":
        raise ValueError("{project} is the caller's project; give the argument another name")
    if not re.fullmatch(NAME, name) or len(name) > 64:
        raise ValueError("an argument's name is a letter, then up to 63 of A-Z, a-z, 0-9, _ and -")
    return name


def _check_argument(schema: dict[str, Any]) -> dict[str, Any]:
    input_schema.verify(schema)
    if "default" in schema and (errors := Schema(schema).errors(schema["default"])):
        raise SettingError(("default",), errors[0])
    return schema


def _check_output(schema: dict[str, Any]) -> dict[str, Any]:
    input_schema.verify(schema)
    if schema.get("type") != "object":
        raise ValueError('must have type = "object", the only kind that every MCP host accepts')
    return schema


def check_module(name: str) -> str:
    if not all(part.isidentifier() for part in name.split(".")):
        raise ValueError(f"{name!r} is not a module's name as `import` takes it")
    return name


_NAME_RULE = f"to suit MCP hosts, a tool's name is up to {MAX_NAME} of A-Z, a-z, 0-9, '_' and '-'"
ToolName = Annotated[str, matching(rf"[A-Za-z0-9_-]{{1,{MAX_NAME}}}", _NAME_RULE)]


class ToolSettings(GateSettings):
    description: str = Field(default="", description="What the model is told about the tool.")
    command: Annotated[list[Text], Field(min_length=1), WORDS] = Field(
        description="The program and its arguments, with `{name}` for a call's argument and "
        "`{project}` for the project. No shell is involved. In a container, an empty first word "
        "stands for the image's entry point."
    )
    stdin: str = Field(
        default="", description="The program's standard input, with the same placeholders."
    )
    arguments: dict[
        Annotated[str, AfterValidator(_check_argument_name)],
        Annotated[dict[str, JsonValue], AfterValidator(_check_argument)],
    ] = Field(
        default={}, description="A JSON Schema for each argument. One with a `default` is optional."
    )
    allow_options: list[str] = Field(
        default=[],
        description='Arguments that may start with `-` although no `"--"` comes before them.',
    )
    output_schema: Annotated[dict[str, JsonValue], AfterValidator(_check_output)] | None = Field(
        default=None,
        description="A JSON Schema for an object. The program must print such an object, "
        "which becomes the result's `structuredContent`.",
    )
    profile: str = Field(default="default", description="The profile that the tool runs under.")
    env: Environment = Field(default={}, description="Environment variables for this tool alone.")
    secrets: dict[VariableName, SecretSettings] = Field(
        default={}, description="Credentials for this tool alone, written as in a profile."
    )
    preload: list[Annotated[str, AfterValidator(check_module)]] = Field(
        default=[],
        description="For a Python program: modules to import once, in a template that each call "
        "starts from.",
    )
    enabled: bool = Field(default=True, description="Whether the tool is offered.")

    @model_validator(mode="after")
    def _check_placeholders(self) -> Self:
        texts: dict[Key, str] = {("command", n): word for n, word in enumerate(self.command)}
        for key, text in (texts | {("stdin",): self.stdin}).items():
            try:
                if key == ("command", 0):
                    refuse_variables(text)
                Template(text).check([*self.arguments, "project"])
            except ValueError as error:
                raise SettingError(key, str(error)) from None
        if set(Template(self.command[0]).names) - {"project"}:
            raise SettingError(
                ("command", 0), "must name the program, which no argument may choose"
            )
        for name in self.allow_options:
            if name not in self.arguments:
                hint = suggest(name, self.arguments)
                raise SettingError(("allow_options",), f"unknown argument {name!r}{hint}")
        self._check_scripts()
        return self

    def _check_scripts(self) -> None:
        for script in scripts(self.command, self.stdin):
            template = Template(script.text.strip())
            if template.whole in self.arguments:
                continue  # running the caller's code is what the tool is for
            for name in template.names:
                schema = self.arguments.get(name, {})
                if schema.get("type") not in ("integer", "number", "boolean") or "$ref" in schema:
                    raise SettingError(
                        ("stdin",) if script.word == STDIN else ("command", script.word),
                        f"{{{name}}} is inside a script, so {script.program} would run its value "
                        f"as code; pass it as data: {script.safe.replace('{name}', f'{{{name}}}')}",
                    )

    @cached_property
    def fixed_words(self) -> int:
        """How many leading words of the command contain no argument."""
        varying = (set(Template(word).names) - {"project"} for word in self.command)
        return next((index for index, names in enumerate(varying) if names), len(self.command))

    @cached_property
    def input_schema(self) -> dict[str, Any]:
        return {
            "type": "object",
            "properties": {name: _embedded(name, one) for name, one in self.arguments.items()},
            "required": [name for name, one in self.arguments.items() if "default" not in one],
            "additionalProperties": False,
        }

    @cached_property
    def _schema(self) -> Schema:
        return Schema(self.input_schema)

    @cached_property
    def layer(self) -> Mapping[str, Any]:
        """What this tool adds to its profile, as the `extra` of `Config.profile`."""
        return self.model_dump(include={"env", "secrets"}, exclude_unset=True)

    def check(self, arguments: dict[str, Any]) -> None:
        """Raises ArgumentError unless the arguments fit their schemas."""
        self._schema.check(arguments)

    def render(self, arguments: Mapping[str, Any], *, home: str, project: str | None) -> Invocation:
        """Fills in arguments that were checked, and the defaults."""
        values = {}
        for name, schema in self.arguments.items():
            value: Any = arguments[name] if name in arguments else schema["default"]
            # JSON Schema counts 5.0 as an integer, and most programs do not.
            values[name] = int(value) if schema.get("type") == "integer" else value
        variables = PathVariables(home, project)
        return Invocation(
            build_argv(self.command, values, self.allow_options, variables),
            build_stdin(self.stdin, values, variables),
        )


def _embedded(name: str, schema: dict[str, Any]) -> dict[str, Any]:
    """Adds an `$id` if needed, so that `#` in a `$ref` still means the argument's own schema."""
    return {"$id": f"urn:argument:{name}", **schema} if '"$ref"' in json.dumps(schema) else schema

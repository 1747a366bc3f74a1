"""The base of sandboxd's own tools that work on what a connection's earlier calls left."""

from collections.abc import Collection, Mapping
from functools import cache

from sandboxd.call.connection import Json
from sandboxd.call.request import Call, Caller
from sandboxd.call.tool import Tool
from sandboxd.parsing.arguments import Schema
from sandboxd.policy.profile import Limits, Profile

_NO_SANDBOX = Profile("", Limits(time=0, cpu_time=0, memory=0, processes=0, scratch=0, output=0))


class FollowUp(Tool):
    is_confined = True
    description: str
    arguments: Mapping[str, Json] = {}  # one with a `default` is optional
    is_read_only = True

    def __init__(self, follows: Collection[str]) -> None:
        self.follows = follows
        hints = {"readOnlyHint": self.is_read_only, "destructiveHint": False}
        self.definition = {
            "name": self.name,
            "description": self.description,
            "inputSchema": input_schema(self.arguments),
            "annotations": hints | {"openWorldHint": False},
        }

    def profile(self, caller: Caller) -> Profile:
        return _NO_SANDBOX

    def check(self, call: Call) -> None:
        _schema(type(self)).check(call.arguments)


def input_schema(arguments: Mapping[str, Json]) -> Json:
    return {
        "type": "object",
        "properties": dict(arguments),
        "required": [name for name, one in arguments.items() if "default" not in one],
        "additionalProperties": False,
    }


@cache
def _schema(tool: type[FollowUp]) -> Schema:
    return Schema(input_schema(tool.arguments))

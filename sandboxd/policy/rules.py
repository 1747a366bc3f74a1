"""The entries of `allow`, `ask` and `deny`: what they cover, and for which arguments."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Annotated, Any, Literal, Self
from urllib.parse import unquote

from pydantic import AfterValidator, BeforeValidator, Field, FiniteFloat, model_validator

from sandboxd.policy.settings import Settings, suggest

Kind = Literal["tool", "prompt", "resource", "command"]

_CLASSES = ("@read_only", "@destructive")
# A server may resolve these, and so serve another resource than the one that a pattern saw.
_ROUNDABOUT = re.compile(r"(^|/)\.\.?($|[/;?#])|[^:/]//|////|[\\\x00-\x1f]|%[0-9A-Fa-f]{2}")
_ABSENT = object()


@dataclass(frozen=True)
class Subject:
    """What a rule is held against. `name` has its server's prefix; a resource's is its URI."""

    kind: Kind
    name: str
    server: str | None = None
    read_only: bool = False
    destructive: bool = False
    parameters: Mapping[str, Any] = field(default_factory=dict)  # a JSON Schema for each

    def with_defaults(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        defaults = {
            name: schema["default"]
            for name, schema in self.parameters.items()
            if isinstance(schema, Mapping) and "default" in schema
        }
        return {**defaults, **arguments}


def _check_pattern(pattern: str) -> str:
    if pattern.startswith("@") and pattern not in _CLASSES:
        raise ValueError(f"unknown class {pattern!r}{suggest(pattern, _CLASSES)}")
    if not re.fullmatch(r"\S+", pattern) or ("," in pattern and ":" not in pattern):
        raise ValueError(f'{pattern!r} must be one name or pattern, such as "git_*"')
    return pattern


Pattern = Annotated[str, AfterValidator(_check_pattern)]


def covers(pattern: str, subject: Subject, *, in_doubt: bool) -> bool:
    """`in_doubt` is the answer where it depends on how a server reads a URI."""
    if pattern in _CLASSES:
        return subject.read_only if pattern == "@read_only" else subject.destructive
    kind, _, glob = pattern.partition(":")
    if kind == "server":
        return subject.server is not None and fnmatchcase(subject.server, glob)
    if kind not in ("tool", "prompt", "resource"):
        kind, glob = "", pattern
    if kind and kind != subject.kind:
        return False
    if subject.kind != "resource" or glob == "*":
        return fnmatchcase(subject.name, glob)
    uri = unquote(subject.name)
    if _ROUNDABOUT.search(uri) and (kind or ":" in glob or not in_doubt):
        return in_doubt
    if fnmatchcase(uri, glob := unquote(glob)):
        return True
    spellings = (uri, re.split("[?#]", uri)[0])
    return in_doubt and any(fnmatchcase(_loosely(one), _loosely(glob)) for one in spellings)


def _loosely(uri: str) -> str:
    """To a URL parser, `FILE://localhost/a` and `file:/a` are both `file:///a`."""
    return re.sub(":/*(localhost/+)?", ":", uri.strip().lower(), count=1)


class RuleSettings(Settings):
    """A pattern with a condition. It holds unless the argument is plainly on the safe side."""

    tool: Pattern = Field(description="A name or a pattern, as in `allow`.")
    argument: str | None = Field(
        default=None, description="The argument that decides; `a.b` is `b` within `a`."
    )
    above: FiniteFloat | None = Field(default=None, description="Holds for a greater number.")
    below: FiniteFloat | None = Field(default=None, description="Holds for a smaller number.")
    matches: list[str] = Field(default=[], description="Holds for a value that fits one of these.")
    unless: list[str] = Field(default=[], description="Holds for a value that fits none of these.")

    @model_validator(mode="after")
    def _is_complete(self) -> Self:
        if bool(self.argument) != bool(self._conditions()):
            raise ValueError("a condition needs `argument`, and above, below, matches or unless")
        return self

    def __str__(self) -> str:
        if not self.argument:
            return json.dumps(self.tool)
        keys = {"tool": self.tool, "argument": self.argument} | self._conditions()
        pairs = (f"{key} = {json.dumps(value)}".removesuffix(".0") for key, value in keys.items())
        return f"{{ {', '.join(pairs)} }}"

    def holds(self, subject: Subject, arguments: Mapping[str, Any] | None) -> bool:
        """With `arguments` of None: whether it holds for every call."""
        if not covers(self.tool, subject, in_doubt=True):
            return False
        if not self.argument:
            return True
        if arguments is None:
            return False
        values = _values(subject.with_defaults(arguments), self.argument.split("."))
        return any(map(self._holds_for, values))

    def _holds_for(self, value: Any) -> bool:
        if self.above is not None or self.below is not None:
            if type(value) not in (int, float):
                return True
            if self.above is not None and value > self.above:
                return True
            if self.below is not None and value < self.below:
                return True
        if value is _ABSENT:
            return bool(self.unless)
        if isinstance(value, Mapping):
            return True
        text = value if isinstance(value, str) else json.dumps(value)
        if self.unless and not any(fnmatchcase(text, glob) for glob in self.unless):
            return True
        return any(fnmatchcase(text, glob) for glob in self.matches)

    def _conditions(self) -> dict[str, Any]:
        return self.model_dump(exclude={"tool", "argument"}, exclude_defaults=True)


def _from_pattern(value: object) -> object:
    return {"tool": value} if isinstance(value, str) else value


Rule = Annotated[
    RuleSettings, BeforeValidator(_from_pattern, json_schema_input_type=str | RuleSettings)
]


def first_match(
    rules: Iterable[Rule], subject: Subject, arguments: Mapping[str, Any] | None
) -> Rule | None:
    return next((rule for rule in rules if rule.holds(subject, arguments)), None)


def _values(value: Any, path: list[str]) -> Iterator[Any]:
    """What lies at the end of a path. A list on the way stands for each of its items."""
    if isinstance(value, list):
        for item in value or [_ABSENT]:
            yield from _values(item, path)
    elif not path or value is _ABSENT:
        yield value
    elif isinstance(value, Mapping):
        yield from _values(value.get(path[0], _ABSENT), path[1:])
    else:
        # Some servers decode a string where they expected an object, so this is a doubt.
        yield {}

"""The entries of `allow`, `ask` and `deny`, and their conditions on arguments."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from fnmatch import fnmatchcase
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BeforeValidator, Field, FiniteFloat, model_validator

from sandboxd.config.sections.fields import Settings
from sandboxd.parsing.suggestions import suggest
from sandboxd.policy.subjects import CLASSES, Subject, covers

_ABSENT = object()


def _check_pattern(pattern: str) -> str:
    if pattern.startswith("@") and pattern not in CLASSES:
        raise ValueError(f"unknown class {pattern!r}{suggest(pattern, CLASSES)}")
    if not re.fullmatch(r"\S+", pattern) or ("," in pattern and ":" not in pattern):
        raise ValueError(f'{pattern!r} must be one name or pattern, such as "git_*"')
    return pattern


Pattern = Annotated[str, AfterValidator(_check_pattern)]


class RuleSettings(Settings):
    """A pattern with a condition on an argument. In any doubt, the condition holds."""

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
        """Whether the rule applies to a call, or with `arguments` of None, to every call."""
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
    """The values at a dotted path, going through each item of any list on the way."""
    if isinstance(value, list):
        for item in value or [_ABSENT]:
            yield from _values(item, path)
    elif not path or value is _ABSENT:
        yield value
    elif isinstance(value, Mapping):
        yield from _values(value.get(path[0], _ABSENT), path[1:])
    else:
        # Some servers decode a string where they expect an object, so let the rule hold.
        yield {}

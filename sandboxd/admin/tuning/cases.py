"""The test cases of `profile test`: a call, with its expected outcome and denials."""

import json
import os
import shlex
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from glob import escape
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BeforeValidator, Field, JsonValue, model_validator

from sandboxd.audit.format import RUN
from sandboxd.audit.masking import MASK
from sandboxd.base.json_values import map_strings
from sandboxd.base.report import DenialKind, Outcome, Report
from sandboxd.config.files import read_document
from sandboxd.config.sections.fields import SettingError, Settings, Text, one_of
from sandboxd.config.toml_writer import toml_table
from sandboxd.parsing.suggestions import suggest

_MAX_CASES = 10_000


def _check_denial(text: str) -> str:
    kind, _, target = text.partition(" ")
    if kind not in list(DenialKind) or not target:
        raise ValueError(
            'write a kind and a target, as in "network example.org"' + suggest(kind, DenialKind)
        )
    return text


def _from_json(value: object) -> object:
    return json.loads(value) if isinstance(value, str) else value  # TOML has no null


class Case(Settings):
    name: str | None = None
    tool: str | None = None
    arguments: Annotated[dict[str, JsonValue], BeforeValidator(_from_json)] = Field(default={})
    server: str | None = None  # `tool` is then that server's own name for it
    command: list[Text] = Field(default=[])
    profile: str | None = None
    client: str | None = None
    outcome: Annotated[str, one_of("outcome", list(map(str, Outcome)))] = "ok"
    denials: list[Annotated[str, AfterValidator(_check_denial)]] = Field(default=[])
    output: str = ""

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        if bool(self.tool) == bool(self.command):
            raise ValueError("a case needs either `tool` or `command`")
        for key in ("profile",) if self.tool else ("arguments", "server"):
            if key in self.model_fields_set and getattr(self, key):
                raise SettingError((key,), f"goes with `{'command' if self.tool else 'tool'}` only")
        return self

    @property
    def title(self) -> str:
        return self.name or shlex.join(self.command) or f"{self.tool} {json.dumps(self.arguments)}"

    @property
    def expects_file_denial(self) -> bool:
        return any(denial.startswith("file ") for denial in self.denials)

    def within(self, project: str) -> "Case":
        return self.model_copy(
            update={
                "arguments": _replaced(self.arguments, "{project}", project),
                "command": _replaced(self.command, "{project}", project),
                "denials": _replaced(self.denials, "{project}", escape(project)),
            }
        )


class _Cases(Settings):
    cases: list[Case] = Field(min_length=1, max_length=_MAX_CASES)


@dataclass(frozen=True)
class Run:
    """The result of running a case."""

    case: Case
    report: Report
    output: str

    @property
    def works(self) -> bool:
        return self.report.outcome == self.case.outcome and self.case.output in self.output

    def failures(self) -> list[str]:
        failures, seen = [], [(f"{d.kind} {d.target}", d.kind) for d in self.report.denials]
        if self.report.outcome != self.case.outcome:
            failures.append(f"the outcome is {self.report.outcome}, not {self.case.outcome}")
        if self.case.output not in self.output:
            failures.append(f"the output lacks {self.case.output!r}")
        for pattern in self.case.denials:
            if not any(fnmatchcase(denial, pattern) for denial, _ in seen):
                failures.append(f"there was no denial of {pattern}")
        for denial, kind in seen:
            # Programs look for many files that they do without.
            expected = any(fnmatchcase(denial, pattern) for pattern in self.case.denials)
            if not expected and kind is not DenialKind.FILE:
                failures.append(f"there was a denial of {denial}")
        return failures


def read_cases(path: Path) -> list[Case]:
    return read_document(path).validate(_Cases).cases


def draft(calls: Iterable[Mapping[str, Any]], project: str) -> Iterator[str]:
    """Turns audited calls into TOML cases, with a comment for each that cannot be repeated."""
    seen = set()
    for call in calls:
        if problem := _why_not_repeatable(call):
            yield f"# Call {json.dumps(call['call_id'])} is left out: {problem}.\n"
            continue
        table: dict[str, Any] = {"client": call["client"]} if call["client"] else {}
        if call["tool"] == RUN:
            table |= {"command": call["arguments"]["argv"], "profile": call["profile"]}
        else:
            table |= {"tool": call["tool"], "arguments": call["arguments"]}
        denials = [f"{one['kind']} {escape(one['target'])}" for one in call["denials"]]
        table |= {"outcome": call["outcome"], "denials": denials}
        if os.path.dirname(project) != project:
            table = _replaced(table, project, "{project}")
        if _holds_null(table.get("arguments", {})):
            table["arguments"] = json.dumps(table["arguments"])
        text = toml_table("[[cases]]", {key: value for key, value in table.items() if value})
        if text not in seen:
            seen.add(text)
            yield text


def _why_not_repeatable(call: Mapping[str, Any]) -> str | None:
    arguments = call["arguments"]
    if call["outcome"] not in list(Outcome) or call["outcome"] in ("cancelled", "sandbox_error"):
        return "it did not come to an end of its own"
    if call.get("kind", "tool") != "tool" and call["tool"] != RUN:
        return "it is neither a tool call nor a command"
    if not isinstance(arguments, dict) or "arguments_cut" in call or MASK in json.dumps(arguments):
        return "its arguments were not kept whole"
    if call["tool"] == RUN and list(arguments) != ["argv"]:
        return "it had grants, variables or files of its own"
    return None


def _replaced(value: Any, old: str, new: str) -> Any:
    return map_strings(value, lambda text: text.replace(old, new))


def _holds_null(value: Any) -> bool:
    inner = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return value is None or any(map(_holds_null, inner))

"""The helpers that `sandboxd run` needs, kept free of typer so that it starts fast."""

import json
import os
import sys

from sandboxd.base.errors import RequestError
from sandboxd.base.report import Report
from sandboxd.base.text import printable


def print_json(value: object) -> None:
    """Prints one line of ASCII JSON, which is safe on a terminal too."""
    print(json.dumps(value))


def printable_lines(text: str) -> str:
    """Like `printable`, but newlines and tabs stay."""
    lines = text.replace("\r\n", "\n").split("\n")
    return "\n".join("\t".join(map(printable, line.split("\t"))) for line in lines)


def warn(message: str) -> None:
    print(f"sandboxd: {printable_lines(message)}", file=sys.stderr)


def seconds(option: str, text: str | None) -> float | None:
    if text is None:
        return None
    from sandboxd.parsing.units import parse_duration

    try:
        return parse_duration(text)
    except ValueError as error:
        raise RequestError(f"{option}: {error}") from None


def variable(setting: str) -> tuple[str, str]:
    name, has_value, value = setting.partition("=")
    if not has_value and name not in os.environ:
        raise RequestError(f"--env: {name} is not set here; write {name}=VALUE")
    return name, value if has_value else os.environ[name]


def print_notes(report: Report, already_said: str = "") -> None:
    for note in dict.fromkeys([*report.notes(), *(flag.message for flag in report.flags)]):
        if note not in already_said:
            warn(note)

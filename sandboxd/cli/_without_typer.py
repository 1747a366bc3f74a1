"""The helpers that `run` and `mcp` need, kept free of slow imports so that those start fast."""

import os
import sys
from collections.abc import Mapping
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from sandboxd.base.errors import RequestError
from sandboxd.base.text import printable
from sandboxd.client.remote.target import Target

if TYPE_CHECKING:
    from sandboxd.base.report import Report


# The options that `run` and `mcp` share, with their defaults.
SHARED_OPTIONS: Mapping[str, Any] = {
    **dict.fromkeys(("read", "write", "network", "publish", "env"), ()),
    **dict.fromkeys(("client", "project", "address", "token_file", "ca", "certificate", "key")),
    "server_name": None,
}


def chosen(defaults: Mapping[str, Any], given: Mapping[str, Any]) -> SimpleNamespace:
    """The options, from what `plain_options` or typer has read."""
    values = {name: given[name] for name in defaults if given.get(name) is not None}
    lists = {name: tuple(values[name]) for name in values if defaults[name] == ()}
    return SimpleNamespace(**{**defaults, **values, **lists})


def remote_daemon(options: Mapping[str, Any]) -> Target | None:
    if target := Target.find(options):
        os.environ.setdefault("GRPC_VERBOSITY", "NONE")  # our messages say it better
    return target


def plain_options(
    words: list[str], defaults: Mapping[str, Any]
) -> tuple[dict[str, Any], list[str]] | None:
    """Leading `--name` and `--name value` options, and the rest. None if typer has to do it."""
    names = {f"--{name.replace('_', '-')}": name for name in defaults}
    given, rest = dict[str, Any](), list(words)
    while rest and rest[0].startswith("-") and (word := rest.pop(0)) != "--":
        if not (name := names.get(word)) or not (rest or defaults[name] is False):
            return None
        if defaults[name] is False:
            given[name] = True
        elif defaults[name] == ():
            given[name] = (*given.get(name, ()), rest.pop(0))
        else:
            given[name] = rest.pop(0)
    return given, rest


def print_json(value: object) -> None:
    """Prints one line of ASCII JSON, which is safe on a terminal too."""
    import json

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


def print_notes(report: "Report", already_said: str = "") -> None:
    for note in dict.fromkeys([*report.notes(), *(flag.message for flag in report.flags)]):
        if note not in already_said:
            warn(note)

"""Puts a call's arguments into a command, so that they stay data."""

import json
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from sandboxd.base.errors import RequestError
from sandboxd.config.paths import PathVariables
from sandboxd.parsing.arguments import ArgumentError
from sandboxd.parsing.placeholders import Template

MAX_WORD = 128 * 1024 - 1  # the kernel's MAX_ARG_STRLEN, less the closing NUL
_MAX_ARGV = 1024**2  # half of the usual ARG_MAX, which the environment shares
_WORD_OVERHEAD = 9  # a NUL and a pointer


@dataclass(frozen=True)
class Invocation:
    argv: list[str]
    stdin: bytes


def build_argv(
    command: Sequence[str],
    values: Mapping[str, Any],
    allow_options: Collection[str],
    variables: PathVariables,
) -> list[str]:
    argv = [variables.expand(command[0])]
    size = 0
    options_ended = False
    for template in map(Template, command[1:]):
        # `{project}` starts with a slash, so whatever follows it is no option.
        leading = [] if options_ended or template.leading[:1] == ["project"] else template.leading
        guarded = [name for name in leading if name not in (*allow_options, "project")]
        for word in _words(template, values, variables):
            if guarded and word.startswith("-"):
                raise ArgumentError(
                    f"{guarded[0]}: must not start with '-', which the program would take for an "
                    "option; for a file, write ./ before its name"
                )
            size += _measure(word, template) + _WORD_OVERHEAD
            if size > _MAX_ARGV:
                raise ArgumentError("the command line would be over 1 MiB; send less in one call")
            argv.append(word)
        options_ended |= template.text == "--"
    return argv


def build_stdin(text: str, values: Mapping[str, Any], variables: PathVariables) -> bytes:
    return _fill(Template(text), values, variables).encode(errors="surrogateescape")


def check_command_line(argv: Sequence[bytes], env: Mapping[str, str]) -> None:
    """Refuses a command line or environment that execve would reject."""
    if any(not name or "=" in name for name in env):
        raise RequestError("a variable's name must not be empty or contain '='")
    words = [*argv, *(f"{name}={value}".encode() for name, value in env.items())]
    if any(b"\0" in word for word in words):
        raise RequestError("a command and its variables must not contain a NUL character")
    if any(len(word) > MAX_WORD for word in words):
        raise RequestError("one word or variable can hold 128 KiB; send more on standard input")
    if sum(len(word) + _WORD_OVERHEAD for word in words) > _MAX_ARGV:
        raise RequestError("the command and its variables are over 1 MiB")


def _words(template: Template, values: Mapping[str, Any], variables: PathVariables) -> list[str]:
    if isinstance(items := values.get(template.whole or ""), list):
        return [_text(item) for item in items]
    return [_fill(template, values, variables)]


def _fill(template: Template, values: Mapping[str, Any], variables: PathVariables) -> str:
    return template.fill(lambda n: variables.use_project() if n == "project" else _text(values[n]))


def _text(value: object) -> str:
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    # UTF-8 cannot hold half a surrogate pair. Node also gives a program U+FFFD for it.
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def _measure(word: str, template: Template) -> int:
    size = len(word.encode(errors="surrogateescape"))
    if "\0" in word:
        cause = "must not contain a NUL character"
    elif size > MAX_WORD:
        cause = (
            f"{size} bytes is more than the 128 KiB that one word of a command line can hold; "
            "send less, or use a tool that takes it on standard input"
        )
    else:
        return size
    raise ArgumentError(f"{', '.join(template.names) or 'command'}: {cause}")

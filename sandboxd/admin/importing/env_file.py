"""Reads files of variables. An error gives only a line number, as the line may hold a secret."""

import io
import re
from pathlib import Path

from dotenv.parser import parse_stream

from sandboxd.base.errors import RequestError
from sandboxd.config.files import read_text

_NAME = re.compile(r"[A-Za-z_][\w.-]*", re.ASCII)
# The last line of a base64 value looks like an assignment, because of its padding.
_BASE64_END = re.compile(r"[^\W_]+==|(?=.*[a-z])(?=.*[A-Z])(?:[^\W_]{4})*[^\W_]{3}=")


def read_dotenv(path: str) -> dict[str, str]:
    """Reads an `envFile`. Like MCP hosts, it does not expand `${NAME}` in a value."""
    variables, line = {}, 1
    for binding in parse_stream(io.StringIO(_read(path))):
        name, value, text = binding.key, binding.value, binding.original.string
        if name and value is not None and _is_name(name, text.strip()):
            variables[name] = value
        elif name or binding.error:
            blank_lines = text[: len(text) - len(text.lstrip())].count("\n")
            raise RequestError(
                f"{path}:{line + blank_lines}: is not NAME=value; "
                "put a value of several lines in double quotes"
            )
        line += text.count("\n")
    return variables


def read_docker_env(path: str) -> dict[str, str | None]:
    """Docker's `--env-file` has no quotes or escapes. A name alone, with None, is passed on."""
    variables: dict[str, str | None] = {}
    for number, line in enumerate(_read(path).split("\n"), start=1):
        name, is_set, value = line.lstrip().partition("=")
        if _is_name(name, line.strip()):
            variables[name] = value if is_set else None
        elif line.strip() and not name.startswith("#"):
            raise RequestError(f"{path}:{number}: is not NAME=value; Docker takes one on each line")
    return variables


def _is_name(name: str, line: str) -> bool:
    return bool(_NAME.fullmatch(name)) and not _BASE64_END.fullmatch(line)


def _read(path: str) -> str:
    return read_text(Path(path)).removeprefix("\ufeff").replace("\r\n", "\n")

"""Parses a config file's TOML, and finds the line number for an error."""

import re
import tomllib
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import islice, takewhile
from operator import eq
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from sandboxd.base.errors import ConfigError
from sandboxd.base.json_values import deeper_than
from sandboxd.base.text import printable, shorten
from sandboxd.config.sections.fields import Key, SettingError
from sandboxd.config.validation_errors import explain, format_error

MAX_DEPTH = 32
_MAX_SHOWN = 10
_Model = TypeVar("_Model", bound=BaseModel)

_PART = r"""(?:[\w-]++|"[^"\n]*+"|'[^'\n]*+')"""
_STATEMENT = re.compile(rf"\s*+(\[*+)\s*+({_PART}(?>(?:\s*+\.\s*+{_PART})*))\s*+[=\]]")
_LONG_STRING = re.compile(r'""".*?"""|\'\'\'.*?\'\'\'', re.DOTALL)


class DocumentError(ConfigError):
    """Problems in a config file. `causes` has them without their `file:line`."""

    def __init__(self, problems: Sequence[tuple[str, str]]) -> None:
        super().__init__("\n".join(": ".join(filter(None, problem)) for problem in problems))
        self.causes = "\n".join(cause for _, cause in problems)


class Document:
    def __init__(self, text: str, source: str) -> None:
        self.source = source
        self.text = text.removeprefix("\ufeff")
        too_deep = DocumentError([(source, f"nested more than {MAX_DEPTH} deep")])
        # tomllib takes quadratic time over a dotted key, so a long one is refused beforehand.
        for line in self.text.split("\n"):
            if line.count(".") > 1000 and re.match(rf"[\s\[]*+(?:{_PART}\s*+\.\s*+){{1000}}", line):
                raise too_deep
        try:
            self.data = tomllib.loads(self.text)
        except RecursionError:
            raise too_deep from None
        except ValueError as error:
            where, cause = map(printable, self._syntax(str(error)))
            raise DocumentError([(where, f"not valid TOML: {cause}")]) from None
        if deeper_than(MAX_DEPTH, self.data):
            raise too_deep

    def validate(self, model: type[_Model], data: Any = None) -> _Model:
        """Validates `data`, by default the document's own, against a model. Raises ConfigError."""
        data = self.data if data is None else data
        try:
            return model.model_validate(data)
        except ValidationError as error:
            raise self.error(explain(error, model, data)) from None

    def error(self, problems: Iterable[SettingError]) -> DocumentError:
        lines = [(self.where(p.key), format_error(p)) for p in islice(problems, _MAX_SHOWN + 1)]
        if len(lines) > _MAX_SHOWN:
            lines[-1] = "", "and more errors after these"
        return DocumentError(lines)

    def where(self, key: Key) -> str:
        """`file:line` of the statement that sets the key, or that comes nearest to it."""
        shared, line = 0, None
        for path, number in self._statements:
            length = len(list(takewhile(bool, map(eq, path, key))))
            if length > shared:
                shared, line = length, number
        return f"{self.source}:{line}" if line else self.source

    @cached_property
    def _statements(self) -> list[tuple[Key, int]]:
        return list(_statements(self.text))

    def _syntax(self, message: str) -> tuple[str, str]:
        """The place and the cause. Before Python 3.14, tomllib gives both only as text."""
        found = re.fullmatch(r"(.*) \(at line (\d+), column (\d+)\)", message, re.DOTALL)
        if not found:
            return self.source, shorten(message, 200)
        line = self.text.split("\n")[int(found[2]) - 1]
        cause = _syntax_cause(found[1], line, int(found[3]) - 1)
        shown = re.sub("://.*@", "://...@", shorten(line.strip(), 1000))  # a password, in a URL
        return f"{self.source}:{found[2]}", f"{cause}: {shorten(shown, 120)}"


def _syntax_cause(message: str, line: str, column: int) -> str:
    character = line[column : column + 1]
    if "\r" in line.removesuffix("\r"):
        return "lines end in a carriage return alone; save the file with LF or CRLF line ends"
    if re.search("[\u2018-\u201f\xab\xbb]", character or line):
        return 'replace the curly (smart) quotes with straight ones (")'
    if not character.isascii():
        name = unicodedata.name(character, "character").lower()
        return f"unexpected {name} (U+{ord(character):04X}) in column {column + 1}"
    if message.startswith("Cannot"):
        return "this is set twice, here and further up"
    if "\\" in message:
        return "a backslash must be doubled, or the string put in 'single quotes'"
    if line.lstrip().startswith(("{", "//", ";")):
        return "write [tables], key = value, and # before a comment"
    if message == "Invalid value" or message.startswith("Expected newline"):
        return f"cannot read column {column + 1}; text needs quotes, and booleans are true or false"
    return f"{message[0].lower()}{shorten(message[1:], 200)} in column {column + 1}"


def _statements(text: str) -> Iterator[tuple[Key, int]]:
    """The full key of each header and assignment. tomllib keeps no positions."""
    table: Key = ()
    repeats: Counter[Key] = Counter()
    text = _LONG_STRING.sub(lambda string: "\n" * string[0].count("\n"), text)
    for number, line in enumerate(text.split("\n"), start=1):
        if found := _STATEMENT.match(line):
            key = tuple(part.strip("\"'") for part in re.findall(_PART, found[2]))
            if found[1]:
                table = (*key, repeats[key]) if found[1] == "[[" else key
                repeats[key] += 1
                yield table, number
            elif found[0].endswith("="):
                yield table + key, number

"""Text with `{name}` placeholders. It is filled in one pass, so a value is never read again."""

import re
from collections.abc import Callable, Collection
from dataclasses import dataclass

from sandboxd.parsing.suggestions import suggest

NAME = r"[A-Za-z_][A-Za-z0-9_-]*"
# `{$}` and `{*}` escape `$` and `*`, which a path may not contain otherwise.
_TOKEN = re.compile(rf"\{{\{{|\}}\}}|\{{[$*]\}}|\{{(?P<name>{NAME})\}}|(?P<stray>[{{}}])")
_BRACES = "write {{ and }} for literal braces"


@dataclass(frozen=True)
class Template:
    text: str

    def check(self, known: Collection[str]) -> None:
        for token in _TOKEN.finditer(self.text):
            if token["stray"]:
                raise ValueError(f"{token[0]!r} is not part of a placeholder; {_BRACES}")
            if (name := token["name"]) and name not in known:
                hint = suggest(token[0], [f"{{{choice}}}" for choice in known])
                raise ValueError(f"unknown placeholder {token[0]}{hint} (or {_BRACES})")

    @property
    def names(self) -> list[str]:
        return [token["name"] for token in _TOKEN.finditer(self.text) if token["name"]]

    @property
    def leading(self) -> list[str]:
        """The placeholders that stand before any literal text."""
        names, position = [], 0
        while (token := _TOKEN.match(self.text, position)) and token["name"]:
            names.append(token["name"])
            position = token.end()
        return names

    @property
    def whole(self) -> str | None:
        """The placeholder's name, if the text is nothing else."""
        token = _TOKEN.fullmatch(self.text)
        return token["name"] if token else None

    def fill(self, value_of: Callable[[str], str]) -> str:
        return _TOKEN.sub(lambda t: value_of(t["name"]) if t["name"] else t[0][1], self.text)

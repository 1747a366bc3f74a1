"""Guesses from names and shapes which values in an MCP host's config are credentials."""

import re
from collections.abc import Iterator, Sequence

_NAME = re.compile(r"token|secret|passw|api.?key|(?:^|[_-])(?:key|pat|pass|auth\w*)$", re.I)
_ABOUT_ONE = re.compile(r"(?:file|path|dir|url|uri|limit|tokens)$", re.I)
_PREFIXED = re.compile(r"\b(?:gh[pousr]_|github_pat_|glpat-|sk-|xox[a-z]-|AKIA)[\w-]{12,}")
_WITHIN = re.compile(r"://[^/:@\s]*:([^/\s]+)@|\bBearer\s+(\S+)")
_PAIR = re.compile(r"""([\w-]{1,64})["']?\s?[=:]\s?["']?([^\s"'&,;]+)""")


def names_a_token(name: str) -> bool:
    return bool(_NAME.search(name)) and not _ABOUT_ONE.search(name)


def is_token(name: str, value: str) -> bool:
    """Whether to store it as a secret. Those are redacted from output, so `AUTH=true` is none."""
    is_setting = re.fullmatch(r"true|false|yes|no|on|off|none|\d{0,3}", value, re.I)
    is_key = "PRIVATE KEY" in value  # PEM, whatever the variable is called
    return (names_a_token(name) and not is_setting) or is_key or any(within([value]))


def within(words: Sequence[str]) -> Iterator[str]:
    """The credentials in a command line."""
    for before, word in zip(["", *words], words, strict=False):
        if re.fullmatch(r"-[\w-]+", before) and names_a_token(before) and word[:1] not in "-/":
            yield word
        yield from _PREFIXED.findall(word)
        yield from (password or bearer for password, bearer in _WITHIN.findall(word))
        yield from (value for name, value in _PAIR.findall(word) if names_a_token(name))

"""Guesses from names and shapes which values in an MCP host's config are credentials."""

import re
from collections.abc import Iterator, Sequence

_NAME = re.compile(r"token|secret|passw|api.?key|(?:^|[_-])(?:key|pat|pass|auth\w*)$", re.I)
_ABOUT_ONE = re.compile(r"(?:file|path|dir|url|uri|limit|tokens)$", re.I)
_PREFIXED = re.compile(r"\b(?:gh[pousr]_|github_pat_|glpat-|sk-|xox[a-z]-|AKIA)[\w-]{12,}")
_WITHIN = re.compile(r"://[^/:@\s]*:([^/\s]+)@|\b(?:Bearer|Basic|Token)\s+([\w.~+/=-]+)")
_SCHEMES = ("bearer", "basic", "token")
# These sign a request, or travel where the gateway cannot swap them, so the server needs the value.
_USED_LOCALLY = re.compile(
    r"passw|pass$|pwd|aws|access.?key|(client|app|api|consumer|token).?secret|private|sign|crypt"
    r"|jwt|cookie|session|connection|license",
    re.I,
)
_SURELY = re.compile(r"(token|api.?key|_pat)$", re.I)
# What a program may check for before it accepts a token.
_START = re.compile(
    r"sk-(ant|proj|or)-|[sr]k_(live|test)_|github_pat_|(?=[a-f\d]*[g-z])[a-z\d]{2,7}[_-]"
)
_PLACEHOLDER = re.compile(r"sandboxd_\w+_[0-9a-f]{24}$")
_PAIR = re.compile(r"""([\w-]{1,64})["']?\s?[=:]\s?["']?([^\s"'&,;}]+)""")


def names_a_token(name: str) -> bool:
    return bool(_NAME.search(name)) and not _ABOUT_ONE.search(name)


def is_token(name: str, value: str) -> bool:
    """Whether to store it as a secret. Those are redacted from output, so `AUTH=true` is none."""
    is_setting = re.fullmatch(r"true|false|yes|no|on|off|none|\d{0,3}", value, re.I)
    is_key = "PRIVATE KEY" in value  # PEM, whatever the variable is called
    return (names_a_token(name) and not is_setting) or is_key or any(within([value]))


def can_be_withheld(name: str, value: str | None) -> bool:
    """Whether it looks like a token that is only sent over HTTP. `value` is None if not known."""
    if _USED_LOCALLY.search(name) or (
        value is not None and not re.fullmatch(r"[\w.~+/=:|-]+", value)
    ):
        return False
    if value is None:
        return names_a_token(name)
    is_random = len(value) >= 20 or (len(value) > 6 and any(map(str.isdigit, value)))
    return "://" not in value and (is_random or (bool(_SURELY.search(name)) and len(value) > 3))


def prefix_of(value: str) -> str:
    found = _START.match(value)
    return found[0] if found and len(value) - found.end() >= 16 else ""


def within(words: Sequence[str]) -> Iterator[str]:
    """The credentials in a command line."""
    return (value for _, value in named_within(words))


def named_within(words: Sequence[str]) -> Iterator[tuple[str, str]]:
    """Each with the name that it has there, or one that says what it is."""
    for before, word in zip(["", *words], words, strict=False):
        found = [(name, value) for name, value in _PAIR.findall(word) if names_a_token(name)]
        if re.fullmatch(r"-[\w-]+", before) and names_a_token(before) and word[:1] not in "-/":
            found.append((before, word))
        found += [
            ("password", secret) if secret else ("token", bearer)
            for secret, bearer in _WITHIN.findall(word)
        ]
        found += [("token", value) for value in _PREFIXED.findall(word)]
        for name, value in found:
            if value.lower() not in _SCHEMES and not _PLACEHOLDER.search(value):
                yield name, value

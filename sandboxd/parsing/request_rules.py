"""Rules that limit the HTTP requests to a hostname by method and path."""

import re
from dataclasses import dataclass
from fnmatch import fnmatchcase
from urllib.parse import quote, unquote

from sandboxd.parsing.hostnames import HostnameRule

_RULE = re.compile(r"(?P<methods>\*|[A-Za-z]+(?:\s*[,|]\s*[A-Za-z]+)*)\s+(?P<path>/\S*)")
_ESCAPE = re.compile("%[0-9A-Fa-f]{2}")
_BAD_ESCAPE = re.compile("%(?![0-9A-Fa-f]{2})")
_PATH_CHARACTERS = "/%!$&'()*+,;=:@"
# Some servers decode before they split, some twice, and some drop `;parameters` or spaces.
_HIDDEN_STEP = re.compile(r"(?:^|/)\.\.?\s*(?:[/;?#]|$)|[\\\x00-\x1f\x7f]")
_MAX_DECODINGS = 3


def normalise_path(path: str) -> str:
    """Returns the canonical path. Raises ValueError where servers disagree on what it means."""
    if not path.startswith("/") or _BAD_ESCAPE.search(path):
        raise ValueError("it is not a well-formed path")
    path = _ESCAPE.sub(lambda escape: _normalise_escape(escape[0]), quote(path, _PATH_CHARACTERS))
    kept: list[str] = []
    for segment in path.split("/"):
        if segment == "..":
            del kept[-1:]
        elif segment not in ("", "."):
            kept.append(segment)
    if path.endswith(("/", "/.", "/..")):
        kept.append("")
    path = "/" + "/".join(kept)
    if _HIDDEN_STEP.search(_fully_decoded(path)):
        raise ValueError("its path hides a dot segment, a backslash or a control character")
    return path


def _normalise_escape(escape: str) -> str:
    return quote(bytes.fromhex(escape[1:]), safe="")


def _fully_decoded(text: str) -> str:
    for _ in range(_MAX_DECODINGS):
        text = unquote(text)
    if _ESCAPE.search(text):
        raise ValueError("its path is percent-encoded too many times over")
    return text


@dataclass(frozen=True)
class RequestRule:
    """In the path, `*` stands for part of one segment, and a last `/**` for all beneath."""

    methods: tuple[str, ...]
    path: str

    @classmethod
    def parse(cls, text: str) -> "RequestRule":
        parts = _RULE.fullmatch(text.strip())
        if parts is None:
            raise ValueError(f"{text!r} must be methods and a path, as in 'GET,HEAD /repos/**'")
        if set(parts["path"]) & set("?#"):
            raise ValueError(f"{text!r} has a query; rules match the path alone")
        if "**" in parts["path"].removesuffix("/**"):
            raise ValueError(f"in {text!r}, `**` can only be the whole last segment")
        try:
            path = normalise_path(parts["path"])
        except ValueError as error:
            raise ValueError(f"{text!r} can match nothing: {error}") from None
        return cls(tuple(re.split(r"\s*[,|]\s*", parts["methods"].upper())), path)

    def __str__(self) -> str:
        return f"{','.join(self.methods)} {self.path}"

    def matches(self, method: str, path: str) -> bool:
        """Whether it matches a method and a normalised path."""
        if method not in self.methods and self.methods != ("*",):
            return False
        patterns, segments = self.path.split("/"), path.split("/")
        if patterns[-1] == "**":
            patterns.pop()
            del segments[len(patterns) :]
        return len(patterns) == len(segments) and all(map(_segment_matches, patterns, segments))

    def covers(self, other: "RequestRule") -> bool:
        """Whether this rule matches all that `other` does."""
        if other.path.endswith("/**") and not (
            self.path.endswith("/**") and self.path.count("/") <= other.path.count("/")
        ):
            return False
        return all(self.matches(method, other.path) for method in other.methods)


def _segment_matches(pattern: str, segment: str) -> bool:
    if "*" not in pattern:
        return pattern == segment
    # A server may read an encoded slash as the end of a segment, or a `;` as its end, so a
    # wildcard stands for neither.
    plain = _fully_decoded(segment)
    return bool(segment) and not set(plain) & set("/;") and fnmatchcase(segment, pattern)


@dataclass(frozen=True)
class RequestLimit:
    """The only requests that may be sent to some hostnames."""

    hosts: HostnameRule
    rules: tuple[RequestRule, ...]

    def __str__(self) -> str:
        listed = ", ".join(f'"{rule}"' for rule in self.rules)
        return f'requests."{self.hosts}" = [{listed}]'

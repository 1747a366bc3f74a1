"""The entries of `deny_paths` that are patterns, as in gitignore(5)."""

import os
import re
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from itertools import takewhile
from operator import eq
from typing import NamedTuple

# How pathspec spells `/**`, and a `*` up to the next one in the same name.
_ANY_DIRECTORIES = "(?:/.+)?"
_INNER_STAR = re.compile(r"\[\^/\]\*((?:\[\^/\](?![*+])|[^/])*?)(?=\[\^/\]\*)")


class Pattern(NamedTuple):
    base: str  # the directory that it is relative to; "" for the project and each granted one
    text: str

    def __str__(self) -> str:
        negation = "!" * self.text.startswith("!")
        return negation + self.base.rstrip("/") + self.text.removeprefix("!")


def escape(path: str) -> str:
    return re.sub(r"[][*?\\]", r"\\\g<0>", path)


def from_root(patterns: Iterable[Pattern], trees: Sequence[str]) -> tuple[str, ...]:
    """The same patterns, as lines of an ignore file in /."""
    lines = []
    for base, text in patterns:
        negation, text = "!" * text.startswith("!"), text.removeprefix("!")
        text = text.lstrip("/") if "/" in text.rstrip("/") else f"**/{text}"
        for tree in [os.path.realpath(base)] if base else trees:
            lines.append(f"{negation}{escape(tree.rstrip('/'))}/{text}")
    return tuple(lines)


@lru_cache(maxsize=64)
def matcher(lines: tuple[str, ...]) -> Callable[[str], bool]:
    """Takes a path, with a slash after a directory's. Raises ValueError."""
    if not lines:
        return lambda _: False
    from pathspec import GitIgnoreSpec  # here, since few profiles have patterns
    from pathspec.patterns.gitignore.spec import GitIgnoreSpecPattern

    patterns = []
    try:
        for regex, include in map(GitIgnoreSpecPattern.pattern_to_regex, lines):
            if regex is None:  # pathspec would skip it, and nothing would be hidden
                raise ValueError(
                    "a `[` needs its `]` before the next slash; to match one, write \\["
                )
            # DOTALL, as a name may hold a newline.
            compiled = re.compile(_without_backtracking(regex), re.DOTALL)
            patterns.append(GitIgnoreSpecPattern(compiled, include))
    except re.error as error:  # as for the range in [z-a]
        raise ValueError(error.msg) from None
    return GitIgnoreSpec(patterns, backend="simple").match_file


def _without_backtracking(regex: str) -> str:
    """Each `*` or `**` but the last keeps its shortest match. A tool chooses the names, and could
    otherwise make one match take hours."""
    first, *rest = _INNER_STAR.sub(r"(?>[^/]*?\1)", regex).split(_ANY_DIRECTORIES)
    inner = "".join(f"(?>(?:/[^/]+)*?{names}(?=/))" for names in rest[:-1])
    return _ANY_DIRECTORIES.join([first + inner, *rest[-1:]])


def lifted(patterns: Sequence[Pattern], bound: Sequence[Pattern]) -> list[Pattern]:
    """Those that may leave a file in view which `bound` hides."""
    shared = sum(takewhile(bool, map(eq, patterns, bound)))
    rest = patterns[shared:]
    missing = [one for one in bound[shared:] if not (one.text.startswith("!") or one in rest)]
    return missing + [one for one in rest if bound and one.text.startswith("!")]

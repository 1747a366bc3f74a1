"""The entries of `deny_paths` that are patterns, as in gitignore(5)."""

import os
import re
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from itertools import takewhile
from operator import eq
from typing import NamedTuple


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

    try:
        return GitIgnoreSpec.from_lines(lines).match_file
    except re.error as error:  # as for the range in [z-a]
        raise ValueError(error.msg) from None


def lifted(patterns: Sequence[Pattern], bound: Sequence[Pattern]) -> list[Pattern]:
    """Those that may leave a file in view which `bound` hides."""
    shared = sum(takewhile(bool, map(eq, patterns, bound)))
    rest = patterns[shared:]
    missing = [one for one in bound[shared:] if not (one.text.startswith("!") or one in rest)]
    return missing + [one for one in rest if bound and one.text.startswith("!")]

"""Suggests the right spelling of a mistyped word."""

import difflib
from collections.abc import Iterable


def nearest(word: str, choices: Iterable[str], cutoff: float = 0.6) -> str | None:
    by_folded = {choice.lower(): choice for choice in sorted(choices)}
    matches = difflib.get_close_matches(word[:100].lower(), by_folded, n=1, cutoff=cutoff)
    return by_folded[matches[0]] if matches else None


def suggest(word: str, choices: Iterable[str]) -> str:
    """The end of a message about a wrong word: the nearest right one, or else a short list."""
    known = sorted(choices)
    if match := nearest(word, known):
        return f"; did you mean {match!r}?"
    return f"; choose from {', '.join(known)}" if 0 < len(known) <= 24 else ""

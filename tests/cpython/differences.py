"""Compares results, and explains the differences by differences.toml."""

import re
import tomllib
from fnmatch import fnmatchcase
from pathlib import Path

_FILE = tomllib.loads(Path(__file__).with_name("differences.toml").read_text())
LEFT_OUT = [pattern for entry in _FILE["left_out"] for pattern in entry["tests"]]
KNOWN = _FILE["difference"]
_ABSENT = ["not run", ""]


def between(outside, inside):
    """{test: (result outside, result inside, what the one that did not pass said)}."""
    found = {}
    for test in sorted(outside.keys() | inside.keys()):
        (one, why), (other, detail) = outside.get(test, _ABSENT), inside.get(test, _ABSENT)
        if one != other:
            found[test] = one, other, detail or why
    return found


def cause(place, test, detail):
    """The confinement that is listed for a difference, or None."""
    for entry in KNOWN:
        if (
            any(fnmatchcase(place, pattern) for pattern in entry["places"])
            and any(fnmatchcase(test, pattern) for pattern in entry["tests"])
            and re.search(entry.get("says", ""), detail)
        ):
            return entry["cause"]
    return None

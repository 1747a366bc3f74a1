"""Compares results, and explains the differences by differences.toml."""

import re
import tomllib
from fnmatch import fnmatchcase
from pathlib import Path

_FILE = tomllib.loads(Path(__file__).with_name("differences.toml").read_text())
KNOWN = _FILE["difference"]
_ABSENT = ["not run", ""]


def left_out(place):
    """Patterns of the tests that are not run there."""
    hanging = (entry for entry in KNOWN if entry.get("hangs") and _has(entry["places"], place))
    return [pattern for entry in (*_FILE["left_out"], *hanging) for pattern in entry["tests"]]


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
        is_named = _has(entry["places"], place) and _has(entry["tests"], test)
        if is_named and re.search(entry.get("says", ""), detail):
            return entry["cause"]
    return None


def _has(patterns, name):
    return any(fnmatchcase(name, pattern) for pattern in patterns)

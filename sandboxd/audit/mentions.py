"""Whether an event names a path, for `audit --path`."""

import json
import os
import re
from functools import lru_cache

from sandboxd.base.json_values import strings_in


def needle(pattern: str) -> str:
    """Text that every matching body holds, so that SQLite can skip the others unparsed."""
    last = pattern.rstrip("/").rpartition("/")[2]
    return str(max(re.findall(r"[A-Za-z0-9_.-]*", last), key=len))


def names_path(body: str, pattern: str) -> bool:
    """In an argument, a command line, a refusal, a grant for this call or a held change."""
    try:
        facts = json.loads(body)
        report = facts.get("report", {})
        refused = [one["target"] for one in report.get("denials", ()) if one["kind"] == "file"]
        texts = strings_in([facts.get("arguments"), facts.get("added"), report.get("changes")])
        project, regex = facts.get("project"), _regex(pattern)
        return any(regex.search(one) for text in texts + refused for one in _forms(text, project))
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        return True  # reading the call will say that it is damaged


def _forms(text: str, project: str | None) -> list[str]:
    forms = [text, text.replace("~/", os.path.expanduser("~/")).replace("file://", " ")]
    if project:
        words = re.findall(r"""[^\s"';|&<>()=]+""", text)
        forms += [os.path.normpath(os.path.join(project, word)) for word in (text, *words)]
    return forms


@lru_cache(maxsize=8)
def _regex(pattern: str) -> re.Pattern[str]:
    """Whole names only. A directory covers what is in it, and `*` stays within a word."""
    parts = re.split(r"\*+", pattern.rstrip("/") or "/")
    start = r"(?<![\w./-])" if pattern.startswith("/") else r"(?<![\w.-])"
    end = "" if parts == ["/"] else r"(?![\w.-])"
    if len(parts) > 1 and not parts[0]:  # a leading `*` asks for nothing
        start, parts = "", parts[1:]
    return re.compile(start + r"\S{0,512}?".join(map(re.escape, parts)) + end)

"""JSON with comments and trailing commas, edited in place so that all else stays as it was."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

_STRING = r'"(?>(?:[^"\\\n]|\\.)*)"?'
_COMMENT = re.compile(rf"{_STRING}|(//[^\r\n]*+|/\*(?s:.*?)(?:\*/|\Z)|\A\ufeff)")
_LAST_COMMA = re.compile(rf"{_STRING}|(,)(?=\s*+[\]}}])")
_GAP = re.compile(r"[\s,:]*")
_decode = json.JSONDecoder().raw_decode


def loads(text: str) -> Any:
    """Parses the text. Only comments means an empty object. Raises ValueError or RecursionError."""
    strict = _strict(text)
    return json.loads(strict if strict.strip() else _strict(f"{text}\n{{}}"))


def update(text: str, location: Sequence[str], values: Mapping[str, Any]) -> str:
    """Sets members of the object at `location`, which has at least one."""
    for key, value in values.items():
        strict = _strict(text)
        start = strict.index("{")
        for step in location:
            start = _members(strict, start)[step][0]
        members = _members(strict, start)
        spelt = json.dumps(value)
        if key in members:
            start, end = members[key]
            comments = [found[1] for found in _COMMENT.finditer(text[start:end]) if found[1]]
            if comments and spelt[0] in "[{":
                line = _line_start(text, start)
                inside = "".join(f"{line}  {one}" for one in (*comments, spelt[1:-1]) if one)
                spelt = spelt[0] + inside + line + spelt[-1]
        else:
            opening, (first, _) = start, next(iter(members.values()))
            start = end = members.get("command", (first, _))[1]
            gap = _line_start(text, first) if "\n" in text[opening:first] else " "
            spelt = f",{gap}{json.dumps(key)}: {spelt}"
        text = text[:start] + spelt + text[end:]
    return text


def put(text: str, key: Sequence[str], value: Any) -> str:
    """Sets a nested key, and makes the objects on the way to it. None removes it."""
    line_end = "\r\n" if "\r\n" in text else "\n"
    if not _strict(text).strip():
        text += (line_end if text.strip("\ufeff") else "") + "{}" + line_end
    strict, (name, *rest) = _strict(text), key
    start = strict.index("{")
    while name in (members := _members(strict, start)) and rest:
        start, name = members[name][0], rest.pop(0)
    for step in reversed(rest):
        value = {step: value}
    spans, line = sorted(members.values()), _line_start(text, start)
    inner = _line_start(text, spans[0][0]) if spans else line + "  "
    spelt = json.dumps(value, indent=2, ensure_ascii=False).replace("\n", inner)
    member = f"{inner}{json.dumps(name)}: {spelt}"
    if name not in members and spans:
        # First, where it parts no member from a comment behind it.
        return f"{text[: start + 1]}{member},{text[start + 1 :]}"
    if name not in members:
        return f"{text[: start + 1]}{member}{line}{text[start + 1 :]}"
    begin, end = members[name]
    if value is not None:
        return text[:begin] + spelt + text[end:]
    previous = max([start + 1, *(stop for _, stop in spans if stop < begin)])
    begin, blanked = _skip(strict, previous), _blank(_COMMENT, text)
    if (comma := re.compile(r"\s*,").match(blanked, end)) is not None:
        return text[:begin] + text[comma.end() :].lstrip()
    if (before := blanked.find(",", previous, begin)) >= 0:
        return text[:before] + text[before + 1 : begin] + text[end:].lstrip(" ")
    return text[:begin] + text[end:]


def _blank(extra: re.Pattern[str], text: str) -> str:
    return extra.sub(lambda found: re.sub(".", " ", found[0]) if found[1] else found[0], text)


def _strict(text: str) -> str:
    """Plain JSON with everything at the same offset and on the same line."""
    return _blank(_LAST_COMMA, _blank(_COMMENT, text))


def _members(strict: str, start: int) -> dict[str, tuple[int, int]]:
    """The span of each value of the object at `start`. For a repeated key, the last counts."""
    members = {}
    position = _skip(strict, start + 1)
    while strict[position] != "}":
        key, position = _decode(strict, position)
        begin = _skip(strict, position)
        members[key] = begin, _decode(strict, begin)[1]
        position = _skip(strict, members[key][1])
    return members


def _skip(strict: str, position: int) -> int:
    gap = _GAP.match(strict, position)
    return gap.end() if gap else position


def _line_start(text: str, position: int) -> str:
    """The line end and the indentation that begin the line at `position`."""
    line = text[text.rfind("\n", 0, position) + 1 : position]
    return ("\r\n" if "\r\n" in text else "\n") + line[: len(line) - len(line.lstrip())]

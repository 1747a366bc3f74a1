"""Parses and formats points in time."""

import re
from contextlib import suppress
from datetime import UTC, date, datetime, time, timedelta

from sandboxd.base.errors import RequestError

_DAYS_BACK = {"": 0, "today": 0, "yesterday": 1}
_DAY = r"today|yesterday|\d{4}[-/]\d\d?[-/]\d\d?"
_CLOCK = r"\d\d?(?::\d\d){0,2} ?[ap]m|\d\d?(?::\d\d){1,2}"


def parse_time(text: str, now: datetime, *, end_of_day: bool = False) -> datetime:
    """Parses a date, a time or "2h ago", by default local. A bare day means its start or end."""
    from sandboxd.parsing.units import count_seconds

    words, cause = " ".join(text.lower().split()), ""
    with suppress(ValueError, OverflowError, OSError):
        if words == "now":
            return now.astimezone()
        if words and (match := re.fullmatch(rf"({_DAY})? ?({_CLOCK})?", words)):
            day = _day(match[1] or "", now.date())
            if not match[2]:
                return datetime.combine(day + timedelta(days=end_of_day), time()).astimezone()
            return datetime.combine(day, _clock(match[2])).astimezone()
        if ago := re.fullmatch(r"-?([\d._]+ ?[a-z][^:]*?)( ago)?", " ".join(text.split()), re.I):
            try:
                return now.astimezone() - timedelta(seconds=count_seconds(ago[1]))
            except ValueError as error:
                cause = f" ({error})"
        return datetime.fromisoformat(words.upper().replace(" UTC", "Z")).astimezone()
    raise RequestError(
        f"cannot read '{text}' as a time{cause}; write it like 2h, '3 days ago', yesterday,"
        " 14:30, 2026-03-31 or 2026-03-31T14:30:00Z"
    )


def timestamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def local(seconds: float) -> str:
    return datetime.fromtimestamp(seconds).strftime("%Y-%m-%d %H:%M:%S")


def _day(text: str, today: date) -> date:
    if text in _DAYS_BACK:
        return today - timedelta(days=_DAYS_BACK[text])
    return date(*map(int, re.split("[-/]", text)))


def _clock(text: str) -> time:
    fields = ":%M:%S"[: 3 * text.count(":")]
    layout = f"%I{fields}%p" if text.endswith("m") else f"%H{fields}"
    return datetime.strptime(text.replace(" ", ""), layout).time()

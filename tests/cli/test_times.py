"""Points in time, as `--since` and `--until` take them."""

import time
from datetime import datetime

import pytest

from sandboxd.base.errors import RequestError
from sandboxd.cli._times import parse_time


@pytest.fixture
def now():
    """Noon on 31 March, two hours east of Greenwich."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TZ", "EAST-2")
        time.tzset()
        yield datetime(2026, 3, 31, 12)
    time.tzset()


@pytest.mark.parametrize(
    ("text", "utc"),
    [
        ("now", "03-31T10:00"),
        ("2h", "03-31T08:00"),
        ("-90m", "03-31T08:30"),
        ("1h 30min", "03-31T08:30"),
        (" 1.5 Days  ago", "03-29T22:00"),
        ("today", "03-30T22:00"),
        ("yesterday 9:05", "03-30T07:05"),
        ("9am", "03-31T07:00"),
        ("2:30 PM", "03-31T12:30"),
        ("2026/3/1", "02-28T22:00"),
        ("2026-03-01 14:30:00", "03-01T12:30"),
        ("2026-03-01T14:30:00.000000Z", "03-01T14:30"),
        ("2026-03-01 14:30 UTC", "03-01T14:30"),
        ("2026-03-01T14:30-05:00", "03-01T19:30"),
    ],
)
def test_times_are_read_as_people_type_them(now, text, utc):
    assert parse_time(text, now) == datetime.fromisoformat(f"2026-{utc}Z")


def test_until_a_day_includes_that_day(now):
    assert parse_time("yesterday", now, end_of_day=True) == parse_time("today", now)


@pytest.mark.parametrize(
    "text", ["", "5", "01/02/2026", "2026-02-30", "25:00", "3 moons", "9" * 30 + "d", "0001-01-01"]
)
def test_an_unclear_time_is_refused_with_examples(now, text):
    with pytest.raises(RequestError, match="write it like"):
        parse_time(text, now)

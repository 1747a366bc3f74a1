"""Sizes and durations as people write them."""

import re
from collections.abc import Mapping
from decimal import Decimal
from typing import Annotated

from pydantic import AfterValidator, BeforeValidator, WithJsonSchema

from sandboxd.parsing.suggestions import nearest

_MAX_SIZE = 2**60
_YEAR = 365 * 86400
_MAX_DURATION = 100 * _YEAR

# As in Docker and systemd, every multiple is binary, however it is spelt.
_BYTES = {"b": 1, "byte": 1, "bytes": 1} | {
    spelling: 1024**power
    for power, (si, iec) in enumerate(
        [("kilo", "kibi"), ("mega", "mebi"), ("giga", "gibi"), ("tera", "tebi")], start=1
    )
    for spelling in (
        *(si[0] + end for end in ("", "b", "i", "ib")),
        *(prefix + end for prefix in (si, iec) for end in ("byte", "bytes")),
    )
}
_SECONDS = {
    spelling: seconds
    for seconds, spellings in {
        0.001: "ms msec msecs millisecond milliseconds",
        1: "s sec secs second seconds",
        60: "m min mins minute minutes",
        3600: "h hr hrs hour hours",
        86400: "d day days",
        7 * 86400: "w wk wks week weeks",
        _YEAR / 12: "mo mos mon mth mths month months",
        _YEAR: "y yr yrs year years",
    }.items()
    for spelling in spellings.split()
}
_NUMBER = r"(?:\d[\d_]*(?:\.\d+)?|\.\d+)"
_TERM = re.compile(rf"({_NUMBER})\s*([a-z]+)(?:,?\s*(?:and\s+)?(?=\d))?")
# To systemd, "M" is months. An "m" that follows years or precedes days is meant as months too.
_MONTHS_OR_MINUTES = re.compile(
    r"(?<![A-Za-z])M(?![A-Za-z])"
    r"|(?i:\d\s*y[a-z]*(?:[\W\d_]|and)+m(?![a-z])|\d\s*m[\W\d_](?:[\W\d_]|and)*[dwy])"
)


def parse_size(value: object) -> int:
    """Parses a size into bytes. A bare number is bytes."""
    size = _quantity(value, _BYTES, 'write a size such as "512MiB" or "1.5G"')
    if size < _MAX_SIZE and size % 1 and not re.search("[kmgt]", str(value), re.I):
        raise ValueError(f'{value!r} is not a whole number of bytes; give a unit, as in "1.5GiB"')
    if not 1 <= size <= _MAX_SIZE:
        raise ValueError("must be at least one byte and at most 1048576TiB")
    return int(size)


def parse_duration(value: object) -> float:
    """Parses a positive duration into seconds. A bare number is seconds."""
    seconds = count_seconds(value)
    if not 1e-9 <= seconds <= _MAX_DURATION:  # to a timer, less is zero
        raise ValueError("must be more than zero and at most 100 years")
    return float(seconds)


def parse_retention(value: object) -> float:
    """Parses a retention time. Refuses ambiguous units, since a wrong guess would delete data."""
    seconds = parse_duration(value)
    if re.search(r"\d\s*m(?![a-z])", str(value), re.IGNORECASE):
        raise ValueError(f'{value!r} could mean months or minutes; write "months" or "min"')
    if seconds < 86400 and re.fullmatch(_NUMBER, str(value).strip()):
        raise ValueError(f'{value!r} could mean days or seconds; write "{value}d" or "{value}s"')
    return seconds


def count_seconds(value: object) -> float:
    """The one grammar for durations. `parse_duration` adds bounds to it."""
    seconds = _quantity(value, _SECONDS, 'write a duration such as "30s", "1h30m" or "3 months"')
    if isinstance(value, str) and _MONTHS_OR_MINUTES.search(value):
        raise ValueError(f'{value!r} could mean months or minutes; write "months" or "min"')
    return seconds


def _quantity(value: object, units: Mapping[str, float], advice: str) -> float:
    if isinstance(value, int | float) and not isinstance(value, bool):
        return value
    if not isinstance(value, str) or len(value) > 100:
        raise ValueError(advice)
    text = value.strip().lower()
    if re.search(r"\d[,:]\d", text):
        raise ValueError(f"{value!r} can be read in two ways; {advice}")
    if re.fullmatch(_NUMBER, text):
        return float(text.replace("_", ""))
    if not text or _TERM.sub("", text):
        raise ValueError(f"cannot read {value!r}; {advice}")
    total = 0.0
    for number, unit in _TERM.findall(text):
        if unit not in units:
            match = nearest(unit, units, cutoff=0.75)
            hint = f"did you mean {match!r}?" if match else advice
            raise ValueError(f"unknown unit {unit!r}; {hint}")
        total += float(number.replace("_", "")) * units[unit]
    return total


def format_size(size: int) -> str:
    """Formats a size exactly, in the largest unit that fits."""
    for power, unit in ((4, "TiB"), (3, "GiB"), (2, "MiB"), (1, "KiB")):
        if size and size % 1024**power == 0:
            return f"{size // 1024**power}{unit}"
    return f"{size}B"


def format_duration(seconds: float) -> str:
    for length, unit in ((86400, "d"), (_YEAR // 12, "mo"), (3600, "h"), (60, "m")):
        if seconds and seconds % length == 0:
            return f"{int(seconds // length)}{unit}"
    return f"{Decimal(f'{seconds:.12g}'):f}s"  # with no exponent, which could not be read back


def at_least(minimum: int) -> AfterValidator:
    """A floor for a size, which catches `memory = 512` meant as mebibytes."""

    def check(size: int) -> int:
        if size < minimum:
            raise ValueError(
                f"{size} bytes is less than the minimum of {format_size(minimum)}; "
                'give a unit, as in "512MiB"'
            )
        return size

    return AfterValidator(check)


Size = Annotated[
    int,
    BeforeValidator(parse_size),
    WithJsonSchema({"type": ["string", "integer"], "x-kind": "size"}),
]
_DURATION_SCHEMA = WithJsonSchema({"type": ["string", "number"], "x-kind": "duration"})
Duration = Annotated[float, BeforeValidator(parse_duration), _DURATION_SCHEMA]
Retention = Annotated[float, BeforeValidator(parse_retention), _DURATION_SCHEMA]

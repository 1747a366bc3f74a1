"""The options of the commands that read audit records."""

from datetime import datetime
from pathlib import Path
from typing import Annotated

import typer

from sandboxd.audit import sources
from sandboxd.audit.reader import Filter
from sandboxd.base.errors import RequestError
from sandboxd.base.paths import Dirs
from sandboxd.cli._times import parse_time

Records = Annotated[
    list[Path] | None,
    typer.Argument(
        metavar="[RECORD]...",
        help="Copies of sandboxd.db, files from `audit --json`, or directories of them. "
        "By default your own record.",
    ),
]
Since = Annotated[
    str | None,
    typer.Option(metavar="TIME", help="From then on: 2h, yesterday, 14:30, 2026-03-31."),
]
Until = Annotated[
    str | None, typer.Option(metavar="TIME", help="Up to then; a bare day is included.")
]


def record_paths(named: list[Path] | None) -> list[Path]:
    if named:
        return sources.expand(named)
    return [own] if (own := Dirs.find().database).exists() else []


def period(since: str | None, until: str | None) -> Filter:
    now = datetime.now()
    start = None if since is None else parse_time(since, now)
    end = None if until is None else parse_time(until, now, end_of_day=True)
    if start and end and start >= end:
        raise RequestError(f"--since {since} is not earlier than --until {until}")
    return Filter(since=start, until=end)

"""What the commands that make calls have in common."""

from typing import Annotated

import typer

from sandboxd.cli._output import warn
from sandboxd.errors import RequestError
from sandboxd.report import Report

ClientName = Annotated[
    str | None,
    typer.Option("--client", metavar="NAME", help="Act as this client of the config."),
]
Project = Annotated[
    str | None,
    typer.Option(
        metavar="DIR",
        help="What {project} stands for. By default $CLAUDE_PROJECT_DIR, or the current directory.",
    ),
]
Explain = Annotated[
    bool, typer.Option("--explain", help="Also name the files that were refused. Slower.")
]
Timeout = Annotated[
    str | None,
    typer.Option(metavar="TIME", help="Stop it sooner than the profile would, such as 10s."),
]


def seconds(timeout: str | None) -> float | None:
    if timeout is None:
        return None
    from sandboxd.policy.units import parse_duration

    try:
        return parse_duration(timeout)
    except ValueError as error:
        raise RequestError(f"--timeout: {error}") from None


def print_notes(report: Report, already_said: str = "") -> None:
    for note in dict.fromkeys([*report.notes(), *(flag.message for flag in report.flags)]):
        if note not in already_said:
            warn(note)

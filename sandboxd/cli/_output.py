"""Printing for people and for programs. Data is escaped, and never read as markup."""

import os
import sys
from collections.abc import Iterable, Mapping, Sequence

import typer

from sandboxd.base.text import printable, rounded_size
from sandboxd.cli._without_typer import print_json as print_json
from sandboxd.cli._without_typer import printable_lines as printable_lines
from sandboxd.cli._without_typer import warn as warn

DIFF_COLOURS = {"+": "green", "-": "red", "!": "yellow"}
size = rounded_size


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Aligned columns. On a terminal, the last is cut to fit."""
    cells = [[_cell(value) for value in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    columns = os.get_terminal_size().columns if sys.stdout.isatty() else 0
    room = max(columns, sum(widths[:-1]) + 2 * len(widths) + 20)
    for number, row in enumerate(cells):
        line = "  ".join(map(str.ljust, row, widths)).rstrip()
        if columns and len(line) > room:
            line = line[: room - 3] + "..."
        typer.secho(line, bold=number == 0 or None)


def print_fields(fields: Mapping[str, object]) -> None:
    """One name and value a line. A value of None is left out."""
    shown = {printable(name): _cell(value) for name, value in fields.items() if value is not None}
    width = max(map(len, shown), default=0)
    for name, value in shown.items():
        print(f"{name:{width}}  {value}")


def say(text: str) -> None:
    """Prints at once, since a question or progress on stderr may follow."""
    print(printable_lines(text), flush=True)


def print_progress(text: str) -> None:
    """Prints to stderr, to keep progress out of the command's output."""
    print(printable_lines(text), file=sys.stderr)


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def start_of(text: str, limit: int = 200) -> str:
    return text[:limit] + ("..." if len(text) > limit else "")


def duration(seconds: float) -> str:
    if seconds < 1:
        return f"{seconds * 1000:.1f} ms"
    for unit, length in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds >= length:
            return f"{seconds / length:.1f} {unit}"
    return f"{seconds:.1f} s"


def _cell(value: object) -> str:
    return "-" if value in (None, "") else printable(str(value))

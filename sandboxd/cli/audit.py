"""`sandboxd audit`: lists, shows and verifies the record, straight from its file."""

import json
import re
import shlex
import sys
from collections.abc import Iterable, Mapping
from dataclasses import asdict
from datetime import datetime
from typing import Annotated, Any

import typer

from sandboxd.audit import reader, verification
from sandboxd.audit.format import RUN
from sandboxd.audit.reader import OUTCOMES, Call, Filter
from sandboxd.base.errors import RequestError
from sandboxd.base.paths import Dirs
from sandboxd.base.text import printable
from sandboxd.cli._options import Json
from sandboxd.cli._output import duration, print_fields, print_json, print_table, size, warn
from sandboxd.cli._times import parse_time

app = typer.Typer()

RECENT = 20
_HEADER = ("STARTED", "CALL", "CLIENT", "TOOL", "OUTCOME", "TIME", "ARGUMENTS")
_FOLLOW_WIDTHS = (19, 16, 12, 20, 13, 9, 0)
_EMPTY: tuple[object, ...] = (None, "", [], {})
_SHORT_ARGUMENTS = 200


@app.callback(invoke_without_command=True)
def audit(
    context: typer.Context,
    client: Annotated[
        str | None, typer.Option(metavar="PATTERN", help="Only this client's calls.")
    ] = None,
    tool: Annotated[
        str | None, typer.Option(metavar="PATTERN", help="Only this tool, or such as 'git_*'.")
    ] = None,
    outcome: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help=f"Only these outcomes: {', '.join(OUTCOMES)}."),
    ] = None,
    since: Annotated[
        str | None,
        typer.Option(metavar="TIME", help="From then on: 2h, yesterday, 14:30, 2026-03-31."),
    ] = None,
    until: Annotated[
        str | None, typer.Option(metavar="TIME", help="Up to then; a bare day is included.")
    ] = None,
    limit: Annotated[
        int | None,
        typer.Option(
            "--limit",
            "-n",
            min=0,
            max=10**9,
            metavar="N",
            help=f"Only the last N. By default {RECENT}, or all with --json.",
        ),
    ] = None,
    follow: Annotated[
        bool, typer.Option("--follow", "-f", help="Go on printing calls as they finish.")
    ] = False,
    as_json: Json = False,
) -> None:
    """List the calls on record, oldest first. --json prints one call a line."""
    if context.invoked_subcommand:
        if any(value not in (None, False, (), []) for value in context.params.values()):
            raise RequestError(f"put options after `{context.invoked_subcommand}`")
        return
    now = datetime.now()
    wanted = Filter(
        client,
        tool,
        _outcomes(outcome or ()),
        None if since is None else parse_time(since, now),
        None if until is None else parse_time(until, now, end_of_day=True),
    )
    if wanted.since and wanted.until and wanted.since >= wanted.until:
        raise RequestError(f"--since {since} is not earlier than --until {until}")
    shown = RECENT if limit is None and not as_json else limit
    read = reader.follow if follow else reader.calls
    calls = read(Dirs.find().database, wanted, shown)
    if as_json:
        for call in calls:
            print_json(call)
            if follow:
                sys.stdout.flush()
    elif follow:
        _print_line(_HEADER)
        for call in calls:
            _print_line(_row(call))
    elif rows := [_row(call) for call in calls]:
        print_table(_HEADER, rows)
        if limit is None and len(rows) == RECENT:
            warn(f"these are the last {RECENT}; --limit shows more")
    else:
        print("No calls are on record." if wanted == Filter() else "No calls match.")


@app.command()
def show(
    call_id: Annotated[
        str, typer.Argument(metavar="CALL_ID", help="A call's id, or enough of its start.")
    ],
    as_json: Json = False,
) -> None:
    """Show everything on record about one call."""
    call = reader.find(Dirs.find().database, call_id)
    if as_json:
        print_json(call)
        return
    fields = {name: _text(value) for name, value in call.items() if value not in _EMPTY}
    fields |= {name: _local(call[name]) for name in ("started", "ended") if call[name]}
    if call["arguments"] is not None:
        fields["arguments"] = arguments_of(call)
    if call["usage"]:
        fields["usage"] = ", ".join(_figure(*item) for item in call["usage"].items())
    if call["hosts"]:
        fields["hosts"] = "; ".join(map(_host, call["hosts"]))
    print_fields({name.replace("_", " "): value for name, value in fields.items()})


@app.command()
def verify(
    head: Annotated[
        str | None,
        typer.Option(metavar="HASH", help="A head from the log, which the record must still hold."),
    ] = None,
    as_json: Json = False,
) -> None:
    """Check that no event was edited, removed or reordered. Exits with 1 if one was."""
    if head is not None and not re.fullmatch("[0-9a-f]{64}", head := head.strip().lower()):
        raise RequestError("--head takes a hash of 64 hexadecimal digits, as the log has it")
    from sandboxd.client import running

    dirs = Dirs.find()
    had_daemon = running.exists(dirs)
    verdict = verification.verify(dirs.database, head)
    if not had_daemon and not running.exists(dirs):  # so nothing will end these calls
        verdict.interrupted, verdict.running = verdict.interrupted + verdict.running, 0
    if as_json:
        print_json({"ok": verdict.problem is None} | asdict(verdict))
    elif verdict.problem:
        warn(f"the audit record does not verify: {printable(verdict.problem)}")
    elif not verdict.events:
        print("No calls are on record.")
    else:
        events = f"from event {verdict.pruned + 1} to {verdict.sequence}"
        if verdict.interrupted:
            print(f"Nothing was altered {events}, but the record is incomplete.")
            print(
                f"Calls whose end is lost: {verdict.interrupted}. "
                "`sandboxd audit --outcome interrupted,running` lists them."
            )
        else:
            print(f"The record is intact {events}.")
        if verdict.pruned:
            print(f"Retention removed the {verdict.pruned} before those.")
        print(f"Head: {verdict.head}")
    if verdict.problem:
        raise typer.Exit(1)


def _outcomes(options: Iterable[str]) -> tuple[str, ...]:
    names = [name.strip().lower().replace("-", "_") for text in options for name in text.split(",")]
    for name in names:
        if name not in OUTCOMES:
            raise RequestError(f"'{name}' is not an outcome; use one of {', '.join(OUTCOMES)}")
    return tuple(names)


def _row(call: Call) -> tuple[str, ...]:
    wall_ms = call["usage"].get("wall_ms")
    arguments = arguments_of(call)
    return (
        _local(call["started"], "%Y-%m-%d %H:%M:%S"),
        call["call_id"],
        call["client"] or "-",
        call["tool"],
        call["outcome"],
        duration(wall_ms / 1000) if isinstance(wall_ms, int | float) else "-",
        arguments[:_SHORT_ARGUMENTS] + ("..." if len(arguments) > _SHORT_ARGUMENTS else ""),
    )


def _print_line(cells: Iterable[str]) -> None:
    print("  ".join(map(str.ljust, map(printable, cells), _FOLLOW_WIDTHS)), flush=True)


def _local(timestamp: str, layout: str = "%Y-%m-%d %H:%M:%S %Z") -> str:
    return datetime.fromisoformat(timestamp).astimezone().strftime(layout)


def arguments_of(call: Call) -> str:
    match call["arguments"]:
        case None:
            return "-"
        case {"argv": list(argv), **others} if call["tool"] == RUN and not others:
            return shlex.join(map(str, argv))
    return json.dumps(call["arguments"], ensure_ascii=False)


def _host(host: Mapping[str, Any]) -> str:
    figures = [_figure(*item) for item in host.items() if item[0].endswith("_bytes")]
    requests = [f"{one.get('method')} {one.get('path')}" for one in host.get("requests", ())]
    if omitted := host.get("requests_omitted"):
        requests.append(f"{omitted} more requests")
    details = ", ".join(figures + requests)
    return f"{host.get('host')}:{host.get('port')}" + (f" ({details})" if details else "")


def _figure(name: str, value: Any) -> str:
    if isinstance(value, int | float) and name.endswith("_ms"):
        name, value = name.removesuffix("_ms"), duration(value / 1000)
    elif isinstance(value, int | float) and name.endswith("_bytes"):
        name, value = name.removesuffix("_bytes"), size(value)
    return f"{name.replace('_', ' ')} {value}"


def _text(value: Any) -> str:
    """Formats any part of a report, also one that a later release added."""
    if isinstance(value, Mapping):
        return ", ".join(f"{name}: {_text(item)}" for name, item in value.items())
    if isinstance(value, list):
        separator = "; " if any(isinstance(item, Mapping) for item in value) else " "
        return separator.join(map(_text, value))
    return str(value)

"""`sandboxd audit`: lists, shows, sums up and verifies the record, with no daemon."""

import fnmatch
import json
import os
import re
import shlex
import sys
from collections.abc import Iterable, Mapping
from dataclasses import asdict, replace
from datetime import datetime
from pathlib import Path
from typing import Annotated, Any

import typer

from sandboxd.audit import reader, verification
from sandboxd.audit.format import RUN
from sandboxd.audit.reader import OUTCOMES, Call, Filter
from sandboxd.base.errors import ConfigError, DeniedError, HostError, RequestError, os_error_as
from sandboxd.base.paths import Dirs
from sandboxd.base.text import printable
from sandboxd.cli._options import ConfigFile, Json
from sandboxd.cli._output import (
    duration,
    print_fields,
    print_json,
    print_table,
    size,
    start_of,
    warn,
)
from sandboxd.cli._records import Records, Since, Until, period, record_paths

app = typer.Typer()

RECENT = 20
_HEADER = ("STARTED", "CALL", "CLIENT", "TOOL", "OUTCOME", "TIME", "FLAGS", "ARGUMENTS")
_FOLLOW_WIDTHS = (19, 16, 12, 20, 13, 9, 21, 0)
_FLAGS = ("dangerous_combination", "would_refuse", "would_ask")
_SHORT_RETENTION = 86400
_EMPTY: tuple[object, ...] = (None, "", [], {})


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
    host: Annotated[
        str | None,
        typer.Option(metavar="PATTERN", help="Only calls that reached or were refused this host."),
    ] = None,
    path: Annotated[
        str | None,
        typer.Option(metavar="PATTERN", help="Only calls that name this path, or one beneath it."),
    ] = None,
    flag: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help=f"Only calls with a flag: any, {', '.join(_FLAGS)}."),
    ] = None,
    since: Since = None,
    until: Until = None,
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
    if path and re.match(r"~|\.\.?(/|$)", path):
        path = os.path.abspath(os.path.expanduser(path))
    wanted = replace(
        period(since, until),
        client=client,
        tool=tool,
        outcomes=_outcomes(outcome or ()),
        host=host and re.sub(r"^\w+://|/.*|\.$", "", host.strip()),
        path=path,
        flags=_flags(flag or ()),
    )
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
def report(
    records: Records = None,
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="FILE", help="The page, or - for stdout.")
    ] = Path("sandboxd-report.html"),
    since: Since = None,
    until: Until = None,
    config_file: ConfigFile = None,
) -> None:
    """Write one HTML page about the calls of one machine or of many."""
    from sandboxd.admin.reporting import page, summary
    from sandboxd.cli._config import load_config
    from sandboxd.config.files import write_text

    paths = record_paths(records)
    if output.suffix in (".db", ".jsonl") or output.resolve() in map(Path.resolve, paths):
        raise RequestError(f"--output {output} could overwrite a record; name an .html file")
    try:
        config = load_config(config_file) if config_file or not records else None
    except ConfigError:
        if config_file:
            raise
        config = None  # the record has most of what it would give
    text = page.render(summary.summarize(paths, period(since, until), config))
    if str(output) in ("-", "/dev/stdout"):
        sys.stdout.buffer.write(text.encode())
    elif output.exists() and not output.is_file():
        with os_error_as(HostError, f"cannot write {output}"):
            output.write_bytes(text.encode())
    else:
        write_text(output, text)
        print(printable(f"Wrote {output}"))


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
    cut_short = _cut_short(verdict.kept_seconds)
    if as_json:
        is_complete = not (verdict.problem or verdict.interrupted or cut_short)
        print_json({"ok": verdict.problem is None, "complete": is_complete} | asdict(verdict))
    elif verdict.problem:
        warn(f"the audit record does not verify: {printable(verdict.problem)}")
    elif not verdict.events:
        print("No calls are on record.")
    else:
        events = f"from event {verdict.pruned + 1} to {verdict.sequence}"
        if verdict.interrupted or cut_short:
            print(f"Nothing was altered {events}, but the record is incomplete.")
        else:
            print(f"The record is intact {events}.")
        if verdict.interrupted:
            print(
                f"Calls whose end is lost: {verdict.interrupted}. "
                "`sandboxd audit --outcome interrupted,running` lists them."
            )
        if verdict.pruned:
            print(f"Retention removed the {verdict.pruned} before those{cut_short or ''}.")
        print(f"Head: {verdict.head}")
    if verdict.problem:
        raise typer.Exit(1)


def _cut_short(kept: float | None) -> str | None:
    """Says so if retention removed events younger than a day, or than the ceiling allows."""
    if kept is None:
        return None
    from sandboxd.config.system_config import SYSTEM_CONFIG

    try:
        floor = SYSTEM_CONFIG.ceiling().settings.daemon.audit_max_age
    except DeniedError:
        floor = None
    if kept >= (floor or _SHORT_RETENTION):
        return None
    asked = f", and the ceiling asks for {duration(floor)}" if floor else ""
    return f"; the last of them was only {duration(kept)} old{asked}"


def _names(options: Iterable[str]) -> list[str]:
    return [name.strip().lower().replace("-", "_") for text in options for name in text.split(",")]


def _flags(options: Iterable[str]) -> tuple[str, ...]:
    names = _names(options)
    for name in names:
        if name != "any" and not fnmatch.filter(_FLAGS, name):
            raise RequestError(f"'{name}' is not a flag; use any, or one of {', '.join(_FLAGS)}")
    return tuple("*" if name == "any" else name for name in names)


def _outcomes(options: Iterable[str]) -> tuple[str, ...]:
    names = _names(options)
    for name in names:
        if name not in OUTCOMES:
            raise RequestError(f"'{name}' is not an outcome; use one of {', '.join(OUTCOMES)}")
    return tuple(names)


def _row(call: Call) -> tuple[str, ...]:
    wall_ms = call["usage"].get("wall_ms")
    return (
        _local(call["started"], "%Y-%m-%d %H:%M:%S"),
        call["call_id"],
        call["client"] or "-",
        call["tool"],
        call["outcome"],
        duration(wall_ms / 1000) if isinstance(wall_ms, int | float) else "-",
        ",".join(str(flag.get("kind")) for flag in call.get("flags", ())) or "-",
        start_of(arguments_of(call)),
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
        return ", ".join(f"{key}: {_text(one)}" for key, one in value.items() if one not in _EMPTY)
    if isinstance(value, list):
        separator = "; " if any(isinstance(item, Mapping) for item in value) else " "
        return separator.join(map(_text, value))
    return str(value)

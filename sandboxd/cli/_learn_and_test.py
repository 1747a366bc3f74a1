"""`sandboxd profile learn` and `sandboxd profile test`."""

import json
import os
import signal
import sys
from contextlib import ExitStack
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from sandboxd.base.errors import RequestError
from sandboxd.base.paths import Dirs
from sandboxd.base.text import printable
from sandboxd.cli._config import home_and_project, load_config
from sandboxd.cli._options import ConfigFile, Json, Project, repeatable
from sandboxd.cli._output import counted, print_json, print_progress
from sandboxd.cli._times import parse_time

if TYPE_CHECKING:
    from sandboxd.admin.tuning.cases import Case, Run
    from sandboxd.admin.tuning.grants import Grant


def learn(
    command: Annotated[list[str] | None, typer.Argument(help="A command, after --.")] = None,
    call: Annotated[list[str] | None, repeatable("'TOOL JSON'", "A call that must pass.")] = None,
    server: Annotated[
        str | None, typer.Option(metavar="NAME", help="--call uses this server's own names.")
    ] = None,
    cases_file: Annotated[
        Path | None, typer.Option("--cases", metavar="FILE", help="Cases, as for `profile test`.")
    ] = None,
    profile: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="Start from this profile, not from the work's own."),
    ] = None,
    narrow: Annotated[
        bool, typer.Option("--narrow", help="Take away what the work doesn't need; add nothing.")
    ] = False,
    yes: Annotated[
        bool, typer.Option("--yes", "-y", help="Accept each new grant, but never of credentials.")
    ] = False,
    name: Annotated[
        str | None, typer.Option("--name", metavar="NAME", help="What to call the result.")
    ] = None,
    config_file: ConfigFile = None,
    project: Project = None,
    as_json: Json = False,
) -> None:
    """Print the least profile under which a command or some calls pass.

    The work is run many times, each in a sandbox, so it must be safe to repeat.
    """
    from dataclasses import asdict

    from sandboxd.admin.tuning.cases import Case, read_cases
    from sandboxd.admin.tuning.difference import between_profiles
    from sandboxd.admin.tuning.learning import Learner
    from sandboxd.admin.tuning.runner import TemporaryDaemon
    from sandboxd.admin.tuning.workload import Workload
    from sandboxd.config.toml_writer import toml_key, toml_table

    cases = [
        *(read_cases(cases_file) if cases_file else ()),
        *(_call(c, server) for c in call or ()),
    ]
    cases += [Case(command=command)] if command else []
    if not cases or (server and not call):
        raise RequestError("name the work: a command after --, --call 'TOOL JSON', or --cases FILE")
    home, project = home_and_project(project)
    workload = Workload(load_config(config_file), cases, profile, home, project)
    _clean_up_on_sigterm()
    with TemporaryDaemon.open(Dirs.find()) as trial:
        learned = Learner(
            workload,
            trial,
            lambda one: _accept(one, workload.home, yes),
            print_progress,
            narrow=narrow,
        ).learn()
    name = name or (
        workload.base if narrow and workload.base not in ("default", "project") else "learnt"
    )
    changes = between_profiles(f"profiles.{name}", learned.before, learned.after, home)
    unmet = [run for run in learned.runs if run.case.outcome != "ok" and run.failures()]
    if as_json:
        result = {"name": name, "profile": learned.table, "changes": list(map(asdict, changes))}
        print_json(result | {"cases": list(map(_as_json, learned.runs))})
    else:
        refused = [f"it passes although this is refused: {one}" for one in learned.still_denied]
        for line in (*refused, *(changes if narrow else ()), *map(_summary, unmet)):
            print_progress(str(line))
        print(toml_table(f"[{toml_key('profiles', name)}]", learned.table), end="")
    raise typer.Exit(int(bool(unmet)))


def check_cases(
    file: Annotated[Path, typer.Argument(help="The cases.")],
    for_real: Annotated[
        bool, typer.Option("--run", help="Make the calls for real, with their side effects.")
    ] = False,
    draft: Annotated[
        bool, typer.Option("--draft", help="Run nothing; write FILE from the audit record.")
    ] = False,
    tool: Annotated[
        str | None, typer.Option(metavar="PATTERN", help="With --draft: only this tool's calls.")
    ] = None,
    since: Annotated[
        str | None, typer.Option(metavar="TIME", help="With --draft: from then on, such as 2h.")
    ] = None,
    limit: Annotated[
        int, typer.Option(min=1, max=10_000, metavar="N", help="With --draft: the last N calls.")
    ] = 100,
    config_file: ConfigFile = None,
    project: Project = None,
    as_json: Json = False,
) -> None:
    """With --run, make each case's call and check its outcome. Exits with 1 if one fails."""
    from sandboxd.admin.tuning.cases import read_cases
    from sandboxd.admin.tuning.runner import TemporaryDaemon, run_cases

    _, project = home_and_project(project)
    if draft:
        count = _draft(file, tool, since, limit, project)
        said = f"{file} has {counted(count, 'case')}. Check that each should end as it did."
        print(json.dumps({"cases": count}) if as_json else printable(said))
        return
    if tool or since:
        raise RequestError("--tool and --since go with --draft")
    cases, runs, trial = read_cases(file), [], None
    if not for_real:
        raise RequestError(
            f"this would make {counted(len(cases), 'call')} for real, side effects included; add "
            "--run to do that. `sandboxd profile replay` judges the recorded calls and runs nothing"
        )
    with ExitStack() as stack:
        if config_file:
            config = load_config(config_file)
            _clean_up_on_sigterm()
            trial = stack.enter_context(TemporaryDaemon.open(Dirs.find()))
            trial.configure(config.document.data)
        for run in run_cases(cases, project, trial):
            runs.append(run)
            if not as_json:
                print(_summary(run), flush=True)
    failed = sum(bool(run.failures()) for run in runs)
    if as_json:
        print_json({"failed": failed, "cases": list(map(_as_json, runs))})
    else:
        print(f"{len(runs) - failed} passed, {failed} failed")
    raise typer.Exit(int(bool(failed)))


def _draft(file: Path, tool: str | None, since: str | None, limit: int, project: str) -> int:
    from sandboxd.admin.tuning.cases import draft
    from sandboxd.audit import reader
    from sandboxd.config.files import write_text

    if os.path.lexists(file):
        raise RequestError(f"{file} exists; draft into a new file")
    start = parse_time(since, datetime.now()) if since else None
    wanted = reader.Filter(tool=tool, since=start, server_activity=False)
    tables = list(draft(reader.calls(Dirs.find().database, wanted, limit), project))
    if not (count := sum(table.startswith("[") for table in tables)):
        raise RequestError("the audit record has no such call that could be repeated")
    write_text(file, "\n".join(tables))
    return count


def _call(text: str, server: str | None) -> "Case":
    from sandboxd.admin.tuning.cases import Case

    try:
        tool, *arguments = text.split(maxsplit=1)
        return Case(tool=tool, server=server, arguments=json.loads("".join(arguments) or "{}"))
    except (ValueError, RecursionError):
        example = """'git_status {"repo_path": "/srv/app"}'"""
        raise RequestError(
            f"--call takes a tool's name and a JSON object, as in {example}"
        ) from None


def _accept(grant: "Grant", home: str, yes: bool) -> bool:
    risk = grant.risk(home)
    question = printable(f"  allow {grant}{f', although {risk}' if risk else ''}? [y/N] ")
    print(question, end="", file=sys.stderr, flush=True)
    if yes:
        print_progress("no; --yes does not accept that" if risk else "yes")
        return not risk
    answer = sys.stdin.readline()
    if not sys.stdin.isatty():
        print_progress(answer.strip() or "no; to accept in advance, add --yes")
    return answer.strip().lower() in ("y", "yes")


def _summary(run: "Run") -> str:
    if not (failures := run.failures()):
        return printable(f"ok    {run.case.title}")
    details = (*failures, *run.report.notes(), *run.output[-500:].splitlines()[-5:])
    return "\n      ".join(map(printable, (f"FAIL  {run.case.title}", *details)))


def _as_json(run: "Run") -> dict[str, object]:
    return {"name": run.case.title, "faults": run.failures(), "report": run.report.to_json()}


def _clean_up_on_sigterm() -> None:
    """Turns SIGTERM and SIGHUP into SystemExit, so that the temporary daemon's files go."""
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda number, _: sys.exit(128 + number))

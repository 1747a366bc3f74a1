"""`sandboxd profile replay`."""

from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from sandboxd.base.errors import ConfigError
from sandboxd.cli._config import load_config
from sandboxd.cli._options import ConfigFile, Json
from sandboxd.cli._output import counted, print_json, print_table
from sandboxd.cli._records import Records, Since, Until, period, record_paths

if TYPE_CHECKING:
    from sandboxd.admin.tuning.replay import Difference

_MAX_GROUPS = 10_000
_EXAMPLES = 5


def replay(
    records: Records = None,
    config_file: ConfigFile = None,
    ceiling: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Use this ceiling, not the one in force.")
    ] = None,
    tool: Annotated[
        str | None, typer.Option(metavar="PATTERN", help="Only this tool's calls.")
    ] = None,
    since: Since = None,
    until: Until = None,
    each: Annotated[
        bool, typer.Option("--each", help="Print every call that differs, as a line of JSON.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Say which recorded calls a config or a ceiling would have decided differently.

    Runs nothing. Exits with 1 if any would have been.
    """
    from dataclasses import replace

    from sandboxd.admin.tuning.candidate import UNKNOWN, Candidate
    from sandboxd.admin.tuning.replay import NEVER_SHOWN, Replay
    from sandboxd.config.system_config import load_ceiling

    config, home = load_config(config_file), str(Path.home().resolve())
    try:
        current = None if records else load_config() if config_file else config
    except ConfigError:
        current = None
    wanted = replace(period(since, until), tool=tool, server_activity=False)
    candidate = Candidate(config, load_ceiling(ceiling), current, home)
    replayed = Replay(candidate, record_paths(records), wanted, home)
    counts: Counter[Difference] = Counter()
    examples: dict[Difference, list[str]] = {}
    for call_id, one in replayed:
        if each:
            print_json({"call_id": call_id} | one._asdict())
        if one not in counts and len(counts) >= _MAX_GROUPS:
            one = one._replace(tool="(others)", why="--each lists them")
        counts[one] += 1
        if counts[one] <= _EXAMPLES:
            examples.setdefault(one, []).append(call_id)
    unknown = sum(count for one, count in counts.items() if one.after == UNKNOWN)
    different = counts.total() - unknown
    groups = sorted(counts.items(), key=lambda item: (item[0].after == UNKNOWN, -item[1]))
    if as_json and not each:
        listed = [one._asdict() | {"calls": n, "examples": examples[one]} for one, n in groups]
        totals = {"calls": replayed.calls, "different": different, "unknown": unknown}
        print_json(totals | {"groups": listed, "never_shown": NEVER_SHOWN})
    elif not each:
        if groups:
            rows = [(n, o.tool, o.before, o.after, examples[o][0], o.why) for o, n in groups]
            print_table(("CALLS", "TOOL", "WAS", "WOULD BE", "EXAMPLE", "WHY"), rows)
        print(
            f"Of {counted(replayed.calls, 'call')}, {different} would be decided differently, "
            f"and for {unknown} the record cannot tell."
        )
        print("No record shows:", *(f"  {line}" for line in NEVER_SHOWN), sep="\n")
    raise typer.Exit(int(bool(different)))

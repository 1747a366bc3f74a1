"""`sandboxd status`."""

from dataclasses import asdict
from importlib.metadata import version
from typing import TYPE_CHECKING, Any

import typer

from sandboxd.base.paths import Dirs
from sandboxd.cli._options import Json
from sandboxd.cli._output import duration, print_fields, print_json, print_table, warn
from sandboxd.client import control

if TYPE_CHECKING:
    from sandboxd.admin.ceiling_status import CeilingStatus

app = typer.Typer()

# As with `systemctl status`.
NOT_RUNNING = 3


@app.command()
def status(as_json: Json = False) -> None:
    """Show what the daemon is doing. Exits with 3 if none runs, and starts none."""
    from sandboxd.admin import ceiling_status

    found = control.status(dirs := Dirs.find())
    if as_json:
        details = found | asdict(ceiling_status.examine(dirs)) if found else {}
        print_json({"running": found is not None} | details)
    elif found:
        _show(found, ceiling_status.examine(dirs))
    else:
        print("The daemon is not running. Any call starts it.")
    if not found:
        raise typer.Exit(NOT_RUNNING)
    if found["version"] != (installed := version("sandboxd")):
        warn(f"version {installed} is installed; after `sandboxd stop` the next call starts it")


def _show(found: dict[str, Any], ceiling: "CeilingStatus") -> None:
    pools = ", ".join(f"{pool['profile']}: {pool['parked']}" for pool in found["pools"])
    print_fields(
        {
            "daemon": f"version {found['version']}, pid {found['pid']}, "
            f"up {duration(found['uptime_seconds'])}",
            "config": found["config_path"],
            "policy": found["policy_sha256"] or None,
            "ceiling": ceiling.ceiling_sha256,
            "report-only": ceiling.report_only_sha256,
            "calls": f"{found['running_calls']} running, {found['queued_calls']} queued",
            "parked": f"{found['parked_sandboxes']}" + (f" ({pools})" if pools else ""),
            "hosts": f"{found['connections']} connected",
        }
    )
    if ceiling.exports:
        print()
        rows = [(one.signal, one.target, one.waiting, one.error) for one in ceiling.exports]
        print_table(("EXPORT", "TO", "WAITING", "ERROR"), rows)
    if found["calls"]:
        print()
        print_table(("CALL", "CLIENT", "TOOL", "STATE", "FOR"), map(_call_row, found["calls"]))
    if found["tools"]:
        print()
        print_table(("TOOL", "CALLS", "MEDIAN", "P99", "OUTCOMES"), map(_tool_row, found["tools"]))
    if found["templates"]:
        print()
        ways = {
            name: f"anew: {why}" if why else "from a template"
            for name, why in found["templates"].items()
        }
        print_table(("PRELOADED", "STARTS"), sorted(ways.items()))
    for line in filter(
        None, (ceiling.ceiling_error, ceiling.report_only_error, *ceiling.overridden)
    ):
        warn(line)
    if found["config_error"]:
        warn(f"calls are refused until the config is fixed: {found['config_error']}")


def _call_row(call: dict[str, Any]) -> tuple[object, ...]:
    state = "queued" if call["queued"] else "running"
    return call["call_id"], call["client"], call["tool"], state, duration(call["seconds"])


def _tool_row(tool: dict[str, Any]) -> tuple[object, ...]:
    times = (duration(tool[figure] / 1000) for figure in ("median_ms", "p99_ms"))
    outcomes = ", ".join(f"{count} {name}" for name, count in sorted(tool["outcomes"].items()))
    return tool["name"], tool["calls"], *times, outcomes

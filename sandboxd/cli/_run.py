"""Implements `sandboxd run` without typer. run.py declares the options for help and errors."""

import gc
import os
import signal
import sys
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import NoReturn

from sandboxd.base.errors import SandboxdError
from sandboxd.base.report import Denial, Report
from sandboxd.cli._without_typer import print_json, print_notes, seconds, variable, warn
from sandboxd.policy.advice import as_flag

# As with env, timeout and docker run, so that it is not taken for the command's own status.
OWN_FAILURE = 125


@dataclass
class Options:
    command: list[str]
    profile: str = "default"
    read: list[str] = field(default_factory=list)
    write: list[str] = field(default_factory=list)
    network: list[str] = field(default_factory=list)
    env: list[str] = field(default_factory=list)
    timeout: str | None = None
    client: str | None = None
    project: str | None = None
    explain: bool = False
    json: bool = False
    publish: list[str] = field(default_factory=list)
    no_terminal: bool = False


def parse(words: list[str]) -> Options | None:
    """Parses plain `--name` and `--name value` options. None if typer has to do it."""
    options, rest = Options([]), list(words)
    while rest and rest[0].startswith("-") and (word := rest.pop(0)) != "--":
        name = word.removeprefix("--")
        if name in ("explain", "json", "no-terminal"):
            setattr(options, name.replace("-", "_"), True)
        elif name in ("read", "write", "network", "publish", "env") and rest:
            getattr(options, name).append(rest.pop(0))
        elif name in ("profile", "timeout", "client", "project") and rest:
            setattr(options, name, rest.pop(0))
        else:
            return None
    options.command = rest
    return options if rest else None


def run(options: Options) -> NoReturn:
    _fill_closed_streams()
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    gc.disable()  # imports allocate much and free nothing
    from sandboxd.client import requests
    from sandboxd.client.attached import AttachedCommand

    gc.freeze()
    gc.enable()

    told: list[str] = []

    def tell(note: str) -> None:
        flag = as_flag(note, options.profile)
        told.append(f"{note}, or pass {flag}" if flag else note)
        with suppress(BrokenPipeError), attached.line_mode():
            warn(told[-1])

    try:
        wanted = requests.RunOptions(
            profile=options.profile,
            read=options.read,
            write=options.write,
            network=options.network,
            publish=options.publish,
            env=dict(map(variable, options.env)),
            timeout=seconds("--timeout", options.timeout),
            explain=options.explain,
        )
        request = requests.command(
            requests.caller(options.client, options.project), options.command, wanted
        )
        attached = AttachedCommand(request, terminal=not (options.json or options.no_terminal))
        result = attached.run(capture=options.json, on_note=tell)
    except SandboxdError as error:
        warn(str(error))
        sys.exit(OWN_FAILURE)
    with suppress(BrokenPipeError):
        if options.json:
            streams = {"stdout": result.stdout, "stderr": result.stderr}
            texts = {name: data.decode(errors="replace") for name, data in streams.items()}
            print_json(texts | {"report": result.report.to_json()})
            sys.stdout.flush()
        else:
            print_notes(_with_flags(result.report, options.profile), "\n".join(told))
    status = OWN_FAILURE if result.exit_code is None else result.exit_code
    attached.share_fate(status - 128)
    # Tearing down the interpreter and gRPC would take longer than the call did.
    os._exit(status)


def _with_flags(report: Report, profile: str) -> Report:
    def with_flag(denial: Denial) -> Denial:
        flag = as_flag(denial.hint, profile)
        return replace(denial, hint=f"{denial.hint}, or pass {flag}") if flag else denial

    return replace(report, denials=tuple(map(with_flag, report.denials)))


def _fill_closed_streams() -> None:
    """Opens /dev/null on closed standard streams, or the daemon's socket could become one."""
    while (fd := os.open(os.devnull, os.O_RDWR)) <= 2:
        pass
    os.close(fd)
    sys.stdout = sys.stdout or open(1, "w")  # noqa: SIM115
    sys.stderr = sys.stderr or open(2, "w")  # noqa: SIM115

"""Implements `sandboxd run` without typer. run.py declares the options for help and errors."""

import os
import signal
import sys
from collections.abc import Mapping
from contextlib import suppress
from types import SimpleNamespace as Options
from typing import Any, NoReturn

from sandboxd.base.errors import SandboxdError
from sandboxd.cli._without_typer import (
    SHARED_OPTIONS,
    chosen,
    plain_options,
    print_json,
    print_notes,
    remote_daemon,
    seconds,
    variable,
    warn,
)
from sandboxd.client import fields
from sandboxd.client.attached import AttachedCommand
from sandboxd.client.light import protobuf
from sandboxd.client.remote.target import Target
from sandboxd.client.terminal import is_the_same_file

# As with env, timeout and docker run, so that it is not taken for the command's own status.
OWN_FAILURE = 125


OPTIONS = {
    **SHARED_OPTIONS,
    "profile": "default",
    "timeout": None,
    "input": (),
    "output": None,
    **dict.fromkeys(("explain", "json", "no_terminal"), False),
}


def parse(words: list[str]) -> Options | None:
    """None if typer has to do it."""
    found = plain_options(words, OPTIONS)
    return with_command(found[1], found[0]) if found and found[1] else None


def with_command(command: list[str], given: Mapping[str, Any]) -> Options:
    return Options(command=command, **vars(chosen(OPTIONS, given)))


def run(options: Options) -> NoReturn:
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    told: list[str] = []
    files: list[bytes] = []

    def tell(note: str) -> None:
        told.append(note if target else _with_flag(note, options.profile))
        with suppress(BrokenPipeError), attached.line_mode():
            warn(told[-1])

    try:
        target = remote_daemon(vars(options))
        wants_terminal = not (options.json or options.no_terminal)
        attached = AttachedCommand(_command(options, target), terminal=wants_terminal)
        report = attached.run(target, capture=options.json, on_note=tell, on_file=files.append)
        if options.output:
            from sandboxd.cli._outputs import write_outputs

            write_outputs(options.output, files)
    except SandboxdError as error:
        warn(str(error))
        sys.exit(OWN_FAILURE)
    summary = protobuf.decode(protobuf.QUIET_REPORT, report)
    if "exit_code" not in summary:
        attached.die_if_interrupted()
    if options.json or "" in summary:
        with suppress(BrokenPipeError):
            _print_report(report, options, attached.captured, told, bool(target))
    status = summary.get("exit_code", OWN_FAILURE)
    attached.share_fate(status - 128)
    os._exit(status)  # tearing down the interpreter would take longer than the call did


def _command(options: Options, target: Target | None) -> fields.Fields:
    timeout = seconds("--timeout", options.timeout)
    files = []
    if options.input:
        from sandboxd.cli._inputs import read_inputs

        files = read_inputs(options.input, target)
    if options.output is not None:
        from sandboxd.cli._outputs import prepare_output

        prepare_output(options.output)
    return fields.profile(vars(options) | {"env": dict(map(variable, options.env))}) | {
        "caller": fields.caller(options.client, options.project, is_remote=bool(target)),
        "files": files,
        "return_files": bool(options.output),
        "argv": [*map(os.fsencode, options.command)],
        "timeout_seconds": None if timeout is None else float(timeout),
        "explain": options.explain,
        "merge_stderr": not options.json and is_the_same_file(1, 2),
    }


def _print_report(
    data: bytes, options: Options, output: dict[str, bytearray], told: list[str], is_remote: bool
) -> None:
    from dataclasses import replace

    from sandboxd.rpc.convert import report_from_wire
    from sandboxd.rpc.v1.report_pb2 import Report

    report = report_from_wire(Report.FromString(data))
    if options.json:
        texts = {name: text.decode(errors="replace") for name, text in output.items()}
        print_json(texts | {"report": report.to_json()})
        sys.stdout.flush()
    elif is_remote:  # where no flag adds a grant
        print_notes(report, "\n".join(told))
    else:
        denials = (replace(d, hint=_with_flag(d.hint, options.profile)) for d in report.denials)
        print_notes(replace(report, denials=tuple(denials)), "\n".join(told))


def _with_flag(hint: str, profile: str) -> str:
    from sandboxd.policy.advice import as_flag

    return f"{hint}, or pass {flag}" if (flag := as_flag(hint, profile)) else hint

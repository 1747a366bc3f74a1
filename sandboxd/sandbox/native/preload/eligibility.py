"""Decides whether a command can be resumed from a template."""

import os
import re
from typing import NamedTuple

from sandboxd.sandbox.backend import Plan
from sandboxd.sandbox.mounts.runtimes import interpreter_of


class Ineligible(Exception):
    """Says why calls start the ordinary way."""


class Program(NamedTuple):
    """A Python command line, taken apart."""

    python: list[str]  # the interpreter and its options
    kind: str  # "-m", "-c", "-" or "script"
    target: str
    words: int  # how many of the command's words all this took


def check(plan: Plan, can_observe: bool) -> None:
    profile = plan.spec.profile
    if profile.backend == "container" or profile.overlay:
        raise Ineligible("a template needs the process back end, and no `overlay` grant")
    if not can_observe:
        raise Ineligible("its imports cannot be watched without namespaces and a seccomp listener")


def parse(command: tuple[str, ...], plan: Plan) -> Program:
    if not _is_python(command[0]):
        script = _locate(command[0], plan)
        head = plan.mount_plan.host_fs.head(on_host(script, plan))
        python = interpreter_of(head)
        if not python or not _is_python(python):
            raise Ineligible(f"{command[0]} is not a Python program")
        options = re.findall(r" (-[A-Za-z]+)", head.partition("\n")[0].partition(python)[2])
        return Program([python, *options], "script", script, 1)
    index = 1
    while index < len(command) and re.fullmatch(r"-([bBEIOPqsSu]+|[WX].*)", command[index]):
        index += 2 if command[index] in ("-W", "-X") else 1
    python_words, (first, second, *_) = list(command[:index]), (*command[index:], "", "")
    if first in ("-m", "-c") and second:
        return Program(python_words, first, second, index + 2)
    if first == "-" or (first and not first.startswith("-")):
        return Program(python_words, "-" if first == "-" else "script", first, index + 1)
    raise Ineligible("its command line names no script, module or code")


def on_host(path: str, plan: Plan) -> str:
    """Where a path inside the sandbox is on the machine."""
    path = os.path.normpath(os.path.join(plan.workdir, path))
    entry = plan.mount_plan.table.at(path)
    return entry.source + path.removeprefix(entry.target) if entry and entry.source else path


def _is_python(program: str) -> bool:
    return bool(re.fullmatch(r"python[\d.]*", os.path.basename(program)))


def _locate(program: str, plan: Plan) -> str:
    search = dict(plan.spec.profile.env).get("PATH", plan.environment["PATH"])
    dirs = [] if "/" in program else [f"{directory}/{program}" for directory in search.split(":")]
    return next((path for path in dirs if os.access(on_host(path, plan), os.X_OK)), program)

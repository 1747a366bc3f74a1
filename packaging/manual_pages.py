"""Writes a manual page for each command, from its help. The argument is the directory."""

import gzip
import sys
from importlib.metadata import version
from pathlib import Path
from typing import Any

from sandboxd.cli._group import command


def escaped(text: str) -> str:
    lines = (line.strip() for line in text.replace("\\", r"\e").replace("-", r"\-").splitlines())
    return "\n".join(rf"\&{line}" if line else ".PP" for line in lines)


def value_of(parameter: Any) -> str:
    return (
        "" if getattr(parameter, "is_flag", False) else parameter.metavar or parameter.name.upper()
    )


def write(directory: Path, words: list[str], one: Any) -> None:
    name, inner = "-".join(words), getattr(one, "commands", {})
    summary = (one.help or "").strip().partition("\n")[0].rstrip(".")
    shown = [parameter for parameter in one.params if not getattr(parameter, "hidden", False)]
    parameters = [parameter for parameter in shown if parameter.param_type_name == "option"]
    arguments = [value_of(parameter) for parameter in shown if parameter not in parameters]
    usage = " ".join([*words, "[OPTIONS]", *arguments, *["COMMAND"] * bool(inner)])
    page = [f'.TH {name.upper()} 1 "" "sandboxd {version("sandboxd")}"']
    page += ".SH NAME", rf"{name} \- {escaped(summary)}", ".SH SYNOPSIS", escaped(usage)
    page += ".SH DESCRIPTION", escaped(one.help or ""), *[".SH OPTIONS"] * bool(parameters)
    for parameter in parameters:
        page += ".TP", escaped(f"{', '.join(parameter.opts)} {value_of(parameter)}")
        page.append(escaped(parameter.help or ""))
    page += [".SH COMMANDS"] * bool(inner)
    for word, child in inner.items():
        page += ".TP", f".BR {name}-{word} (1)", escaped((child.help or " ").partition("\n")[0])
        write(directory, [*words, word], child)
    text = "\n".join([*page, ""]).encode()
    (directory / f"{name}.1.gz").write_bytes(gzip.compress(text, mtime=0))


if __name__ == "__main__":
    (place := Path(sys.argv[1])).mkdir(parents=True, exist_ok=True)
    write(place, ["sandboxd"], command())

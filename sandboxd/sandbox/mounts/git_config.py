"""Reads git's config by asking git, and writes it."""

import os
import re
import subprocess
from collections.abc import Hashable, Iterable
from functools import lru_cache
from typing import NamedTuple

_SECONDS = 5


class Setting(NamedTuple):
    key: str  # as git lists it: the section and the name are in lower case
    value: str | None  # None is true
    scope: str = ""
    origin: str = ""  # the file that it is from

    @property
    def kind(self) -> str:
        """The key, with `*` for its subsection."""
        return re.sub(r"\..*\.", ".*.", self.key, flags=re.DOTALL)

    @property
    def subsection(self) -> str:
        return self.key.partition(".")[2].rpartition(".")[0]


class UnreadableError(Exception):
    pass


def of_file(git: str, path: str, stamp: Hashable) -> tuple[Setting, ...]:
    return _listed(git, ("--file", path, "--no-includes"), (), stamp)


def in_effect(git: str, environment: dict[str, str], stamp: Hashable) -> tuple[Setting, ...]:
    """Of the repository in `GIT_DIR`, with every include followed."""
    return _listed(git, (), tuple(environment.items()), stamp)


def spell(settings: Iterable[Setting]) -> str:
    lines, header = [], ""
    for one in settings:
        section, name = one.key.partition(".")[0], one.key.rpartition(".")[2]
        subsection = f' "{_escaped(one.subsection)}"' if one.key.count(".") > 1 else ""
        if header != (header := f"[{section}{subsection}]\n"):
            lines.append(header)
        value = "" if one.value is None else f' = "{_escaped(one.value)}"'
        lines.append(f"\t{name}{value}\n")
    return "".join(lines)


def _escaped(text: str) -> str:
    return text.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n")


@lru_cache(maxsize=256)
def _listed(
    git: str, options: tuple[str, ...], environment: tuple[tuple[str, str], ...], _stamp: Hashable
) -> tuple[Setting, ...]:
    """`git config` runs nothing that a config names."""
    command = [git, "config", *options, "--list", "--null", "--show-scope", "--show-origin"]
    try:
        done = subprocess.run(
            command,
            cwd="/",
            env=dict(environment) or {"GIT_CONFIG_NOSYSTEM": "1"},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_SECONDS,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise UnreadableError(str(error)) from None
    if done.returncode:
        raise UnreadableError(os.fsdecode(done.stderr).strip().removeprefix("fatal: "))
    fields = os.fsdecode(done.stdout).split("\0")
    settings = []
    for scope, origin, pair in zip(fields[::3], fields[1::3], fields[2::3], strict=False):
        key, has_value, value = pair.partition("\n")
        settings.append(Setting(key, value if has_value else None, scope, origin.partition(":")[2]))
    return tuple(settings)

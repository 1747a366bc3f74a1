"""Reads toolchains.toml, and fills in its places."""

import os
import tomllib
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from importlib.resources import files
from string import Template
from typing import Any


@dataclass(frozen=True)
class Manager:
    root: list[str]
    parts: list[str]
    versions: str = ""


@dataclass(frozen=True)
class SettingsFile:
    place: list[str] = field(default_factory=list)
    above: list[str] = field(default_factory=list)
    format: str = "lines"
    keep: str = ".*"
    defines: dict[str, str] = field(default_factory=dict)  # a variable, and the setting behind it
    pins: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Cache:
    place: list[str]
    changing: list[str] = field(default_factory=list)
    same_disk: list[str] = field(default_factory=list)
    other_disk: str = ""


@dataclass(frozen=True)
class Facts:
    defaults: dict[str, str]
    variables: dict[str, list[str]]
    in_cache: dict[str, dict[str, str]]
    managers: list[Manager]
    settings: list[SettingsFile]
    caches: dict[str, Cache]


@cache
def facts() -> Facts:
    data: dict[str, Any] = tomllib.loads((files(__package__) / "toolchains.toml").read_text())
    data["managers"] = [Manager(**one) for one in data["managers"]]
    data["settings"] = [SettingsFile(**one) for one in data["settings"]]
    data["caches"] = {name: Cache(**one) for name, one in data["caches"].items()}
    return Facts(**data)


def locate(place: Iterable[str], variables: Mapping[str, str], home: str) -> str | None:
    values = {name: value.partition(":")[0] for name, value in variables.items() if value}
    for template in place:
        with suppress(KeyError):
            path = from_home(Template(template).substitute(facts().defaults | values), home)
            return os.path.normpath(path) if path.startswith("/") else None
    return None


def from_home(path: str, home: str) -> str:
    """With the ways in which settings files spell the home directory filled in."""
    for spelling in ("~", "${HOME}", "${user.home}", "${env.HOME}"):
        if path == spelling or path.startswith(f"{spelling}/"):
            return home + path.removeprefix(spelling)
    return path

"""Finds the config line that each setting of an effective profile came from."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from sandboxd.base.errors import RequestError
from sandboxd.config.config import BUILT_IN, Config
from sandboxd.config.layers import Layer
from sandboxd.config.paths import PathVariables, is_pattern
from sandboxd.config.sections.fields import Key
from sandboxd.config.sections.profiles import ProfileSettings
from sandboxd.parsing.hostnames import HostnameRule
from sandboxd.policy.profile import PATH_LISTS

_UNSET = ("backend", "workdir")  # shown with their defaults if no table sets them


@dataclass(frozen=True)
class Origin:
    key: tuple[str, ...]
    value: Any  # a list has one origin for each of its entries
    profile: str
    source: str


def origins(config: Config, name: str, variables: PathVariables) -> list[Origin]:
    """Lists a profile's settings. `{project}` stays if there is none. Raises RequestError."""
    config.require_profile(name)
    found: dict[Key, Origin] = {}
    for key in _UNSET:
        found[key,] = Origin((key,), ProfileSettings.model_fields[key].default, "default", BUILT_IN)
    for layer in config.layers(name):
        for path, value, adds in _leaves(layer.values):
            if path[0] in (*PATH_LISTS, "also_read", "workdir") and not is_pattern(value):
                with suppress(RequestError):
                    value = variables.path(value)
            origin = Origin(path, value, layer.profile, _source(layer, path))
            found[(*path, str(value)) if adds else path] = origin
    found.pop(("extends",), None)
    if found["backend",].value != "container":
        found.pop(("image",), None)
    return sorted(found.values(), key=lambda origin: origin.key)


def source_of(found: list[Origin], key: tuple[str, ...], entry: str) -> str | None:
    """Where one entry of a list was written."""
    for origin in found:
        spelt = (
            HostnameRule.parse(origin.value)
            if key[0].endswith("network") and origin.key == key
            else origin.value
        )
        if origin.key == key and str(spelt) == entry:
            return origin.source
    return None


def users(config: Config) -> dict[str, list[str]]:
    """The tools and servers under each profile."""
    uses = dict.fromkeys((use.owner, use.profile) for use in config.profile_uses())
    return {
        name: [owner for owner, profile in uses if profile == name]
        for name in sorted(config.profile_names)
    }


def _leaves(
    table: Mapping[str, Any], path: tuple[str, ...] = ()
) -> Iterator[tuple[tuple[str, ...], Any, bool]]:
    """Each value, and whether it adds to what is inherited."""
    for key, value in table.items():
        if isinstance(value, Mapping) and path != ("secrets",):
            yield from _leaves(value, (*path, key))
        elif isinstance(value, list) and (value or path != ("requests",)):
            yield from (((*path, key), one, True) for one in value)
        else:
            yield (*path, key), value, False


def _source(layer: Layer, path: tuple[str, ...]) -> str:
    if layer.document.source == BUILT_IN:
        return BUILT_IN
    return layer.document.where(("profiles", layer.profile, *path))

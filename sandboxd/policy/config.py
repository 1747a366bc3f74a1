"""The whole config: the user's file laid over the built-in one."""

import json
import tomllib
from collections.abc import Iterator, Mapping
from functools import cache, lru_cache
from importlib import resources
from itertools import islice
from typing import Any

from pydantic import Field, ValidationError

from sandboxd.errors import RequestError
from sandboxd.policy.clients import ClientName, ClientSettings, TrustSettings
from sandboxd.policy.daemon import DaemonSettings
from sandboxd.policy.document import Document
from sandboxd.policy.layers import Layer, merge
from sandboxd.policy.mistakes import explain, spell
from sandboxd.policy.paths import Anchors
from sandboxd.policy.profile import Profile
from sandboxd.policy.profiles import ProfileName, ProfileSettings
from sandboxd.policy.servers import ServerName, ServerSettings
from sandboxd.policy.settings import Mistake, Settings, shorten, suggest
from sandboxd.policy.tools import ToolName, ToolSettings

BUILT_IN = "built-in"
_MAX_MISTAKES = 50
_MAX_ANCESTORS = 32


class ConfigSettings(Settings):
    """sandboxd.toml"""

    daemon: DaemonSettings = Field(
        default_factory=DaemonSettings, description="Settings of the daemon as a whole."
    )
    profiles: dict[ProfileName, ProfileSettings] = Field(
        default={}, description="What a sandbox may reach and use."
    )
    tools: dict[ToolName, ToolSettings] = Field(
        default={}, description="Commands offered as MCP tools."
    )
    servers: dict[ServerName, ServerSettings] = Field(
        default={}, description="MCP servers that run in a sandbox."
    )
    clients: dict[ClientName, ClientSettings] = Field(default={}, description="Who may call what.")
    trust: TrustSettings = Field(
        default_factory=TrustSettings, description="How calls are governed, whoever makes them."
    )


@cache
def built_in() -> Mapping[str, Any]:
    return tomllib.loads(resources.files(__package__).joinpath("builtin.toml").read_text("utf-8"))


def parse(text: str, source: str) -> "Config":
    """Raises ConfigError. `source` names the file in messages."""
    document = Document(text, source)
    data = _with_built_in_tools(document.data)
    try:
        config = Config(document, ConfigSettings.model_validate(data))
    except ValidationError as error:
        mistakes = explain(error, ConfigSettings, data)
    else:
        mistakes = config.mistakes()
    if found := list(islice(mistakes, _MAX_MISTAKES)):
        raise document.error(found)
    return config


def _with_built_in_tools(data: dict[str, Any]) -> dict[str, Any]:
    """Key by key and no deeper, since a `command` must replace the built-in one, not add to it."""
    tools = data.get("tools", {})
    if not isinstance(tools, dict):
        return data
    tools = built_in()["tools"] | tools
    for name, base in built_in()["tools"].items():
        if isinstance(tools[name], dict):
            tools[name] = base | tools[name]
    return data | {"tools": tools}


class Config:
    """Never changes once parsed."""

    def __init__(self, document: Document, settings: ConfigSettings) -> None:
        self.document = document
        self.settings = settings
        self.daemon = settings.daemon
        # Only those that are enabled, so that no caller can forget to ask.
        self.tools: Mapping[str, ToolSettings] = {
            name: tool for name, tool in settings.tools.items() if tool.enabled
        }
        self._layers: dict[str, list[Layer]] = {}
        for source, data in ((BUILT_IN, built_in()), (document.source, document.data)):
            for name, values in data.get("profiles", {}).items():
                self._layers.setdefault(name, []).append(Layer(source, name, values))
        self._cached_profile = lru_cache(maxsize=1024)(self._profile)

    @property
    def profile_names(self) -> list[str]:
        return list(self._layers)

    def profile(
        self,
        name: str,
        *,
        home: str,
        project: str | None,
        extra: Mapping[str, Any] | None = None,
    ) -> Profile:
        """The effective profile, with `extra` as one more layer. Raises RequestError."""
        return self._cached_profile(name, home, project, json.dumps(dict(extra)) if extra else "{}")

    def layers(self, name: str) -> list[Layer]:
        """Everything that makes up a profile, from the built-in `default` upward."""
        return [layer for one in reversed(self._ancestry(name)) for layer in self._layers[one]]

    def _profile(self, name: str, home: str, project: str | None, extra_json: str) -> Profile:
        if name not in self._layers:
            raise RequestError(self._unknown_profile(name))
        extra = json.loads(extra_json)
        if "extends" in extra:
            raise RequestError("extends: only a profile in the config can extend another")
        _validate(extra)  # alone first, so that a message counts the caller's own entries
        merged = _validate(merge([*(layer.values for layer in self.layers(name)), extra]))
        return merged.effective(name, Anchors(home, project))

    def _parent(self, name: str) -> str | None:
        named = [
            layer.values["extends"] for layer in self._layers[name] if "extends" in layer.values
        ]
        return named[-1] if named else None if name == "default" else "default"

    def _ancestry(self, name: str) -> list[str]:
        chain = [name]
        while (parent := self._parent(chain[-1])) is not None:
            key = ("profiles", chain[-1], "extends")
            if parent not in self._layers:
                raise Mistake(key, self._unknown_profile(parent))
            if parent in chain:
                cycle = " -> ".join([*chain[chain.index(parent) :], parent])
                raise Mistake(("profiles", parent, "extends"), f"profiles form a cycle: {cycle}")
            if len(chain) > _MAX_ANCESTORS:
                raise Mistake(key, f"a profile may have at most {_MAX_ANCESTORS} ancestors")
            chain.append(parent)
        return chain

    def _unknown_profile(self, name: str) -> str:
        return f"unknown profile {shorten(name, 80)!r}{suggest(name, self._layers)}"

    def mistakes(self) -> Iterator[Mistake]:
        """What is wrong although each table is right by itself."""
        blamed = set()
        for name in self._layers:
            try:
                merged = merge(layer.values for layer in self.layers(name))
                ProfileSettings.model_validate(merged)
            except ValidationError as error:
                for one in explain(error, ProfileSettings, merged):
                    yield Mistake(("profiles", name, *one.key), f"with what it inherits, {one}")
            except Mistake as mistake:
                if mistake.key not in blamed:
                    blamed.add(mistake.key)
                    yield mistake
        for name, tool in self.settings.tools.items():
            if tool.profile not in self._layers:
                yield Mistake(("tools", name, "profile"), self._unknown_profile(tool.profile))
        for name, server in self.settings.servers.items():
            for key, profile in server.profile_references():
                if profile not in self._layers:
                    yield Mistake(("servers", name, *key), self._unknown_profile(profile))


def _validate(values: dict[str, Any]) -> ProfileSettings:
    try:
        return ProfileSettings.model_validate(values)
    except ValidationError as error:
        raise RequestError(spell(next(explain(error, ProfileSettings, values)))) from None

"""The whole config: the user's file laid over the built-in one."""

import json
from collections.abc import Iterator, Mapping, Sequence
from functools import cache, lru_cache
from importlib import resources
from itertools import islice
from typing import Any, NamedTuple

from pydantic import Field, ValidationError

from sandboxd.base.errors import RequestError
from sandboxd.base.text import shorten
from sandboxd.config.document import Document
from sandboxd.config.layers import Layer, merge
from sandboxd.config.paths import PathVariables
from sandboxd.config.sections.clients import ClientName, ClientSettings, TrustSettings
from sandboxd.config.sections.daemon import DaemonSettings
from sandboxd.config.sections.export import ExportSettings
from sandboxd.config.sections.fields import SettingError, Settings
from sandboxd.config.sections.listen import ListenSettings
from sandboxd.config.sections.profiles import ProfileName, ProfileSettings
from sandboxd.config.sections.proxy import ProxySettings
from sandboxd.config.sections.servers import ServerName, ServerSettings
from sandboxd.config.sections.tools import ToolName, ToolSettings
from sandboxd.config.validation_errors import explain, format_error
from sandboxd.parsing.suggestions import suggest
from sandboxd.policy.profile import Profile

BUILT_IN = "built-in"
# The user's table extends these. It replaces any other built-in profile, so that adding one in a
# release widens nobody's profile.
_ADJUSTABLE = ("default", "project")
_MAX_PROBLEMS = 50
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
    listen: ListenSettings | None = Field(
        default=None, description="Also serve callers on other machines, over TCP with TLS."
    )
    trust: TrustSettings = Field(
        default_factory=TrustSettings, description="Checks on every call, whoever makes it."
    )
    proxy: ProxySettings = Field(
        default_factory=ProxySettings, description="The company proxy that carries allowed traffic."
    )
    export: ExportSettings = Field(
        default_factory=ExportSettings, description="Where the audit record is sent as well."
    )


class SystemSettings(Settings):
    """A file beside the administrator's ceiling."""

    profiles: dict[ProfileName, ProfileSettings] = Field(default={})
    servers: dict[ServerName, ServerSettings] = Field(default={})


class ProfileUse(NamedTuple):
    """A place where a tool or a server names a profile."""

    owner: str  # "tools.NAME" or "servers.NAME"
    key: str  # the same, or "servers.NAME.tools.PATTERN"
    profile: str
    settings: ToolSettings | ServerSettings


@cache
def built_in() -> Document:
    text = resources.files(__package__).joinpath("builtin.toml").read_text("utf-8")
    return Document(text, BUILT_IN)


def parse(text: str, source: str, supplied: Sequence[Document] = ()) -> "Config":
    """Parses a config, plus the administrator's `supplied` files. Raises ConfigError."""
    document = Document(text, source)
    settings = document.validate(ConfigSettings, _with_built_in_tools(document.data))
    servers = dict(settings.servers)
    for one in supplied:
        servers |= one.validate(SystemSettings).servers
    config = Config(document, settings.model_copy(update={"servers": servers}), supplied)
    for one in (*supplied, document):
        if problems := list(islice(config.problems(one), _MAX_PROBLEMS)):
            raise one.error(problems)
    return config


def _with_built_in_tools(data: dict[str, Any]) -> dict[str, Any]:
    """Merges in the built-in tools, one level deep, so that a `command` replaces theirs."""
    tools = data.get("tools", {})
    if not isinstance(tools, dict):
        return data
    tools = built_in().data["tools"] | tools
    for name, base in built_in().data["tools"].items():
        if isinstance(tools[name], dict):
            tools[name] = base | tools[name]
    return data | {"tools": tools}


class Config:
    """A parsed and validated config. Immutable."""

    def __init__(
        self, document: Document, settings: ConfigSettings, supplied: Sequence[Document] = ()
    ) -> None:
        self.document = document
        self.supplied = supplied
        self.settings = settings
        self.daemon = settings.daemon
        # Only those that are enabled, so that no caller can forget to ask.
        self.tools: Mapping[str, ToolSettings] = {
            name: tool for name, tool in settings.tools.items() if tool.enabled
        }
        self._layers: dict[str, list[Layer]] = {}
        for one in (built_in(), *supplied, document):
            for name, values in one.data.get("profiles", {}).items():
                self._layers.setdefault(name, []).append(Layer(one, name, values))
        self._suppliers = {
            (section, name): one
            for one in reversed(supplied)
            for section, tables in one.data.items()
            for name in tables
        }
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

    def profile_uses(self) -> Iterator[ProfileUse]:
        """Every profile that an enabled tool, or any server, runs under."""
        for name, tool in self.tools.items():
            yield ProfileUse(f"tools.{name}", f"tools.{name}", tool.profile, tool)
        for name, server in self.settings.servers.items():
            owner = f"servers.{name}"
            for key, profile in server.profile_references():
                yield ProfileUse(owner, ".".join([owner, *map(str, key[:-1])]), profile, server)

    def profiles_by_image(self) -> dict[str, list[str]]:
        found: dict[str, list[str]] = {}
        for name in self._layers:
            values = merge(layer.values for layer in self.layers(name))
            if values.get("backend") == "container":
                found.setdefault(values["image"], []).append(name)
        return found

    def require_profile(self, name: str) -> None:
        if name not in self._layers:
            raise RequestError(self._unknown_profile(name))

    def layers(self, name: str) -> list[Layer]:
        """Everything that makes up a profile, from the built-in `default` upward."""
        layers: list[Layer] = []
        chain: list[str] = []
        supplied = False
        while True:
            # The user's tables cannot change an administrator's profile or what it extends.
            supplied |= ("profiles", name) in self._suppliers
            own = [
                layer
                for layer in self._layers.get(name, ())
                if not (supplied and layer.document is self.document)
            ]
            if name not in _ADJUSTABLE:
                del own[:-1]
            key = ("profiles", chain[-1] if chain else name, "extends")
            if not own:
                raise SettingError(key, self._unknown_profile(name))
            if name in chain:
                cycle = " -> ".join([*chain[chain.index(name) :], name])
                raise SettingError(("profiles", name, "extends"), f"profiles form a cycle: {cycle}")
            if len(chain) > _MAX_ANCESTORS:
                raise SettingError(key, f"a profile may have at most {_MAX_ANCESTORS} ancestors")
            layers[:0] = own
            chain.append(name)
            parents = [layer.values["extends"] for layer in own if "extends" in layer.values]
            if name == "default" and not parents:
                return layers
            name = parents[-1] if parents else "default"

    def _profile(self, name: str, home: str, project: str | None, extra_json: str) -> Profile:
        self.require_profile(name)
        extra = json.loads(extra_json)
        if "extends" in extra:
            raise RequestError("extends: only a profile in the config can extend another")
        _validate(extra)  # alone first, so that indexes in errors refer to the caller's entries
        merged = merge([*(layer.values for layer in self.layers(name)), extra])
        return _validate(merged, extra).effective(name, PathVariables(home, project))

    def _unknown_profile(self, name: str) -> str:
        if name in self._layers:
            return f"{name!r} is a user's profile, which a supplied one cannot extend"
        return f"unknown profile {shorten(name, 80)!r}{suggest(name, self._layers)}"

    def problems(self, document: Document) -> Iterator[SettingError]:
        """Checks one file's references between tables: profile names, cycles and name clashes."""
        taken = [
            SettingError((section, name), f"{owner.source} supplies this name; choose another")
            for section in ("profiles", "servers")
            for name in document.data.get(section, {})
            if (owner := self._suppliers.get((section, name), document)) is not document
        ]
        yield from taken
        reported = {problem.key for problem in taken}
        for name in document.data.get("profiles", {}):
            for problem in self._profile_problems(name, document):
                if problem.key not in reported:
                    reported.add(problem.key)
                    yield problem
        for name in document.data.get("tools", {}):
            if (profile := self.settings.tools[name].profile) not in self._layers:
                yield SettingError(("tools", name, "profile"), self._unknown_profile(profile))
        for name in document.data.get("clients", {}):
            for index, profile in enumerate(self.settings.clients[name].profiles):
                if profile not in self._layers:
                    where = ("clients", name, "profiles", index)
                    yield SettingError(where, self._unknown_profile(profile))
        for name in document.data.get("servers", {}):
            if ("servers", name) in reported:
                continue
            for key, profile in self.settings.servers[name].profile_references():
                if document is not self.document and ("profiles", profile) not in self._suppliers:
                    cause = f"must be a profile from these files, as users can change {profile!r}"
                    yield SettingError(("servers", name, *key), cause)
                elif profile not in self._layers:
                    yield SettingError(("servers", name, *key), self._unknown_profile(profile))

    def _profile_problems(self, name: str, document: Document) -> Iterator[SettingError]:
        try:
            merged = merge(layer.values for layer in self.layers(name))
        except SettingError as problem:
            yield problem
            return
        try:
            ProfileSettings.model_validate(merged).check_backend(document.data["profiles"][name])
        except ValidationError as error:
            for one in explain(error, ProfileSettings, merged):
                yield SettingError(("profiles", name, *one.key), f"with what it inherits, {one}")
        except SettingError as problem:
            yield SettingError(("profiles", name, *problem.key), str(problem))


def _validate(values: dict[str, Any], last: Mapping[str, Any] | None = None) -> ProfileSettings:
    """Validates a profile. If `values` are merged layers, `last` is the top one."""
    try:
        settings = ProfileSettings.model_validate(values)
        if last is not None:
            settings.check_backend(last)
    except ValidationError as error:
        raise RequestError(format_error(next(explain(error, ProfileSettings, values)))) from None
    except SettingError as problem:
        raise RequestError(format_error(problem)) from None
    return settings

"""The `[servers.NAME]` section: an unmodified MCP server, started here or reached at a URL."""

import re
from collections.abc import Iterator, Mapping
from fnmatch import fnmatchcase
from functools import cached_property
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from sandboxd.config.paths import ConfigPath, PathVariables
from sandboxd.config.sections.environment import Environment
from sandboxd.config.sections.fields import WORDS, Key, SettingError, Text, matching, name_of
from sandboxd.config.sections.gate import GateSettings
from sandboxd.config.sections.oauth import OAuthSettings, check_url
from sandboxd.config.sections.secrets import (
    AbsolutePath,
    HostnamePattern,
    SecretSettings,
    VariableName,
)
from sandboxd.parsing.hostnames import endpoint
from sandboxd.parsing.placeholders import Template
from sandboxd.parsing.units import Duration
from sandboxd.parsing.urls import Url

# Where a server with `state = true` finds its directory.
STATE_DIRECTORY = "/state"
_MAX_PREFIX = 24

Revision = Literal["2024-11-05", "2025-03-26", "2025-06-18", "2025-11-25", "2026-07-28"]


_PREFIX = matching(
    rf"[A-Za-z0-9_-]{{0,{_MAX_PREFIX}}}",
    f"to suit MCP hosts, a prefix is up to {_MAX_PREFIX} of A-Z, a-z, 0-9, '_' and '-'",
)
_URL = matching(
    r"https?://[^\s/]+(/\S*)?", "must be an address that starts with https:// or http://"
)
_WITHIN = matching(
    r"(?!(.*/)?\.\.?(/|$))[^/\0]+(/[^/\0]+)*/?", "must be a relative path without `.` or `..`"
)
ServerName = Annotated[str, name_of("server")]
_Words = Annotated[list[Text], WORDS]
_HeaderName = Annotated[str, matching(r"[\w!#$%&'*+.^`|~-]+", "{!r} cannot name a header")]
_HeaderValue = Annotated[str, matching(r"[^\0-\x1f\x7f]*", "must be one line of text")]

# The transport sets these itself.
OWN_HEADERS = frozenset(
    {"accept", "accept-encoding", "connection", "content-length", "content-type", "host"}
    | {"last-event-id", "mcp-method", "mcp-name", "mcp-protocol-version", "mcp-session-id"}
    | {"transfer-encoding"}
)
_ONLY_REMOTE = frozenset({"url", "transport", "headers", "oauth"})
_FOR_BOTH = frozenset(
    {"profile", "tools", "prefix", "secrets", "sampling", "projects", "revision", "enabled"}
    | {"startup_time", "parked_time", *GateSettings.model_fields}
)


class ServerToolSettings(GateSettings):
    profile: str | None = Field(
        default=None, description="The profile for this tool, in place of the server's."
    )


class ServerSettings(GateSettings):
    command: _Words = Field(
        default=[],
        description="The program and its arguments. Only `{project}` and a leading `~/` are filled "
        "in. Under a container profile it may be left out, to run the image's entry point.",
    )
    args: _Words = Field(
        default=[], description="More arguments, for `command` or for the image's entry point."
    )
    url: Annotated[str, AfterValidator(check_url)] | None = Field(
        default=None,
        description="The address of a remote server, in place of `command`. In its path and "
        "query, `{NAME}` stands for an entry of `secrets`.",
    )
    transport: Literal["http", "sse"] | None = Field(
        default=None,
        description="For `url`: Streamable HTTP, or the older HTTP+SSE. By default both are tried.",
    )
    headers: dict[_HeaderName, _HeaderValue] = Field(
        default={},
        description="For `url`: headers of every request. `{NAME}` stands for an entry of "
        "`secrets`.",
    )
    oauth: OAuthSettings = Field(
        default_factory=OAuthSettings, description="For `url`: how sandboxd logs in."
    )
    profile: str = Field(default="default", description="The profile that the server runs under.")
    tools: dict[str, ServerToolSettings] = Field(
        default={},
        description="Settings for some tools, by the server's own name for the tool or a pattern "
        "with `*`. One entry applies: the name's, or else the first pattern's that matches.",
    )
    lifetime: Literal["call", "connection"] = Field(
        default="call",
        description="How long one sandbox lasts. `connection` is for a server that keeps state "
        "in memory.",
    )
    prefix: Annotated[str, _PREFIX] | None = Field(
        default=None,
        description="What the names of its tools and prompts start with. By default the server's "
        'name and `_`; `""` keeps the names as they are.',
    )
    env: Environment = Field(default={}, description="Environment variables for this server alone.")
    secrets: dict[VariableName, SecretSettings] = Field(
        default={}, description="Credentials for this server alone, written as in a profile."
    )
    state: bool = Field(
        default=False,
        description=f"Provide `{STATE_DIRECTORY}`, a private directory that lasts between calls.",
    )
    ask_paths: bool = Field(
        default=False,
        description="Grant the paths that a call's arguments name: at once inside the project, and "
        "elsewhere after a yes. `~` and the working directory get the caller's paths.",
    )
    may_read: list[ConfigPath] = Field(
        default=[], description="With `ask_paths`: where a named path is readable with no question."
    )
    may_write: list[ConfigPath] = Field(
        default=[], description="With `ask_paths`: where a named path is writable with no question."
    )
    parallel: bool = Field(
        default=False,
        description="Let calls overlap even if they can write to the same files.",
    )
    saves_before_reply: bool | None = Field(
        default=None,
        description="The server finishes writing and sending before it replies, so it can be "
        "ended at once. By default as the server's recipe says, or else false.",
    )
    rereads_files: bool | None = Field(
        default=None,
        description="The server rereads its files in each call, so an instance that was started "
        "ahead is never out of date. By default as the server's recipe says, or else false.",
    )
    preload: bool | None = Field(
        default=None,
        description="Import a Python server's modules once, and start each instance from an image "
        "of that memory. By default, only the libraries of a server that is slow to start.",
    )
    sampling: bool = Field(
        default=False, description="Let the server put prompts to the host's model."
    )
    projects: list[AbsolutePath] = Field(
        default=[],
        description="Offer the server only to callers whose project is in one of these "
        "directories. By default it is offered everywhere.",
    )
    revision: Revision | None = Field(
        default=None,
        description="The MCP revision to open with. By default 2025-11-25, and 2026-07-28 if the "
        "server refuses that.",
    )
    full_start: bool = Field(
        default=False,
        description="A start that only lists its tools has the network and the write grants too, "
        "even if the client's `ask` covers its calls. For a server that needs them to start.",
    )
    startup_time: Duration = Field(
        default=30.0, description="How long the server may take to start and list what it offers."
    )
    parked_time: Duration = Field(
        default=600.0,
        description="How long an instance that was started ahead, or a remote session that no "
        "MCP host holds, waits for a call.",
    )
    registry: Annotated[str, _URL] | None = Field(
        default=None,
        description="Where `npx` or `uvx` downloads from. By default, what your npm, uv or pip "
        "configuration says.",
    )
    package_directory: AbsolutePath | None = Field(
        default=None,
        description="The directory in which npm or uv is asked where the package comes from. By "
        "default the profile's `workdir`, the one entry of `projects`, or the home directory.",
    )
    package_data: list[Annotated[str, _WITHIN]] = Field(
        default=[],
        description="Files that the server makes in its downloaded package, such as a log, by "
        "their paths beneath `/packages`. A directory ends in `/`. They are kept apart from it.",
    )
    download_network: list[HostnamePattern] = Field(
        default=["*"],
        description="Hostnames a download may reach besides its registry. If it is left out, "
        "`add` and `import` ask about each and record it here.",
    )
    enabled: bool = Field(default=True, description="Whether the server is offered.")

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        if self.url:
            self._check_remote(self.url)
        elif key := min(self.model_fields_set & _ONLY_REMOTE, default=None):
            raise SettingError((key,), "applies only to a server with a `url`")
        for pattern, tool in self.tools.items():
            if tool.profile is not None and self.lifetime == "connection":
                raise SettingError(
                    ("tools", pattern, "profile"),
                    'cannot hold under lifetime = "connection", where all tools share one sandbox',
                )
        return self

    def _check_remote(self, url: str) -> None:
        if key := min(self.model_fields_set - _ONLY_REMOTE - _FOR_BOTH, default=None):
            raise SettingError((key,), "does not apply to a server with a `url`")
        texts: dict[Key, str] = {("url",): url}
        for name, value in self.headers.items():
            if name.lower() in OWN_HEADERS or not name.isascii():
                raise SettingError(("headers", name), "is not a header that you can set")
            texts["headers", name] = value
        for where, text in texts.items():
            if "${" in text:
                raise SettingError(where, "write {NAME}, with no `$`, and add NAME to `secrets`")
            try:
                Template(text).check(self.secrets)
            except ValueError as error:
                raise SettingError(where, f"{error}; it must be an entry of `secrets`") from None
        for key, name in self.oauth.secret_references():
            if name not in self.secrets:
                raise SettingError(("oauth", key), "must be the name of an entry of `secrets`")
        for pattern, tool in self.tools.items():
            if tool.profile is not None:
                cause = "does not apply to a server with a `url`, whose tools share one session"
                raise SettingError(("tools", pattern, "profile"), cause)

    def profile_references(self) -> Iterator[tuple[Key, str]]:
        """Each profile that is named here, with the key that names it."""
        yield ("profile",), self.profile
        for pattern, tool in self.tools.items():
            if tool.profile is not None:
                yield ("tools", pattern, "profile"), tool.profile

    def for_tool(self, name: str) -> ServerToolSettings | None:
        """The settings for a tool, by the server's own name for it or by a pattern."""
        matching = (tool for pattern, tool in self.tools.items() if fnmatchcase(name, pattern))
        return self.tools.get(name) or next(matching, None)

    def prefix_for(self, name: str) -> str:
        if self.prefix is not None:
            return self.prefix
        return re.sub(r"\W", "_", name)[: _MAX_PREFIX - 1] + "_"

    @cached_property
    def layer(self) -> Mapping[str, Any]:
        """What this server adds to its profiles, as the `extra` of `Config.profile`."""
        layer = self.model_dump(include={"env", "secrets"}, exclude_unset=True)
        if self.url:
            url = Url.parse(self.url)
            layer["network"] = [endpoint(url.hostname, url.port)]
        return layer

    def argv(self, variables: PathVariables) -> list[str]:
        """The command with paths filled in. Its first word is "" for an image's entry point.

        A remote server's is its URL without the query, which is what a ceiling lists.
        """
        if self.url:
            return [(url := Url.parse(self.url)).origin + url.path]
        named = self.command and not self.command[0].startswith("-")
        return [
            _fill(word, variables) for word in ([] if named else [""]) + self.command + self.args
        ]


def _fill(word: str, variables: PathVariables) -> str:
    word = variables.fill_project(word)
    return variables.home + word[1:] if word.startswith("~/") else word

"""The schema of the administrator's ceiling."""

import shlex
from functools import cached_property
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from sandboxd.config import floors
from sandboxd.config.paths import ConfigPath
from sandboxd.config.sections.export import ExportSettings
from sandboxd.config.sections.fields import SettingError, Settings
from sandboxd.config.sections.limits import LimitSettings
from sandboxd.config.sections.network import NetworkSettings, RequestPattern
from sandboxd.config.sections.profiles import SyscallSettings
from sandboxd.config.sections.proxy import ProxySettings
from sandboxd.config.sections.rules import Rule
from sandboxd.config.sections.secrets import HostnamePattern
from sandboxd.policy.network import NetworkPolicy
from sandboxd.policy.secrets import Source

_WITH_READ = "Whether profiles may set it. If this is left out, they may unless `read` is set."


def _check_command(pattern: str) -> str:
    if not shlex.split(pattern):
        raise ValueError('must be the first words of a command, such as "uvx mcp-server-git"')
    return pattern


class GrantSettings(Settings):
    """Written like a profile. A key that is left out sets no bound."""

    read: list[ConfigPath] = Field(
        default=[], description="Where profiles may read or lay an overlay, besides `write`."
    )
    write: list[ConfigPath] = Field(
        default=[], description="Where profiles may write. Left out, wherever they may read."
    )
    deny_paths: list[ConfigPath] = Field(
        default=[], description="A profile whose grants reach one of these must deny it too."
    )
    network: list[HostnamePattern] = Field(default=[], description="What profiles may list there.")
    internal_hosts: list[HostnamePattern] = Field(
        default=[], description="With `network`: the names that may be marked as internal."
    )
    deny_network: list[HostnamePattern] = Field(
        default=[], description="A profile that could reach one of these must deny it too."
    )
    requests: dict[HostnamePattern, list[RequestPattern]] = Field(
        default={},
        description="A profile that reaches one of these must limit it at least as far.",
    )
    syscalls: SyscallSettings = Field(
        default_factory=SyscallSettings, description="What profiles may allow, and must deny."
    )
    limits: LimitSettings = Field(default_factory=LimitSettings, description="The highest limits.")
    toolchains: bool = Field(
        default=True, description="Whether profiles may set it, to read what `PATH` leads to."
    )
    git_identity: bool = Field(default=True, description="Whether profiles may set it.")
    cache: bool = Field(default=True, description="Whether profiles may set it.")
    repository: bool = Field(
        default=True, description="Whether profiles may set it. It adds no grant beyond these."
    )
    ssh_agent: bool = Field(default=False, description=_WITH_READ)
    gpg_agent: bool = Field(default=False, description=_WITH_READ)
    publish: bool = Field(
        default=False,
        description="Whether profiles may set it. If this is left out, they may unless `network` "
        "is set.",
    )
    ask_network: bool = Field(
        default=True, description="Whether profiles may set it. `network` bounds the answers."
    )
    show_secrets: bool = Field(default=False, description="Whether profiles may set it.")
    write_auto_run: bool = Field(default=False, description="Whether profiles may set it.")

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        if {"internal_hosts", "network"} & self.model_fields_set == {"internal_hosts"}:
            raise SettingError(("internal_hosts",), "bounds nothing unless `network` is set too")
        return self

    @cached_property
    def network_policy(self) -> NetworkPolicy:
        keys = {"network", "internal_hosts", "deny_network", "requests"}
        return NetworkSettings.model_construct(**self.model_dump(include=keys)).network_policy()


class CeilingSettings(Settings):
    """/etc/sandboxd/ceiling.toml"""

    servers: list[Annotated[str, AfterValidator(_check_command)]] | None = Field(
        default=None,
        description="The servers that may run, by the first words of their command. `*` stays "
        "within a word and a path's segment. An image's entry point goes by the image's name.",
    )
    images: list[str] | None = Field(
        default=None, description="The images that may run, as patterns like those of `servers`."
    )
    backends: list[Literal["process", "container", "landlock"]] | None = Field(
        default=None, description="The back ends that may be used."
    )
    secret_sources: list[Source] | None = Field(
        default=None, description="Where secrets may come from."
    )
    preload: bool = Field(default=True, description="Whether code may be preloaded in a template.")
    run: bool = Field(
        default=True, description="Whether `sandboxd run` and sandboxed functions may be used."
    )
    lasting_shell: bool = Field(default=True, description="Whether a shell may outlast a call.")
    listen: bool = Field(default=True, description="Whether calls may come over TCP.")
    remote_servers: bool = Field(default=True, description="Whether a server may have a `url`.")
    ask_paths: bool = Field(
        default=True, description="Whether servers may set it. `[grants]` bounds the answers."
    )
    sampling: bool = Field(default=True, description="Whether servers may set it.")
    ask: list[Rule] = Field(
        default=[], description="What always needs approval, written like a client's `ask`."
    )
    grants: GrantSettings = Field(
        default_factory=GrantSettings, description="The most that any profile may grant."
    )
    trust: floors.TrustFloors = Field(
        default_factory=floors.TrustFloors, description="Floors for `[trust]` and approvals."
    )
    daemon: floors.DaemonFloors = Field(
        default_factory=floors.DaemonFloors, description="Floors for `[daemon]`."
    )
    proxy: ProxySettings | None = Field(
        default=None, description="Replaces `[proxy]`, and the daemon's proxy variables."
    )
    export: ExportSettings = Field(
        default_factory=ExportSettings, description="An export that no config can turn off."
    )

    @model_validator(mode="after")
    def _check_proxy(self) -> Self:
        if self.proxy and self.proxy.url is None:
            raise SettingError(("proxy",), 'needs `url`; write url = "" for no proxy')
        return self

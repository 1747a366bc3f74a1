"""The ceiling's `[trust]`, `[daemon]` and `[proxy]`. A laxer setting is replaced, not refused."""

from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

from pydantic import Field

from sandboxd.config.config import ConfigSettings
from sandboxd.config.sections.fields import Settings
from sandboxd.config.sections.proxy import ProxySettings
from sandboxd.config.toml_writer import toml_value
from sandboxd.parsing.units import Duration, Retention, Size, format_duration, format_size

# From laxest to strictest.
COMBINATIONS = ("off", "flag", "ask_per_host", "ask", "deny")
CGROUPS = ("off", "auto", "required")


class TrustFloors(Settings):
    combination: Literal["flag", "ask_per_host", "ask", "deny"] | None = Field(
        default=None, description="The laxest `trust.combination`; they are listed laxest first."
    )
    approval_expires: Duration | None = Field(
        default=None, description="The longest that an answer waits for its use."
    )
    approve_in: Literal["host", "terminal"] = Field(
        default="host", description="With `terminal`, no MCP host's answer counts as an approval."
    )
    remember: bool = Field(
        default=True, description="Whether one answer may approve a tool's later calls."
    )
    unpinned: bool = Field(default=True, description="Whether servers may be exempt from pins.")
    issuers: list[str] | None = Field(
        default=None, description="The issuers that `trust.oauth` may name."
    )


class DaemonFloors(Settings):
    audit_max_age: Retention | None = Field(
        default=None, description="The shortest time for which audit records are kept."
    )
    audit_max_size: Size | None = Field(
        default=None,
        description="The least room for the audit record. With `audit_max_age`, 1GiB by default.",
    )
    changes_max_age: Retention | None = Field(
        default=None, description="The shortest time for which change sets are kept."
    )
    cgroups: Literal["auto", "required"] | None = Field(
        default=None, description="The laxest `daemon.cgroups`."
    )
    max_landlock_abi: bool = Field(
        default=True, description="Whether a config may give up Landlock features."
    )
    engines: list[str] | None = Field(
        default=None, description="The sockets that `daemon.engine` may name."
    )

    @property
    def least_size(self) -> int:
        """A small store would undo the floor on age."""
        return self.audit_max_size or (1024**3 if self.audit_max_age else 0)


class Override(NamedTuple):
    section: str
    key: str
    value: Any

    def __str__(self) -> str:
        value = self.value
        if self.key in ("url", "oauth", "engine", "max_landlock_abi"):  # a URL may hold a password
            return f"{self.section}.{self.key} is {'ignored' if value is None else 'replaced'}"
        if isinstance(value, int | float):
            value = format_size(int(value)) if "size" in self.key else format_duration(value)
        return f"{self.section}.{self.key} is {toml_value(value)}"


def overrides(
    settings: ConfigSettings, trust: TrustFloors, daemon: DaemonFloors, proxy: ProxySettings | None
) -> Iterator[Override]:
    """Each setting that is laxer than its floor, with the value that takes its place."""
    own = settings.trust
    if COMBINATIONS.index(trust.combination or "off") > COMBINATIONS.index(own.combination):
        yield Override("trust", "combination", trust.combination)
    if trust.approval_expires and own.approval_expires > trust.approval_expires:
        yield Override("trust", "approval_expires", trust.approval_expires)
    if own.unpinned and not trust.unpinned:
        yield Override("trust", "unpinned", [])
    if own.oauth and trust.issuers is not None and own.oauth.issuer not in trust.issuers:
        yield Override("trust", "oauth", None)
    for key, least in (
        ("audit_max_age", daemon.audit_max_age),
        ("audit_max_size", daemon.least_size),
        ("changes_max_age", daemon.changes_max_age),
    ):
        if least and getattr(settings.daemon, key) < least:
            yield Override("daemon", key, least)
    if CGROUPS.index(daemon.cgroups or "off") > CGROUPS.index(settings.daemon.cgroups):
        yield Override("daemon", "cgroups", daemon.cgroups)
    if settings.daemon.max_landlock_abi and not daemon.max_landlock_abi:
        yield Override("daemon", "max_landlock_abi", None)
    if daemon.engines is not None and settings.daemon.engine not in daemon.engines:
        # Left unset, DOCKER_HOST would choose.
        yield Override("daemon", "engine", daemon.engines[0] if daemon.engines else "/dev/null")
    for key in ("url", "bypass") if proxy else ():
        if getattr(settings.proxy, key) != getattr(proxy, key):
            yield Override("proxy", key, getattr(proxy, key))


def applied(settings: ConfigSettings, changes: list[Override]) -> ConfigSettings:
    for section, key, value in changes:
        table = getattr(settings, section).model_copy(update={key: value})
        settings = settings.model_copy(update={section: table})
    return settings

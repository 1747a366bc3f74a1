"""A profile as it is enforced: inheritance applied, `~` and `{project}` filled in."""

from dataclasses import dataclass, field, replace
from typing import Literal

from sandboxd.parsing.units import format_duration, format_size
from sandboxd.policy.deny_patterns import Pattern
from sandboxd.policy.network import NetworkPolicy

PATH_LISTS = ("read", "write", "overlay", "inputs", "deny_paths")


@dataclass(frozen=True)
class Limits:
    """Times are in seconds and sizes in bytes."""

    time: float
    cpu_time: float
    memory: int
    processes: int
    scratch: int
    output: int
    net_sent: int | None = None


@dataclass(frozen=True)
class Profile:
    """Hashable: equal profiles share a pool. Paths are absolute, with links not yet followed."""

    name: str
    limits: Limits
    backend: Literal["process", "container", "landlock"] = "process"
    image: str | None = None
    project: str | None = None  # set only if the profile depends on it
    read: tuple[str, ...] = ()
    write: tuple[str, ...] = ()
    overlay: tuple[str, ...] = ()
    pending: tuple[str, ...] = ()  # the change sets that show through `overlay`, oldest first
    inputs: tuple[str, ...] = ()  # a sandboxed function may be handed single files from these
    deny_paths: tuple[str, ...] = ()
    deny_patterns: tuple[Pattern, ...] = ()  # the entries of `deny_paths` that are no plain paths
    workdir: str = "/scratch"
    env: tuple[tuple[str, str], ...] = ()
    network: NetworkPolicy = field(default_factory=NetworkPolicy)
    publish: tuple[tuple[int, int], ...] = ()  # ports: on the machine's loopback, and inside
    allow_syscalls: frozenset[str] = frozenset()
    deny_syscalls: frozenset[str] = frozenset()
    toolchains: bool = False  # what the caller's PATH leads to is readable
    git_identity: bool = False  # the user's git settings apply, without credentials
    write_auto_run: bool = False  # no supervisor holds back changes to auto-run files
    show_secrets: bool = False  # a project's `.env` and the like are not hidden
    cache: bool = False  # a private cache directory lasts between calls
    repository: bool = False  # a grant of the project covers the git repository around it
    ssh_agent: bool = False  # the caller's SSH agent signs for the tool
    gpg_agent: bool = False  # and so does the user's GnuPG agent

    def without_answers(self) -> "Profile":
        """The key for a kept sandbox. Saving an answer about a host does not change it."""
        return replace(self, network=self.network.without_answers()) if self.network.asks else self

    def is_kept_by(self, newer: "Profile") -> bool:
        """Whether a sandbox with this profile may stay once the config gives `newer`."""
        same_otherwise = replace(newer, network=self.network) == self
        return same_otherwise and self.network.is_kept_by(newer.network)


def format_limit(name: str, value: float | None) -> str:
    """Formats a limit's value as the config writes it."""
    if value is None:
        return "unlimited"
    if name == "processes":
        return str(value)
    return format_duration(value) if name.endswith("time") else format_size(int(value))

"""What a caller asks a sandbox to be."""

from dataclasses import dataclass
from functools import lru_cache

from sandboxd.base.caller_environment import Variables, to_send
from sandboxd.policy.profile import Profile
from sandboxd.sandbox.config_snapshot import ConfigSnapshot


@dataclass(frozen=True)
class Mount:
    """One of sandboxd's own directories, shown at a top-level `target`."""

    source: str
    target: str
    writable: bool


@dataclass(frozen=True)
class Preload:
    """Resume a memory image of an interpreter that has done a Python program's imports."""

    name: str  # for `status`
    command: tuple[str, ...]  # what will be started; `start` may add arguments at its end
    modules: tuple[str, ...] = ()  # besides those at the top of the program's main file
    env: Variables = ()  # what `start` will add
    is_automatic: bool = False  # nobody asked for it, so it must change nothing but the speed


@dataclass(frozen=True)
class Spec:
    snapshot: ConfigSnapshot
    profile: Profile
    program: str  # whose runtime is needed; "" is an image's entry point
    search_path: str = ""  # the caller's PATH
    client: str = ""  # a lasting cache is kept for each
    mounts: tuple[Mount, ...] = ()
    inputs: tuple[str, ...] = ()  # grants that were checked as plain files, and must still be
    observed: frozenset[str] = frozenset()  # allowed syscalls that the daemon wants to see
    explain: bool = False  # name refused files; needs the file syscalls to be `observed`
    preload: Preload | None = None
    environment: Variables = ()  # the caller's, as far as the profile has a use for them
    # Directories of its own at the user's paths, the home among them, and where each is kept.
    private: tuple[tuple[str, str | None], ...] = ()


def variables_for(profile: Profile, sent: Variables) -> Variables:
    """Callers that differ only in the rest share plans and parked sandboxes."""
    has_use = profile.toolchains or profile.git_identity or profile.ssh_agent or profile.gpg_agent
    return _understood(sent) if has_use else ()


@lru_cache(maxsize=64)
def _understood(sent: Variables) -> Variables:
    return tuple(to_send(dict(sent)).items())

"""What a caller asks a sandbox to be."""

from dataclasses import dataclass

from sandboxd.policy.profile import Profile


@dataclass(frozen=True)
class Mount:
    """One of sandboxd's own directories, shown at a top-level `target`."""

    source: str
    target: str
    writable: bool


@dataclass(frozen=True)
class Spec:
    profile: Profile
    program: str  # whose runtime is needed; "" is an image's entry point
    search_path: str = ""  # the caller's PATH
    client: str = ""  # a lasting cache is kept for each
    mounts: tuple[Mount, ...] = ()
    explain: bool = False

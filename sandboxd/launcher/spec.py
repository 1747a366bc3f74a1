"""What the daemon asks for. Every decision has been made: the launcher only carries them out."""

from __future__ import annotations

from typing import Literal, NotRequired, TypedDict

Access = Literal["read", "write", "device"]


class User(TypedDict):
    uid: int
    gid: int
    host_uid: int
    host_gid: int


class Bind(TypedDict):
    target: str
    # "host": the host's `source`. "blank": the target as it was in the empty root, which makes a
    # mask or scratch space. "same": what earlier binds put at the target, with other rights.
    origin: Literal["host", "blank", "same"]
    source: str
    access: Access
    mode: int  # the file type, as in st_mode
    identity: tuple[int, int] | None  # the device and inode that the daemon decided about
    owner: tuple[int, int] | None  # under a root daemon, whose files become the tool's
    overlay: NotRequired[str]  # mount options, which lack only the lowest layer: `source`


class LaunchSpec(TypedDict):
    user: User
    directories: list[str]  # parents first
    links: dict[str, str]
    files: dict[str, bytes]
    binds: list[Bind]  # outermost first
    scratch_bytes: int
    ports: list[int]
    rlimits: dict[int, tuple[int, int]]
    landlock_abi: int
    filter: bytes
    template: bool  # it will build sandboxes inside itself

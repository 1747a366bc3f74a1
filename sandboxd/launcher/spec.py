"""The description of a sandbox that the daemon sends to the launcher, and its wire format.

It is a sequence of fields, each a 32-bit little-endian length, that many bytes, and a NUL. Numbers
are decimal text. A list is a count and its items; an optional pair is a list of no pair or one.

    UID GID HOST_UID HOST_GID IS_SUPERVISED TMPFS_OPTIONS
    LANDLOCK_HANDLED LANDLOCK_NETWORK LANDLOCK_SCOPED BPF_FILTER
    directories   PATH
    files         PATH MODE CONTENT
    links         PATH DESTINATION
    binds         TARGET ORIGIN SOURCE MOUNT_ATTRIBUTES OVERLAY [DEVICE INODE] [UID GID]
    rules         PATH LANDLOCK_RIGHTS
    ports         NUMBER
    rlimits       RESOURCE SOFT HARD
    traced        NUMBER ARGUMENT KIND HAS_DIRECTORY FLAGS_ARGUMENT MASK FOLLOWS_IF_SET
    SECOND_FILTER HIDES_FILES MAX_THREADS
"""

from __future__ import annotations

import os
import stat
from collections.abc import Iterable, Iterator
from typing import Literal, TypedDict, get_args

from . import landlock
from .linux import MOUNT_ATTR_NODEV, MOUNT_ATTR_NOSUID, MOUNT_ATTR_RDONLY

LAYERS = "/.layers"  # where the change sets are, for as long as overlays are being mounted

# "supervised" is writable too, but Landlock leaves all changes there to the supervisor.
Access = Literal["read", "write", "supervised", "device"]
# "host": the machine's `source`. "blank": the target as it was in the empty root, which makes a
# mask or scratch space. "same": what earlier binds put at the target, with other rights.
Origin = Literal["host", "blank", "same"]
_Field = str | bytes | int

_PAGE = os.sysconf("SC_PAGESIZE")
_ATTRIBUTES = {
    "read": MOUNT_ATTR_NOSUID | MOUNT_ATTR_NODEV | MOUNT_ATTR_RDONLY,
    "write": MOUNT_ATTR_NOSUID | MOUNT_ATTR_NODEV,
    "supervised": MOUNT_ATTR_NOSUID | MOUNT_ATTR_NODEV,
    # A device can be written through a read-only mount, but its mode and times cannot.
    "device": MOUNT_ATTR_NOSUID | MOUNT_ATTR_RDONLY,
}


class User(TypedDict):
    uid: int
    gid: int
    host_uid: int
    host_gid: int


class Bind(TypedDict):
    target: str
    origin: Origin
    source: str
    access: Access
    mode: int  # the file type, as in st_mode
    identity: tuple[int, int] | None  # the device and inode that must be found there
    owner: tuple[int, int] | None  # under a root daemon, whose files become the tool's
    overlay: str  # overlayfs options, to which `source` is added as the lowest layer; or empty


class Tracing(TypedDict):
    """For a sandbox without namespaces."""

    rules: list[tuple[str, int]]  # Landlock's, on the machine's paths
    syscalls: list[tuple[int, ...]]
    second_filter: bytes
    hides_files: bool
    max_threads: int


_UNTRACED = Tracing(rules=[], syscalls=[], second_filter=b"", hides_files=False, max_threads=0)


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
    tracing: Tracing | None


def is_foreign(user: User) -> bool:
    """Whether the tool is another user than the daemon, as it is under root."""
    return user["host_uid"] != os.geteuid()


def encode(spec: LaunchSpec) -> bytes:
    user, binds, abi = spec["user"], spec["binds"], spec["landlock_abi"]
    files = [(path, 0o644, content) for path, content in spec["files"].items()]
    # Mount points for files. With no permissions, they also serve as masks.
    files += (
        (bind["target"], 0, b"")
        for bind in binds
        if bind["origin"] != "same"
        and not (stat.S_ISDIR(bind["mode"]) or bind["target"] in spec["files"])
    )
    rules = landlock.rules(abi, (bind for bind in binds if bind["target"] != LAYERS))
    tracing, network = spec["tracing"] or _UNTRACED, landlock.network(abi) * bool(spec["tracing"])
    fields: list[_Field] = [
        *(user["uid"], user["gid"], user["host_uid"], user["host_gid"]),
        any(bind["access"] == "supervised" for bind in binds),
        *(_tmpfs_options(spec), landlock.handled(abi), network, landlock.scoped(abi)),
        spec["filter"],
        *_list(zip(spec["directories"])),
        *_list(files),
        *_list(spec["links"].items()),
        *_list(map(_bind, binds)),
        *_list(tracing["rules"] or rules.items()),
        *_list(zip(spec["ports"])),
        *_list((resource, *limits) for resource, limits in spec["rlimits"].items()),
        *_list(tracing["syscalls"]),
        *(tracing["second_filter"], tracing["hides_files"], tracing["max_threads"]),
    ]
    encoded = (b"%d" % one if isinstance(one, int) else os.fsencode(one) for one in fields)
    return b"".join(len(one).to_bytes(4, "little") + one + b"\0" for one in encoded)


def _list(items: Iterable[Iterable[_Field]]) -> list[_Field]:
    listed = list(items)
    return [len(listed), *(field for item in listed for field in item)]


def _bind(bind: Bind) -> Iterator[_Field]:
    yield from (bind["target"], get_args(Origin).index(bind["origin"]), bind["source"])
    yield from (_ATTRIBUTES["read" if bind["overlay"] else bind["access"]], bind["overlay"])
    yield from _list(filter(None, [bind["identity"]]))
    yield from _list(filter(None, [bind["owner"]]))


def _tmpfs_options(spec: LaunchSpec) -> str:
    """One tmpfs holds the root and the scratch space, which gets its whole limit besides."""
    room = spec["scratch_bytes"]
    size = room + sum(-(-len(content) // _PAGE) * _PAGE for content in spec["files"].values())
    names = sum(len(spec[kind]) for kind in ("directories", "links", "files", "binds"))
    return f"mode=0755,size={size},nr_inodes={names + 1024 + room // 1024}"

"""The description of a sandbox that the daemon sends to the launcher, and its wire format.

It is a sequence of fields, each a 32-bit little-endian length and that many bytes. Numbers are
decimal text, and a missing pair is two empty fields. A record is a keyword and its fields:

    sandbox    UID GID HOST_UID HOST_GID SCRATCH_BYTES LANDLOCK_ABI IS_TEMPLATE BPF_FILTER  (first)
    directory  PATH
    link       PATH DESTINATION
    file       PATH CONTENT
    bind       TARGET ORIGIN SOURCE ACCESS FILE_TYPE DEVICE INODE OWNER_UID OWNER_GID OVERLAY
    port       NUMBER
    rlimit     RESOURCE SOFT HARD
"""

from __future__ import annotations

import os
from collections.abc import Iterator
from typing import Literal, TypedDict, cast

# "supervised" is writable too, but Landlock leaves all changes there to the supervisor.
Access = Literal["read", "write", "supervised", "device"]
# "host": the machine's `source`. "blank": the target as it was in the empty root, which makes a
# mask or scratch space. "same": what earlier binds put at the target, with other rights.
Origin = Literal["host", "blank", "same"]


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


def encode(spec: LaunchSpec) -> bytes:
    user = spec["user"]
    fields: list[str | bytes | int] = [
        *("sandbox", user["uid"], user["gid"], user["host_uid"], user["host_gid"]),
        *(spec["scratch_bytes"], spec["landlock_abi"], int(spec["template"]), spec["filter"]),
    ]
    for path in spec["directories"]:
        fields += "directory", path
    for link in spec["links"].items():
        fields += "link", *link
    for file in spec["files"].items():
        fields += "file", *file
    for bind in spec["binds"]:
        fields += "bind", bind["target"], bind["origin"], bind["source"], bind["access"]
        fields += bind["mode"], *(bind["identity"] or ("", "")), *(bind["owner"] or ("", ""))
        fields.append(bind["overlay"])
    for port in spec["ports"]:
        fields += "port", port
    for resource, limits in spec["rlimits"].items():
        fields += "rlimit", resource, *limits
    encoded = (b"%d" % one if isinstance(one, int) else os.fsencode(one) for one in fields)
    return b"".join(len(one).to_bytes(4, "little") + one for one in encoded)


def decode(payload: bytes) -> LaunchSpec:
    fields = _fields(payload)

    def text() -> str:
        return os.fsdecode(next(fields))

    def number() -> int:
        return int(next(fields))

    def pair() -> tuple[int, int] | None:
        first, second = next(fields), next(fields)
        return (int(first), int(second)) if first else None

    next(fields)
    spec = LaunchSpec(
        user=User(uid=number(), gid=number(), host_uid=number(), host_gid=number()),
        scratch_bytes=number(),
        landlock_abi=number(),
        template=bool(number()),
        filter=next(fields),
        directories=[],
        links={},
        files={},
        binds=[],
        ports=[],
        rlimits={},
    )
    for keyword in fields:
        match keyword:
            case b"directory":
                spec["directories"].append(text())
            case b"link":
                spec["links"] |= {text(): text()}
            case b"file":
                spec["files"] |= {text(): next(fields)}
            case b"bind":
                bind = Bind(
                    target=text(),
                    origin=cast(Origin, text()),
                    source=text(),
                    access=cast(Access, text()),
                    mode=number(),
                    identity=pair(),
                    owner=pair(),
                    overlay=text(),
                )
                spec["binds"].append(bind)
            case b"port":
                spec["ports"].append(number())
            case b"rlimit":
                spec["rlimits"] |= {number(): (number(), number())}
            case _:
                raise ValueError(f"unknown record {keyword!r}")
    return spec


def _fields(payload: bytes) -> Iterator[bytes]:
    end = 0
    while end < len(payload):
        start = end + 4
        end = start + int.from_bytes(payload[end:start], "little")
        yield payload[start:end]

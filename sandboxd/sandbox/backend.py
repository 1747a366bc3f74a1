"""What a back end gives the rest: a plan, and the handles of a sandbox built from it."""

import os
import socket
from collections.abc import Awaitable, Callable, Hashable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, ExitStack
from dataclasses import dataclass, field
from typing import NamedTuple

from sandboxd.base.errors import HostError
from sandboxd.changes.store import UpperLayers
from sandboxd.egress.gateway import Listeners
from sandboxd.sandbox.mounts.plan import MountPlan
from sandboxd.sandbox.pipes import Reader, Writer
from sandboxd.sandbox.scratch import Scratch
from sandboxd.sandbox.spec import Spec
from sandboxd.sandbox.usage.disks import Disk
from sandboxd.sandbox.usage.meter import Meter


class Interrupted(HostError):
    """The machine changed under a sandbox that was being built. A new plan may well succeed."""


class Streams(NamedTuple):
    stdin: Writer
    stdout: Reader
    stderr: Reader

    @classmethod
    def open(cls, stack: ExitStack, owner: tuple[int, int]) -> tuple["Streams", list[int]]:
        """`stack` closes the daemon's ends. The tool's ends are the caller's to close."""
        theirs: list[int] = []
        ours = []
        try:
            for reads in (False, True, True):
                read, write = os.pipe()
                theirs.append(write if reads else read)
                ours.append(Reader(read) if reads else Writer(write))
                stack.callback(ours[-1].close)
                if owner[0] != os.geteuid():
                    os.fchown(read, *owner)  # or /dev/stdout would not open
        except OSError:
            for fd in theirs:
                os.close(fd)
            raise
        return cls(*ours), theirs  # type: ignore[arg-type]


class Entrance(NamedTuple):
    """How a supervisor gets at a sandbox's files."""

    root: int
    mount_namespace: int | None  # if it may enter that, and mount there
    uid: int  # the tool's: in that namespace, or else on the machine
    gid: int
    masks: str = ""  # without that namespace: the directory beneath which their sources are
    # Reaches the process that is to be its supervisor, if that is running already.
    ask: Callable[[bytes, Sequence[int]], None] | None = None


@dataclass(frozen=True)
class SandboxHandles:
    """A sandbox that is built and parked. `launcher/protocol.py` has its sockets' packets."""

    control: socket.socket
    start: socket.socket
    streams: Streams
    scratch: Scratch
    listeners: Listeners
    syscalls: int | None  # the seccomp listener
    meter: Meter
    layers: tuple[str, ...]
    parked_rss_bytes: int = 0  # PID 1's size, which the kernel's figure for the tool starts from
    pidfd: int | None = None  # of PID 1, where the daemon may signal it
    proc: int | None = None  # its /proc
    entrance: Entrance | None = None
    disks: list[Disk] = field(default_factory=list)  # the machine's, that it can write to
    draft: UpperLayers | None = None  # where writes under `overlay` go
    missing_caches: Mapping[str, str] = field(default_factory=dict)  # the user's; why, and a fix
    loopback: str = "127.0.0.1"  # where its TCP listeners are
    backend: str | None = None  # if not the one that the profile names
    lost: str = "the sandbox was lost"  # said if its PID 1 goes away
    released: Callable[[], None] = lambda: None  # told as soon as its user is done with it


@dataclass(frozen=True)
class Plan:
    spec: Spec
    mount_plan: MountPlan
    key: Hashable  # plans with equal keys can use each other's parked sandboxes
    build: Callable[[], AbstractAsyncContextManager[SandboxHandles]]
    is_current: Callable[[], bool]
    environment: Mapping[str, str] = field(default_factory=dict)  # beneath the profile's own
    workdir: str = "/scratch"
    command: Callable[[Sequence[bytes]], Sequence[bytes]] = lambda argv: argv
    guards_sockets: bool = False  # Landlock cannot, so the daemon makes its connections
    is_best: Callable[[], bool] = lambda: True  # false once a quicker plan could be made
    settle: Callable[[], Awaitable[None]] | None = None  # awaited before each use

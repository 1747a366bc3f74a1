"""Asks the launcher for one sandbox, and destroys it afterwards."""

import os
import signal
import socket
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import ExitStack, asynccontextmanager, suppress
from functools import partial
from typing import NamedTuple

import anyio

from sandboxd.base.errors import HostError
from sandboxd.egress.gateway import Listeners
from sandboxd.launcher import linux
from sandboxd.launcher.spec import LaunchSpec, encode
from sandboxd.policy.profile import Limits
from sandboxd.sandbox.backend import Entrance, SandboxHandles, Streams
from sandboxd.sandbox.mounts.plan import tool_user
from sandboxd.sandbox.native.cgroups import Cgroups
from sandboxd.sandbox.native.launcher_client import expect, packet_pair
from sandboxd.sandbox.native.proc_meter import ProcMeter
from sandboxd.sandbox.scratch import Scratch
from sandboxd.sandbox.usage.disks import open_disks
from sandboxd.sandbox.usage.meter import Meter

BUILD_SECONDS = 60
_BUILDS_AT_ONCE = 16  # the launcher's socket must never fill


class Launch(NamedTuple):
    """A LaunchSpec, encoded once for all the sandboxes that are built from it."""

    payload: bytes
    is_supervised: bool
    writes_to_machine: bool

    @classmethod
    def of(cls, spec: LaunchSpec) -> "Launch":
        writable = [bind for bind in spec["binds"] if bind["access"] in ("write", "supervised")]
        return cls(
            encode(spec),
            any(bind["access"] == "supervised" for bind in writable),
            any(bind["origin"] != "blank" for bind in writable),
        )


class Builder:
    def __init__(self, ask: Callable[[bytes, Sequence[int]], None], layers: tuple[str, ...]):
        self._ask, self.layers = ask, layers
        self._building = anyio.Semaphore(_BUILDS_AT_ONCE, fast_acquire=True)
        user = self._user = tool_user()
        self._owner = user["host_uid"], user["host_gid"]

    @asynccontextmanager
    async def build(
        self, launch: Launch, limits: Limits, cgroups: Cgroups | None
    ) -> AsyncIterator[SandboxHandles]:
        """On leaving, every process of the sandbox is dead and its cgroup is gone."""
        pidfd = None
        with ExitStack() as last:
            try:
                # Closed before PID 1 ends: whoever lets go of a mount last waits for the kernel.
                with ExitStack() as ours:
                    async with self._building:
                        meter, cgroup_fds = (
                            last.enter_context(cgroups.make(limits)) if cgroups else (None, [])
                        )
                        channels = self._request(launch.payload, cgroup_fds, ours)
                        numbers, fds = await until_ready(channels[0], ours)
                    pidfd = os.dup(fds[0])
                    last.callback(os.close, pidfd)
                    yield self._handles(launch, limits, meter, channels, numbers, fds, ours)
            finally:
                if pidfd is not None:
                    await _destroy(pidfd)

    def _handles(
        self,
        launch: Launch,
        limits: Limits,
        meter: Meter | None,
        channels: tuple[socket.socket, socket.socket, Streams],
        numbers: list[int],
        fds: list[int],
        stack: ExitStack,
    ) -> SandboxHandles:
        """From the "ready" packet, as `launcher/protocol.py` describes it."""
        (ports, rss_kib), (pidfd, *fds) = numbers, fds
        ipc, fds = ([], fds) if meter else (fds[:3], fds[3:])
        entrance = None
        if launch.is_supervised:
            entrance = Entrance(fds.pop(2), fds.pop(2), self._user["uid"], self._user["gid"])
        scratch_fd, proc, *network = fds[: 4 + ports]
        dns, refusals, *tcp = (_borrowed_socket(fd, stack) for fd in network)
        scratch = Scratch(scratch_fd, self._owner)
        meter = meter or ProcMeter(proc, ipc, limits, scratch)
        inside = partial(_open_inside, scratch_fd)
        return SandboxHandles(
            *channels,
            scratch,
            Listeners(dns, refusals, tcp),
            syscalls=next(iter(fds[4 + ports :]), None),
            meter=meter,
            layers=(*self.layers, *meter.layers),
            parked_rss_bytes=rss_kib * 1024,
            pidfd=pidfd,
            proc=proc,
            entrance=entrance,
            disks=open_disks(proc, inside, stack) if launch.writes_to_machine else [],
        )

    def _request(
        self, launch: bytes, cgroup_fds: Sequence[int], ours: ExitStack
    ) -> tuple[socket.socket, socket.socket, Streams]:
        with ExitStack() as theirs:
            for fd in cgroup_fds:
                theirs.callback(os.close, fd)
            streams, stdio = Streams.open(ours, self._owner)
            for fd in stdio:
                theirs.callback(os.close, fd)
            sockets, given = [], []
            for _ in range(2):
                near, far = packet_pair()
                sockets.append(ours.enter_context(near))
                given.append(theirs.enter_context(far).fileno())
            control, start = sockets
            self._ask(launch, [*given, *stdio, *cgroup_fds])
        return control, start, streams


async def until_ready(control: socket.socket, stack: ExitStack) -> tuple[list[int], list[int]]:
    try:
        # Shielded, so that no sandbox is born with nobody to wait for its end.
        with anyio.fail_after(BUILD_SECONDS, shield=True):
            return await expect(control, b"ready", stack)
    except TimeoutError:
        raise HostError(f"no sandbox was ready after {BUILD_SECONDS} s") from None


def _open_inside(scratch: int, path: str) -> int:
    return os.open(f"..{path}", os.O_PATH | os.O_NOFOLLOW, dir_fd=scratch)


def _borrowed_socket(fd: int, stack: ExitStack) -> socket.socket:
    borrowed = socket.socket(fileno=fd)
    stack.callback(borrowed.detach)
    return borrowed


async def _destroy(pidfd: int) -> None:
    """When PID 1 dies, the kernel ends and waits for every other process in its namespace."""
    with suppress(OSError), anyio.move_on_after(BUILD_SECONDS, shield=True):
        linux.pidfd_send_signal(pidfd, signal.SIGKILL)
        await anyio.wait_readable(pidfd)

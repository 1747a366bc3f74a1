"""A template: the memory image of a Python program that has done its imports.

An ordinary sandbox writes it, and is gone before the first call. Each call resumes a copy in an
ordinary sandbox of its own. So an import has the rights of a plain start, and sees only one call.
"""

import asyncio
import fcntl
import json
import os
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import asdict, replace
from functools import partial

import anyio
from anyio.abc import ByteReceiveStream

from sandboxd.base.errors import SandboxdError, first_of
from sandboxd.base.tasks import background_tasks
from sandboxd.base.text import printable
from sandboxd.launcher import linux, protocol
from sandboxd.sandbox.backend import Interrupted, Plan, SandboxHandles
from sandboxd.sandbox.native.launcher_client import Launcher, packet_pair
from sandboxd.sandbox.native.preload.eligibility import Program
from sandboxd.sandbox.native.preload.import_watch import OBSERVED, ImportWatch
from sandboxd.sandbox.sandbox import Sandbox
from sandboxd.sandbox.spec import Mount, Preload, Spec

IMPORT_SECONDS, IDLE_SECONDS = 60, 300
_CODE = Mount(os.path.join(os.path.dirname(__file__), "inside"), "/_sandboxd", writable=False)
_F_ADD_SEALS, _EVERY_SEAL = 1033, 0xF

Planner = Callable[[Spec], Awaitable[Plan]]


class _Unusable(Exception):
    """Says why calls start the ordinary way."""


class Template:
    def __init__(
        self, spec: Spec, preload: Preload, program: Program, plan: Planner, supervisors: Launcher
    ) -> None:
        self._spec, self._preload, self._program = spec, preload, program
        self._plan, self._supervisors = plan, supervisors
        self.settled = asyncio.Event()
        self.problem = "its imports are still running"
        self._image: int | None = None
        self._checks: list[Callable[[], bool]] = []
        self._retired = asyncio.Event()
        self.began = self._last_used = time.monotonic()

    async def run(self) -> None:
        """Until it is retired or idle. If it fails, that is kept as long."""
        with os.fdopen(linux.memfd_create("template", linux.MFD_ALLOW_SEALING), "rb") as image:
            try:
                await self._make(image.fileno())
                self.problem = ""
            except* (_Unusable, SandboxdError, OSError) as errors:
                self.problem, self._image = str(first_of(errors)), None
                with suppress(OSError):
                    os.ftruncate(image.fileno(), 0)
            finally:
                self.settled.set()
            try:
                while (left := self._last_used + IDLE_SECONDS - time.monotonic()) > 0:
                    with anyio.move_on_after(left):
                        await self._retired.wait()
                        break
            finally:
                self._image = None
                self.retire()

    def is_current(self) -> bool:
        is_same = not self.settled.is_set() or all(check() for check in self._checks)
        return is_same and not self._retired.is_set()

    def retire(self) -> None:
        self._retired.set()

    async def resuming(self, spec: Spec) -> Plan:
        """A plan whose sandboxes resume the image, and then wait for their command."""
        plan = await self._plan(replace(spec, mounts=(*spec.mounts, _CODE)))
        return replace(
            plan,
            key=(plan.key, self),
            build=partial(self._resume, plan),
            is_current=lambda: plan.is_current() and self.is_current(),
        )

    async def _make(self, image: int) -> None:
        spec = self._spec
        plan = await self._plan(replace(spec, mounts=(*spec.mounts, _CODE), observed=OBSERVED))
        # Nobody would collect the writes that a supervisor holds.
        is_strict = self._preload.is_automatic or bool(plan.mount_plan.supervision.grants)
        watch = ImportWatch(plan, hold=is_strict)
        self._checks = [plan.is_current, watch.is_current]
        settings = self._program._asdict() | asdict(self._preload)
        argv = [*self._program.python, f"{_CODE.target}/preloader.py", json.dumps(settings)]
        async with Sandbox.build(plan, self._supervisors) as sandbox:
            await sandbox.assign(plan)
            sandbox.syscalls.observer = watch.observe
            sandbox.start(argv, dict(self._preload.env), [image])
            await _until_it_succeeds(sandbox, watch.held)
            if self._preload.is_automatic and (
                sandbox.stdout.received_bytes or sandbox.handles.scratch.used_bytes()
            ):
                raise _Unusable("importing it prints, or leaves a file in scratch space")
        fcntl.fcntl(image, _F_ADD_SEALS, _EVERY_SEAL)
        self._image = image
        trial = await self.resuming(spec)
        async with Sandbox.build(trial, self._supervisors) as sandbox:
            sandbox.handles.start.close()
            await _until_it_succeeds(sandbox, asyncio.Event())

    @asynccontextmanager
    async def _resume(self, plan: Plan) -> AsyncIterator[SandboxHandles]:
        self._last_used = time.monotonic()
        argv = [os.fsencode(word) for word in (f"{_CODE.target}/restore", *self._preload.command)]
        payload = protocol.Command(b"/", argv, ()).encode()
        async with plan.build() as handles:
            if self._image is None:
                raise Interrupted("the template keeps changing; set preload = false")
            ours, theirs = packet_pair()
            with ours:
                with theirs:
                    protocol.send_payload(handles.start, payload, [self._image, theirs.fileno()])
                yield replace(handles, start=ours, layers=(*handles.layers, "preload"))


async def _until_it_succeeds(sandbox: Sandbox, has_effect: asyncio.Event) -> None:
    """Raises _Unusable. Whatever the sandbox says is untrusted."""

    async def stop_at_an_effect() -> None:
        await has_effect.wait()
        sandbox.kill()

    await sandbox.stdin.aclose()
    async with background_tasks() as tasks, anyio.create_task_group() as readers:
        tasks.start_soon(stop_at_an_effect)
        for output in (sandbox.stdout, sandbox.stderr):
            readers.start_soon(_drain, output)
        if not (is_in_time := await sandbox.ends_within(IMPORT_SECONDS)):
            sandbox.kill()
    if has_effect.is_set():
        raise _Unusable("importing it writes to a grant, or connects somewhere")
    if not is_in_time:
        raise _Unusable(f"importing it takes over {IMPORT_SECONDS} s")
    if code := await sandbox.wait():
        last = sandbox.stderr.tail.decode(errors="replace").strip().rpartition("\n")[2][:300]
        raise _Unusable(sandbox.monitor.reason or printable(last) or f"it ended with code {code}")


async def _drain(output: ByteReceiveStream) -> None:
    async for _ in output:
        await anyio.sleep(0.001)

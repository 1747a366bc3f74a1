"""One template: its own sandbox, its imports, and the forks that live inside it."""

import asyncio
import json
import os
import resource
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from functools import partial

import anyio
from anyio.abc import ByteReceiveStream

from sandboxd.base.errors import SandboxdError
from sandboxd.base.text import printable
from sandboxd.launcher import PACKAGE, protocol
from sandboxd.launcher.spec import LaunchSpec
from sandboxd.policy.profile import Limits, Profile
from sandboxd.policy.syscalls import SyscallPolicy
from sandboxd.sandbox.backend import Interrupted, Plan, SandboxHandles
from sandboxd.sandbox.native import launch_spec
from sandboxd.sandbox.native.backend import ProcessBackend
from sandboxd.sandbox.native.builder import Builder, Launch
from sandboxd.sandbox.native.preload.eligibility import Program, on_host
from sandboxd.sandbox.native.preload.inspection import inspect, namespaces_of
from sandboxd.sandbox.sandbox import Sandbox
from sandboxd.sandbox.spec import Mount
from sandboxd.sandbox.syscalls import seccomp

IMPORT_SECONDS, IDLE_SECONDS = 60, 300
MAX_FORKS = 1024
_CODE = Mount(f"{PACKAGE}/launcher", "/_sandboxd", writable=False)
_START = "import sys; sys.path.insert(0, '/'); from _sandboxd.template import main; main()"
# What building a sandbox takes, on top of what the profile allows.
_BUILDING = frozenset(
    {"clone", "socket", "seccomp", "sethostname", "pivot_root"}
    | {"mount", "umount2", "open_tree", "move_mount", "mount_setattr"}
)
# With capabilities in a namespace of its own, it could give a file of root's real ones.
_SETS_CAPABILITIES = frozenset({"setxattr", "lsetxattr", "fsetxattr"})


class Template:
    def __init__(self, plain: Plan, program: Program, process: ProcessBackend) -> None:
        self._plain, self._program, self._process = plain, program, process
        self._cgroups = process.cgroups(plain.spec.snapshot.config.daemon)
        self.settled = asyncio.Event()
        self.problem = "it was stopped while it started"
        self._sandbox: Sandbox | None = None
        self._sources: list[str] = []
        self._began_ns = time.time_ns()
        self._namespaces: set[str] = set()
        self._forks = 0
        self._retired = False
        self._changed = asyncio.Event()
        self._last_output = b""
        self._builder = Builder(self._ask, (*process.builder.layers, "preload"))

    async def run(self, modules: Sequence[str]) -> None:
        """Until it is retired or idle, and has no fork left. If it fails, that is kept as long."""
        try:
            plan = await self._own_plan()
            async with Sandbox.build(plan, None) as sandbox, anyio.create_task_group() as tasks:
                tasks.start_soon(self._drain, sandbox.stdout)
                tasks.start_soon(self._drain, sandbox.stderr)
                self.problem = await self._import(sandbox, plan, modules)
                self._sandbox = sandbox
                self.settled.set()
                if not self.problem:
                    await self._until_unused()
                tasks.cancel_scope.cancel()
        except (SandboxdError, OSError) as error:
            self.problem = str(error)
        finally:
            self.settled.set()
        await self._until_unused()

    def is_current(self) -> bool:
        if self._retired or not self.settled.is_set():
            return not self._retired
        if not self.problem and not (self._sandbox and self._sandbox.is_alive()):
            return False
        try:
            return all(os.stat(path).st_ctime_ns < self._began_ns for path in self._sources)
        except (OSError, ValueError):
            return False

    def retire(self) -> None:
        self._retired = True
        self._changed.set()

    def forking(self, plain: Plan) -> Plan:
        """The same plan, with its sandboxes forked here."""
        launch = Launch.of(_inside(self._process.make_launch_spec(plain.spec, plain.mount_plan)))
        return replace(
            plain,
            key=(plain.key, self),
            build=partial(self._fork, launch, plain.spec.profile.limits),
            is_current=lambda: plain.is_current() and self.is_current(),
            command=lambda argv: argv[self._program.words :],
        )

    async def _own_plan(self) -> Plan:
        spec, process = self._plain.spec, self._process
        spec = replace(spec, mounts=(*spec.mounts, _CODE))
        plan = await process.plan(spec, spec.snapshot.egress.trust_files(spec.profile.network))
        limits = replace(spec.profile.limits, processes=spec.profile.limits.processes + MAX_FORKS)
        launch = process.make_launch_spec(spec, plan.mount_plan)
        launch |= {"template": True, "landlock_abi": 0}
        launch["filter"] = seccomp.compile_filter(_wider(spec.profile))
        if resource.RLIMIT_NPROC in launch["rlimits"]:
            launch["rlimits"] = launch_spec.rlimits(limits, has_cgroup=False)
        payload = Launch.of(launch)
        return replace(plan, build=partial(process.builder.build, payload, limits, self._cgroups))

    async def _import(self, sandbox: Sandbox, plan: Plan, modules: Sequence[str]) -> str:
        """Returns what stands in the way of forking, if anything."""
        python, kind, target, _ = self._program
        safe_path = "yes" * any(set(word) & set("IP") for word in python[1:] if word[:2] != "-X")
        try:
            await sandbox.assign(plan)
            sandbox.start([*python, "-P", "-c", _START, kind, target, safe_path, *modules])
            await sandbox.stdin.aclose()
            with anyio.fail_after(IMPORT_SECONDS):
                await anyio.wait_readable(sandbox.handles.start)
            said = json.loads(protocol.receive_payload(sandbox.handles.start)[0])
            self._sources = [on_host(path, plan) for path in said["sources"][:20_000]]
            self._sources = list(filter(os.path.exists, self._sources))
            hazard = printable(said["hazard"][:300])
            if not hazard:  # with one, it exits
                # Of its first child, since PID 1 is closed even to the daemon.
                self._namespaces = namespaces_of(f"self/fd/{sandbox.handles.proc}/2")
            return hazard
        except TimeoutError:
            return f"importing it takes over {IMPORT_SECONDS} s"
        except Exception:  # whatever it says is untrusted
            await anyio.sleep(0.05)
            last = printable(self._last_output.decode(errors="replace").strip().rpartition("\n")[2])
            cause = sandbox.monitor.reason or last
            return f"it ended while importing, or its Python is older than 3.11: {cause}"

    @asynccontextmanager
    async def _fork(self, launch: Launch, limits: Limits) -> AsyncIterator[SandboxHandles]:
        assert self._sandbox
        self._count_forks(+1)
        try:
            async with self._builder.build(launch, limits, self._cgroups) as fork:
                inspect(fork, self._sandbox.handles, self._namespaces)
                yield fork
        finally:
            self._count_forks(-1)

    def _ask(self, launch: bytes, fds: Sequence[int]) -> None:
        assert self._sandbox
        try:
            protocol.send_payload(self._sandbox.handles.start, launch, fds)
        except OSError:
            self.retire()
            raise Interrupted("the template keeps dying; set preload = false") from None

    def _count_forks(self, change: int) -> None:
        """A ProcMeter counts the forks' use as the template's, so its allowance grows with them."""
        assert self._sandbox
        self._forks += change
        self._changed.set()
        monitor, one, shares = (
            self._sandbox.monitor,
            self._plain.spec.profile.limits,
            self._forks + 1,
        )
        if monitor.running:
            monitor.limits = replace(
                one, memory=one.memory * shares, cpu_time=one.cpu_time * shares
            )
            monitor.mark()

    async def _until_unused(self) -> None:
        while self._forks or not self._retired:
            self._changed.clear()
            with anyio.move_on_after(IDLE_SECONDS) as idle:
                await self._changed.wait()
            self._retired |= idle.cancelled_caught

    async def _drain(self, output: ByteReceiveStream) -> None:
        with suppress(anyio.ClosedResourceError):
            async for chunk in output:
                self._last_output = (self._last_output + chunk)[-300:]
                await anyio.sleep(0.001)


def _wider(profile: Profile) -> SyscallPolicy:
    policy = seccomp.policy_of(profile)
    deny = _SETS_CAPABILITIES if policy.refuse_set_id else frozenset[str]()
    return policy._replace(allow=policy.allow | _BUILDING, deny=deny)


def _inside(launch: LaunchSpec) -> LaunchSpec:
    """The same mounts, copied from the template's, with masks that cannot be unmounted."""
    uid, gid = launch["user"]["uid"], launch["user"]["gid"]
    binds = [
        bind | {"source": bind["target"], "owner": None}
        for bind in launch["binds"]
        if bind["origin"] == "host" or (bind["origin"], bind["access"]) == ("blank", "write")
    ]
    user = launch["user"] | {"host_uid": uid, "host_gid": gid}
    return launch | {"binds": binds, "user": user}

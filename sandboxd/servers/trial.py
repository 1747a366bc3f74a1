"""Starts a server once in the command line's own process, for `add`, `import` and `update`."""

from collections.abc import Awaitable, Callable
from contextlib import closing
from dataclasses import dataclass
from typing import TypeVar

import anyio

from sandboxd.audit.thread import AuditThread
from sandboxd.audit.writer import AuditWriter
from sandboxd.base.errors import RequestError, SandboxdError
from sandboxd.base.paths import Dirs
from sandboxd.base.report import Denial
from sandboxd.base.tasks import background_tasks
from sandboxd.call.connection import Json
from sandboxd.call.request import Caller
from sandboxd.config.config import Config
from sandboxd.sandbox.config_snapshot import ConfigSnapshot
from sandboxd.sandbox.manager import Sandboxes
from sandboxd.servers.activity import ActivityLog
from sandboxd.servers.instance import Instance, StartedFor
from sandboxd.servers.launch import Launch
from sandboxd.servers.packages import downloads
from sandboxd.servers.packages.downloads import Package, Progress
from sandboxd.servers.program import Program

T = TypeVar("T")


@dataclass(frozen=True)
class Trial:
    tools: list[Json]
    version: str | None  # of its package
    denials: tuple[Denial, ...]


def try_start(dirs: Dirs, config: Config, name: str, caller: Caller, progress: Progress) -> Trial:
    """Downloads it if need be. The config need not be on disk. Raises SandboxdError."""
    if config.settings.servers[name].url:
        from sandboxd.servers.remote import commands

        listing = anyio.run(commands.list_once, commands.plan(dirs, config, name, caller))
        return Trial(list(listing.tools.values()), None, ())
    launch = Launch.plan(ConfigSnapshot.of(dirs, config), name, caller)
    launch.admit()

    async def start(sandboxes: Sandboxes, activity: ActivityLog) -> Trial:
        package = None
        if record := launch.package_record:
            package = await downloads.ensure(sandboxes, activity, launch, record, progress)
        return await _start(sandboxes, activity, launch, package)

    return _run(launch, start)


def update(
    dirs: Dirs, config: Config, name: str, caller: Caller, progress: Progress
) -> tuple[str | None, str]:
    """Moves to the newest version, if that starts. Returns the old version and the new."""
    launch = Launch.plan(ConfigSnapshot.of(dirs, config), name, caller)
    launch.admit()
    if launch.profile.image:
        return _update_image(launch, launch.profile.image, progress)
    if not (record := launch.package_record):
        raise RequestError(
            f"server {name!r} is not from npx, uvx or an image, so sandboxd fixes no version of it"
        )

    async def replace_package(
        sandboxes: Sandboxes, activity: ActivityLog
    ) -> tuple[str | None, str]:
        async with downloads.locked(record):
            old = downloads.installed(record)
            new = await downloads.download(sandboxes, activity, launch, record, progress)
            try:
                await _start(sandboxes, activity, launch, new)
            except BaseException:
                downloads.discard(record, new)
                raise
            downloads.commit(record, new)
        return old.version if old else None, new.version

    return _run(launch, replace_package)


def _update_image(launch: Launch, image: str, progress: Progress) -> tuple[str | None, str]:
    from sandboxd.sandbox.container import images

    old, new = images.update(launch.config.daemon, launch.dirs, image, progress)
    try:
        _run(launch, lambda sandboxes, activity: _start(sandboxes, activity, launch, None))
    except SandboxdError:
        if old:
            images.fix(launch.dirs, image, old, move=True)
        raise
    return old and images.short(old), images.short(new)


async def _start(
    sandboxes: Sandboxes, activity: ActivityLog, launch: Launch, package: Package | None
) -> Trial:
    program = Program.of(launch, package)
    sandbox = await sandboxes.take(program.spec, refill=False)
    instance = Instance(program, sandbox, StartedFor.LISTING, lists_resources=True)
    async with background_tasks() as tasks:
        tasks.start_soon(instance.run, activity, lambda _: None)
        try:
            await instance.ready.wait()
        finally:
            instance.end()
    if instance.error:
        raise instance.error
    version = package.version if package else None
    return Trial(list(instance.listing.tools.values()), version, instance.denials)


def _run(launch: Launch, work: Callable[[Sandboxes, ActivityLog], Awaitable[T]]) -> T:
    async def main() -> T:
        with closing(AuditThread(AuditWriter(launch.dirs.database, writer="cli"))) as audit:
            async with Sandboxes.open(launch.snapshot) as sandboxes:
                return await work(sandboxes, ActivityLog(audit))

    launch.dirs.create()
    return anyio.run(main)

"""Starts a server once in the command line's own process, for `add`, `import` and `update`."""

import os
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TypeVar

import anyio

from sandboxd.base.errors import RequestError, SandboxdError
from sandboxd.base.paths import Dirs
from sandboxd.base.report import Denial
from sandboxd.base.tasks import background_tasks
from sandboxd.call.connection import Json
from sandboxd.call.request import Caller
from sandboxd.config.config import Config
from sandboxd.egress.consent import Consent
from sandboxd.sandbox.config_snapshot import ConfigSnapshot
from sandboxd.sandbox.manager import Sandboxes
from sandboxd.servers.activity import ActivityLog
from sandboxd.servers.failure import ServerError
from sandboxd.servers.instance import Instance, StartedFor
from sandboxd.servers.launch import Launch
from sandboxd.servers.packages import downloads
from sandboxd.servers.packages.downloads import Package, Progress
from sandboxd.servers.program import Program

T = TypeVar("T")
_SIDE_BY_SIDE = 8


@dataclass(frozen=True)
class Trial:
    tools: list[Json] = field(default_factory=list)
    denials: tuple[Denial, ...] = ()  # of its start
    error: SandboxdError | None = None
    needs_full_start: bool = False  # without network and write grants, it does not list them all


def try_all(
    dirs: Dirs,
    config: Config,
    callers: Mapping[str, Caller],
    progress: Callable[[str, str], None],
    consent: Callable[[str], Consent | None],
) -> dict[str, Trial]:
    """Starts servers side by side, and downloads them if need be. The config need not be on disk.

    `consent` gives, for a server, whom its download asks about hosts.
    """
    snapshot, trials = ConfigSnapshot.of(dirs, config), dict.fromkeys(callers, Trial())

    async def start(sandboxes: Sandboxes, activity: ActivityLog, name: str) -> Trial:
        if config.settings.servers[name].url:
            from sandboxd.servers.remote import commands

            listing = await commands.list_once(commands.plan(dirs, config, name, callers[name]))
            return Trial(list(listing.tools.values()))
        launch, package = Launch.plan(snapshot, name, callers[name]), None
        launch.admit()
        if record := launch.package_record:
            told = partial(progress, name)
            package = await downloads.ensure(
                sandboxes, activity, launch, record, told, consent(name)
            )
        trial = await _start_watched(sandboxes, activity, launch, package)
        bare, asks = launch.without_effects(), any(c.ask for c in config.settings.clients.values())
        if trial.error or bare is launch or not asks or launch.settings.full_start:
            return trial
        try:  # as the daemon lists a server whose calls need approval
            listed = (await _start(sandboxes, activity, bare, package)).tools
        except ServerError:
            listed = []
        return replace(trial, needs_full_start=len(listed) < len(trial.tools))

    async def start_all(sandboxes: Sandboxes, activity: ActivityLog) -> None:
        limit = anyio.Semaphore(min(_SIDE_BY_SIDE, 2 * len(os.sched_getaffinity(0))))

        async def attempt(name: str) -> None:
            async with limit:
                try:
                    trials[name] = await start(sandboxes, activity, name)
                except SandboxdError as error:
                    trials[name] = Trial(error=error)

        async with anyio.create_task_group() as tasks:
            for name in callers:
                tasks.start_soon(attempt, name)

    _run(snapshot, start_all)
    return trials


async def _start_watched(
    sandboxes: Sandboxes, activity: ActivityLog, launch: Launch, package: Package | None
) -> Trial:
    """Also finds the files that a server with no recipe, or with a lasting home, looks for."""
    missed: tuple[Denial, ...] = ()
    if (
        launch.private
        and (launch.state or not launch.recipe)
        and sandboxes.can_observe(Program.of(launch, package).spec)
    ):
        try:
            return await _start(
                sandboxes, activity, launch.under(launch.profile, explain=True), package
            )
        except ServerError as error:  # its message would list every file that was tried
            missed = error.denials
    try:
        return await _start(sandboxes, activity, launch, package)
    except ServerError as error:
        return Trial(denials=(*missed, *error.denials), error=error)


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

    return _run(launch.snapshot, replace_package)


def _update_image(launch: Launch, image: str, progress: Progress) -> tuple[str | None, str]:
    from sandboxd.sandbox.container import images

    old, new = images.update(launch.config.daemon, launch.dirs, image, progress)
    try:
        _run(launch.snapshot, lambda sandboxes, activity: _start(sandboxes, activity, launch, None))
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
    return Trial(list(instance.listing.tools.values()), instance.denials)


def _run(snapshot: ConfigSnapshot, work: Callable[[Sandboxes, ActivityLog], Awaitable[T]]) -> T:
    async def main() -> T:
        with ActivityLog.of_command_line(snapshot.dirs) as activity:
            async with Sandboxes.open(snapshot) as sandboxes:
                return await work(sandboxes, activity)

    snapshot.dirs.create()
    return anyio.run(main)

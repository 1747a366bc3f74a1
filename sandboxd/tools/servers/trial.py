"""Starts a server once in the command line's own process, for `add`, `import` and `update`."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import TypeVar

import anyio

from sandboxd.errors import RequestError, SandboxdError
from sandboxd.places import Places
from sandboxd.policy.config import Config
from sandboxd.report import Denial
from sandboxd.sandbox.manager import Sandboxes
from sandboxd.tools.caller import Caller, Json
from sandboxd.tools.servers import downloads
from sandboxd.tools.servers.downloads import Package, Progress
from sandboxd.tools.servers.instance import Instance
from sandboxd.tools.servers.launch import Launch

T = TypeVar("T")


@dataclass(frozen=True)
class Trial:
    tools: list[Json]
    version: str | None  # of its package
    denials: tuple[Denial, ...]


def try_start(
    places: Places, config: Config, name: str, caller: Caller, progress: Progress
) -> Trial:
    """Downloads it if need be. The config need not be on disk. Raises SandboxdError."""
    launch = Launch.plan(places, config, name, caller)
    return _run(launch, lambda sandboxes: _start(sandboxes, launch, progress))


def update(
    places: Places, config: Config, name: str, caller: Caller, progress: Progress
) -> tuple[str | None, str]:
    """Moves to the newest version, if that starts. Returns the old version and the new."""
    launch = Launch.plan(places, config, name, caller)
    launch.admit()
    if launch.profile.image:
        return _update_image(launch, launch.profile.image, progress)
    if not (record := launch.package_record):
        raise RequestError(
            f"server {name!r} is not from npx, uvx or an image, so sandboxd fixes no version of it"
        )

    async def replace_package(sandboxes: Sandboxes) -> tuple[str | None, str]:
        async with downloads.locked(record):
            old = downloads.installed(record)
            new = await downloads.download(sandboxes, launch, record, progress)
            try:
                await _start(sandboxes, launch, progress, new)
            except BaseException:
                downloads.discard(record, new)
                raise
            downloads.commit(record, new)
        return old.version if old else None, new.version

    return _run(launch, replace_package)


def _update_image(launch: Launch, image: str, progress: Progress) -> tuple[str | None, str]:
    from sandboxd.sandbox.container import images

    old, new = images.update(launch.config.daemon, launch.places, image, progress)
    try:
        _run(launch, lambda sandboxes: _start(sandboxes, launch, progress))
    except SandboxdError:
        if old:
            images.fix(launch.places, image, old, move=True)
        raise
    return old and images.short(old), images.short(new)


async def _start(
    sandboxes: Sandboxes, launch: Launch, progress: Progress, package: Package | None = None
) -> Trial:
    instance = Instance(launch, whole=True, package=package)
    await instance.live(sandboxes, progress, started=instance.end)
    if instance.error:
        raise instance.error
    version = instance.package.version if instance.package else None
    return Trial(list(instance.surface.tools.values()), version, instance.denials)


def _run(launch: Launch, work: Callable[[Sandboxes], Awaitable[T]]) -> T:
    async def main() -> T:
        async with Sandboxes.open(launch.places, launch.config) as sandboxes:
            return await work(sandboxes)

    launch.places.create()
    return anyio.run(main)

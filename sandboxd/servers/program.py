"""Derives the command line and the sandbox spec from a server's Launch."""

from dataclasses import dataclass, replace

from sandboxd.base.errors import HostError, os_error_as
from sandboxd.config.sections.servers import STATE_DIRECTORY
from sandboxd.sandbox.manager import Sandboxes
from sandboxd.sandbox.spec import Mount, Preload, Spec, variables_for
from sandboxd.sandbox.syscalls import file_syscalls
from sandboxd.sandbox.syscalls.startup_watch import syscalls_to_observe
from sandboxd.servers.launch import Launch, digest
from sandboxd.servers.packages import own_data
from sandboxd.servers.packages.downloads import Package
from sandboxd.servers.packages.runners import PACKAGES


@dataclass(frozen=True)
class Program:
    launch: Launch
    package: Package | None
    spec: Spec
    argv: tuple[str, ...]
    watched: bool = False  # a StartupWatch sees what it does before its call
    may_park: bool = False

    @classmethod
    def of(cls, launch: Launch, package: Package | None, is_slow: bool = False) -> "Program":
        """`package` is the download, if the launch has a runner. Raises HostError."""
        program, argv, mounts = launch.argv[0], launch.argv, []
        if package and (runner := launch.runner) and (record := launch.package_record):
            mounts.append(Mount(str(record.parent / package.directory), PACKAGES, False))
            store = launch.dirs.state / "servers" / launch.name / f"package-{digest(launch.client)}"
            names = launch.settings.package_data
            mounts += own_data.mounts(record.parent / package.directory, store, names)
            # The installer's runtime is the one that the package was installed for.
            program, argv = runner.installer, (f"{PACKAGES}/{package.program}", *runner.arguments)
            if launcher := runner.launcher(record.parent / package.directory, package.program):
                program, argv = launcher[0], (*launcher, *argv)
        if launch.state:
            with os_error_as(HostError, f"cannot use {launch.state}"):
                launch.state.mkdir(0o700, parents=True, exist_ok=True)
            mounts.append(Mount(str(launch.state), STATE_DIRECTORY, writable=True))
        spec = Spec(
            launch.snapshot,
            launch.profile,
            program,
            launch.search_path,
            launch.client,
            tuple(mounts),
            observed=file_syscalls.NAMES if launch.explain else frozenset(),
            explain=launch.explain,
            preload=_preload(launch, argv, is_slow),
            environment=variables_for(launch.profile, launch.caller.environment),
            private=launch.private,
        )
        return cls(launch, package, spec, argv)

    def ahead_of_its_call(self, sandboxes: Sandboxes) -> "Program":
        """As it is started to wait for a call. Without `may_park`, it could go out of date."""
        launch, profile = self.launch, self.launch.profile
        # An overlay remembers the host's files as they were when the server first saw them.
        files = bool(profile.overlay or (launch.paths and not launch.rereads_files))
        can_observe = sandboxes.can_observe(self.spec)
        # Observed syscalls stay slow for life, which is too long for an instance that is kept.
        if launch.explain or (files and (launch.is_kept or not can_observe)):
            return self
        network = profile.network.is_enabled and can_observe
        spec = replace(self.spec, observed=syscalls_to_observe(files=files, network=network))
        return replace(self, spec=spec, watched=files or network, may_park=True)


def _preload(launch: Launch, argv: tuple[str, ...], is_slow: bool) -> Preload | None:
    asked = launch.settings.preload
    is_worth_it = is_slow and not launch.is_kept and launch.snapshot.ceiling.allows_preload
    if not (is_worth_it if asked is None else asked):
        return None
    return Preload(launch.name, argv, (), tuple(launch.environment.items()), asked is None)

"""Downloads a package once, in a sandbox that has the network and none of the user's files."""

import fcntl
import os
import shutil
import tempfile
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from urllib.parse import urlsplit

import anyio

from sandboxd.audit.format import DOWNLOAD
from sandboxd.base.errors import DeniedError, HostError, RequestError
from sandboxd.base.report import Outcome
from sandboxd.base.text import printable, shorten
from sandboxd.call.result import Result
from sandboxd.config.sections.network import NetworkSettings
from sandboxd.config.sections.servers import STATE_DIRECTORY
from sandboxd.parsing.addresses import parse_address
from sandboxd.parsing.hostnames import LOCALHOST, HostnameRule, endpoint
from sandboxd.policy.profile import Profile
from sandboxd.sandbox.manager import Sandboxes
from sandboxd.sandbox.mounts.base_system import SCRATCH_SPACES
from sandboxd.sandbox.spec import Mount, Spec
from sandboxd.servers import state_files
from sandboxd.servers.activity import ActivityLog
from sandboxd.servers.failure import ServerError, Tail
from sandboxd.servers.launch import Launch
from sandboxd.servers.packages.registries import SETTING, Resolver, Source, without_passwords
from sandboxd.servers.packages.runners import CONFIG, LEFTOVERS, PACKAGES, Runner

Progress = Callable[[str], None]

_PROGRESS_SECONDS = 1.0
_LOCK_SECONDS = 0.2


@dataclass(frozen=True)
class Package:
    directory: str  # beside its record
    program: str  # beneath that directory
    version: str


def installed(record: Path) -> Package | None:
    match state_files.read(record):
        case {"directory": str(directory), "program": str(program), "version": str(version)}:
            if (record.parent / directory).is_dir():
                return Package(directory, program, version)
    return None


async def ensure(
    sandboxes: Sandboxes, activity: ActivityLog, launch: Launch, record: Path, progress: Progress
) -> Package:
    if package := installed(record):
        return package
    async with locked(record):
        if not (package := installed(record)):
            package = await download(sandboxes, activity, launch, record, progress)
            commit(record, package)
    return package


def commit(record: Path, package: Package) -> None:
    """The version before stays on disk, since a connection may still be running it."""
    keep = {one.directory for one in (package, installed(record)) if one}
    state_files.write(record, asdict(package))
    for other in record.parent.iterdir():
        if other.is_dir() and other.name not in keep:
            shutil.rmtree(other, ignore_errors=True)


def discard(record: Path, package: Package) -> None:
    shutil.rmtree(record.parent / package.directory, ignore_errors=True)


@asynccontextmanager
async def locked(record: Path) -> AsyncIterator[None]:
    """One download at a time, among the daemon's tasks and `sandboxd update` alike."""
    try:
        record.parent.mkdir(0o700, parents=True, exist_ok=True)
        lock = record.with_name("lock").open("w")
    except OSError as error:
        raise HostError(f"cannot use {record.parent}: {error.strerror}") from error
    with lock:
        while True:
            with suppress(BlockingIOError):
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            await anyio.sleep(_LOCK_SECONDS)
        yield


async def download(
    sandboxes: Sandboxes, activity: ActivityLog, launch: Launch, record: Path, progress: Progress
) -> Package:
    """Into a new directory, which nothing uses before `commit`. Hold the lock."""
    runner = launch.runner
    assert runner
    what = " ".join(runner.packages)
    source = await anyio.to_thread.run_sync(_resolve, launch, runner, await _variables(launch))
    root = Path(tempfile.mkdtemp(prefix="download-", dir=record.parent))
    try:
        (root / LEFTOVERS).mkdir()
        (root / CONFIG).write_text(source.config, "utf-8")
        progress(f"downloading {what}")
        await _install(sandboxes, activity, launch, runner, source, root, progress)
        try:
            program, version = runner.inspect(root)
        except LookupError as error:
            raise ServerError(printable(f"the package {what} {error.args[0]}")) from None
    except BaseException:
        shutil.rmtree(root, ignore_errors=True)
        raise
    await anyio.to_thread.run_sync(shutil.rmtree, root / LEFTOVERS, True)
    version = printable(shorten(version, 64))
    progress(f"downloaded {what}, version {version}")
    return Package(root.name, program, version)


async def _variables(launch: Launch) -> dict[str, str]:
    variables = dict(launch.profile.env)
    for secret in launch.profile.network.secrets:
        if SETTING.fullmatch(secret.name):  # such as an index's address with its password
            variables[secret.name] = (
                await launch.snapshot.egress.secret_store.value(secret)
            ).decode()
    return variables


def _resolve(launch: Launch, runner: Runner, variables: dict[str, str]) -> Source:
    """Raises RequestError unless it is certain which package the command means."""
    profile, settings, home = launch.profile, launch.settings, launch.caller.home
    workdir = None if profile.workdir in (*SCRATCH_SPACES, STATE_DIRECTORY) else profile.workdir
    follows_caller = profile.project or (settings.ask_paths and workdir == launch.caller.project)
    fixed = settings.package_directory or (None if follows_caller else workdir)
    shared = fixed or (settings.projects[0] if len(settings.projects) == 1 else home)
    shared = os.path.realpath(home + shared[1:] if shared.startswith("~") else shared)
    own = shared if fixed else workdir or launch.caller.project or shared
    untrusted = [shared, own, launch.caller.project or own, *profile.write]
    resolver = Resolver(runner, home, launch.search_path, variables, untrusted, settings.registry)
    source = resolver.resolve(own)
    if source.program:
        raise RequestError(
            f"{runner.packages[0]} is installed already, and a download may be another package; "
            f"put {source.program} in `command`"
        )
    if own == shared:
        return source
    # All projects share the download, so no single one may choose it.
    common = resolver.resolve(shared)
    if not common.is_same_package(source):
        raise RequestError(
            f"{runner.packages[0]} is one package in {own} and another in {shared}; "
            f"set `package_directory` in [servers.{launch.name}] to the one that is meant"
        )
    return common


async def _install(
    sandboxes: Sandboxes,
    activity: ActivityLog,
    launch: Launch,
    runner: Runner,
    source: Source,
    root: Path,
    progress: Progress,
) -> None:
    tail = Tail()
    argv, environment = runner.install()
    named = [*source.addresses, *(option.partition("=")[2] for option in runner.options)]
    mount = Mount(str(root), PACKAGES, writable=True)
    spec = Spec(
        launch.snapshot,
        _profile(launch, named),
        runner.installer,
        launch.search_path,
        mounts=(mount,),
    )
    environment |= {**source.env, "TMPDIR": f"{PACKAGES}/{LEFTOVERS}"}
    with await sandboxes.take(spec, refill=False) as sandbox:
        entry = await activity.begin(launch, DOWNLOAD, {"packages": list(runner.packages)})
        result, meter = Result(Outcome.CANCELLED), sandbox.meter()
        try:
            with meter:
                sandbox.start(argv, environment)
                await sandbox.stdin.aclose()
                async with anyio.create_task_group() as tasks:
                    tasks.start_soon(Tail().read, sandbox.stdout)
                    tasks.start_soon(tail.read, sandbox.stderr)
                    await _show(tail, progress)
                exit_code = await sandbox.wait()
            outcome = meter.outcome or (Outcome.FAILED if exit_code else Outcome.OK)
            result = Result(outcome, exit_code=exit_code, reason=meter.reason)
        finally:
            await activity.end(entry, launch, result.measured(sandbox, meter))
    if exit_code:
        why = meter.reason or f"{runner.installer} exited with code {exit_code}"
        reason = f"server {launch.name!r} could not be downloaded: {why}"
        hint = "to allow it, add it to the server's `download_network`"
        denials = [replace(d, hint=hint) if d.kind == "network" else d for d in meter.denials]
        raise ServerError(reason, without_passwords(str(tail)), tuple(denials), outcome, exit_code)


async def _show(tail: Tail, progress: Progress) -> None:
    shown = ""
    while not tail.ended.is_set():
        if (line := without_passwords(str(tail)).rpartition("\n")[2]) != shown:
            progress(shorten(shown := line, 160))
        with anyio.move_on_after(_PROGRESS_SECONDS):
            await tail.ended.wait()


def _profile(launch: Launch, addresses: list[str]) -> Profile:
    """It takes the server's restrictions and none of its grants."""
    hosts, internal = list(launch.settings.download_network), []
    for address in addresses:
        with suppress(ValueError):
            if (url := urlsplit(address)).scheme in ("http", "https") and url.hostname:
                hosts.append(str(HostnameRule.parse(endpoint(url.hostname, url.port))))
                if url.hostname != LOCALHOST and parse_address(url.hostname) is None:
                    internal.append(url.hostname)  # a company's registry often is
    own = launch.profile
    keys = {"network": hosts, "internal_hosts": internal}
    wanted = NetworkSettings.model_validate(keys).network_policy()
    named = {rule.pattern for rule in wanted.allow}
    network = replace(
        own.network,
        allow=wanted.allow,
        internal=wanted.internal,
        resolve=tuple(entry for entry in own.network.resolve if entry[0] in named),
        secrets=(),
    )
    profile = Profile(
        "(download)",
        replace(own.limits, time=600, cpu_time=1200, memory=2 << 30, processes=1024),
        network=network,
        deny_paths=own.deny_paths,
        deny_patterns=own.deny_patterns,
        deny_syscalls=own.deny_syscalls,
    )
    ceiling = launch.snapshot.ceiling
    try:
        ceiling.admit(profile)
    except DeniedError:
        profile = replace(profile, limits=own.limits)
        try:
            ceiling.admit(profile)
        except DeniedError as error:
            raise DeniedError(f"{error}; narrow the server's `download_network`") from None
    return profile

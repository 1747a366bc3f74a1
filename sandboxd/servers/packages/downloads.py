"""Downloads a package once, in a sandbox that has the network and none of the user's files."""

import fcntl
import os
import re
import shutil
import tempfile
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import anyio

from sandboxd.audit.format import DOWNLOAD
from sandboxd.base.errors import DeniedError, HostError, RequestError, os_error_as
from sandboxd.base.pathnames import is_within
from sandboxd.base.report import Outcome
from sandboxd.base.text import printable, shorten
from sandboxd.call.result import Result
from sandboxd.config.sections.network import NetworkSettings
from sandboxd.config.sections.servers import STATE_DIRECTORY
from sandboxd.egress.consent import Consent
from sandboxd.parsing.hostnames import WEB_PORTS, HostnameRule, endpoint
from sandboxd.policy import advice
from sandboxd.policy.network import NetworkPolicy
from sandboxd.policy.profile import Profile
from sandboxd.policy.registries import endpoint_of
from sandboxd.sandbox.manager import Sandboxes
from sandboxd.sandbox.mounts import harmless
from sandboxd.sandbox.mounts.base_system import SCRATCH_SPACES
from sandboxd.sandbox.spec import Mount, Spec
from sandboxd.servers import state_files
from sandboxd.servers.activity import ActivityLog
from sandboxd.servers.failure import ServerError, Tail
from sandboxd.servers.launch import Launch
from sandboxd.servers.packages.callers_registries import (
    certificate_files,
    with_other_ports,
    with_registries,
)
from sandboxd.servers.packages.registries import SETTING, Resolver, Source, without_passwords
from sandboxd.servers.packages.runners import CONFIG, LEFTOVERS, PACKAGES, Runner

Progress = Callable[[str], None]

_PROGRESS_SECONDS = 1.0
_LOCK_SECONDS = 0.2
_NOT_FOR_DOWNLOADS = re.compile(r"HOME|PATH|NODE_(OPTIONS|ENV|PATH)|LD_.*|PYTHON.*|XDG_.*")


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
    sandboxes: Sandboxes,
    activity: ActivityLog,
    launch: Launch,
    record: Path,
    progress: Progress,
    consent: Consent | None = None,
) -> Package:
    if package := installed(record):
        return package
    async with locked(record):
        if not (package := installed(record)):
            package = await download(sandboxes, activity, launch, record, progress, consent)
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
    with os_error_as(HostError, f"cannot use {record.parent}"):
        record.parent.mkdir(0o700, parents=True, exist_ok=True)
        lock = record.with_name("lock").open("w")
    with lock:
        while True:
            with suppress(BlockingIOError):
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            await anyio.sleep(_LOCK_SECONDS)
        yield


async def download(
    sandboxes: Sandboxes,
    activity: ActivityLog,
    launch: Launch,
    record: Path,
    progress: Progress,
    consent: Consent | None = None,
) -> Package:
    """Into a new directory, which nothing uses before `commit`. Hold the lock.

    With `consent`, the user is asked about each host beyond the registry.
    """
    runner = launch.runner
    assert runner
    what = without_passwords(" ".join(runner.local_paths[:1] or runner.packages))
    source = await anyio.to_thread.run_sync(_resolve, launch, runner, await _variables(launch))
    root = Path(tempfile.mkdtemp(prefix="download-", dir=record.parent))
    try:
        (root / LEFTOVERS).mkdir()
        (root / CONFIG).write_text(source.config, "utf-8")
        progress(f"downloading {what}")
        await _install(sandboxes, activity, launch, runner, source, root, progress, consent)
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
    consent: Consent | None,
) -> None:
    tail = Tail()
    argv, environment = runner.install()
    registries = {one.url.rstrip("/") for one in source.registries}
    argv = [_without_login(word, registries) for word in argv]
    profile = await _profile(launch, runner, source, asks=consent is not None)
    mount = Mount(str(root), PACKAGES, writable=True)
    spec = Spec(
        launch.snapshot,
        profile,
        runner.installer,
        launch.search_path,
        mounts=(mount,),
    )
    environment = _harmless(launch) | environment | dict(source.env)
    environment["TMPDIR"] = f"{PACKAGES}/{LEFTOVERS}"
    with await sandboxes.take(spec, refill=False) as sandbox:
        entry = await activity.begin(
            launch, DOWNLOAD, {"packages": list(map(without_passwords, runner.packages))}
        )
        result, meter = Result(Outcome.CANCELLED), sandbox.meter()
        try:
            with meter, sandbox.asking(consent, meter):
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
    if exit_code and with_other_ports(profile.network, launch.snapshot) != profile.network:
        # The index has its files on a port that this sandbox was built without.
        await _install(sandboxes, activity, launch, runner, source, root, progress, consent)
    elif exit_code:
        why = meter.reason or f"{runner.installer} exited with code {exit_code}"
        reason = f"server {launch.name!r} could not be downloaded: {why}"
        hint = "to allow it, add it to the server's `download_network`"
        denials = [
            replace(d, hint=hint) if advice.parse(d.hint) and d.kind == "network" else d
            for d in meter.denials
        ]
        raise ServerError(reason, without_passwords(str(tail)), tuple(denials), outcome, exit_code)


async def _show(tail: Tail, progress: Progress) -> None:
    shown = ""
    while not tail.ended.is_set():
        if (line := without_passwords(str(tail)).rpartition("\n")[2]) != shown:
            progress(shorten(shown := line, 160))
        with anyio.move_on_after(_PROGRESS_SECONDS):
            await tail.ended.wait()


def _without_login(word: str, registries: set[str]) -> str:
    plain = without_passwords(word)
    return plain if any(url in plain for url in registries) else word


def _harmless(launch: Launch) -> dict[str, str]:
    """The entry's variables that an install script may go by, as PUPPETEER_SKIP_DOWNLOAD."""
    return {
        name: value
        for name, value in launch.settings.env.items()
        if not (SETTING.fullmatch(name) or _NOT_FOR_DOWNLOADS.fullmatch(name))
        if not value.startswith(("/", "~", "{project}")) and harmless.value(name, value) == value
        if "sandboxd_" not in value
    }


async def _network(launch: Launch, runner: Runner, source: Source, *, asks: bool) -> NetworkPolicy:
    settings, own = launch.settings, launch.profile.network
    is_default = "download_network" not in settings.model_fields_set
    hosts = [] if asks and is_default else list(settings.download_network)
    read_only = {one.endpoint for one in source.registries}
    for word in (*source.addresses, *runner.options, *runner.packages):
        for address in re.findall(r"https?://\S+", word):
            with suppress(ValueError):
                if (at := endpoint_of(address)) not in read_only:
                    hosts.append(endpoint(at[0], None if at[1] in WEB_PORTS else at[1]))
    rules = [HostnameRule.parse(host) for host in hosts if "*" not in host]
    # These were named, so they may have internal addresses, as a company's hosts often do.
    internal = [rule.pattern for rule in rules if not rule.ranges]
    wanted = NetworkSettings.model_validate(
        {"network": hosts, "internal_hosts": internal}
    ).network_policy()
    policy = replace(
        own,
        allow=wanted.allow,
        internal=wanted.internal,
        secrets=(),
        asks=asks,
        wants_registries=False,
        registries=tuple(source.registries),
    )
    variables = {**os.environ, **dict(launch.caller.environment), **dict(launch.profile.env)}
    authorities = [*source.authorities, *certificate_files(variables)]
    # Only a lock file leads to an index's files without reading the index.
    policy = await with_registries(
        policy, authorities, launch.snapshot, probing=bool(runner.inputs)
    )
    policy = with_other_ports(policy, launch.snapshot)
    if launch.snapshot.ceiling.network_refusal(policy):  # which a fixed address may be the cause of
        named = {rule.pattern for rule in policy.allow}
        policy = replace(policy, resolve=tuple(one for one in own.resolve if one[0] in named))
    return policy


async def _profile(launch: Launch, runner: Runner, source: Source, *, asks: bool) -> Profile:
    """It takes the server's restrictions and none of its grants."""
    own, network = launch.profile, await _network(launch, runner, source, asks=asks)
    local = [path for path in runner.local_paths if not is_within(path, "/usr")]
    profile = Profile(
        "(download)",
        replace(own.limits, time=600, cpu_time=1200, memory=2 << 30, processes=1024),
        network=network,
        read=tuple(filter(os.path.isfile, local)),
        overlay=tuple(filter(os.path.isdir, local)),  # a build writes among its sources
        deny_paths=own.deny_paths,
        deny_patterns=own.deny_patterns,
        deny_syscalls=own.deny_syscalls,
    )
    ceiling = launch.snapshot.ceiling
    try:
        ceiling.admit(profile, project=launch.caller.project)
    except DeniedError:
        profile = replace(profile, limits=own.limits)
        try:
            ceiling.admit(profile, project=launch.caller.project)
        except DeniedError as error:
            raise DeniedError(f"{error}; narrow the server's `download_network`") from None
    return profile

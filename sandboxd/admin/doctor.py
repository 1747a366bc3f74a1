"""Builds test sandboxes to find out what this machine enforces, and says how to get more."""

import os
import platform
import shlex
import tempfile
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from importlib.metadata import version
from pathlib import Path
from typing import Literal

import anyio

from sandboxd.admin import ceiling_status
from sandboxd.admin.importing import hosts
from sandboxd.admin.importing.unsandboxed import unsandboxed
from sandboxd.base import systemctl
from sandboxd.base.errors import ConfigError, DeniedError, HostError, SandboxdError
from sandboxd.base.paths import Dirs
from sandboxd.client import control
from sandboxd.client.blocking import Client
from sandboxd.config import loading
from sandboxd.config.config import Config, parse
from sandboxd.config.system_config import SYSTEM_CONFIG
from sandboxd.launcher.landlock import SOCKETS_ABI, kernel_abi
from sandboxd.policy.profile import Profile
from sandboxd.sandbox.config_snapshot import ConfigSnapshot
from sandboxd.sandbox.container import images
from sandboxd.sandbox.container.engine import Engine
from sandboxd.sandbox.manager import Sandboxes
from sandboxd.sandbox.native.diagnosis import FixableError, likely_cause
from sandboxd.sandbox.spec import Spec

_SHIPPED_IMAGES = ("localhost/sandboxd-python", "localhost/sandboxd-node")


@dataclass(frozen=True)
class Check:
    """One line of output. `failed`: calls will fail. `warning`: less is enforced than could be."""

    name: str
    status: Literal["ok", "note", "warning", "failed"]
    detail: str
    fix: str | None = None


@dataclass(frozen=True)
class Server:
    host: str
    config: str
    name: str


@dataclass
class Findings:
    version: str = field(default_factory=lambda: version("sandboxd"))
    kernel: str = platform.release()
    machine: str = platform.machine()
    python: str = platform.python_version()
    landlock_abi: int = field(default_factory=kernel_abi)
    policy_sha256: str | None = None
    ceiling_sha256: str | None = None
    layers: dict[str, tuple[str, ...]] = field(default_factory=dict)
    unsandboxed: list[Server] = field(default_factory=list)
    checks: list[Check] = field(default_factory=list)


def examine(dirs: Dirs) -> Findings:
    found = Findings()
    try:
        config = loading.load(dirs.config)
        SYSTEM_CONFIG.ceiling()
        where = dirs.config if dirs.config.exists() else "none; the built-in profiles apply"
        found.checks.append(Check("config", "ok", str(where)))
    except (ConfigError, DeniedError) as error:
        config = parse("", str(dirs.config))
        found.checks.append(
            Check("config", "failed", str(error), "fix it, and run `sandboxd check`")
        )
    found.checks += [
        _process(found, config),
        _daemon(found, dirs),
        *_ceiling(found, dirs),
        _service(dirs),
        *_layers(found, dirs),
        *_containers(found, config, dirs),
        *_hosts(found),
    ]
    return found


def _process(found: Findings, config: Config) -> Check:
    try:
        found.layers["process"] = anyio.run(_build, config, _plain())
    except FixableError as error:
        return Check("process", "failed", error.problem, error.fix)
    except SandboxdError as error:
        return Check("process", "failed", str(error))
    if "namespaces" not in found.layers["process"]:
        cause = likely_cause()
        detail = (
            f"{cause.what if cause else 'namespaces are refused'}, so calls use the landlock back "
            "end. It refuses `overlay`, `syscalls.allow` and --explain, is slower, and cannot hide "
            "which files exist"
        )
        return Check("process", "warning", detail, cause.fix if cause else None)
    return Check("process", "ok", "a sandbox was built and ran `true`")


def _daemon(found: Findings, dirs: Dirs) -> Check:
    """Checks the daemon. Its layers replace ours, since it may have other privileges."""
    try:
        # The policy may let this caller run nothing, and a broken config has its own line.
        with suppress(DeniedError, ConfigError), Client(address="") as client:
            client.run(["true"]).check()
        status = control.status(dirs)
    except SandboxdError as error:
        return Check("daemon", "failed", str(error))
    if not status:
        return Check("daemon", "failed", f"it stopped; see {dirs.log}")
    found.policy_sha256 = digest = status["policy_sha256"] or None
    if "process" in found.layers:
        found.layers["process"] = tuple(status["process_layers"])
    if status["version"] != found.version:
        detail = f"version {status['version']} is running, and {found.version} is installed"
        return Check("daemon", "warning", detail, "sandboxd stop")
    return Check("daemon", "ok", f"pid {status['pid']}, policy {digest[:12] if digest else 'none'}")


def _ceiling(found: Findings, dirs: Dirs) -> Iterator[Check]:
    state = ceiling_status.examine(dirs)
    found.ceiling_sha256 = state.ceiling_sha256
    if state.ceiling_sha256:
        detail = "\n".join([f"{state.ceiling_sha256[:12]} is in force", *state.overridden])
        yield Check("ceiling", "note" if state.overridden else "ok", detail)
    if state.report_only_error:
        yield Check("candidate", "warning", state.report_only_error, "tell the administrator")
    elif state.report_only_sha256:
        lines = [f"{state.report_only_sha256[:12]} only reports", *state.would_override]
        yield Check("candidate", "note", "\n".join(lines))
    for one in state.exports:
        yield Check("export", "warning" if one.error else "ok", str(one))


def _service(dirs: Dirs) -> Check:
    if not systemctl.serves(dirs):
        return Check(
            "service", "note", "no systemd for this user and home; clients start the daemon"
        )
    unit = systemctl.describe()
    if unit.get("LoadState") != "loaded":
        return Check("service", "note", "not installed", "sandboxd service install")
    if unit.get("ActiveState") != "active":
        return Check("service", "warning", "installed, but not running", "sandboxd service install")
    return Check("service", "ok", unit["FragmentPath"])


def _layers(found: Findings, dirs: Dirs) -> Iterator[Check]:
    if not (layers := found.layers.get("process")):
        return
    yield Check("layers", "ok", ", ".join(layers))
    if "landlock" not in layers:
        fix = "use Linux 5.19 or newer, with `landlock` in the kernel's lsm= parameter"
        yield Check("landlock", "warning", "absent; directories cannot be granted for writing", fix)
    elif found.landlock_abi < SOCKETS_ABI and "namespaces" in layers:
        detail = f"ABI {found.landlock_abi}; a socket inside a write grant can be reached"
        yield Check("landlock", "note", detail, "list it in deny_paths, or use Linux 7.1 or newer")
    else:
        yield Check("landlock", "ok", f"ABI {found.landlock_abi}")
    if cgroup := next((layer for layer in layers if layer.startswith("cgroup")), None):
        yield Check("limits", "ok", f"memory, processes and CPU time, by cgroup v{cgroup[-1]}")
    else:
        detail = (
            "no cgroup; a watchdog samples memory and CPU time, so a tool can overshoot briefly"
        )
        yield Check("limits", "warning", detail, _cgroup_fix(dirs))


def _cgroup_fix(dirs: Dirs) -> str:
    if not os.path.exists("/sys/fs/cgroup/cgroup.controllers"):
        return "boot with systemd.unified_cgroup_hierarchy=1, then run `sandboxd service install`"
    if systemctl.serves(dirs) and systemctl.describe().get("ActiveState") == "active":
        return (
            'unless the config says cgroups = "off": run `sudo systemctl edit user@.service`, '
            "add Delegate=cpu memory pids under [Service], and log in again"
        )
    if systemctl.scope_command():
        return (
            "run `sandboxd stop`, so that the next daemon asks systemd for a cgroup. "
            f"If systemd refuses, {dirs.log} says why; then run `sandboxd service install`"
        )
    return "sandboxd service install"


def _containers(found: Findings, config: Config, dirs: Dirs) -> Iterator[Check]:
    """Tries each image. Having no engine is a failure only if the config uses containers."""
    wanted = sorted(config.profiles_by_image())
    try:
        with closing(Engine.connect(config.daemon)) as engine:
            names = wanted or [name for name in _SHIPPED_IMAGES if engine.image(name)][:1]
    except HostError as error:
        yield Check("container", "failed" if wanted else "note", str(error))
        return
    if not names:
        yield Check(
            "container", "note", f"{engine.name}, but no image to try", "sandboxd image build"
        )
    for name in names:
        try:
            profile = replace(_plain(), backend="container", image=images.fixed(dirs, name) or name)
            layers = found.layers["container"] = anyio.run(_build, config, profile)
            yield Check("container", "ok", f"{engine.name}, {name}: {', '.join(layers)}")
        except SandboxdError as error:
            yield Check("container", "failed" if wanted else "warning", f"{name}: {error}")


def _hosts(found: Findings) -> Iterator[Check]:
    findings = unsandboxed(Path.home(), hosts.current_project())
    for one in findings:
        found.unsandboxed += (Server(one.host, str(one.path), name) for name in one.servers)
        detail = one.problem or f"{one.host} runs {', '.join(one.servers)} unsandboxed"
        fix = None if one.problem else f"sandboxd import {shlex.quote(str(one.path))}"
        yield Check("servers", "warning", detail, fix)
    if not findings:
        detail = "none found unsandboxed; `sandboxd inventory` says what was not searched"
        yield Check("servers", "ok", detail)


def _plain() -> Profile:
    return parse("", "").profile("default", home=str(Path.home()), project=None)


async def _build(config: Config, profile: Profile) -> tuple[str, ...]:
    """Runs `true` in a sandbox and returns its layers, with no daemon and no access rules."""
    with tempfile.TemporaryDirectory(prefix="sandboxd-doctor-") as directory:
        (dirs := Dirs.under(directory)).create()
        async with Sandboxes.open(snapshot := ConfigSnapshot.of(dirs, config)) as sandboxes:
            sandbox = await sandboxes.take(Spec(snapshot, profile, "true"), refill=False)
            with sandbox, sandbox.meter():
                sandbox.start(["true"])
                status = await sandbox.wait()
    if status and not (status == 127 and profile.image):  # an image need not hold `true`
        raise HostError(f"`true` exited with status {status}")
    return sandbox.enforced.layers

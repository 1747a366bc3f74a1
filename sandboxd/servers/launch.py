"""All that determines how a server is started: profile, command line, client and state."""

import hashlib
import json
import os
import re
import shutil
import stat
from collections.abc import Hashable, Iterable, MutableMapping
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from sandboxd.base.caller_environment import Variables
from sandboxd.base.errors import ConfigError, RequestError, SandboxdError
from sandboxd.base.pathnames import is_within
from sandboxd.base.paths import Dirs
from sandboxd.call.annotations import without_writes
from sandboxd.call.request import Caller
from sandboxd.config.config import Config
from sandboxd.config.paths import PathVariables
from sandboxd.config.sections.servers import ServerSettings
from sandboxd.policy.compare import access
from sandboxd.policy.profile import Profile
from sandboxd.sandbox.config_snapshot import ConfigSnapshot
from sandboxd.sandbox.mounts.base_system import SCRATCH
from sandboxd.sandbox.mounts.grants import RESERVED
from sandboxd.sandbox.mounts.runtimes import SYSTEM_PATH
from sandboxd.sandbox.mounts.user_files import read_text
from sandboxd.sandbox.repository import with_repository
from sandboxd.sandbox.spec import variables_for
from sandboxd.servers.packages.command_line import recognise
from sandboxd.servers.packages.runners import Runner, UvEnvironment
from sandboxd.servers.protocol.roots import Roots
from sandboxd.servers.protocol.session import extensions_in
from sandboxd.servers.recipe_files import Recipe, by_name
from sandboxd.servers.recipes import locate

_SCRIPTS = (".py", ".js", ".mjs", ".cjs", ".ts", ".jar", ".rb", ".php", ".pl", ".sh", ".dll")


@dataclass(frozen=True)
class Launch:
    """Equal launches under one config share parked instances and a listing."""

    name: str
    profile: Profile
    argv: tuple[str, ...]
    client: str
    search_path: str
    caller_variables: Variables = field(repr=False)
    declared: str  # the client capabilities that the server is told of, as JSON
    state: Path | None
    explain: bool
    caller: Caller = field(compare=False)
    snapshot: ConfigSnapshot = field(compare=False)
    project: str | None = field(compare=False)  # if its command or its profile depends on one
    recipe: Recipe | None = field(hash=False)
    # Of a launch under another profile than the server's own: the one that lists the server.
    origin: "Launch | None" = field(default=None, compare=False)

    @classmethod
    def plan(cls, snapshot: ConfigSnapshot, name: str, caller: Caller) -> "Launch":
        """Under the server's own profile. Raises RequestError."""
        dirs, config = snapshot.dirs, snapshot.config
        settings = config.settings.servers[name]
        profile = profile_of(snapshot, settings, settings.profile, caller)
        anchors = PathVariables(caller.home, caller.project)
        argv = tuple(settings.argv(anchors))
        if not profile.image and isinstance(runner := _runner(argv), UvEnvironment):
            profile = replace(profile, workdir=runner.directory or profile.workdir)
        if not argv[0] and not profile.image:
            raise RequestError("it needs a `command`, since its profile has no image")
        if profile.overlay and settings.lifetime == "connection":
            raise RequestError(
                'an `overlay` holds one call\'s writes, so it needs lifetime = "call"'
            )
        project = caller.project if anchors.used_project or profile.project else None
        state = dirs.state / "servers" / name / digest([caller.client, project])
        questions = ("elicitation", "sampling") if settings.sampling else ("elicitation",)
        declared = {
            key: caller.capabilities[key] for key in questions if key in caller.capabilities
        }
        declared |= extensions_in(caller.capabilities)
        if "roots" in caller.capabilities and not settings.url:  # which has no grants
            declared["roots"] = {"listChanged": True}
        return cls(
            name=name,
            profile=profile,
            argv=argv,
            client=caller.client,
            search_path=caller.search_path,
            caller_variables=variables_for(profile, caller.environment),
            declared=json.dumps(declared, sort_keys=True),
            state=state if settings.state else None,
            explain=False,
            caller=caller,
            snapshot=snapshot,
            recipe=None if settings.url else _recipe(dirs, argv, profile.image),
            project=caller.project if settings.ask_paths else project,
        )

    def under(self, profile: Profile, explain: bool) -> "Launch":
        if profile == self.profile and not explain:
            return self
        return replace(self, profile=profile, explain=explain, origin=self)

    def is_kept_by(self, newer: "Launch") -> bool:
        """Whether an instance of this launch can go on serving once the config gives `newer`."""
        return (
            self.profile.is_kept_by(newer.profile) and replace(newer, profile=self.profile) == self
        )

    def without_effects(self) -> "Launch":
        """With no network and no write grant, to list a server whose calls need approval."""
        offline = replace(self.profile, network=replace(self.profile.network, allow=(), asks=False))
        return self.under(without_writes(offline), explain=False)

    @property
    def config(self) -> Config:
        return self.snapshot.config

    @property
    def dirs(self) -> Dirs:
        return self.snapshot.dirs

    @property
    def settings(self) -> ServerSettings:
        return self.config.settings.servers[self.name]

    @property
    def is_kept(self) -> bool:
        return self.settings.lifetime == "connection"

    @property
    def private(self) -> tuple[tuple[str, str | None], ...]:
        """As in a Spec. With `state`, the home is that directory, and each project gets another."""
        home, workdir = self.caller.home, self.profile.workdir
        if not self.settings.ask_paths or self.profile.image:
            return ()
        trees = [(home, str(self.state) if self.state else None)]
        if workdir == project_of(self.caller):
            trees.append((workdir, f"{self.state}-{digest(workdir)[:16]}" if self.state else None))
        return tuple(trees)

    @property
    def writes(self) -> tuple[str, ...]:
        """The host paths that it can change."""
        return (*self.profile.write, *([str(self.state)] if self.state else []))

    @property
    def paths(self) -> tuple[str, ...]:
        """The host paths that it can read, its runtime aside."""
        return (*self.profile.read, *self.profile.overlay, *self.writes)

    @property
    def has_effects(self) -> bool:
        """Whether anything that it does can outlast its sandbox."""
        profile = self.profile
        return bool(self.writes or profile.overlay or profile.cache or profile.network.is_enabled)

    @property
    def lock_key(self) -> Hashable | None:
        """Instances with the same key could overwrite one another's work, and never run at once."""
        shared = self.state or self.profile.write
        return (self.name, shared) if shared and not self.settings.parallel else None

    @property
    def saves_before_reply(self) -> bool:
        said = self.settings.saves_before_reply
        return bool(self.recipe and self.recipe.saves_before_reply) if said is None else said

    @property
    def rereads_files(self) -> bool:
        said = self.settings.rereads_files
        return bool(self.recipe and self.recipe.rereads_files) if said is None else said

    @property
    def environment(self) -> dict[str, str]:
        """What its recipe adds to the profile's variables."""
        wanted, own = self.recipe.env if self.recipe else {}, dict(self.profile.env)
        return {name: value for name, value in wanted.items() if name not in own}

    @property
    def roots(self) -> Roots:
        profile, project = self.profile, project_of(self.caller)
        granted = tuple(map(os.path.realpath, (*profile.read, *profile.write, *profile.overlay)))
        real = replace(profile, read=granted, write=(), overlay=())
        # Where grants follow the call, the whole project is within them.
        if project and self.private and not (self.recipe and self.recipe.path_arguments == []):
            real = replace(real, read=(*granted, project))
        home = self.caller.home
        return Roots(real.read, lambda path: access(real, path, home) == "read", project)

    @property
    def reads_only_its_script(self) -> bool:
        return not self.profile.write + self.profile.overlay and all(
            path in self.argv and path.endswith(_SCRIPTS) for path in self.profile.read
        )

    def admit(self) -> None:
        """Raises DeniedError. A server is also started outside any call, so it is checked here."""
        self.snapshot.ceiling.admit(self.profile, self.settings, self.caller.project)

    @cached_property
    def runner(self) -> Runner | None:
        """What an image holds is the image's business."""
        return None if self.profile.image else recognise(self.argv)

    @property
    def package_record(self) -> Path | None:
        if not (runner := self.runner):
            return None
        told = [type(runner).__name__, runner.options, runner.packages, runner.command]
        wanted = digest([*told, *((path, _content(path)) for path in runner.inputs)])
        return self.dirs.state / "packages" / self.name / wanted / "current.json"

    def stamp(self) -> str:
        """Changes with the server's code, as far as that can be told without starting it."""
        marks: list[object] = []
        files = [os.path.join(self.profile.workdir, word) for word in self.argv]
        if self.profile.image:
            from sandboxd.sandbox.container.images import fixed

            marks.append(fixed(self.dirs, self.profile.image))
        elif self.package_record:
            files[0] = str(self.package_record)
        elif "/" not in self.argv[0]:
            path = ":".join([self.search_path, *SYSTEM_PATH]).lstrip(":")
            files[0] = shutil.which(self.argv[0], path=path) or ""
        for file in [files[0], *filter(self._may_be_code, files[1:])]:
            with suppress(OSError):
                if stat.S_ISREG((info := os.stat(file)).st_mode):
                    marks.append([info.st_ino, info.st_size, info.st_mtime_ns])
        return json.dumps(marks)

    def _may_be_code(self, file: str) -> bool:
        """What else it can write is its data or its log, which change with every call."""
        writable = (self.origin or self).profile.write
        return file.endswith(_SCRIPTS) or not any(is_within(file, tree) for tree in writable)

    def digest(self) -> str:
        """The same in every process. PATH is left out: the stamp tells where it leads."""
        told = [self.name, asdict(self.profile), self.argv, self.client, self.declared]
        return digest([*told, self.state, self.settings.revision])


def _recipe(dirs: Dirs, argv: tuple[str, ...], image: str | None) -> Recipe | None:
    try:
        return locate(by_name(dirs.config_dir), argv, image)[0]
    except ConfigError as error:
        raise RequestError(f"it may have a recipe in a file that is broken: {error}") from None


def _runner(argv: tuple[str, ...]) -> Runner | None:
    with suppress(RequestError):  # which a start reports
        return recognise(argv)
    return None


def _content(path: str) -> str:
    """Of a script, only the part that lists its dependencies."""
    text = read_text(path) or ""
    return (
        "".join(re.findall(r"(?ms)^# /// script$.*?^# ///$", text))
        if path.endswith(".py")
        else text
    )


def overlap(paths: Iterable[str], others: Iterable[str]) -> bool:
    real, real_others = (list(map(os.path.realpath, some)) for some in (paths, others))
    return any(is_within(a, b) or is_within(b, a) for a in real for b in real_others)


def profile_of(
    snapshot: ConfigSnapshot, settings: ServerSettings, name: str, caller: Caller
) -> Profile:
    profile = snapshot.config.profile(
        name, home=caller.home, project=caller.project, extra=settings.layer
    )
    if settings.ask_paths and profile.workdir == SCRATCH and not profile.image:
        profile = replace(profile, workdir=project_of(caller) or caller.home)
    return with_repository(profile, snapshot)


def project_of(caller: Caller) -> str | None:
    """None if the caller has none, or if it would cover the home directory."""
    with suppress(RequestError):
        project = PathVariables(caller.home, caller.project).use_project()
        return None if any(is_within(project, own) for own in RESERVED) else project
    return None


def is_offered(settings: ServerSettings, caller: Caller) -> bool:
    roots = (caller.home + root[1:] if root[0] == "~" else root for root in settings.projects)
    here = any(is_within(caller.project or "", os.path.realpath(root)) for root in roots)
    return settings.enabled and (here or not settings.projects)


def digest(value: object) -> str:
    def spell(other: object) -> object:
        return sorted(other) if isinstance(other, frozenset) else str(other)

    return hashlib.sha256(json.dumps(value, default=spell).encode()).hexdigest()[:32]


def move_keys(cache: MutableMapping[Launch, Any], snapshot: ConfigSnapshot) -> None:
    """After a reload, drops each key that the new config no longer leads to.

    The others are replaced by equal ones that keep no old config in memory.
    """
    for launch in list(cache):
        value, own = cache.pop(launch), launch.origin or launch
        with suppress(SandboxdError, OSError):
            is_defined = own.name in snapshot.config.settings.servers
            if is_defined and (new := Launch.plan(snapshot, own.name, own.caller)) == own:
                cache[new.under(launch.profile, launch.explain)] = value

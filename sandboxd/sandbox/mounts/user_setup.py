"""Puts together what `toolchains`, `git_identity`, `cache` and the agents add to a mount plan."""

import hashlib
import os
import stat
from pathlib import Path
from typing import NamedTuple

from sandboxd.base.pathnames import ancestors, is_within
from sandboxd.policy.profile import Profile
from sandboxd.sandbox.mounts import agents, git_settings, grants, private_home, stand_ins
from sandboxd.sandbox.mounts.base_system import CACHE
from sandboxd.sandbox.mounts.private_home import PrivateTrees
from sandboxd.sandbox.mounts.runtimes import Runtimes
from sandboxd.sandbox.mounts.table import Entry
from sandboxd.sandbox.mounts.tool_facts import facts
from sandboxd.sandbox.mounts.toolchains import Toolchains
from sandboxd.sandbox.mounts.user_files import UserFiles, to_allow
from sandboxd.sandbox.spec import Mount, Spec

_USERS_CACHE = "the user's own cache, of which a tool changes only its private copy"
_GNUPG = f"{stand_ins.OWN}/gnupg"


class LayeredCache(NamedTuple):
    """A cache of the user's. The table has it read-only, and a back end lays writes over it."""

    target: str
    kept: Entry | None  # the private directory in which those writes last
    changing: tuple[str, ...]


def own_paths(profile: Profile) -> list[str]:
    """Where the sandbox has files of its own, which no grant may cover."""
    git = [git_settings.CONFIG, git_settings.IGNORE, git_settings.ATTRIBUTES]
    return [
        stand_ins.OWN,
        *(git if profile.git_identity else ()),
        *([agents.SSH_SETTINGS] if profile.ssh_agent else ()),
        *([CACHE] if profile.cache else ()),
    ]


class UserSetup:
    """Call `add` before the guards are laid, so that they cover it, and `finish` after."""

    def __init__(self, spec: Spec, state: Path, files: UserFiles) -> None:
        self._spec, self._profile, self._state = spec, spec.profile, state.resolve()
        self._user, self._table, self._host_fs = files, files.table, files.host_fs
        self._sent = dict(spec.environment)
        owner = repr((spec.client, spec.profile.name, spec.profile.project)).encode()
        self._id = hashlib.sha256(owner).hexdigest()[:32]
        self._kept, self._cache = (self._state / kind / self._id for kind in ("homes", "caches"))
        self._lasts = bool(self._profile.project or self._profile.cache)
        self._runtimes: Runtimes | None = None
        self._toolchains: Toolchains | None = None
        self._git: git_settings.GitSettings | None = None
        self._copies: dict[str, bytes] = {}
        self._shared: dict[str, tuple[str, ...]] = {}
        self.home: str | None = None  # if it is a private one at the user's path
        self.private = PrivateTrees()
        self.files: dict[str, bytes] = {}
        self.environment: dict[str, str] = {}
        self.mounts: list[Mount] = []
        self.caches: list[LayeredCache] = []
        self.withheld: list[tuple[str, str]] = []  # paths, and what to say if the call fails

    def add(self, runtimes: Runtimes | None) -> None:
        """An image has no `runtimes`."""
        self._runtimes, profile = runtimes, self._profile
        if profile.toolchains and runtimes:
            self._toolchains = Toolchains(self._user, runtimes, self._sent)
            self.environment |= self._toolchains.environment
            if self._may_have_home():
                self._add_home(self._toolchains)
            else:
                self._forget_places()
                if "HOME" not in dict(profile.env):
                    self.environment |= self._toolchains.signposts
            for path in self._toolchains.withheld:
                hint = "it is the source of an editable install that a tool could have named"
                self.withheld.append((path, f"{hint}; {to_allow(path)}"))
        for path, source in self._spec.private:
            self._add_private(path, source)
        if profile.cache:
            self._add_cache()
        missing_agents = self._add_agents()
        if profile.git_identity:
            self._git = git_settings.GitSettings(self._user, runtimes, self._sent, missing_agents)

    def finish(self, dry_run: bool) -> None:
        scripts = self._stand_ins()
        if scripts and self._runtimes:
            self.environment["PATH"] = f"{stand_ins.DIRECTORY}:{self._runtimes.search_path()}"
        for path, text in self._toolchains.copies.items() if self._toolchains else ():
            self._place(path, os.fsencode(text))
        if self._git:
            at_home = self.home is not None and not self._table.at(f"{self.home}/.gitconfig")
            for path, text in self._git.finish(has_home=at_home).items():
                self._copies[path] = os.fsencode(text)
            self.files |= {path: os.fsencode(text) for path, text in self._git.generated.items()}
            self.environment |= self._git.environment
            scripts |= self._git.scripts
        kept = {p: text for p, text in self._copies.items() if self.private.kept_at(p, self._table)}
        self.files |= {path: text for path, text in self._copies.items() if path not in kept}
        if dry_run:
            return
        if scripts:
            self.mounts.append(stand_ins.mount(scripts, self._state))
        for mount in self.mounts:
            grants.mount(self._table, mount, self._host_fs)
        shared = [p for p in self._shared if (e := self._table.at(p)) and e.why == _USERS_CACHE]
        if any(self.private.sources.values()):
            self._kept.mkdir(0o700, parents=True, exist_ok=True)
            self._move_old_caches()
            record = self._kept / "copies.json"
            self.private.prepare(self._table, self._host_fs, kept, set(shared), record)
        self.caches = [LayeredCache(p, self._layer(p), self._shared[p]) for p in shared]

    def _may_have_home(self) -> bool:
        """Not if the profile has another, or shows the real one."""
        home = self._user.home
        is_taken = home == "/" or any(is_within(home, one) for one in grants.RESERVED)
        is_spelt = not {":", "\n"} & set(home)  # in passwd
        return is_spelt and not (
            is_taken or self._table.at(home) or "HOME" in dict(self._profile.env)
        )

    def _add_home(self, toolchains: Toolchains) -> None:
        self.home = self.environment["HOME"] = self._user.home
        self.private.sources[self.home] = f"{self._kept}/home" if self._lasts else None
        for variable in facts().variables["private"]:
            if path := toolchains.directory(variable):
                is_cache = variable == "XDG_CACHE_HOME" and self._profile.cache
                self._make_private(path, str(self._cache) if is_cache else None)
                if is_cache:
                    self.environment[variable] = path if self._is_private(path) else CACHE
        for name, path in toolchains.caches.items():
            found = self._user.find(path) if path else None
            if found and found.info and stat.S_ISDIR(found.info.st_mode):
                outer = self._table.at(found.path)
                is_granted = outer and (outer.granted or outer.access == "hidden")
                if not (is_granted or self._user.is_broad(found.path)):
                    self._table.links |= found.links
                    self._table.add(
                        Entry(found.path, "read", _USERS_CACHE, found.info, found.path, True)
                    )
                    self._shared[found.path] = tuple(facts().caches[name].changing)
                    continue
            if path:
                self._make_private(path)

    def _add_private(self, path: str, source: str | None) -> None:
        """So that `~` and a relative path name what they name outside."""
        if path != self._user.home:
            self._make_private(path, source)
        elif self._table.at(path):
            self.environment["HOME"] = path
        elif self._may_have_home() and not self.home:
            self.home = self.environment["HOME"] = path
            self.private.sources[path] = source

    def _forget_places(self) -> None:
        """With no private home, tools could not write where the caller's variables point."""
        places = {*facts().variables["private"], "XDG_CONFIG_HOME"}
        for cache in facts().caches.values():
            places |= {path[1:].partition("/")[0] for path in cache.place if path[0] == "$"}
        self.environment = {n: value for n, value in self.environment.items() if n not in places}

    def _make_private(self, path: str, source: str | None = None) -> None:
        """Gives the tool a directory of its own at `path`, unless it has one there."""
        if not source and self._is_private(path) and os.path.realpath(path) == path:
            return
        found = self._host_fs.resolve(path)
        is_own = any(is_within(found.path, one) for one in (*grants.RESERVED, CACHE, stand_ins.OWN))
        if is_own or self._table.at(found.path) or is_within(self._user.home, found.path):
            return
        self._table.links |= found.links
        if source or not self._is_private(found.path):
            self.private.sources[found.path] = source or self._elsewhere(found.path)

    def _is_private(self, path: str) -> bool:
        real = os.path.realpath(path)
        return not self._table.at(real) and any(is_within(real, t) for t in self.private.sources)

    def _elsewhere(self, path: str) -> str | None:
        name = hashlib.sha256(os.fsencode(path)).hexdigest()[:16]
        return f"{self._kept}/{name}" if self._lasts else None

    def _layer(self, target: str) -> Entry | None:
        if at := self.private.kept_at(target, self._table):
            source: str | None = os.path.join(*at)
        elif source := self._elsewhere(target):
            os.makedirs(source, 0o700, exist_ok=True)
        info = self._host_fs.lstat(source) if source else None
        return Entry(target, "read", private_home.WHY, info, source, True) if info else None

    def _add_cache(self) -> None:
        self._cache.mkdir(0o700, parents=True, exist_ok=True)
        self.mounts.append(Mount(str(self._cache), CACHE, writable=True))
        if not (self.home and self._toolchains):
            self.environment["XDG_CACHE_HOME"] = CACHE
            for name, one in facts().in_cache.items():
                self.environment[one["variable"]] = f"{CACHE}/{name}"
                if self._toolchains:
                    if (self._cache / name).is_symlink():
                        (self._cache / name).unlink()  # it led into the private home
                    self._host_fs.lstat(str(self._cache / name))

    def _move_old_caches(self) -> None:
        """What was downloaded before there was a private home goes where tools now look."""
        home, done = self.private.sources.get(self.home or ""), self._kept / "moved"
        if home and self._toolchains and self._profile.cache and not done.exists():
            os.makedirs(home, 0o700, exist_ok=True)
            for name, one in facts().in_cache.items():
                inside = f"{self.home}/{one['in_home']}"
                private_home.move_in(str(self._cache), name, home, one["in_home"], inside)
            done.touch()

    def _add_agents(self) -> dict[str, str]:
        """Returns what to say of each agent that is not there."""
        missing = {
            key: f"the sandbox has no keys; to allow it, set {key} = true in the profile"
            for key in ("ssh_agent", "gpg_agent")
            if not getattr(self._profile, key)
        }
        if self._profile.ssh_agent:
            generated = agents.SshSettings(self._user).generated
            self.files |= {path: os.fsencode(text) for path, text in generated.items()}
            if any(mount.target == agents.SSH_SOCKET for mount in self._spec.mounts):
                self.environment["SSH_AUTH_SOCK"] = agents.SSH_SOCKET
            else:
                missing["ssh_agent"] = "the caller has no SSH_AUTH_SOCK; start it with an agent"
        if self._profile.gpg_agent and not self._add_gpg_agent():
            missing["gpg_agent"] = "no gpg-agent is running; run `gpgconf --launch gpg-agent`"
        if self._profile.gpg_agent and not self._runtimes:
            missing["gpg_agent"] = 'a container cannot have gpg_agent; set backend = "process"'
        return missing

    def _add_gpg_agent(self) -> bool:
        directory = self._sent.get("GNUPGHOME") or f"{self._user.home}/.gnupg"
        socket, files = agents.gpg_home(self._user, directory) if self._runtimes else (None, {})
        if socket:
            self.private.sources[_GNUPG] = None  # gpg takes locks there
            self.files |= {f"{_GNUPG}/{name}": content for name, content in files.items()}
            self.mounts.append(Mount(socket, f"{_GNUPG}/S.gpg-agent", writable=False))
            self.environment["GNUPGHOME"] = _GNUPG
        return bool(socket)

    def _place(self, path: str, content: bytes) -> None:
        """A copy, unless the profile decides what is at that path."""
        directory = self._host_fs.resolve(os.path.dirname(path))
        path = os.path.join(directory.path, os.path.basename(path))
        is_own = any(is_within(path, one) for one in (*grants.RESERVED, *own_paths(self._profile)))
        is_blocked = any(parent in self._copies for parent in ancestors(path))
        outer = self._table.at(path)  # a grant of the home hides what is copied here
        is_decided = outer and (
            outer.access != "hidden" or outer.final or outer.content is not None
        )
        is_blocked |= any(target != path for target in self._table.beneath(path))
        if not (is_own or is_blocked or is_decided):
            self._table.links |= directory.links
            self._copies[path] = content

    def _stand_ins(self) -> dict[str, str]:
        """For each program that is out of reach, where PATH would lead to another of its name."""
        scripts = {}
        shadows = self._runtimes.shadowing() if self._runtimes and self._toolchains else {}
        for name, path in shadows.items():
            if not self._user.is_reachable(path):
                entry = self._table.at(real := os.path.realpath(path))
                wanted = path if entry and entry.access != "hidden" else real
                fix = f"it is {entry.why}" if entry and entry.final else to_allow(wanted)
                scripts[name] = stand_ins.refusing(
                    f"outside, {name} is {path}, which is not in the sandbox; {fix}"
                )
        return scripts

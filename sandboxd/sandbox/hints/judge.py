"""Judges one use of a path: whether the sandbox refuses it, why, and which grant would allow it."""

import os
import re
import shutil
import stat
from dataclasses import replace
from typing import Literal, NamedTuple

from sandboxd.base.errors import SandboxdError
from sandboxd.base.pathnames import ancestors, is_within, literal
from sandboxd.launcher import landlock
from sandboxd.policy.advice import TOOLCHAINS, set_list
from sandboxd.policy.auto_run import is_auto_run
from sandboxd.policy.deny_patterns import matcher
from sandboxd.policy.sensitive_paths import credential_store, private_entry
from sandboxd.sandbox.backend import Plan, SandboxHandles
from sandboxd.sandbox.mounts.grants import RESERVED, SYSTEM, grant
from sandboxd.sandbox.mounts.guards import guard
from sandboxd.sandbox.mounts.host_snapshot import HostSnapshot
from sandboxd.sandbox.mounts.table import MountTable
from sandboxd.sandbox.mounts.user_setup import own_paths
from sandboxd.sandbox.mounts.writable import Writable
from sandboxd.sandbox.secrets.hiding import PATTERN
from sandboxd.sandbox.secrets.trees import pattern_lines

# "change" needs the file writable, "name" its directory, and "tree" the nearest that exists.
Use = Literal["look", "connect", "change", "name", "tree"]

_OF_AN_IMAGE = (*SYSTEM, "/bin", "/sbin", "/lib", "/lib64")
_SHARED = (".config", ".cache", ".local/share", ".local/state", ".local")  # among programs
_ABSENT = "it is not in the sandbox"


class _Inside(NamedTuple):
    mode: int
    is_writable: bool


def _without_cache(why: str) -> str:
    return f"your cache is not in the sandbox, so the tool must download its own: {why}"


class Judge:
    """Each method returns a hint, or None if the machine would have answered the same.

    Unless `exact`, no answer depends on what a private or hidden directory holds.
    """

    def __init__(self, plan: Plan, handles: SandboxHandles, *, exact: bool = False) -> None:
        self._plan, self._scratch, self._exact = plan, handles.scratch, exact
        self._missing_caches = handles.missing_caches
        self._profile, self._table = plan.spec.profile, plan.mount_plan.table
        self._protected = plan.spec.snapshot.protected
        self.home = self._protected.home

    def path(self, path: str, use: Use) -> str | None:
        """`path` is absolute and normalised."""
        if self._is_own(path) or self._is_own(real := os.path.realpath(path)):
            return None
        entry = self._table.at(real)
        is_masked = entry is not None and entry.access == "hidden"
        is_empty = entry is not None and entry.content is not None and not self._exact
        if use == "look" and (is_empty or not is_masked) and self._inside(path):
            return None
        if why := self._sealed(real):
            return f"it is {why}, and no grant changes that"
        if entry and entry.target in self._missing_caches:
            needed = real if use == "look" else os.path.dirname(real)
            is_missed = os.path.exists(needed) and not self._inside(needed)
            return _without_cache(self._missing_caches[entry.target]) if is_missed else None
        if use not in ("look", "connect"):
            return self._write(path, real, use, is_masked)
        if self._is_images(real):
            return None
        if place := self._private_place(path, real):
            if self._has_own(place):
                return None
            cause = f"it lies in {place}, which is hidden, and may or may not exist there"
            return cause + self._offer("read", real if is_within(real, place) else path)
        if not os.access(real, os.R_OK):
            return None
        if stat.S_ISSOCK(os.stat(real).st_mode):
            return self._socket(path, real)
        if use == "connect" or (self._table.shows(real) and self._to_name(path, real) == real):
            return None
        cause = f"it is {entry.why}" if entry and is_masked else _ABSENT
        return self._advise(cause, "read", self._to_name(path, real))

    def program(self, name: str) -> tuple[str, str] | None:
        """Where a program is on the caller's PATH, and the hint."""
        own = dict(self._profile.env).get("PATH") or self._plan.environment.get("PATH", "")
        found = shutil.which(name, path=self._plan.spec.search_path)
        if not found or any(self._inside(f"{one}/{name}") for one in own.split(":")):
            return None
        if self._profile.backend == "container":
            return name, 'the image has no such program; use another, or set backend = "process"'
        if not (hint := self.path(found := os.path.abspath(found), "look")):
            return None
        # Alone, the program of an installation would start and miss its libraries.
        root = os.path.dirname(os.path.dirname(real := os.path.realpath(found)))
        is_installed = "/node_modules/" in real or os.path.isdir(f"{root}/lib")
        if not self._profile.toolchains and (is_installed or private_entry(real, self.home)):
            hint = f"{_ABSENT}; to allow it, {TOOLCHAINS}"
        return found, hint

    def missing_caches(self) -> dict[str, str]:
        """One hint for all of the user's caches that are missing for the same reason."""
        paths: dict[str, list[str]] = {}
        for path, why in self._missing_caches.items():
            paths.setdefault(why, []).append(path)
        return {", ".join(some): _without_cache(why) for why, some in paths.items()}

    def is_there(self, path: str) -> bool:
        return self._inside(path) is not None

    def _is_broad(self, path: str) -> bool:
        shared = (f"{self.home}/{name}" for name in _SHARED)
        return path.count("/") < 2 or any(is_within(one, path) for one in shared)

    def _socket(self, path: str, real: str) -> str | None:
        entry, limit = self._table.at(real), self._plan.spec.snapshot.config.daemon.max_landlock_abi
        needs_name = (
            min(landlock.kernel_abi(), limit or landlock.SOCKETS_ABI) >= landlock.SOCKETS_ABI
        )
        needs_name |= self._plan.guards_sockets and self._table.access(real) == "read"
        needs_name |= not self._scratch.is_capped  # with no namespaces, the supervisor connects
        is_granted = entry and entry.access != "hidden" and (entry.target == real or not needs_name)
        if is_granted and self._inside(path):
            return None
        cause = "it is a unix socket, whose server is not confined, and needs its own grant"
        return self._advise(cause, "read", self._to_name(path, real))

    def _write(self, path: str, real: str, use: Use, is_masked: bool) -> str | None:
        directory, there = os.path.dirname(path), self._inside(path)
        if use == "tree":
            directory = next(filter(self._inside, (path, *ancestors(path))), "/")
        inside = there if there and use == "change" else self._inside(directory)
        entry = self._table.at(real)
        is_mount = use == "name" and entry is not None and entry.target == real
        if inside and inside.is_writable and not (is_masked or is_mount):
            return None
        if self._is_images(real):
            return "the image is read-only; write in /tmp or under a `write` grant"
        if place := self._private_place(path, real):
            return self._advise(f"it lies in {place}, which is hidden", "write", place)
        exists = os.path.exists(real)
        if exists and is_mount and entry and entry.access != "write" and inside:
            use = "change" if inside.is_writable else use  # only the name is guarded
        new = real
        while use == "tree" and not os.path.exists(os.path.dirname(new)):
            new = os.path.dirname(new)
        wanted = real if exists and use != "name" else os.path.dirname(new)
        if not os.access(wanted, os.W_OK) or self._is_own(wanted):
            return None
        cause = "it is read-only in the sandbox" if there or entry else _ABSENT
        if entry and entry.source is None:
            cause = f"it is {entry.why}"
        elif is_mount and entry and entry.access == "write":
            cause = "it is granted by itself, so it cannot be replaced or removed"
        elif not exists:
            cause = f"its directory is {'read-only' if entry else 'not'} in the sandbox"
        if self._is_broad(wanted) and not exists and not (self._exact and wanted != "/"):
            fix = set_list("write", literal(new))
            return f"{cause}; use another path, or create {new} outside and {fix}"
        if wanted == real:
            wanted = self._to_name(path, real)
        elif use != "tree" and os.path.realpath(directory) == wanted:
            wanted = self._to_name(directory, wanted)
        return self._advise(cause, "write", wanted)

    def _advise(self, cause: str, key: Literal["read", "write"], wanted: str) -> str:
        if not self._exact:  # git needs more of a repository than the first file that it misses
            wanted = re.sub(r"(?<=/\.git)/.*", "", wanted) if key == "write" else wanted
        if wanted == "/" or (wanted != self.home and is_within(self.home, wanted)):
            return f"{cause}; grant the directory beneath it that the tool needs"
        if wanted in getattr(self._profile, key):
            return cause
        if obstacle := self._obstacle(key, wanted):
            return f"{obstacle}, and no grant changes that"
        return cause + self._offer(key, wanted)

    def _offer(self, key: str, wanted: str) -> str:
        real, risk = os.path.realpath(wanted), ""
        if credential_store(real, self.home):
            risk = ", which gives the tool a place that holds credentials"
        elif real == self.home:
            risk = ", which gives the tool the whole home directory"
        elif key == "write" and is_auto_run(real):
            risk = ", although programs outside the sandbox run what it says"
        return f"; to allow it{risk}, {set_list(key, literal(wanted))}"

    def _obstacle(self, key: Literal["read", "write"], wanted: str) -> str | None:
        """Tries the grant against the guards, so that no advice is given that would not work."""
        real = os.path.realpath(wanted)
        if real in self._plan.mount_plan.files and not self._table.at(real):
            return "the sandbox has its own"
        if key == "read" and not os.geteuid() and any(is_within(real, one) for one in SYSTEM):
            return None if os.stat(real).st_mode & stat.S_IROTH else "only root may read it"
        read, write = ((wanted,), ()) if key == "read" else ((), (wanted,))
        profile = replace(self._profile, read=read, write=write, overlay=())
        # Not a whole plan, which would search the granted tree for secrets.
        table, host_fs = MountTable(), HostSnapshot()
        writable = Writable(profile, self._protected, host_fs)
        try:
            grant(table, profile, host_fs, writable, own_paths(profile))
            guard(table, profile, self._protected, host_fs)
        except SandboxdError as error:
            return str(error)
        entry = table.at(real)
        return f"it is {entry.why}" if entry and entry.access not in (key, "write") else None

    def _sealed(self, real: str) -> str | None:
        entry = self._table.at(real)
        if entry and entry.final and entry.access == "hidden":
            return entry.why
        lines = pattern_lines(replace(self._profile, read=(*self._profile.read, real)))
        if matcher(lines)(real + "/" * os.path.isdir(real)):
            return PATTERN
        for paths, why in (
            (self._protected.hidden, "hidden from every sandbox"),
            (self._profile.deny_paths, "hidden by `deny_paths`"),
        ):
            places = (os.path.realpath(one) for one in paths if one.startswith("/"))
            if any(is_within(real, one) and os.path.exists(one) for one in places):
                return why
        return None

    def _private_place(self, path: str, real: str) -> str | None:
        """The directory around the path whose contents a tool must not learn, if there is one."""
        if self._exact or self._table.shows(real):
            return None
        shared = [f"{self.home}/{name}" for name in _SHARED]
        for one in (path, real):
            places = [credential_store(one, self.home)]
            if private_entry(one, self.home):
                steps = (step for step in ancestors(one) if step not in shared)
                places += (s for s in steps if os.path.dirname(s) in (self.home, *shared))
            elif entry := self._table.at(one):
                places.append(entry.target if entry.access == "hidden" else None)
            for place in places:
                if place and place != one and os.path.isdir(place):
                    return place
        return None

    def _has_own(self, place: str) -> bool:
        """Whether the tool keeps a directory of that name in its private home."""
        inside, beneath = self._inside(place), self._table.beneath(place)
        is_granted = any(self._table.entries[target].granted for target in beneath)
        is_private = inside and inside.is_writable and not is_granted
        return bool(is_private) and not credential_store(place, self.home)

    def _to_name(self, path: str, real: str) -> str:
        """A link that is not in the sandbox comes only with a grant that leads through it."""
        links = HostSnapshot().resolve(path).links
        is_shown = all(one in self._table.links or self._table.shows(one) for one in links)
        return real if is_shown else path

    def _is_own(self, path: str) -> bool:
        entry = self._table.at(path)
        is_elsewhere = entry is not None and entry.source not in (None, entry.target)
        return is_elsewhere or any(is_within(path, own) for own in RESERVED)

    def _is_images(self, real: str) -> bool:
        is_system = any(is_within(real, one) for one in _OF_AN_IMAGE)
        return self._profile.backend == "container" and is_system and not self._table.at(real)

    def _inside(self, path: str) -> _Inside | None:
        try:
            found = _Inside(*self._scratch.look_at(path))
        except (FileNotFoundError, NotADirectoryError):
            return None
        except OSError:
            return _Inside(0, is_writable=False)
        # An earlier grant leaves its mount point in the private home.
        is_left = found.mode in (stat.S_IFREG, stat.S_IFDIR | 0o500) and found.is_writable
        return None if is_left and not self._table.at(path) else found

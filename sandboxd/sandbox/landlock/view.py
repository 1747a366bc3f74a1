"""Turns a sandbox's mounts into rights on the machine's own paths."""

import os
import stat
from collections.abc import Iterator

from sandboxd.base.pathnames import ancestors, is_within
from sandboxd.launcher import landlock
from sandboxd.launcher.spec import Bind, LaunchSpec
from sandboxd.sandbox.mounts.base_system import SYSTEM
from sandboxd.sandbox.mounts.host_snapshot import HostSnapshot

_TERMINALS = "/dev/ptmx", "/dev/pts"
_MAX_NEIGHBOURS = 128


class View:
    """A relative path lies in the sandbox's own directory, which stands for its root."""

    def __init__(self, launch: LaunchSpec, host_fs: HostSnapshot) -> None:
        self._binds, self._host_fs = launch["binds"], host_fs
        # "read", "write", "supervised", "device", "socket" or "hidden". The innermost counts.
        self.access: dict[str, str] = {".": "read"}
        self.hidden_files: list[tuple[int, int]] = []  # by device and inode
        for bind in self._binds:
            if bind["origin"] == "host":
                is_socket = stat.S_ISSOCK(bind["mode"])
                self.access[bind["source"]] = "socket" if is_socket else bind["access"]
            elif bind["origin"] == "same":
                self.access[self._shown_at(bind["target"])] = bind["access"]
            elif bind["access"] != "read":
                self.access[bind["target"][1:]] = "write"
            else:
                self.access[self._shown_at(bind["target"])] = "hidden"
                self.hidden_files += filter(None, [bind["identity"]])
        for bind in self._binds:  # a mount also hides the granted file that it covers
            if bind["origin"] != "same" and self._shown_at(bind["target"]) == bind["target"]:
                self.access.setdefault(bind["target"], "hidden")
        hidden = [p for p, one in self.access.items() if one == "hidden" and p.startswith("/")]
        ways = [self._way_to(path) for path in hidden if self._outer(path)]
        # Whether Landlock, which cannot leave out part of a directory, allows too much.
        self.hides_files = not all(ways)
        self._split = set() if self.hides_files else {one for way in ways for one in way}

    def unguarded(self) -> Iterator[str]:
        """What lies in a directory that the tool itself may write, and must not be changed."""
        for path, access in self.access.items():
            if access != "write" and path.startswith("/") and "write" in self._outer(path):
                yield path

    def rules(self, abi: int) -> list[tuple[str, int]]:
        wanted = [(os.path.realpath(_TERMINALS[0]), landlock.USE_DEVICE)]
        for path, access in self.access.items():
            if path in self._split:
                wanted += [(path, landlock.READ_DIR), *self._entries_of(path)]
            elif access not in ("hidden", "socket") and not self._is_covered(path, access):
                wanted.append((path, _rights(access, self._is_directory(path))))
        tracers = [("/proc", landlock.READ | landlock.CHANGE_FILE), ("proc", landlock.CHANGE_TREE)]
        return [(path, rights & landlock.handled(abi)) for path, rights in (*wanted, *tracers)]

    def for_the_tracer(self, launch: LaunchSpec) -> LaunchSpec:
        """Every bind names its source, unless that is in the sandbox's own directory."""
        binds = [*launch["binds"], *map(_terminals, _TERMINALS)]
        for index, bind in enumerate(binds):
            if bind["origin"] == "same" and (source := self._shown_at(bind["target"]))[0] == "/":
                binds[index] = bind | {"source": source}
        links = {path: to for path, to in launch["links"].items() if path not in _TERMINALS}
        return launch | {"links": links, "binds": binds}

    def _way_to(self, hidden: str) -> list[str]:
        """The directories above a hidden file, if rules for their other entries can replace theirs.

        An entry that appears later has no rule, so that suits only installed software.
        """
        way = [one for one in ancestors(hidden) if any(is_within(one, tree) for tree in SYSTEM)]
        info = self._host_fs.lstat(hidden)
        suits = (
            info
            and stat.S_ISREG(info.st_mode)
            and all(self.access.get(one) in (None, "read") for one in way)
            and not any(one in self.access for one in ancestors(hidden) if one not in way)
            and all(len(self._listing(one)) <= _MAX_NEIGHBOURS for one in way)
        )
        return way if suits else []

    def _entries_of(self, directory: str) -> Iterator[tuple[str, int]]:
        for path in (f"{directory}/{name}" for name in self._listing(directory)):
            info = self._host_fs.lstat(path)
            if path in self._split:
                yield from self._entries_of(path)
            elif info and self.access.get(path) != "hidden" and not stat.S_ISLNK(info.st_mode):
                yield path, _rights("read", stat.S_ISDIR(info.st_mode))

    def _listing(self, directory: str) -> dict[str, bool]:
        return self._host_fs.listing(directory, _MAX_NEIGHBOURS + 1)

    def _is_covered(self, path: str, access: str) -> bool:
        """By the rule of a directory above. Such a path may be a link, or not exist."""
        is_own = path != "." and not path.startswith("/")
        return access in ("read", "supervised") and (is_own or bool(self._outer(path)))

    def _is_directory(self, path: str) -> bool:
        return not path.startswith("/") or os.path.isdir(path)

    def _outer(self, path: str) -> set[str]:
        """The rights that Landlock gives on the directories above."""
        return {self.access.get(parent, "hidden") for parent in ancestors(path)} - {"hidden"}

    def _shown_at(self, target: str) -> str:
        """What the sandbox would show there, but for a mount at that very place."""
        outer = [
            bind
            for bind in self._binds
            if bind["origin"] != "same"
            and bind["target"] != target
            and is_within(target, bind["target"])
        ]
        bind = max(outer, key=lambda one: len(one["target"]), default=None)
        if bind and bind["origin"] == "host":
            return bind["source"] + target.removeprefix(bind["target"])
        return target[1:]


def _terminals(path: str) -> Bind:
    """The machine's own. The supervisor opens only those that the sandbox has made."""
    return Bind(
        target=path,
        origin="host",
        source=os.path.realpath(path),
        access="device",
        mode=stat.S_IFDIR if os.path.isdir(path) else stat.S_IFCHR,
        identity=None,
        owner=None,
        overlay="",
    )


def _rights(access: str, is_directory: bool) -> int:
    if access == "device":
        return landlock.USE_DEVICE
    if not is_directory:
        return landlock.READ_FILE | (landlock.CHANGE_FILE if access == "write" else 0)
    return landlock.READ | (landlock.CHANGE_TREE if access == "write" else 0)

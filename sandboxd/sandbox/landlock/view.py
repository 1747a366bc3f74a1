"""Turns a sandbox's mounts into rights on the machine's own paths."""

import os
import stat
from collections.abc import Iterator

from sandboxd.base.pathnames import ancestors, is_within
from sandboxd.launcher import landlock
from sandboxd.launcher.spec import Bind, LaunchSpec

_TERMINALS = "/dev/ptmx", "/dev/pts"


class View:
    """A relative path lies in the sandbox's own directory, which stands for its root."""

    def __init__(self, launch: LaunchSpec) -> None:
        self._binds = launch["binds"]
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

    @property
    def hides_files(self) -> bool:
        """Whether Landlock, which cannot leave out part of a directory, allows too much."""
        hidden = (path for path, access in self.access.items() if access == "hidden")
        return any(self._outer(path) for path in hidden if path.startswith("/"))

    def unguarded(self) -> Iterator[str]:
        """What lies in a directory that the tool itself may write, and must not be changed."""
        for path, access in self.access.items():
            if access != "write" and path.startswith("/") and "write" in self._outer(path):
                yield path

    def rules(self, abi: int) -> list[tuple[str, int]]:
        wanted = [(os.path.realpath(_TERMINALS[0]), landlock.USE_DEVICE)]
        for path, access in self.access.items():
            if access not in ("hidden", "socket") and not self._is_covered(path, access):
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

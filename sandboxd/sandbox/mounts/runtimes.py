"""Finds a program on the machine, and the installation that it needs in order to run."""

import os
import re
import stat
import sys
from contextlib import suppress
from itertools import islice

from sandboxd.base.pathnames import ancestors, is_within
from sandboxd.sandbox.mounts import grants
from sandboxd.sandbox.mounts.host_snapshot import HostSnapshot, Resolved
from sandboxd.sandbox.mounts.table import MountTable
from sandboxd.sandbox.mounts.writable import Writable

SYSTEM_PATH = ("/usr/local/bin", "/usr/bin", "/bin", "/usr/local/sbin", "/usr/sbin", "/sbin")

# A directory that holds one of these is an installation, and holds nothing else.
_MARKERS = (
    *("conda-meta", "include/node/node.h", "lib/jrt-fs.jar", "lib/rustlib", "src/runtime/proc.go"),
    *("libexec/pyenv", "libexec/rbenv", "bin/ruby", "Cellar", "bin/m2.conf", "bin/kotlinc"),
)
# A virtual environment may share its directory with a project, so only these are taken from it.
_VENV_PARTS = ("pyvenv.cfg", "bin", "lib", "lib64", "include", "share", "etc")
# What the programs in a directory under the home look for there, and the variable that says where.
_COMPANIONS = {
    ".cargo/bin": (".rustup", "RUSTUP_HOME", ".rustup"),
    ".local/bin": (".local/lib", "PYTHONUSERBASE", ".local"),
}
_MAX_NAMES = 500  # that are looked at in one directory
_MAX_LOOSE = 64  # programs that are mounted one by one from a directory
_WHY = "part of the program's runtime"


class Runtimes:
    def __init__(
        self,
        table: MountTable,
        host_fs: HostSnapshot,
        home: str,
        search_path: str,
        writable: Writable,
    ) -> None:
        self._table, self._host_fs, self._home, self._writable = (table, host_fs, home, writable)
        wanted = (*search_path.split(":"), *SYSTEM_PATH, os.path.dirname(sys.executable))
        self._path = list(dict.fromkeys(os.path.normpath(d) for d in wanted if d.startswith("/")))
        self._wanted, self._keeps_relative = wanted, False
        self._done: set[str] = set()
        self.environment: dict[str, str] = {}
        self.roots = {"/usr", "/usr/local"}  # of the installations that are shown
        self.versions: set[str] = set()  # and of those that a version manager holds

    def add_program(self, name: str, directory: str = "/", trusted: bool = True) -> None:
        """A name that a tool could have chosen is not `trusted`, and gets only an installation."""
        found = self._find(name, directory)
        if found is None or not self._first(f"{name}\0{found.path}"):
            return
        trusted = trusted and not self._writable.leaves_by_planted_link(found)
        for place in (*found.links, found.path):
            self._add_installation(place)
        if trusted or self._table.shows(found.path):
            self._show(found)
            trusted &= not self._writable.trees(found.path)
            if interpreter := interpreter_of(self._host_fs.head(found.path)):
                self.add_program(interpreter, trusted=trusted)
        self._add_companion(os.path.dirname(found.path))

    def add_toolchains(self, project: str | None) -> None:
        self._keeps_relative = True
        for directory in self._path:
            found = self._host_fs.resolve(directory)
            if found.info is None or self._writable.leaves_by_planted_link(found):
                continue
            if self._add_installation(f"{found.path}/program"):
                self._table.links |= found.links
                if found.path.endswith("/shims"):
                    self._add_what_programs_need(found.path)
            elif found.path != "/usr/bin" and found.path != "/usr/sbin":
                self._add_plain_directory(found)
        above = (d for d in ancestors(project or "") if self._table.shows(d))
        for directory in (project, *above) if project else ():
            for venv in (".venv", "venv"):
                self.add_program(f"{directory}/{venv}/bin/python", trusted=False)

    def add_installation(self, root: str) -> None:
        """If that is what it is."""
        found = self._host_fs.resolve(root)
        is_usable = found.info and not self._writable.leaves_by_planted_link(found)
        if is_usable and (
            is_within(found.path, "/usr") or self._add_installation(f"{found.path}/bin/a")
        ):
            self._table.links |= found.links

    def shadowing(self) -> dict[str, str]:
        """The programs on PATH that have another of the same name behind them, by that name."""
        first: dict[str, str] = {}
        shadows: dict[str, str] = {}
        seen = set()
        for directory in self._path:
            if (real := self._host_fs.resolve(directory).path) in seen:
                continue
            seen.add(real)
            for name in first.keys() - shadows.keys():
                if os.access(f"{real}/{name}", os.X_OK):
                    shadows[name] = first[name]
            for name in self._at_risk(real):
                if _is_program(f"{real}/{name}") and not self._is_found_before(name, directory):
                    first[name] = f"{directory}/{name}"
        return shadows

    def _at_risk(self, directory: str) -> list[str]:
        """The names that may lead nowhere inside."""
        if directory in ("/usr/bin", "/usr/sbin", "/bin", "/sbin"):
            return []
        names = self._host_fs.listing(directory, 10 * _MAX_NAMES)
        if not self._table.shows(directory):
            return list(names)
        paths = {name: f"{directory}/{name}" for name in names}
        return [
            n for n, path in paths.items() if path in self._table.entries or os.path.islink(path)
        ]

    def _is_found_before(self, name: str, directory: str) -> bool:
        return any(_is_program(f"{d}/{name}") for d in self._path[: self._path.index(directory)])

    def search_path(self) -> str:
        """The directories in which something can be found inside."""
        holding = {os.path.dirname(path) for path in (*self._table.entries, *self._table.links)}
        dirs = {directory: self._host_fs.resolve(directory).path for directory in self._path}
        kept = {d for d, real in dirs.items() if real in holding or self._table.shows(real)}
        if self._keeps_relative:
            kept |= {d for d in map(os.path.normpath, filter(None, self._wanted)) if d[0] != "/"}
        wanted = dict.fromkeys(map(os.path.normpath, filter(None, self._wanted)))
        return ":".join(directory for directory in wanted if directory in kept)

    def _add_plain_directory(self, found: Resolved) -> None:
        """Such as ~/.local/bin, which holds programs and links to installed ones."""
        if found.path.endswith(("bin", "/shims")) and not self._is_broad(found.path):
            self._show(found)
            self._add_companion(found.path)
        if self._table.shows(found.path):
            self._table.links |= found.links
            self._add_what_programs_need(found.path)
            return
        # It may hold anything, so its programs are taken one by one.
        names = self._host_fs.listing(found.path, _MAX_NAMES)
        programs = [path for name in names if _is_program(path := f"{found.path}/{name}")]
        for program in programs if len(programs) <= _MAX_LOOSE else ():
            if _start_of(program).startswith(("#!", "\x7fELF")):
                self._table.links |= found.links
                self.add_program(program, trusted=not self._writable.trees(program))

    def _add_what_programs_need(self, directory: str) -> None:
        for name in self._host_fs.listing(directory, _MAX_NAMES):
            if os.path.islink(program := f"{directory}/{name}"):
                self.add_program(program, trusted=not self._writable.trees(program))
            elif (interpreter := interpreter_of(_start_of(program))) and self._first(interpreter):
                self.add_program(interpreter, trusted=not self._writable.trees(program))

    def _add_installation(self, program: str) -> bool:
        before, modules, _ = program.partition("/node_modules/")
        if modules:
            self._show(self._host_fs.resolve(f"{before}/node_modules"))
        for root in islice(ancestors(program), 1, 4):
            if self._is_broad(root) or is_within(root, "/usr"):
                break
            if settings := self._host_fs.head(f"{root}/pyvenv.cfg"):
                self._add_venv(root, settings)
                self.roots.add(root)
                return True
            if self._is_installation(root):
                self._show(self._host_fs.resolve(root))
                self.roots.add(root)
                return True
        return bool(modules)

    def _is_installation(self, root: str) -> bool:
        names = self._host_fs.listing(root, _MAX_NAMES)
        markers = [marker for marker in _MARKERS if marker.partition("/")[0] in names]
        if names.get("lib"):
            pythons = (
                n
                for n in self._host_fs.listing(f"{root}/lib", 10 * _MAX_NAMES)
                if n.startswith("python3")
            )
            markers += [f"lib/{python}/os.py" for python in pythons]
        return any(self._host_fs.resolve(f"{root}/{marker}").info for marker in markers)

    def _add_venv(self, root: str, settings: str) -> None:
        if not self._first(root):
            return
        for part in _VENV_PARTS:
            if is_within((found := self._host_fs.resolve(f"{root}/{part}")).path, root):
                self._show(found)
        self.add_program(f"{root}/bin/python", trusted=False)
        if base := re.search(r"^home *= *(/.*?)\s*$", settings, re.MULTILINE):
            self.add_program(f"{base[1]}/python3", trusted=False)

    def _add_companion(self, directory: str) -> None:
        if companion := _COMPANIONS.get(directory.removeprefix(f"{self._home}/")):
            needed, variable, value = companion
            if (found := self._host_fs.resolve(f"{self._home}/{needed}")).info:
                self._show(found)
                self.environment[variable] = f"{self._home}/{value}"

    def _find(self, name: str, directory: str) -> Resolved | None:
        dirs = [directory] if "/" in name else self._path
        for found in (self._host_fs.resolve(os.path.join(place, name)) for place in dirs):
            if found.info and stat.S_ISREG(found.info.st_mode) and found.info.st_mode & 0o111:
                return found
        return None

    def _is_broad(self, path: str) -> bool:
        return is_within(f"{self._home}/.local", path) or path.count("/") < 2

    def _show(self, found: Resolved) -> None:
        if found.info and not self._is_broad(found.path):
            closed_to_others = not found.info.st_mode & stat.S_IROTH
            grants.show(self._table, found, _WHY, as_owner=closed_to_others)

    def _first(self, key: str) -> bool:
        first = key not in self._done
        self._done.add(key)
        return first


def _is_program(path: str) -> bool:
    return os.path.isfile(path) and os.access(path, os.X_OK)


def _start_of(program: str) -> str:
    """Not watched for changes, unlike its directory: each file would cost every call."""
    with suppress(OSError), open(os.open(program, os.O_NONBLOCK), "rb") as file:
        return os.fsdecode(file.read(512) or b"")
    return ""


def interpreter_of(script: str) -> str | None:
    # The second form is how pip and uv spell a path that is too long for a `#!` line.
    if wrapped := re.match(r"#!/bin/sh\n'''exec' ['\"]?(/[^'\"\n]+?)['\"]? \"\$0\"", script):
        return wrapped[1]
    line = re.match(r"#![ \t]*(?:\S*/env[ \t]+(?:-\S+[ \t]+|\w+=\S*[ \t]+)*)?([^\s\0]+)", script)
    return line[1] if line else None

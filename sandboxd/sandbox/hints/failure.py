"""Puts together what a failed tool said and did, and names the refusals that explain it."""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice

from sandboxd.base.pathnames import is_within
from sandboxd.base.report import Denial, DenialKind, Denials
from sandboxd.policy.advice import parse
from sandboxd.sandbox.hints import complaints
from sandboxd.sandbox.hints.judge import Judge, Use
from sandboxd.sandbox.hints.sockets import Sockets, unreachable
from sandboxd.sandbox.mounts.base_system import SCRATCH
from sandboxd.sandbox.syscalls.explain import NOISE

# These also bound what one call can learn of which paths exist, and the daemon's time.
_MAX_HINTS, _MAX_JUDGED, _MAX_REQUEST = 5, 64, 16384
_CHANGES_DIRECTORY = re.compile(r"""(?:\bcd|(?<!\S)-C|Entering directory) ['"]?([^\s'";&|)]+)""")
_DESKTOP = re.compile(r"dbus|/bus$|\.X11-unix|wayland|pulse|pipewire|/sss/|avahi")


@dataclass(frozen=True)
class Failure:
    texts: Sequence[str]  # the ends of what the tool said, the most telling first
    arguments: Sequence[str]
    project: str | None = None  # the caller's, where a relative path would lead outside
    is_partial: bool = False  # it succeeded, but git says that it left something undone


class Diagnosis:
    def __init__(self, judge: Judge, workdir: str, failure: Failure, sockets: Sockets) -> None:
        self._judge, self._failure, self._sockets = judge, failure, sockets
        self._texts = [complaints.lines_of(text) for text in failure.texts]
        self._request = " ".join(failure.arguments)[:_MAX_REQUEST]
        self._directories = [workdir]
        for name in _CHANGES_DIRECTORY.findall("\n".join([self._request, *failure.texts]))[-3:]:
            self._directories.insert(0, _join(self._directories[0], name))
        self._judged: set[tuple[str, Use]] = set()
        self._hints: dict[str, str] = {}

    def denials(self, writes: Sequence[tuple[str, str]]) -> tuple[Denial, ...]:
        """`writes` are the paths and syscalls that a supervisor saw and did not carry out."""
        paths, ports = self._sockets.drain()
        paths += (path for path, name in writes if name == "connect")
        changes = (one for one in reversed(writes) if one[1] != "connect")
        noted = [(os.path.normpath(path), _use_of(name)) for path, name in changes]
        with suppress(OSError):  # the files changed meanwhile, or the sandbox is gone
            self._find([one for one in noted if not NOISE.match(one[0])], paths)
        denials = Denials()
        for path, hint in self._hints.items():
            denials.add(DenialKind.FILE, path, hint)
        for port in () if self._failure.is_partial else ports[:_MAX_HINTS]:
            denials.add(DenialKind.NETWORK, f"port {port}", unreachable(port))
        return denials.drain()

    def _find(self, writes: list[tuple[str, Use]], sockets: list[str]) -> None:
        if not self._failure.is_partial:
            for path in sockets:
                if not (NOISE.match(path) or _DESKTOP.search(path)):
                    self._try(path, "connect")
        for lines in self._texts:
            for name in islice(complaints.programs(lines), _MAX_HINTS):
                self._hints.update(filter(None, [self._judge.program(name)]))
            for complaint in islice(complaints.paths(lines, self._request), 4 * _MAX_JUDGED):
                self._follow(complaint, writes)
        if self._failure.is_partial:
            return
        if any(complaints.OFFLINE.search(line) for lines in self._texts for line in lines):
            told, missing = set(self._hints.values()), self._judge.missing_caches()
            self._hints |= {paths: hint for paths, hint in missing.items() if hint not in told}
        if not self._hints:
            self._guess(writes)

    def _follow(self, complaint: complaints.Complaint, writes: list[tuple[str, Use]]) -> None:
        name, use, line = complaint
        if name.startswith("~/"):
            name = self._judge.home + name[1:]
        # The supervisor knows the directory and the purpose, which the text leaves to guess.
        seen = [one for one in writes if f"/{one[0]}".endswith(f"/{os.path.normpath(name)}")]
        places = [_join(directory, name) for directory in self._directories]
        path, use = seen[0] if seen else (places[0], use)
        if not seen and use == "look" and any(map(self._judge.is_there, places[1:])):
            return
        if use == "tree":  # `mkdir -p` names the first step that fails
            path = max([path, *self._beneath(path, complaints.words(self._request))], key=len)
        self._try(path, use)
        if use == "look" and is_within(path, SCRATCH) and complaints.ABSENT.search(line):
            self._try_outside(name, path)

    def _try_outside(self, name: str, path: str) -> None:
        """Outside, `~` and the working directory are the caller's."""
        base = self._judge.home if name.startswith("/") else self._failure.project
        if base and path != SCRATCH and not self._judge.is_there(path):
            meant = base + path.removeprefix(SCRATCH)
            if self._try(meant, "look"):
                what = "`~`" if name.startswith("/") else "the working directory"
                self._hints[meant] = f"{what} is {SCRATCH}, so use this path; {self._hints[meant]}"

    def _guess(self, writes: list[tuple[str, Use]]) -> None:
        """For a tool that names no path, unless it gives another reason for its failure."""
        last = "\n".join(line for lines in self._texts for line in lines[-3:])
        named = complaints.paths(last.splitlines(), "")
        if any(one.path.startswith("/") or complaints.is_about_files(one.line) for one in named):
            return
        is_about_files = not last or complaints.is_about_files(last)
        if is_about_files or complaints.WRITES.search(last):
            any(self._try(path, use) for path, use in writes[:16])
        if is_about_files and not self._hints:
            values = [re.sub(r"^(--?[\w-]+=|file://)", "", one) for one in self._failure.arguments]
            values += complaints.words(self._request) if last else []
            for value in islice((one for one in values if one.startswith(("/", "../"))), 16):
                path = _join(self._directories[0], value)
                self._try(path, "change" if complaints.READ_ONLY.search(last) else "look")

    def _beneath(self, directory: str, names: Iterable[str]) -> Iterator[str]:
        paths = (_join(self._directories[0], name) for name in names)
        return islice((path for path in paths if is_within(path, directory)), 1)

    def _try(self, path: str, use: Use) -> bool:
        is_full = len(self._hints) >= _MAX_HINTS or len(self._judged) >= _MAX_JUDGED
        is_done = path in self._hints or (path, use) in self._judged
        if is_full or is_done or not path.isprintable() or self._sockets.is_own(path):
            return False
        self._judged.add((path, use))
        hint = None if "/__pycache__" in path else self._judge.path(path, use)
        # One line is enough for many files that the same grant would allow.
        if not hint or ((fix := parse(hint)) and fix in map(parse, self._hints.values())):
            return False
        self._hints[path] = hint
        return True


def _join(directory: str, name: str) -> str:
    return "/" + os.path.normpath(os.path.join(directory, name)).lstrip("/")


def _use_of(syscall: str) -> Use:
    if syscall.startswith("mkdir"):
        return "tree"
    return "name" if re.search("link|rename|rmdir|mknod", syscall) else "change"

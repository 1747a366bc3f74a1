"""A cgroup for each sandbox, beneath the daemon's own: v2 where delegated, else v1."""

import itertools
import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from sandboxd.launcher.linux import write_file
from sandboxd.policy.profile import Limits
from sandboxd.sandbox.mounts.host_snapshot import unescape
from sandboxd.sandbox.usage.meter import Level, Reading

UNIFIED = ""  # the key of the v2 hierarchy, among the names of v1 controllers
_V2_NEEDED, _V1_NEEDED = ("memory", "pids"), ("memory", "pids", "cpuacct")
_PREFIX = "sandboxd-"
_numbers = itertools.count()


class Unavailable(Exception):
    """Says why no cgroup can be made here."""


def directories_of(pid: int | str) -> dict[str, str]:
    """Where a process's cgroups are mounted, by controller."""
    rows = (line.split(":", 2) for line in Path(f"/proc/{pid}/cgroup").read_text().splitlines())
    member = {controller: path for _, names, path in rows for controller in names.split(",")}
    found = {}
    for row in map(bytes.split, Path("/proc/self/mountinfo").read_bytes().splitlines()):
        kinds = {b"cgroup2": [UNIFIED], b"cgroup": os.fsdecode(row[-1]).split(",")}
        for controller in member.keys() & kinds.get(row[row.index(b"-") + 1], []):
            inner = os.path.relpath(member[controller], unescape(row[3]))
            if not inner.startswith(".."):
                found[controller] = os.path.normpath(os.path.join(unescape(row[4]), inner))
    return found


class CgroupMeter:
    """Only reads, so it also serves for a cgroup that a container engine made."""

    enforces = True

    def __init__(self, directories: Mapping[str, str], own_processes: int = 0) -> None:
        self.directories, self._own_processes = directories, own_processes
        self._v1 = "memory" in directories
        self.layers: tuple[str, ...] = ("cgroup1" if self._v1 else "cgroup2",)

    def read(self) -> Reading:
        if self._v1:
            cpu = (self._number("cpuacct.usage") or 0) / 1e9
            peak = self._number("memory.max_usage_in_bytes")
            kills = self._number("memory.oom_control", b"oom_kill")
        else:
            cpu = (self._number("cpu.stat", b"usage_usec") or 0) / 1e6
            peak = self._number("memory.peak")
            kills = self._number("memory.events", b"oom_kill")
        refused = self._number("pids.events", b"max")
        most = self._number("pids.peak")
        return Reading(cpu, peak, most and most - self._own_processes, kills or 0, refused or 0)

    def level(self) -> Level:
        memory = self._number("memory.usage_in_bytes" if self._v1 else "memory.current")
        return Level(memory or 0, max(0, (self._number("pids.current") or 0) - self._own_processes))

    def _number(self, name: str, key: bytes | None = None) -> int | None:
        """None if this kernel has no such file."""
        directory = self.directories[name.partition(".")[0] if self._v1 else UNIFIED]
        try:
            fd = os.open(f"{directory}/{name}", os.O_RDONLY)
        except FileNotFoundError:
            return None
        try:
            words = os.read(fd, 1024).split()
        finally:
            os.close(fd)
        return int(words[words.index(key) + 1 if key else 0])


class Cgroups:
    """This process's own branch. Its name tells a later daemon whether its owner still lives."""

    def __init__(self) -> None:
        """Raises Unavailable."""
        own = directories_of("self")
        self._v1 = "memory" in own
        self.layers = CgroupMeter(own).layers
        needed = _V1_NEEDED if self._v1 else (UNIFIED,)
        if missing := [name or "cgroup2" for name in needed if name not in own]:
            raise Unavailable(f"the {missing[0]} hierarchy is not mounted")
        self._branches = {name: f"{own[name]}/{_PREFIX}{_lifetime(os.getpid())}" for name in needed}
        try:
            for branch in set(self._branches.values()):
                _sweep(Path(branch).parent)
                os.makedirs(branch, exist_ok=True)
            if not self._v1:
                _delegate(Path(self._branches[UNIFIED]))
        except (OSError, Unavailable) as error:
            self.close()
            raise Unavailable(str(error)) from None

    @contextmanager
    def make(self, limits: Limits) -> Iterator[tuple[CgroupMeter, list[int]]]:
        """Also gives the descriptors to join by. They are the caller's to close."""
        number = next(_numbers)
        directories = {name: f"{branch}/{number}" for name, branch in self._branches.items()}
        with ExitStack() as made:
            for directory in set(directories.values()):
                os.mkdir(directory)
                made.callback(os.rmdir, directory)
            for name, value, optional in self._settings(limits):
                with suppress(*[FileNotFoundError] if optional else []):
                    directory = directories[name.partition(".")[0] if self._v1 else UNIFIED]
                    _write(f"{directory}/{name}", str(value))
            # Moving one thread spares the kernel a lock that takes milliseconds; v2 can't do that.
            door = "tasks" if self._v1 else "cgroup.procs"
            cgroup_fds = [os.open(f"{d}/{door}", os.O_WRONLY) for d in set(directories.values())]
            yield CgroupMeter(directories, own_processes=1), cgroup_fds

    def close(self) -> None:
        for branch in self._branches.values():
            with suppress(OSError):
                os.rmdir(branch)

    def _settings(self, limits: Limits) -> Iterator[tuple[str, int, bool]]:
        """The swap files exist only where swap is accounted."""
        yield "pids.max", limits.processes + 1, False  # PID 1 counts here
        if self._v1:
            yield "memory.limit_in_bytes", limits.memory, False
            yield "memory.memsw.limit_in_bytes", limits.memory, True
        else:
            yield "memory.max", limits.memory, False
            yield "memory.swap.max", 0, True
            yield "memory.oom.group", 1, False


def _delegate(branch: Path) -> None:
    """A v2 cgroup hands controllers down only while it holds no process itself."""
    own = branch.parent
    offered = (own / "cgroup.controllers").read_text().split()
    if missing := [name for name in _V2_NEEDED if name not in offered]:
        raise Unavailable(f"{own} lacks the {missing[0]} controller")
    # With `cpu`, each sandbox gets one share however many processes it starts.
    wanted = " ".join(f"+{name}" for name in (*_V2_NEEDED, "cpu") if name in offered)
    if not set(_V2_NEEDED) <= set((branch / "cgroup.controllers").read_text().split()):
        if (own / "cgroup.procs").read_text().split() != [str(os.getpid())]:
            raise Unavailable(f"{own} is shared with other processes; install the service")
        (own / "daemon").mkdir(exist_ok=True)
        _write(f"{own}/daemon/cgroup.procs", "0")
        _write(f"{own}/cgroup.subtree_control", wanted)
    held = (branch / "cgroup.controllers").read_text().split()
    _write(f"{branch}/cgroup.subtree_control", " ".join(w for w in wanted.split() if w[1:] in held))


def _sweep(own: Path) -> None:
    """Removes what killed daemons left. The kernel refuses to remove a cgroup that is in use."""
    for branch in own.glob(f"{_PREFIX}*-*-*"):
        owner = branch.name.removeprefix(_PREFIX)
        namespace, pid, _ = owner.split("-", 2)
        if namespace == _pid_namespace() and pid.isdigit() and _lifetime(int(pid)) != owner:
            with suppress(OSError):
                for directory in (*filter(Path.is_dir, branch.iterdir()), branch):
                    directory.rmdir()


def _lifetime(pid: int) -> str | None:
    """Names one process, and no later one with the same pid."""
    try:
        state, *fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    except OSError:
        return None
    return None if state == b"Z" else f"{_pid_namespace()}-{pid}-{int(fields[18])}"


def _pid_namespace() -> str:
    return str(os.stat("/proc/self/ns/pid").st_ino)


def _write(path: str, text: str) -> None:
    write_file(path, text.encode())

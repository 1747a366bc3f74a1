"""Tells whether a sandbox's processes will do nothing more until they get input.

That is so when every thread sleeps in a syscall with no timeout, and no timer or outside peer
could wake one. Any doubt counts as busy.
"""

import os
import signal
from collections.abc import Iterator
from pathlib import Path

from sandboxd.sandbox.syscalls.seccomp import syscall_name

# Syscalls that only wait: which argument is the timeout, and the value that means none.
_FOREVER, _NULL = 0xFFFFFFFF, 0
_WAITS = {
    **dict.fromkeys(("epoll_wait", "epoll_pwait"), (3, _FOREVER)),
    **dict.fromkeys(("futex", "epoll_pwait2"), (3, _NULL)),
    **dict.fromkeys(("select", "pselect6"), (4, _NULL)),
    "poll": (2, _FOREVER),
    "ppoll": (2, _NULL),
}
_NO_TIMEOUT = ("wait4", "waitid", "pause", "rt_sigsuspend")
_MAX_THREADS = 256


def is_idle(proc_fd: int) -> bool:
    """`proc_fd` is the sandbox's own /proc."""
    proc = Path(f"/proc/self/fd/{proc_fd}")
    try:
        # One thread may wake another between two reads, which shows in the counts of switches.
        return list(_sleepers(proc)) == list(_sleepers(proc))
    except (OSError, ValueError):
        return False


def _sleepers(proc: Path) -> Iterator[tuple[str, str]]:
    """Each thread and how often it was switched out. Raises ValueError if one may wake."""
    threads = 0
    for process in proc.iterdir():
        if not process.name.isdigit() or process.name == "1":
            continue
        for thread in (process / "task").iterdir():
            lines = (thread / "status").read_text(errors="replace").splitlines()
            status = dict(line.partition(":\t")[::2] for line in lines)
            if status["State"][0] == "Z":
                continue
            threads += 1
            if threads > _MAX_THREADS or status["State"][0] != "S" or not _waits_for_input(thread):
                raise ValueError
            if (int(status["SigCgt"], 16) | int(status["SigBlk"], 16)) >> signal.SIGALRM - 1 & 1:
                _require(thread.name != process.name)  # an alarm cannot be seen from outside
            yield thread.name, status["voluntary_ctxt_switches"]
        _require(not _has_timer(process) and not _has_outside_peer(process))


def _waits_for_input(thread: Path) -> bool:
    number, *arguments = (int(word, 0) for word in (thread / "syscall").read_text().split())
    name = syscall_name(number)
    if name in ("read", "readv"):
        return os.readlink(thread / "fd" / str(arguments[0])).startswith("pipe:")
    if name in _WAITS:
        position, none = _WAITS[name]
        return (arguments[position] & _FOREVER if none else arguments[position]) == none
    return name in _NO_TIMEOUT


def _has_timer(process: Path) -> bool:
    if (timers := process / "timers").exists() and timers.read_bytes():
        return True
    return any("[timerfd]" in os.readlink(fd) for fd in (process / "fd").iterdir())


def _has_outside_peer(process: Path) -> bool:
    """A connection to a socket that has a path, such as a database's."""
    return (sockets := process / "net/unix").exists() and b" /" in sockets.read_bytes()


def _require(condition: bool) -> None:
    if not condition:
        raise ValueError

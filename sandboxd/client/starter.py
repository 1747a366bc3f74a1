"""Starts the daemon on demand.

This runs as a short-lived process of its own, so the daemon ends up as nobody's child: it holds
none of the caller's descriptors, and outlives a host that kills its servers' process trees.
"""

import fcntl
import os
import signal
import socket
import struct
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

from sandboxd.base import systemctl
from sandboxd.base.errors import HostError, UnavailableError
from sandboxd.base.paths import Dirs
from sandboxd.client import running

_TIMEOUT_SECONDS = 120.0
_POLL, _POLLS_OF_ANOTHERS_START = 0.01, 200
_LOG_TAIL = 2000


def listener(dirs: Dirs) -> int | None:
    """The pid of the daemon that serves `dirs` (0 if we cannot see it), or None.

    One that was started with another XDG_RUNTIME_DIR gets a link to its socket in ours.
    """
    if (pid := _peer(dirs.socket)) is not None:
        return pid
    with suppress(OSError):
        other = running.socket_of_daemon(dirs)
        if other and (pid := _peer(other)) is not None and not other.parent.samefile(dirs.runtime):
            temporary = dirs.runtime / f"link.{os.urandom(16).hex()}"
            temporary.symlink_to(other)
            temporary.replace(dirs.socket)
    return pid


def _peer(path: Path) -> int | None:
    try:
        # Through a descriptor, because the path may be too long for a socket address.
        directory = os.open(path.parent, os.O_PATH)
    except OSError:
        return None
    try:
        with socket.socket(socket.AF_UNIX) as probe:
            if probe.connect_ex(f"/proc/self/fd/{directory}/{path.name}"):
                return None
            peer = probe.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, struct.calcsize("3i"))
            return int(struct.unpack("3i", peer)[0])
    finally:
        os.close(directory)


def ensure(dirs: Dirs, *, may_start: bool = True) -> int | None:
    """Starts the daemon unless it runs. Returns what `listener` does."""
    dirs.create()  # refuses a directory of another user, whose daemon must not get our calls
    if (pid := listener(dirs)) is not None:
        return pid
    if not may_start:
        raise UnavailableError("the daemon is not running; `sandboxd serve` runs it")
    with suppress(OSError):
        for _ in range(_POLLS_OF_ANOTHERS_START):  # quicker than a process that would only wait
            if not running.exists(dirs):
                break
            time.sleep(_POLL)
            if (pid := listener(dirs)) is not None:
                return pid
    start(dirs)
    return listener(dirs)


def environment_for(dirs: Dirs) -> dict[str, str]:
    """Ours, such that a process in any directory finds `dirs`."""
    is_home = dirs == Dirs.under(dirs.config_dir)
    return os.environ | ({"SANDBOXD_HOME": str(dirs.config_dir)} if is_home else {})


def start(dirs: Dirs) -> None:
    """Starts the daemon, through systemd if it is installed, and waits until it listens."""
    if systemctl.start_installed(dirs):
        return
    starter = subprocess.run(
        [sys.executable, "-P", "-m", __name__],
        env=environment_for(dirs),
        cwd="/",
        stdin=subprocess.DEVNULL,
        capture_output=True,
        start_new_session=True,
    )
    if starter.returncode:
        cause = starter.stderr.decode(errors="replace").strip()
        raise UnavailableError(f"the daemon did not start: {cause}")


def _start_once(dirs: Dirs) -> None:
    deadline = time.monotonic() + _TIMEOUT_SECONDS
    daemon, scope = None, systemctl.scope_command()
    with (dirs.state / "start.lock").open("a") as turn, dirs.log.open("a+b") as log:
        fcntl.flock(turn, fcntl.LOCK_EX)
        log_start = log.seek(0, os.SEEK_END)
        while listener(dirs) is None:
            if time.monotonic() > deadline:
                raise HostError(f"no answer within {_TIMEOUT_SECONDS:.0f} s; see {dirs.log}")
            if daemon is None and not running.exists(dirs):
                daemon = subprocess.Popen(
                    [*scope, sys.executable, "-P", "-m", "sandboxd", "serve"],
                    stdout=log,
                    stderr=log,
                    start_new_session=True,
                )
            elif daemon and daemon.poll() is not None and not running.exists(dirs):
                if scope and _systemd_refuses_scopes():
                    daemon, scope, log_start = None, [], log.seek(0, os.SEEK_END)
                    continue
                if daemon.returncode < 0:  # so its last lines do not say why
                    raise HostError(f"it was killed by signal {-daemon.returncode}; see {dirs.log}")
                log.seek(log_start)
                said = log.read()[-_LOG_TAIL:].decode(errors="replace").removeprefix("sandboxd: ")
                raise HostError(said or f"it exited with status {daemon.returncode}")
            time.sleep(_POLL)


def _systemd_refuses_scopes() -> bool:
    return subprocess.run([*systemctl.scope_command(), "true"], capture_output=True).returncode != 0


def _forget_callers_signals() -> None:
    """Resets ignored and blocked signals, which survive exec, as under nohup."""
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    for number in signal.valid_signals():
        if signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(number, signal.SIG_DFL)


if __name__ == "__main__":
    _forget_callers_signals()
    try:
        _start_once(Dirs.find())
    except (HostError, OSError) as error:
        sys.exit(str(error))

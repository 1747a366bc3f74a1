"""The order of confinement, from a process in new namespaces to the tool's first instruction."""

from __future__ import annotations

import errno
import fcntl
import os
import resource
from collections.abc import Iterable
from typing import NoReturn

from . import filesystem, identity, landlock, linux, network, protocol, seccomp, supervisor
from .blueprint import Blueprint
from .protocol import Channels, Command


def confine(blueprint: Blueprint, channels: Channels, trees: dict[int, int] | None) -> Command:
    """Runs as PID 1. It returns only in the tool's process, once the daemon sends a command."""
    _keep_only(channels, (trees or {}).values())
    # Without privileges, trees can be copied only from inside the new mount namespace.
    trees = filesystem.copy_host_trees(blueprint) if trees is None else trees
    identity.become(blueprint["user"])
    listeners = network.open_listeners(blueprint["ports"])
    filesystem.build_root(blueprint, trees)
    if not blueprint["template"]:
        identity.forbid_user_namespaces()
    identity.drop_privileges()
    _fork_supervisor(channels)
    # PID 1 stays outside all that follows: the tool can't signal it, starve it or be billed for it.
    os.setsid()
    handed_over = [linux.open_path("/scratch"), linux.open_path("/proc"), *listeners]
    landlock.restrict(blueprint["landlock_abi"], blueprint["binds"])
    _accept_limits(blueprint, channels)
    handed_over += seccomp.load(blueprint["filter"], listen=not blueprint["template"])
    return _park(blueprint, channels, handed_over)


def execute(command: Command) -> NoReturn:
    environment = dict(variable.split(b"=", 1) for variable in command.environment)
    program = command.argv[0]
    search = [] if b"/" in program else environment.get(b"PATH", b"").split(b":")
    found = (path for directory in search if os.access(path := directory + b"/" + program, os.X_OK))
    try:
        os.execve(next(found, b"") if search else program, [*command.argv], environment)
    except (OSError, ValueError) as error:
        missing = not isinstance(error, OSError) or error.errno == errno.ENOENT
        cause = "command not found in the sandbox" if missing else getattr(error, "strerror", "")
        os.write(2, b"sandboxd: %s: %s\n" % (program, cause.encode()))
        os._exit(127 if missing else 126)


def _keep_only(channels: Channels, trees: Iterable[int]) -> None:
    for number, fd in enumerate(channels.stdio):
        os.dup2(fd, number)
    sockets = (channels.control.fileno(), channels.start.fileno())
    _close_all_but([0, 1, 2, *sockets, *channels.cgroups, *trees])


def _fork_supervisor(channels: Channels) -> None:
    linux.prctl(linux.PR_SET_DUMPABLE, 0)  # closes PID 1's memory and descriptors to the tool
    if tool := os.fork():
        _close_all_but([channels.control.fileno()])
        supervisor.supervise(tool, channels.control)
    linux.prctl(linux.PR_SET_DUMPABLE, 1)


def _accept_limits(blueprint: Blueprint, channels: Channels) -> None:
    for which, limits in blueprint["rlimits"].items():
        resource.setrlimit(which, limits)
    for fd in channels.cgroups:
        os.write(fd, b"0")
        os.close(fd)


def _park(blueprint: Blueprint, channels: Channels, handed_over: list[int]) -> Command:
    ready = b"ready %d %s" % (len(blueprint["ports"]), supervisor.usage(resource.RUSAGE_SELF))
    protocol.send(channels.control, ready, handed_over)
    for fd in handed_over:
        os.close(fd)
    command = Command.decode(protocol.receive_payload(channels.start)[0])
    os.chdir(command.directory)
    channels.control.close()  # or the tool could speak for PID 1
    with channels.start:
        if blueprint["template"]:
            fcntl.fcntl(channels.start, fcntl.F_DUPFD, protocol.TEMPLATE_FD)
    return command


def _close_all_but(keep: Iterable[int]) -> None:
    first = 0
    for fd in (*sorted(keep), 0x7FFFFFFF):
        if fd > first:
            os.closerange(first, fd)
        first = fd + 1

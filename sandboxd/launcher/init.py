"""A sandbox's PID 1, once confined: it parks, starts the tool, reaps, and says how it ended."""

from __future__ import annotations

import errno
import fcntl
import os
import resource
import socket
from collections.abc import Callable
from typing import NoReturn

from . import linux, protocol
from .protocol import Channels, Command

# Starts a command as a child. Like fork, it may return 0 in that child.
Start = Callable[[Command], int]

_EVERY_CHILD = 0x40000000  # __WALL


def prefault() -> None:
    """Triggers the copy-on-write faults of starting a tool now, and not while a call waits."""
    sender, receiver = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    with sender, receiver:
        protocol.send_payload(sender, Command(b"/", [b"tool"], [b"NAME=value"] * 8).encode())
        linux.Vector(_receive_command(receiver).environment)
        linux.recv_if_any(receiver.fileno())


def run_init(channels: Channels, handed_over: list[int], ports: int, start: Start) -> Command:
    """Returns only where `start` returns 0."""
    linux.mask_signals(blocked=True)
    fcntl.fcntl(channels.control, fcntl.F_SETOWN, 1)  # a packet, or its end, raises SIGIO
    fcntl.fcntl(channels.control, fcntl.F_SETFL, os.O_ASYNC)
    size = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    protocol.send(channels.control, b"ready %d %d" % (ports, size), handed_over)
    for fd in handed_over:
        os.close(fd)
    command = _receive_command(channels.start)
    os.chdir(command.directory)
    try:
        tool = start(command)
    except OSError as error:
        _finish(channels.control, _report_exec_failure(command, error))
    if tool:
        linux.close_range(0, 2)
        _finish(channels.control, _wait_for(tool, channels.control))
    channels.control.close()  # or the tool could speak for PID 1
    channels.start.close()
    return command


def _receive_command(channel: socket.socket) -> Command:
    return Command.decode(protocol.receive_payload(channel)[0])


def _report_exec_failure(command: Command, error: OSError) -> int:
    """Prints the error, and returns the exit code that a shell would."""
    missing = error.errno == errno.ENOENT
    cause = "command not found in the sandbox" if missing else str(error.strerror)
    os.write(2, b"sandboxd: %s: %s\n" % (command.argv[0][:1000], cause.encode()))
    return 127 if missing else 126


def _wait_for(tool: int, control: socket.socket) -> int:
    code, wait_for_all = None, False
    while True:
        try:
            pid, status = os.waitpid(-1, os.WNOHANG | _EVERY_CHILD)
        except ChildProcessError:
            return code or 0
        if pid == tool and code is None:
            code = 128 + os.WTERMSIG(status) if os.WIFSIGNALED(status) else os.WEXITSTATUS(status)
        packet = linux.recv_if_any(control.fileno())
        if packet == b"0":
            wait_for_all = True
        elif code is not None and not wait_for_all:
            return code
        elif packet == b"":
            os._exit(1)  # the daemon is gone; with PID 1 the kernel ends every process here
        elif packet:
            linux.kill(-1 if wait_for_all or int(packet) == linux.SIGKILL else -tool, int(packet))
        elif not pid:
            linux.wait_for_a_signal()


def _finish(control: socket.socket, code: int) -> NoReturn:
    linux.kill(-1, linux.SIGKILL)
    left_behind = 0
    while linux.reap(_EVERY_CHILD):
        left_behind += 1
    used = resource.getrusage(resource.RUSAGE_CHILDREN)
    microseconds = (used.ru_utime + used.ru_stime) * 1e6
    numbers = code, microseconds, used.ru_maxrss, left_behind, used.ru_oublock
    protocol.send(control, b"exit %d %d %d %d %d" % numbers)
    # Taking the namespaces down is slow, so it waits until the daemon has sent its reply.
    while control.recv(16):
        pass
    os._exit(0)

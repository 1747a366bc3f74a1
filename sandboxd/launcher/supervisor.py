"""A sandbox's PID 1: it reaps, passes signals on, and tells the daemon how the tool ended."""

from __future__ import annotations

import os
import resource
import select
import signal
import socket
from typing import NoReturn

from . import linux, protocol

_EVERY_CHILD = 0x40000000  # __WALL


def supervise(tool: int, control: socket.socket) -> NoReturn:
    status = _wait_for(tool, control)
    _signal(-1, signal.SIGKILL)
    left_behind = 0
    try:
        while os.waitpid(-1, _EVERY_CHILD):
            left_behind += 1
    except ChildProcessError:
        pass
    code = 128 + os.WTERMSIG(status) if os.WIFSIGNALED(status) else os.WEXITSTATUS(status)
    protocol.send(control, b"exit %d %s %d" % (code, usage(resource.RUSAGE_CHILDREN), left_behind))
    # Taking the namespaces down is slow, so it waits until the daemon has sent its reply.
    while control.recv(16):
        pass
    os._exit(0)


def usage(who: int) -> bytes:
    used = resource.getrusage(who)
    return b"%d %d" % ((used.ru_utime + used.ru_stime) * 1e6, used.ru_maxrss)


def _wait_for(tool: int, control: socket.socket) -> int:
    linux.block_all_signals()
    children = linux.signalfd(linux.SIGCHLD)
    events = select.poll()
    events.register(children, select.POLLIN)
    events.register(control, select.POLLIN)
    while True:
        pid, status = os.waitpid(-1, os.WNOHANG | _EVERY_CHILD)
        if pid == tool:
            return status
        # While there are orphans to reap, still look at the control socket in between.
        for fd, _ in events.poll(0 if pid else None):
            if fd == children:
                os.read(children, 128)
            elif packet := control.recv(16):
                _signal(-1 if int(packet) == signal.SIGKILL else -tool, int(packet))
            else:
                os._exit(1)  # the daemon is gone; with PID 1 the kernel ends every process here


def _signal(target: int, number: int) -> None:
    try:
        os.kill(target, number)
    except ProcessLookupError:
        return

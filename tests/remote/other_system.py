"""other_system.py PLATFORM MODULE_OR_SCRIPT ARGS: runs it without what only Unix has.

Python's own modules and the libraries have code for each system, so they are imported first.
"""

import asyncio
import os
import re
import runpy
import select
import signal
import socket
import sys
import tomllib
from pathlib import Path

import anyio._backends._asyncio  # noqa: F401
import grpc.aio  # noqa: F401
import typer.main  # noqa: F401

if sys.argv[-1] == "mcp":
    import mcp.server.stdio  # noqa: F401

platform, program = sys.argv[1:3]
project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
MODULES = {"dnspython": "dns", "grpcio-health-checking": "grpc_health"}
MODULES["grpcio-reflection"] = "grpc_reflection"
on_linux = [re.match(r"[\w-]+", one)[0] for one in project["dependencies"] if "linux" in one]
absent = {"fcntl", "pwd", "grp", "resource", "termios", "tty", "pty"}
absent |= {MODULES.get(name, name) for name in on_linux}
for name in [*absent, *(one for one in sys.modules if one.partition(".")[0] in absent)]:
    sys.modules[name] = None

loop = asyncio.new_event_loop()  # while socketpair() still has AF_UNIX
asyncio.get_event_loop_policy().new_event_loop = lambda: loop
for module, names in {
    os: "fork forkpty killpg setsid getuid geteuid getgid getegid getpgrp tcgetpgrp uname O_PATH "
    "O_NOFOLLOW O_DIRECTORY O_NONBLOCK O_CLOEXEC pidfd_open memfd_create posix_spawn pipe2 "
    "sched_getaffinity fchown chown nice splice eventfd",
    socket: "AF_UNIX SO_PEERCRED MSG_NOSIGNAL SCM_RIGHTS SOCK_CLOEXEC",
    signal: "SIGHUP SIGKILL SIGQUIT SIGPIPE SIGUSR1 SIGUSR2 SIGWINCH SIGTTIN SIGCHLD SIGALRM "
    "pthread_sigmask pidfd_send_signal",
    select: "poll epoll PIPE_BUF POLLIN",
}.items():
    for name in names.split():
        vars(module).pop(name, None)

sys.platform, sys.argv = platform, sys.argv[2:]
(runpy.run_path if program.endswith(".py") else runpy.run_module)(program, run_name="__main__")

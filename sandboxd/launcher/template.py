"""A template: inside a sandbox, it does a program's imports and then acts as a launcher.

The imports may tamper with all of this. The sandbox around it is what holds then.
"""

from __future__ import annotations

import ast
import atexit
import ctypes
import gc
import importlib.util
import json
import os
import runpy
import signal
import socket
import sys
import threading
from contextlib import suppress
from types import ModuleType
from typing import NoReturn

from . import LIBRARY, linux, protocol
from .protocol import Command


def main() -> NoReturn:
    """The arguments are how the program is named (-m, -c, - or script), its name, and modules."""
    _, kind, target, safe_path, *modules = sys.argv
    sys.path.remove("/")
    os.set_inheritable(protocol.TEMPLATE_FD, False)
    # OpenSSL reseeds after a fork only if the pid differs, and every fork will be pid 2.
    if pid := os.fork():
        os.waitpid(pid, 0)
        os._exit(1)
    daemon = socket.socket(fileno=protocol.TEMPLATE_FD)
    first = {"script": os.path.dirname(os.path.realpath(target)), "-m": os.getcwd()}.get(kind)
    sys.path[:0] = [first] if first and not safe_path else []
    sys.argv[:] = [kind if kind in ("-c", "-") else target]
    before = set(sys.modules)
    try:
        for name in (*modules, *_imported_at_the_top(kind, target)):
            with suppress(ImportError):  # left to fail in the call that needs it, which says so
                importlib.import_module(name)
        hazard = _hazard(daemon)
    except BaseException as error:
        hazard = f"importing it raised {error!r}"
    sources = _sources(set(sys.modules) - before) + ([target] if kind == "script" else [])
    protocol.send_payload(daemon, json.dumps({"hazard": hazard, "sources": sources}).encode())
    if hazard:
        os._exit(1)
    on_child, environment = signal.getsignal(signal.SIGCHLD), dict(os.environb)
    command = _serve(daemon)
    # From here on, this is one call's own process.
    signal.signal(signal.SIGCHLD, on_child)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    _adopt_environment(dict(one.split(b"=", 1) for one in command.environment), environment)
    # Only now: a call could have left a module in the working directory for the next template.
    sys.path[:0] = [] if first or safe_path else [""]
    sys.argv += map(os.fsdecode, command.argv)
    if numpy_random := sys.modules.get("numpy.random"):  # `random` reseeds itself
        numpy_random.seed()
    _exit(_run(kind, target))


def _serve(daemon: socket.socket) -> Command:
    """Acts as the launcher. Returns only in a tool's process, once that has its command."""
    gc.freeze()  # a collection in a child would copy every page
    launcher = ctypes.PyDLL(LIBRARY)  # which keeps the interpreter's lock, as a fork must
    ctypes.pythonapi.PyOS_BeforeFork()
    start = launcher.serve(daemon.detach(), ctypes.PyDLL(None).fork)
    ctypes.pythonapi.PyOS_AfterFork_Child()
    control = ctypes.c_int.in_dll(launcher, "control").value
    try:
        with socket.socket(fileno=start) as channel:
            command = Command.decode(protocol.receive_payload(channel)[0])
        os.chdir(command.directory)
    except (OSError, EOFError) as error:
        protocol.send_error(control, error)
        os._exit(1)
    os.close(control)  # or the tool could speak for PID 1
    linux.prctl(linux.PR_SET_DUMPABLE, 1)
    return command


def _imported_at_the_top(kind: str, target: str) -> list[str]:
    source: str | bytes = target if kind == "-c" else ""
    if kind == "-m":
        found = importlib.util.find_spec(target)
        if found and found.submodule_search_locations:
            found = importlib.util.find_spec(f"{target}.__main__")
        target = (found and found.origin) or ""
    if kind in ("-m", "script"):
        with open(target, "rb") as file:
            source = file.read()
    names = []
    # Only those before the first other statement, which may be what makes later ones work.
    for statement in ast.parse(source).body:
        if isinstance(statement, ast.Import):
            names += [alias.name for alias in statement.names]
        elif isinstance(statement, ast.ImportFrom):
            names += [statement.module] if statement.module and not statement.level else []
        elif not (isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)):
            break
    return names


def _hazard(daemon: socket.socket) -> str:
    """What a fork would break, or would share with other forks."""
    sys.stdout.flush()
    sys.stderr.flush()
    # Libraries such as OpenBLAS stop their threads when they see a fork coming.
    if (pid := os.fork()) == 0:
        os._exit(0)
    os.waitpid(pid, 0)
    if threading.active_count() > 1 or _threads_linger():
        return "importing it starts a thread"
    if sum(name.isdigit() for name in os.listdir("/proc")) > 3:
        return "importing it starts a process"
    for fd in set(map(int, os.listdir("/proc/self/fd"))) - {0, 1, 2, daemon.fileno()}:
        with suppress(FileNotFoundError):  # the listing's own
            return f"importing it leaves {os.readlink(f'/proc/self/fd/{fd}')} open"
    with open("/proc/self/maps", "rb") as maps:
        if any(line.split()[1] in (b"rw-s", b"rwxs") for line in maps):
            return "importing it maps shared memory"
    return ""


def _threads_linger() -> bool:
    """A thread that was joined is still listed for a moment."""
    for _ in range(20):
        if len(os.listdir("/proc/self/task")) == 1:
            return False
        threading.Event().wait(0.01)
    return True


def _sources(names: set[str]) -> list[str]:
    own = (name for name in names if name.partition(".")[0] not in sys.stdlib_module_names)
    # Asking a lazy module for an attribute, even its class, would load it.
    modules = (one for name in own if issubclass(type(one := sys.modules[name]), ModuleType))
    files = (object.__getattribute__(module, "__dict__").get("__file__") for module in modules)
    return sorted({os.path.abspath(file) for file in files if isinstance(file, str)})


def _adopt_environment(given: dict[bytes, bytes], after_import: dict[bytes, bytes]) -> None:
    """What the imports set stays set, as it would have."""
    with open("/proc/self/environ", "rb") as file:
        at_start = set(file.read().split(b"\0"))
    for name, value in given.items():
        if b"%s=%s" % (name, value) not in at_start and after_import.get(name) != value:
            os.environb[name] = value


def _run(kind: str, target: str) -> object:
    try:
        if kind == "-m":
            runpy.run_module(target, run_name="__main__", alter_sys=True)
            return 0
        program = sys.modules["__main__"] = ModuleType("__main__")
        source: str | bytes = target if kind == "-c" else b""
        if kind == "script":
            program.__file__ = target = os.path.abspath(target)
            with open(target, "rb") as file:
                source = file.read()
        elif kind == "-":
            source = sys.stdin.buffer.read()
        name = {"-c": "<string>", "-": "<stdin>"}.get(kind, target)
        exec(compile(source, name, "exec", dont_inherit=True), vars(program))
    except SystemExit as leaving:
        return leaving.code
    except BaseException as error:
        trace = error.__traceback__ and error.__traceback__.tb_next  # without this function
        sys.excepthook(type(error), error.with_traceback(trace), trace)
        return 1
    return 0


def _exit(code: object) -> NoReturn:
    """Does what a program can notice of Python's exit. The rest would copy every shared page."""
    if not isinstance(code, int | None):
        print(code, file=sys.stderr)
    try:
        threading._shutdown()  # type: ignore[attr-defined]
        atexit._run_exitfuncs()
        vars(sys.modules["__main__"]).clear()  # closes the files that it left open
        sys.stdout.flush()
        sys.stderr.flush()
    finally:
        os._exit(code & 0xFF if isinstance(code, int) else int(code is not None))

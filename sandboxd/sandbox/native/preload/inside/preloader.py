"""Does a Python program's imports, and writes its own memory image. Resumed, it runs the program.

It is a script for the tool's own interpreter, so it uses only the standard library.
"""

from __future__ import annotations

import ast
import atexit
import ctypes
import gc
import importlib.machinery
import importlib.util
import json
import os
import random
import runpy
import signal
import socket
import sys
import threading
import weakref
from collections.abc import Iterator
from contextlib import suppress
from types import ModuleType
from typing import Any, NoReturn

_HERE = os.path.dirname(__file__)
_IMAGE_FD, _COMMAND_FD = 3, 4
# Calls that a library cannot notice, whether it is imported before them or after.
_INERT_CALLS = ("logging.getLogger", "getLogger", "re.compile", "TypeVar", "frozenset")


def main() -> None:
    """The argument is JSON, from `preload/template.py`."""
    settings = json.loads(sys.argv[1])
    kind, target, is_automatic = settings["kind"], settings["target"], settings["is_automatic"]
    command, words = settings["command"], settings["words"]
    has_safe_path = sys.path[0] != _HERE
    first = {"script": os.path.dirname(os.path.realpath(target)), "-m": os.getcwd()}.get(kind)
    sys.path[: not has_safe_path] = [first] if first and not has_safe_path else []
    sys.argv[:] = [kind if kind in ("-c", "-") else target, *command[words:]]
    with open("/proc/self/environ", "rb") as file:
        at_start = set(filter(None, file.read().split(b"\0")))
    # OpenSSL reseeds after a fork only if the pid differs, and every call will be pid 2.
    _continue_in_a_child()
    with _Generators() as generators:
        _import(kind, target, settings["modules"], is_automatic)
    if hazard := _hazard():
        _give_up(hazard)
    _write_image()

    # From here on, this is one call's own process.
    directory, argv, environment = _receive_command()
    os.chdir(directory)
    given = dict(one.split(b"=", 1) for one in environment)
    if is_automatic and set(environment) != at_start:  # an import may have read the old values
        for number in (signal.SIGPIPE, signal.SIGXFSZ):
            signal.signal(number, signal.SIG_DFL)
        os.execvpe(argv[0], argv, given)
    os.environb.update(one.split(b"=", 1) for one in environment if one not in at_start)  # type: ignore[misc]
    # Only now: a call could have left a module in the working directory for the next template.
    sys.path[:0] = [] if first or has_safe_path else [""]
    sys.argv[1:] = map(os.fsdecode, argv[words:])
    generators.renew()
    # Kept under another name, or its globals would go.
    sys.modules["_sandboxd"], sys.modules["__main__"] = (
        sys.modules["__main__"],
        ModuleType("__main__"),
    )
    code = _run(kind, target)
    if is_automatic:
        sys.exit(code)  # type: ignore[arg-type]
    _exit_quickly(code)


class _Generators:
    """Gives each call the random state of a plain start: fresh, unless an import chose it."""

    def __init__(self) -> None:
        self._is_chosen: weakref.WeakKeyDictionary[random.Random, bool] = (
            weakref.WeakKeyDictionary()
        )
        self._shared: random.Random = random._inst
        self._methods = {name: getattr(random.Random, name) for name in ("seed", "setstate")}

    def __enter__(self) -> _Generators:
        for name, method in self._methods.items():
            self._install(name, self._noting(method))
        return self

    def __exit__(self, *_: object) -> None:
        for name, method in self._methods.items():
            self._install(name, method)
        self._state = self._shared.getstate()  # a fork reseeds this one

    def renew(self) -> None:
        for generator, is_chosen in list(self._is_chosen.items()):
            if not is_chosen:
                random.Random.seed(generator)
            elif generator is self._shared:
                generator.setstate(self._state)
        if numpy_random := sys.modules.get("numpy.random"):
            numpy_random.seed()

    def _install(self, name: str, method: Any) -> None:
        setattr(random.Random, name, method)
        setattr(random, name, getattr(self._shared, name))

    def _noting(self, method: Any) -> Any:
        def noting(generator: random.Random, *given: Any, **named: Any) -> Any:
            value = given[0] if given else named.get("a", named.get("state"))
            with suppress(TypeError):  # a subclass that cannot be hashed
                self._is_chosen[generator] = value is not None
            return method(generator, *given, **named)

        return noting


def _give_up(why: str) -> NoReturn:
    print(f"\n{why}", file=sys.stderr, flush=True)
    os._exit(1)


def _continue_in_a_child() -> None:
    if pid := os.fork():
        os._exit(1 if os.waitpid(pid, 0)[1] else 0)


def _import(kind: str, target: str, modules: list[str], is_automatic: bool) -> None:
    directory, writes_bytecode = os.getcwd(), not sys.dont_write_bytecode
    sys.dont_write_bytecode = True
    try:
        if is_automatic:
            for name in _Libraries(kind, target):
                importlib.import_module(name)
        else:
            for name in (*modules, *_imported_at_the_top(kind, target)):
                with suppress(ImportError):  # left to fail in the call that needs it, which says so
                    importlib.import_module(name)
        hazard = "importing it changes directory" if os.getcwd() != directory else ""
    except BaseException as error:
        hazard = f"importing it raised {error!r}"
    sys.dont_write_bytecode = not writes_bytecode
    if hazard:
        _give_up(hazard)


def _write_image() -> None:
    """Returns only in a process that has resumed it."""
    library = ctypes.PyDLL(f"{_HERE}/libdump.so")
    gc.freeze()  # no collection need walk all this again
    _continue_in_a_child()  # so that libraries prepare for a fork
    ctypes.pythonapi.PyOS_BeforeFork()
    if (outcome := library.dump()) == 0:
        os._exit(0)
    ctypes.pythonapi.PyOS_AfterFork_Child()
    if outcome < 0:
        _give_up("its memory could not be saved")


def _receive_command() -> tuple[bytes, list[bytes], list[bytes]]:
    """As `launcher/protocol.py` describes it. With none, this was only a trial."""
    with socket.socket(fileno=_COMMAND_FD) as channel:
        size, fds, _, _ = socket.recv_fds(channel, 64, 1)
    if not size:
        os._exit(0)
    directory, count, *words, _ = os.pread(fds[0], int(size), 0).split(b"\0")
    os.close(fds[0])
    return directory, words[: int(count)], words[int(count) :]


def _main_file(kind: str, target: str) -> list[ast.stmt]:
    if kind == "-m":
        found = importlib.util.find_spec(target)
        if found and found.submodule_search_locations:
            found = importlib.util.find_spec(f"{target}.__main__")
        target = (found and found.origin) or ""
    return _parse(target) if kind in ("-m", "script") else ast.parse(target * (kind == "-c")).body


def _parse(path: str) -> list[ast.stmt]:
    with open(path, "rb") as file:
        return ast.parse(file.read()).body


def _imported_at_the_top(kind: str, target: str) -> Iterator[str]:
    """Only those before the first other statement, which may be what makes later ones work."""
    for statement in _main_file(kind, target):
        if isinstance(statement, ast.Import):
            yield from (alias.name for alias in statement.names)
        elif isinstance(statement, ast.ImportFrom):
            yield from [statement.module] if statement.module and not statement.level else []
        elif not (isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)):
            break


class _Libraries:
    """What a program imports, in its order, until its own code first does something.

    Its own modules are read and not run, so that they start afresh in every call.
    """

    def __init__(self, kind: str, target: str) -> None:
        self._kind, self._target = kind, target
        self._own = {target.partition(".")[0]} if kind == "-m" else set()
        self._seen: set[str] = set()
        self._has_acted = False

    def __iter__(self) -> Iterator[str]:
        if self._kind == "-m":
            yield from self._module(self._target)
            yield from self._module(f"{self._target}.__main__")
            return
        statements = _main_file(self._kind, self._target)
        called = {ast.unparse(one.func) for one in _calls(ast.Module(statements, []))}
        for one in statements:  # a console script imports a function and calls it
            if isinstance(one, ast.ImportFrom) and one.module and len(statements) <= 6:
                names = {alias.asname or alias.name for alias in one.names}
                if names & {name.partition(".")[0] for name in called}:
                    self._own.add(one.module.partition(".")[0])
        yield from self._statements(statements, "")

    def _statements(self, statements: list[ast.stmt], package: str) -> Iterator[str]:
        for one in statements:
            if isinstance(one, ast.Import):
                for alias in one.names:
                    yield from self._module(alias.name)
            elif isinstance(one, ast.ImportFrom):
                name = importlib.util.resolve_name("." * one.level + (one.module or ""), package)
                yield from self._module(name)
                for alias in one.names if self._is_own(name) else ():
                    yield from self._module(f"{name}.{alias.name}")
            else:
                self._has_acted |= not _is_inert(one)

    def _module(self, name: str) -> Iterator[str]:
        if self._has_acted or name in self._seen:
            return
        self._seen.add(name)
        if not self._is_own(name):
            yield name
            return
        if parent := name.rpartition(".")[0]:
            yield from self._module(parent)
        if (found := _find(name)) and found.origin:
            self._has_acted |= not found.origin.endswith(".py")
            if not self._has_acted:
                yield from self._statements(_parse(found.origin), found.parent or "")

    def _is_own(self, name: str) -> bool:
        """A library is installed, or part of Python."""
        top = name.partition(".")[0]
        if top in self._own or not (found := _find(top)):
            return top in self._own
        place = found.origin or next(iter(found.submodule_search_locations or ()), "")
        is_installed = "/site-packages/" in place or "/dist-packages/" in place
        return not (
            is_installed or place.startswith(os.path.dirname(os.__file__)) or "/" not in place
        )


def _find(name: str) -> importlib.machinery.ModuleSpec | None:
    """Unlike `find_spec`, it imports no parent."""
    parent = name.rpartition(".")[0]
    if not parent:
        return importlib.util.find_spec(name)
    places = (found := _find(parent)) and found.submodule_search_locations
    return importlib.machinery.PathFinder.find_spec(name, list(places)) if places else None


def _calls(node: ast.AST) -> list[ast.Call]:
    return [one for one in ast.walk(node) if isinstance(one, ast.Call)]


def _is_inert(statement: ast.stmt) -> bool:
    """Whether it only defines a name of its own module."""
    if isinstance(statement, ast.If):
        return ast.unparse(statement.test).endswith("TYPE_CHECKING") and not statement.orelse
    if isinstance(statement, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
        return True
    if isinstance(statement, ast.Assign | ast.AnnAssign):
        targets = statement.targets if isinstance(statement, ast.Assign) else [statement.target]
        is_plain = all(isinstance(target, ast.Name) for target in targets)
        return is_plain and all(ast.unparse(one.func) in _INERT_CALLS for one in _calls(statement))
    return isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)


def _hazard() -> str:
    """What an image of the memory would lose."""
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
    for fd in set(map(int, os.listdir("/proc/self/fd"))) - {0, 1, 2, _IMAGE_FD}:
        with suppress(FileNotFoundError):  # the listing's own
            return f"importing it leaves {os.readlink(f'/proc/self/fd/{fd}')} open"
    with open("/proc/self/maps", "rb") as maps:
        if any(line.split()[1] in (b"rw-s", b"rwxs") for line in maps):
            return "importing it maps shared memory"
    if _has_numpy_state():
        return "importing it seeds numpy or makes a generator"
    return "importing it sets a timer" if signal.getitimer(signal.ITIMER_REAL)[0] else ""


def _has_numpy_state() -> bool:
    """A generator doesn't tell whether its seed was chosen, so it cannot be renewed or kept."""
    if not (numpy_random := sys.modules.get("numpy.random")):
        return False
    shared = numpy_random.mtrand._rand._bit_generator
    return shared._seed_seq is None or any(
        issubclass(type(one), numpy_random.BitGenerator) and one is not shared
        for one in gc.get_objects()
    )


def _threads_linger() -> bool:
    """A thread that was joined is still listed for a moment."""
    for _ in range(20):
        if len(os.listdir("/proc/self/task")) == 1:
            return False
        threading.Event().wait(0.01)
    return True


def _run(kind: str, target: str) -> object:
    try:
        if kind == "-m":
            runpy.run_module(target, run_name="__main__", alter_sys=True)
            return 0
        program = sys.modules["__main__"]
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


def _exit_quickly(code: object) -> NoReturn:
    """Does what a program can notice of Python's exit. The rest takes longer than most calls."""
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


if __name__ == "__main__":
    main()

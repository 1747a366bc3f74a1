"""Collects the source that a function needs from its author's own modules."""

import ast
import os
import sys
import tokenize
from collections.abc import Callable, Iterator
from functools import partial, reduce
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec, resolve_name
from itertools import accumulate
from pathlib import PurePath
from types import FunctionType

from sandboxd.client.functions.statements import EVERYTHING, Import, Module

# Renamed, so that `if __name__ == "__main__"` does not run in the sandbox.
_MAIN = "__sandboxed_main__"
_INSTALLED = {"site-packages", "dist-packages"}


class SourceBundle:
    """The source to send for one function. `is_ours` recognises the `@sandboxed` decorator."""

    def __init__(self, function: FunctionType, is_ours: Callable[[object], bool]) -> None:
        self._is_ours = is_ours
        self._modules: dict[str, Module | None] = {}
        self.libraries: list[str] = []  # the installed modules that it imports
        namespace, path = function.__globals__, function.__code__.co_filename
        spec = namespace.get("__spec__")  # a script has none, unless it was run with -m
        self.module = spec.name if spec and spec.name != "__main__" else _MAIN
        self._package = self.module.partition(".")[0]
        own = self._modules[self.module] = self._parse(path, namespace)
        if not own.defines(function.__name__):
            raise TypeError(f"{function.__name__} must be defined at the top level of {path}")
        if "." in self.module:
            self._load(self.module.rpartition(".")[0])
        self._want(self.module, function.__name__)

    def sources(self) -> dict[str, tuple[str, str]]:
        found = ((name, module) for name, module in self._modules.items() if module)
        return {name: (one.path.replace(os.sep, "/"), one.source()) for name, one in found}

    def _want(self, name: str, attribute: str) -> None:
        if module := self._load(name):
            is_package = PurePath(module.path).name == "__init__.py"
            package = name if is_package else name.rpartition(".")[0]
            for statement in list(module.want(attribute)):
                for node in _imports(statement):
                    self._follow(node, package)

    def _follow(self, node: Import, package: str) -> None:
        for alias in node.names:
            if isinstance(node, ast.Import):
                # `import a.b` gives the use of `a` too.
                parts = [alias.name] if alias.asname else alias.name.split(".")
                for name in accumulate(parts, "{}.{}".format):
                    self._want(name, EVERYTHING)
            elif package or not node.level:
                source = resolve_name("." * node.level + (node.module or ""), package)
                self._want(source, alias.name)
                if _locate(submodule := f"{source}.{alias.name}"):
                    self._want(submodule, EVERYTHING)

    def _load(self, name: str) -> Module | None:
        """Parses one of the author's modules. None for an installed one, which is not sent."""
        if name in self._modules or name.partition(".")[0] == "sandboxd":
            return self._modules.get(name)
        self._modules[name] = None
        parent = name.rpartition(".")[0]
        if not (spec := _locate(name)):
            return None
        path = spec.origin or f"{next(iter(spec.submodule_search_locations or ()), '')}/__init__.py"
        if not path.endswith(".py") or self._is_installed(name, path):
            self.libraries.append(name)
        else:
            namespace = vars(sys.modules[name]) if name in sys.modules else {}
            self._modules[name] = self._parse(path, namespace, empty=not spec.origin)
            if parent:
                self._load(parent)
        return self._modules[name]

    def _is_installed(self, name: str, path: str) -> bool:
        top = name.partition(".")[0]
        installed = top in sys.stdlib_module_names or bool(_INSTALLED & set(PurePath(path).parts))
        return installed and top != self._package

    def _parse(self, path: str, namespace: dict[str, object], empty: bool = False) -> Module:
        try:
            source = "" if empty else _read(path)
        except OSError as error:
            raise TypeError(f"its source is needed, and {path} cannot be read: {error}") from None
        return Module(source, path, partial(self._is_our_decorator, namespace))

    def _is_our_decorator(self, namespace: dict[str, object], node: ast.expr) -> bool:
        first, *rest = ast.unparse(node.func if isinstance(node, ast.Call) else node).split(".")
        found = reduce(lambda owner, name: getattr(owner, name, None), rest, namespace.get(first))
        return self._is_ours(found)


def _read(path: str) -> str:
    with tokenize.open(path) as file:
        return file.read()


def _imports(node: ast.AST) -> Iterator[Import]:
    return (part for part in ast.walk(node) if isinstance(part, Import))


def _locate(name: str) -> ModuleSpec | None:
    """Finds a module without importing it: code meant for the sandbox must not run here."""
    if module := sys.modules.get(name):
        return getattr(module, "__spec__", None)
    parent = name.rpartition(".")[0]
    if not parent:
        return find_spec(name)
    above = _locate(parent)
    if not above or not above.submodule_search_locations:
        return None
    # By its last name alone, since a namespace package would look for its parent in sys.modules.
    return PathFinder.find_spec(name.rpartition(".")[2], list(above.submodule_search_locations))

"""Picks from one module the top-level statements that some of its names depend on."""

import ast
import builtins
import copy
import symtable
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass

EVERYTHING = "*"

Function = ast.FunctionDef | ast.AsyncFunctionDef
Import = ast.Import | ast.ImportFrom


@dataclass(frozen=True, eq=False)
class Statement:
    node: ast.stmt
    binds: frozenset[str]  # the module's names that running it binds or changes
    uses: frozenset[str]


class Module:
    """A parsed module, without `@sandboxed` (see `is_sandboxed`) and the decorators above it."""

    def __init__(self, source: str, path: str, is_sandboxed: Callable[[ast.expr], bool]) -> None:
        self.path = path
        self._lines = source.split("\n")
        body = [node for node in ast.parse(source, path).body if not _is_main_block(node)]
        self._functions = {node.name: node for node in body if isinstance(node, Function)}
        for function in (node for node in body if isinstance(node, Function)):
            ours = [n for n, one in enumerate(function.decorator_list, 1) if is_sandboxed(one)]
            del function.decorator_list[: max(ours, default=0)]
        self._statements = [self._read(part) for node in body for part in _one_name_each(node)]
        self._kept: set[Statement] = set()
        self._wanted: set[str] = set()

    def defines(self, function: str) -> bool:
        return function in self._functions

    def want(self, name: str) -> Iterator[ast.stmt]:
        """Keeps what the name depends on, and yields the statements that are new."""
        pending = [name, "__future__"]
        while pending:
            if (name := pending.pop()) in self._wanted:
                continue
            self._wanted.add(name)
            found = [s for s in self._statements if name in s.binds or name == EVERYTHING]
            if not found and name not in vars(builtins) and not name.startswith("__"):
                found = [s for s in self._statements if EVERYTHING in s.binds]
            for statement in found:
                if statement not in self._kept:
                    self._kept.add(statement)
                    pending += statement.uses
                    yield statement.node

    def source(self) -> str:
        """The kept statements at their original line numbers, so that tracebacks match the file."""
        lines = [""] * len(self._lines)
        for node in (s.node for s in self._statements if s in self._kept):
            first = node.lineno - 1
            if hasattr(node, "body") or isinstance(node, ast.Match):
                lines[first : node.end_lineno] = self._lines[first : node.end_lineno]
                for decorator in getattr(node, "decorator_list", ()):
                    lines[decorator.lineno - 1] = f"@{ast.unparse(decorator)}"
            else:
                lines[first] += "; " * bool(lines[first]) + ast.unparse(node)
        return "\n".join(lines).rstrip() + "\n"

    def _read(self, node: ast.stmt) -> Statement:
        if isinstance(node, ast.ImportFrom) and node.module == "__future__":
            return Statement(node, frozenset({"__future__"}), frozenset())
        table = symtable.symtable(ast.unparse(node), self.path, "exec")
        binds = {s.get_name() for s in table.get_symbols() if s.is_assigned() or s.is_imported()}
        binds.update(self._changed_by(node, set()))
        return Statement(node, frozenset(binds), frozenset([*_globals(table), *_hinted(node)]))

    def _changed_by(self, node: ast.AST, followed: set[str]) -> Iterator[str]:
        """The names that a node mutates: `x[k] = v`, `x.update()`, `@x.register`, or by a call."""
        match node:
            case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef():
                for decorator in node.decorator_list:
                    called = decorator.func if isinstance(decorator, ast.Call) else decorator
                    if isinstance(called, ast.Attribute) and called.attr == "register":
                        yield from _root(called)
                    yield from self._changed_by_calling(called, followed)
                return
            case ast.alias(name="*"):
                yield EVERYTHING
            case ast.Global(names=names):
                yield from names
            case ast.Attribute(ctx=ast.Store()) | ast.Subscript(ctx=ast.Store() | ast.Del()):
                yield from _root(node)
            case ast.Expr(value=ast.Call(func=ast.Attribute() as method)):
                yield from _root(method)
            case ast.Expr(value=ast.Call(func=ast.Name() as called, args=arguments)):
                yield from self._changed_by_calling(called, followed)
                if called.id in self._functions:
                    yield from (one.id for one in arguments if isinstance(one, ast.Name))
        for child in ast.iter_child_nodes(node):
            yield from self._changed_by(child, followed)

    def _changed_by_calling(self, called: ast.expr, followed: set[str]) -> Iterator[str]:
        if isinstance(called, ast.Name) and called.id in self._functions.keys() - followed:
            followed.add(called.id)
            for statement in self._functions[called.id].body:
                yield from self._changed_by(statement, followed)


def _is_main_block(node: ast.stmt) -> bool:
    return isinstance(node, ast.If) and ast.unparse(node.test) == "__name__ == '__main__'"


def _one_name_each(node: ast.stmt) -> Iterator[ast.stmt]:
    if not isinstance(node, Import):
        yield node
        return
    for alias in node.names:
        part = copy.copy(node)
        part.names = [alias]
        yield part


def _globals(table: symtable.SymbolTable) -> Iterator[str]:
    for symbol in table.get_symbols():
        if symbol.is_referenced() and (symbol.is_global() or table.get_type() != "function"):
            yield symbol.get_name()
    for child in table.get_children():
        yield from _globals(child)


def _hinted(node: ast.AST) -> Iterator[str]:
    """The names in type hints, also in quoted ones."""
    for part in ast.walk(node):
        for hint in (getattr(part, "annotation", None), getattr(part, "returns", None)):
            yield from _names(hint) if hint else ()


def _names(hint: ast.AST) -> Iterator[str]:
    if isinstance(hint, ast.Name):
        yield hint.id
    elif isinstance(hint, ast.Constant) and isinstance(hint.value, str):
        with suppress(SyntaxError, ValueError):
            yield from _names(ast.parse(hint.value, mode="eval"))
    # Text in a call, as in Field(description="..."), is no hint and must bring no variable along.
    for child in [hint.func] if isinstance(hint, ast.Call) else ast.iter_child_nodes(hint):
        yield from _names(child)


def _root(node: ast.expr) -> Iterator[str]:
    while isinstance(node, ast.Attribute | ast.Subscript | ast.Call):
        node = node.func if isinstance(node, ast.Call) else node.value
    if isinstance(node, ast.Name):
        yield node.id

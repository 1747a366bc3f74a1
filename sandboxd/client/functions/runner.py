"""What runs inside the sandbox. The client sends this file's text with a call to `main` added.

It needs only the standard library, and pydantic for values that are not plain JSON. Nothing on the
host trusts it: the function can replace any of it.
"""

import json
import os
import sys
from importlib.machinery import ModuleSpec
from types import CoroutineType, ModuleType

TYPE_CHECKING = False  # importing `typing` would take longer than most calls
if TYPE_CHECKING:
    from typing import Any

JSON_SETTINGS: "Any" = {
    "ser_json_bytes": "base64",
    "val_json_bytes": "base64",
    "ser_json_inf_nan": "constants",
}


class ToolError(Exception):
    pass


class BundleImporter:
    """Imports the modules that came with the call, each a (path, source)."""

    def __init__(self, modules: dict[str, tuple[str, str]]) -> None:
        self._modules = modules

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name not in self._modules:
            return None
        origin = self._modules[name][0]
        spec = ModuleSpec(name, self, origin=origin)  # type: ignore[arg-type]
        spec.has_location = True
        if os.path.basename(origin) == "__init__.py":
            spec.submodule_search_locations = [os.path.dirname(origin)]
        return spec

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        path, source = self._modules[module.__name__]
        exec(compile(source, path, "exec", dont_inherit=True), vars(module))

    def get_source(self, name: str) -> str:
        return self._modules[name][1]


def _sandboxd_attribute(name: str) -> object:
    """`__getattr__` of the stub `sandboxd` module, as the real one need not be installed here."""
    from pathlib import Path

    if name != "InputFile":
        raise AttributeError(f"sandboxd.{name} cannot be used inside a sandbox")
    return Path


def _already_inside(function: object = None, **_: object) -> object:
    return function or _already_inside


def _as_json(value: "Any") -> object:
    if hasattr(value, "tolist"):  # numpy
        return value.tolist()
    if hasattr(value, "to_image_content"):  # the Image of either MCP SDK
        image = value.to_image_content().model_dump(by_alias=True)
        return {"data": image["data"], "format": image["mimeType"].partition("/")[2]}
    from pydantic_core import to_jsonable_python

    return to_jsonable_python(value, bytes_mode="base64", round_trip=True, by_alias=True)


def _rebuild(function: "Any", name: str, value: object) -> object:
    from inspect import unwrap
    from pathlib import Path
    from typing import get_type_hints

    if (hint := get_type_hints(unwrap(function))[name]) is Path:
        return Path(str(value))  # an input file's call is never preloaded
    from pydantic import TypeAdapter

    adapter = TypeAdapter(tuple[hint], config=JSON_SETTINGS)  # type: ignore[valid-type]
    return adapter.validate_json(json.dumps([value]))[0]


def _call(module: str, name: str, positional: list[str], typed: list[str]) -> bytes:
    arguments = json.loads(sys.stdin.buffer.read())
    __import__(module)
    function = getattr(sys.modules[module], name)
    for key in typed:
        if arguments[key] is not None:
            arguments[key] = _rebuild(function, key, arguments[key])
    value = function(*[arguments.pop(key) for key in positional], **arguments)
    if isinstance(value, CoroutineType):
        import asyncio

        value = asyncio.run(value)
    return json.dumps([value], default=_as_json).encode()


def main(modules: dict[str, tuple[str, str]], *call: "Any") -> None:
    """Writes the result, or with status 1 the error. What the function prints goes to stderr."""
    result = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    sys.stdout = sys.stderr
    sys.meta_path.insert(0, BundleImporter(modules))
    sandboxd = sys.modules["sandboxd"] = ModuleType("sandboxd")
    vars(sandboxd).update(
        ToolError=ToolError, sandboxed=_already_inside, __getattr__=_sandboxd_attribute
    )
    status = 0
    try:
        result.write(_call(*call))
    except BaseException as error:
        import traceback

        status, kind = 1, type(error).__name__
        if kind != "ToolError":
            traceback.print_exc()
        message = str(error) if kind == "ToolError" else f"{kind}: {error}"
        result.write(message.encode(errors="replace"))
    result.flush()
    sys.stderr.flush()
    os._exit(status)  # without waiting for threads that the function left

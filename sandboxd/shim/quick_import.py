"""Imports only as much of the SDK as a stdio server uses, since a host waits for it."""

import importlib.util
import sys
from typing import Any

from pydantic import BaseModel, TypeAdapter


def prepare() -> None:
    """Call before the SDK is imported, in a process that runs nobody else's code."""
    # It has hundreds of models, of which a session uses a few. Subclasses inherit this.
    BaseModel.model_config["defer_build"] = True
    TypeAdapter._defer_build = True  # type: ignore[assignment, method-assign]
    # These import the client, an HTTP library and the high-level server.
    for package in ("mcp", "mcp.server"):
        _postpone(package)


def _postpone(package: str) -> None:
    """Its modules can be imported, and its `__init__` runs only if one of its names is wanted."""
    spec = importlib.util.find_spec(package)
    assert spec
    module = sys.modules[package] = importlib.util.module_from_spec(spec)
    parent, _, last = package.rpartition(".")
    if parent:
        setattr(sys.modules[parent], last, module)

    def load(name: str) -> Any:
        assert spec.loader
        del vars(module)["__getattr__"]
        spec.loader.exec_module(module)
        return getattr(module, name)

    vars(module)["__getattr__"] = load

"""Runs each MCP tool call in a fresh Linux sandbox.

The names here are the public API. Each is imported on first use, so that the command line and the
inside of a sandbox pay only for what they need.
"""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from sandboxd.base.errors import BusyError as BusyError
    from sandboxd.base.errors import ConfigError as ConfigError
    from sandboxd.base.errors import DeniedError as DeniedError
    from sandboxd.base.errors import HostError as HostError
    from sandboxd.base.errors import RequestError as RequestError
    from sandboxd.base.errors import SandboxdError as SandboxdError
    from sandboxd.base.errors import UnavailableError as UnavailableError
    from sandboxd.base.errors import UnknownToolError as UnknownToolError
    from sandboxd.base.report import Changes as Changes
    from sandboxd.base.report import Denial as Denial
    from sandboxd.base.report import DenialKind as DenialKind
    from sandboxd.base.report import Enforced as Enforced
    from sandboxd.base.report import Flag as Flag
    from sandboxd.base.report import Outcome as Outcome
    from sandboxd.base.report import Report as Report
    from sandboxd.base.report import Usage as Usage
    from sandboxd.client.asynchronous import AsyncClient as AsyncClient
    from sandboxd.client.blocking import Client as Client
    from sandboxd.client.functions.decorator import FunctionResult as FunctionResult
    from sandboxd.client.functions.decorator import sandboxed as sandboxed
    from sandboxd.client.functions.values import InputFile as InputFile
    from sandboxd.client.results import CallResult as CallResult
    from sandboxd.client.results import RunResult as RunResult
    from sandboxd.client.results import ToolError as ToolError
else:
    _EXPORTS = {
        "client.asynchronous": "AsyncClient",
        "client.blocking": "Client",
        "client.functions.decorator": "FunctionResult sandboxed",
        "client.functions.values": "InputFile",
        "client.results": "CallResult RunResult ToolError",
        "base.errors": "BusyError ConfigError DeniedError HostError RequestError SandboxdError "
        "UnavailableError UnknownToolError",
        "base.report": "Changes Denial DenialKind Enforced Flag Outcome Report Usage",
    }
    _MODULE = {name: module for module, names in _EXPORTS.items() for name in names.split()}
    __all__ = sorted(_MODULE)

    def __getattr__(name):
        if name not in _MODULE:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.{_MODULE[name]}"), name)

    def __dir__():
        return __all__

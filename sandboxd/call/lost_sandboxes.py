"""Tells an MCP host that a sandbox which was kept for it ended with its earlier connection.

Each reply names the kept sandboxes, and the shim passes those names on to the next daemon.
"""

from sandboxd.base.errors import RequestError
from sandboxd.call.request import Call, Caller
from sandboxd.call.tool import Tool

_KEY = "kept sandboxes"


def kept_for(caller: Caller) -> set[str]:
    """The servers that have kept a sandbox for this connection. A lasting shell is ""."""
    kept: set[str] = caller.connection.state.setdefault(_KEY, set()) if caller.connection else set()
    return kept


def was_lost(caller: Caller, name: str) -> bool:
    """True for the first call that finds a new sandbox where the host expects a kept one."""
    is_first = name not in (kept := kept_for(caller))
    kept.add(name)
    return is_first and name in caller.kept_earlier


def check_nothing_was_lost(call: Call, tool: Tool) -> None:
    """A local caller's server starts again, as it would outside, and its result says so. A command
    is always refused, since it could run in the wrong directory.
    """
    caller, name = call.caller, tool.server or ""
    if tool.keeps_sandbox and (caller.is_remote or not name) and was_lost(caller, name):
        what = f"what server {name!r} held in memory" if name else "the shell with its jobs"
        raise RequestError(
            f"nothing was run: the connection to the daemon ended, and with it {what}. "
            "The next call starts anew, so first set up again what it needs"
        )

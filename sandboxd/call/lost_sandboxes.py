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


def check_nothing_was_lost(call: Call, tool: Tool) -> None:
    """Refuses the first call that would find a new sandbox where the host expects a kept one.

    A local caller's server just starts again, as it would outside. A command is always refused,
    since it could run in the wrong directory.
    """
    caller, name = call.caller, tool.server or ""
    if not tool.keeps_sandbox or (name and not caller.is_remote):
        return
    if name not in (kept := kept_for(caller)):
        kept.add(name)
        if name in caller.kept_earlier:
            what = f"what server {name!r} held in memory" if name else "the shell with its jobs"
            raise RequestError(
                f"nothing was run: the connection to the daemon ended, and with it {what}. "
                "The next call starts anew, so first set up again what it needs"
            )

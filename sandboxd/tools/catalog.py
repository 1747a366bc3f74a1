"""Everything that is on offer under the config in force."""

from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass

from sandboxd.errors import RequestError, UnknownToolError
from sandboxd.places import Places
from sandboxd.policy.config import Config
from sandboxd.policy.settings import shorten
from sandboxd.sandbox.manager import Sandboxes
from sandboxd.tools.caller import Caller
from sandboxd.tools.command import CommandTool
from sandboxd.tools.tool import CALL_TOOL, Call, Tool

LIST_TOOLS = "tools/list"
# For each MCP list, the key of its result.
LISTS = {
    LIST_TOOLS: "tools",
    "prompts/list": "prompts",
    "resources/list": "resources",
    "resources/templates/list": "resourceTemplates",
}


@dataclass(frozen=True)
class Listing:
    tools: Sequence[Tool] = ()
    instructions: str = ""
    problems: Sequence[str] = ()


class Catalog:
    """It knows nothing of who may call what: the daemon decides that."""

    def __init__(self, sandboxes: Sandboxes, config: Config) -> None:
        self._sandboxes = sandboxes
        self.configure(config)

    @classmethod
    @asynccontextmanager
    async def open(
        cls, places: Places, sandboxes: Sandboxes, config: Config, announce: Callable[[str], None]
    ) -> AsyncIterator["Catalog"]:
        """`announce(method)` sends a notification, such as of a changed list, to every host."""
        yield cls(sandboxes, config)

    def configure(self, config: Config) -> None:
        """Tools that were already found keep their old config."""
        self._commands = {name: CommandTool(name, config, self._sandboxes) for name in config.tools}

    @property
    def parked(self) -> int:
        return 0

    def wrote(self, paths: Sequence[str]) -> None:
        """A call that could write to these host paths has ended."""

    async def listing(self, caller: Caller, method: str = LIST_TOOLS) -> Listing:
        """`method` is one of LISTS."""
        if method != LIST_TOOLS or caller.only_server:
            return Listing()
        return Listing(list(self._commands.values()))

    async def find(self, call: Call) -> Tool:
        """Raises UnknownToolError, naming no other tool: the caller may not know of them."""
        if call.method != CALL_TOOL:
            raise RequestError(f"no server offers {shorten(call.method, 80)!r}")
        if call.caller.only_server or call.name not in self._commands:
            raise UnknownToolError(f"unknown tool {shorten(call.name, 80)!r}")
        return self._commands[call.name]

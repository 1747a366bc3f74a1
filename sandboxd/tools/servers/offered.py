"""A server's tool, prompt or resource, as the daemon calls it."""

from functools import cached_property

from sandboxd.errors import RequestError, SandboxdError
from sandboxd.policy.profile import Profile
from sandboxd.tools.caller import Caller, Json
from sandboxd.tools.servers.dispatch import Dispatcher
from sandboxd.tools.servers.failure import ServerError
from sandboxd.tools.servers.fleet import Fleet
from sandboxd.tools.servers.instance import Instance
from sandboxd.tools.servers.launch import Launch, profile_of
from sandboxd.tools.servers.names import qualify
from sandboxd.tools.servers.surface import KINDS, LIST_TOOLS, Surface
from sandboxd.tools.tool import CALL_TOOL, Call, Result, Tool


class _OfServer(Tool):
    """`own_name` is the server's name for it, and `qualified` the one that rules match."""

    surface: Surface | None = None

    def __init__(self, launch: Launch, kind: str, own_name: str) -> None:
        settings = launch.settings
        self._launch, self._kind = launch, kind
        self._entry = settings.for_tool(own_name) if kind == LIST_TOOLS else None
        self.own_name = own_name
        self.qualified = qualified_name(launch, kind, own_name)
        self.name = own_name if launch.caller.only_server else self.qualified
        self.server = launch.name
        self.settings = settings.overridden_by(self._entry)
        self.keeps_sandbox = launch.is_kept

    def profile(self, caller: Caller) -> Profile:
        launch = self._launch
        if self._entry and self._entry.profile:
            return profile_of(launch.config, launch.settings, self._entry.profile, caller)
        return launch.profile

    def check(self, call: Call) -> None:
        """The server checks the arguments, and often takes more than its schema says."""

    @cached_property
    def definition(self) -> Json:  # type: ignore[override]
        listed = self.surface.lists.get(self._kind, {}) if self.surface else {}
        return listed.get(self.own_name, {}) | {KINDS[self._kind].identifier: self.name}


class ServerTool(_OfServer):
    surface: Surface

    def __init__(
        self, launch: Launch, kind: str, own_name: str, surface: Surface, dispatcher: Dispatcher
    ) -> None:
        super().__init__(launch, kind, own_name)
        self.surface, self._dispatcher = surface, dispatcher

    async def run(self, call: Call, profile: Profile) -> Result:
        if call.method == "resources/subscribe" and not self.keeps_sandbox:
            raise RequestError(
                f'a subscription needs lifetime = "connection" for server {self.server!r}'
            )
        launch = self._launch.under(profile, call.explain)
        return await self._dispatcher.call(launch, call, self._params(call), self._vet)

    def _params(self, call: Call) -> Json:
        if call.method == CALL_TOOL:
            return {"name": self.own_name, "arguments": call.arguments}
        named = {KINDS[self._kind].identifier: self.own_name}
        if call.method == "completion/complete":
            return call.arguments | {"ref": call.arguments["ref"] | named}
        return call.arguments | named

    def _vet(self, instance: Instance) -> None:
        """The decision was about the listed definition, so no other may run on it."""
        pinned = self.server not in self._launch.config.settings.trust.unpinned
        # Under another profile than the one that listed it, a server may describe itself otherwise.
        if self._kind == LIST_TOOLS and pinned and instance.launch.profile == self._launch.profile:
            now = instance.surface.tools.get(self.own_name)
            if now != self.surface.tools[self.own_name]:
                raise ServerError(
                    f"server {self.server!r} has changed this tool since it was listed, so it was "
                    "not called; list the tools again"
                )


class Unavailable(_OfServer):
    """Stands in for whatever a server that won't start might offer. It never calls anything."""

    def __init__(
        self, launch: Launch, kind: str, name: str, error: SandboxdError, fleet: Fleet
    ) -> None:
        prefix = "" if launch.caller.only_server else launch.settings.prefix_for(launch.name)
        super().__init__(launch, kind, name.removeprefix(prefix))
        self.name = name
        self._error, self._fleet = error, fleet

    async def run(self, call: Call, profile: Profile) -> Result:
        try:
            if call.explain:  # once more, to name the files that it was refused
                launch = self._launch.under(self._launch.profile, explain=True)
                async with self._fleet.turns.take(launch.turn):
                    (await self._fleet.take(launch)).end()
            raise self._error
        except ServerError as error:
            return error.result(call)


def qualified_name(launch: Launch, kind: str, own_name: str) -> str:
    """An address stays as it is, since results link to it."""
    if KINDS[kind].identifier != "name":
        return own_name
    return qualify(launch.settings.prefix_for(launch.name), own_name)

"""The interface of everything that can be called: commands, functions and servers' tools."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Hashable

from sandboxd.base.report import Report
from sandboxd.call.connection import Json
from sandboxd.call.definitions import Definitions
from sandboxd.call.request import Call, Caller, Permit
from sandboxd.call.result import Result
from sandboxd.config.sections.gate import GateSettings, Labels
from sandboxd.policy.profile import Profile


class Tool(ABC):
    """A tool, a prompt, a resource or an ad-hoc command, under the config that it was found in."""

    name: str  # as the caller knows it
    definition: Json  # the MCP object that lists it
    settings: GateSettings = GateSettings()  # its [tools.NAME] or [servers.NAME]
    preloads = False  # it starts from a template, which the ceiling may forbid
    keeps_sandbox = False  # for a whole connection, so that one call's profile cannot be narrowed
    is_confined = False  # its profile is all that it can reach
    is_defined = True  # false for a stand-in, of whose arguments nothing is known
    chosen_profile = ""  # the name of its profile, if that is the caller's choice
    # It only reads or ends what calls of these tools left, so it comes with them and needs no rule.
    follows: Collection[str] = ()

    # For what a server offers:
    server: str | None = None  # its [servers.NAME]
    server_version = ""  # as the server gave it when it was listed
    own_name: str  # the server's name for it
    pin: str  # its key in `offered`
    offered: Definitions  # all that the server offers, in the form that is pinned

    @property
    def qualified_name(self) -> str:
        """The name that rules match, whatever this caller knows it as."""
        return self.name

    @property
    def labels(self) -> Labels:
        """What runs outside a sandbox is untrusted and sends, unless the config says otherwise."""
        labels = self.settings.labels
        if self.is_confined:
            return labels
        return Labels(**{"untrusted": True, "sends": True} | labels.model_dump(exclude_none=True))

    @abstractmethod
    def profile(self, caller: Caller) -> Profile:
        """Raises RequestError, as when the caller lacks a project."""

    @abstractmethod
    def check(self, call: Call) -> None:
        """Raises ArgumentError. Starts nothing."""

    def lock_key(self, call: Call, profile: Profile) -> Hashable | None:
        """Calls with the same key could overwrite one another's work, and run one at a time."""
        return None

    def paths(self, profile: Profile) -> tuple[str, ...]:
        """All that it can read on this machine."""
        return (*profile.read, *profile.write, *profile.overlay)

    @abstractmethod
    async def run(self, call: Call, permit: Permit) -> Result:
        """Obeys `call.cancellation`. It raises only before it has reached a sandbox."""

    def present(self, call: Call, result: Result, report: Report) -> Result:
        """The result as this caller gets it, once it is on record."""
        return result

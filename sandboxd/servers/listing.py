"""The tools, prompts and resources that a server lists."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from sandboxd.call import definitions
from sandboxd.call.connection import Connection, Json
from sandboxd.parsing.arguments import as_object

LIST_TOOLS = "tools/list"
LIST_PROMPTS = "prompts/list"
LIST_RESOURCES = "resources/list"
LIST_TEMPLATES = "resources/templates/list"


class Kind(NamedTuple):
    capability: str
    key: str  # of the list in a result
    identifier: str  # the field that names an entry
    noun: str


KINDS = {
    LIST_TOOLS: Kind("tools", "tools", "name", "tool"),
    LIST_PROMPTS: Kind("prompts", "prompts", "name", "prompt"),
    LIST_RESOURCES: Kind("resources", "resources", "uri", "resource"),
    LIST_TEMPLATES: Kind("resources", "resourceTemplates", "uriTemplate", "template"),
}
ALWAYS_LISTED = (LIST_TOOLS, LIST_PROMPTS)
LIST_CHANGES = sorted({f"notifications/{kind.capability}/list_changed" for kind in KINDS.values()})


@dataclass(frozen=True)
class Listing:
    instructions: str
    # By the method that lists them, then by name. A kind that the server lacks is absent.
    lists: Mapping[str, Mapping[str, Json]]
    # It was made without the network that the server tried to use, so it may lack something.
    partial: bool = field(default=False, compare=False)
    version: str = ""  # from its `serverInfo`
    extensions: Json = field(default_factory=dict)  # of its capabilities, as `extensions_in` gives
    _pinned: dict[str | None, definitions.Definitions] = field(default_factory=dict, compare=False)

    @classmethod
    def from_json(cls, record: Json | None) -> "Listing | None":
        match record:
            case {"instructions": str(text), "lists": dict(lists), **more}:
                version, extensions = str(more.get("version", "")), more.get("extensions")
                return cls(
                    text, lists, bool(more.get("partial")), version, dict(as_object(extensions))
                )
        return None

    def to_json(self) -> Json:
        names = ("instructions", "lists", "partial", "version", "extensions")
        return {name: getattr(self, name) for name in names}

    @cached_property
    def tools(self) -> Mapping[str, Json]:
        return self.lists.get(LIST_TOOLS, {})

    @property
    def callable(self) -> list[Mapping[str, Json]]:
        """The lists that every start of the server fetches."""
        return [self.lists.get(method, {}) for method in ALWAYS_LISTED]

    def definitions(self, project: str | None) -> definitions.Definitions:
        """In the form that is pinned. It is the same object each time."""
        if project not in self._pinned:
            entries = {
                definitions.key(KINDS[method].noun, name): entry
                for method, listed in self.lists.items()
                for name, entry in listed.items()
            }
            self._pinned[project] = definitions.definitions(entries, self.instructions, project)
        return self._pinned[project]


def pass_on_notice(
    connection: Connection | None, outdated: set[str], method: str, params: Json
) -> None:
    """Tells the host of an updated resource or, once, of a changed list, which joins `outdated`."""
    if method in LIST_CHANGES and method not in outdated:
        outdated.add(method)
        if connection:
            connection.notify(method)
    elif method == "notifications/resources/updated" and connection:
        connection.notify(method, {"uri": str(params.get("uri"))[:8192]})

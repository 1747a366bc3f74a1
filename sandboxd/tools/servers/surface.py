"""What a server offers, in its own words."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from sandboxd.tools.caller import Json

LIST_TOOLS = "tools/list"
LIST_PROMPTS = "prompts/list"
LIST_RESOURCES = "resources/list"
LIST_TEMPLATES = "resources/templates/list"


class Kind(NamedTuple):
    capability: str
    key: str  # of the list in a result
    identifier: str  # the field that names an entry


KINDS = {
    LIST_TOOLS: Kind("tools", "tools", "name"),
    LIST_PROMPTS: Kind("prompts", "prompts", "name"),
    LIST_RESOURCES: Kind("resources", "resources", "uri"),
    LIST_TEMPLATES: Kind("resources", "resourceTemplates", "uriTemplate"),
}


@dataclass(frozen=True)
class Surface:
    instructions: str
    # By the method that lists them, then by name. A kind that the server lacks is absent.
    lists: Mapping[str, Mapping[str, Json]]

    @cached_property
    def tools(self) -> Mapping[str, Json]:
        return self.lists.get(LIST_TOOLS, {})

"""A server's tool, prompt and resource definitions, in the canonical form that is pinned."""

import json
from collections.abc import Mapping
from typing import Any

# A pin's key is a tool's name. Every other key begins with a word in parentheses.
INSTRUCTIONS = "(instructions)"

# Each definition's canonical JSON, by name.
Definitions = Mapping[str, str]

RESOURCE_PREFIX = "(resource) "


def key(noun: str, name: str) -> str:
    return name if noun == "tool" and is_tool(name) else f"({noun}) {name}"


def is_tool(key: str) -> bool:
    return not key.startswith("(")


def is_listed_beside(key: str) -> bool:
    """Whether it is that of a prompt, a resource or a resource template."""
    return key.startswith(("(prompt) ", RESOURCE_PREFIX, "(template) "))


def definitions(entries: Mapping[str, Any], instructions: str, project: str | None) -> Definitions:
    """A server may name the project in a description, and is the same server in the next one."""
    texts = {
        name: json.dumps(_steady(name, value), sort_keys=True, separators=(",", ":"))
        for name, value in {**entries, INSTRUCTIONS: instructions}.items()
    }
    if not project or project.count("/") < 2:
        return texts
    spelt = json.dumps(project)[1:-1]
    return {name: text.replace(spelt, "{project}") for name, text in texts.items()}


def _steady(key: str, value: Any) -> Any:
    """A resource's size and time of change follow the user's data."""
    if not key.startswith(RESOURCE_PREFIX):
        return value
    steady = {name: item for name, item in value.items() if name != "size"}
    if isinstance(hints := steady.get("annotations"), dict):
        steady["annotations"] = {name: v for name, v in hints.items() if name != "lastModified"}
    return steady

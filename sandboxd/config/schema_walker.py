"""Navigates a model's JSON Schema, for error messages and for the config reference."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel


@dataclass(frozen=True)
class SchemaNode:
    node: dict[str, Any]
    definitions: dict[str, Any]

    @classmethod
    def of(cls, model: type[BaseModel]) -> "SchemaNode":
        schema = model.model_json_schema()
        return cls(schema, schema.get("$defs", {}))

    def forms(self) -> list["SchemaNode"]:
        """The alternatives for the value, with `$ref` followed and unions split."""
        if reference := self.node.get("$ref"):
            return self._at(self.definitions[reference.rpartition("/")[2]]).forms()
        if choices := self.node.get("anyOf"):
            return [form for choice in choices for form in self._at(choice).forms()]
        return [] if self.node.get("type") == "null" else [self]

    def keys(self) -> dict[str, "SchemaNode"]:
        return {
            name: self._at(node)
            for form in self.forms()
            for name, node in form.node.get("properties", {}).items()
        }

    def entry(self) -> "SchemaNode | None":
        """The schema of a list's items, or of the values in a table with free keys."""
        for form in self.forms():
            node = form.node.get("items", form.node.get("additionalProperties"))
            if isinstance(node, dict):
                return self._at(node)
        return None

    def child(self, part: str | int) -> "SchemaNode":
        return self.keys().get(str(part)) or self.entry() or self._at({})

    def choices(self) -> list[str]:
        nodes = [form.node for form in self.forms()]
        return [c for n in nodes for c in ([n["const"]] if "const" in n else n.get("enum", []))]

    def walk(self) -> Iterator[tuple[str, "SchemaNode"]]:
        """Every dotted key beneath this one, with NAME where the user chooses."""
        children = self.keys()
        if not children and (entry := self.entry()):
            is_list = any("items" in form.node for form in self.forms())
            step = "[]" if is_list else "NAME"
            yield from ((f"{step}.{key}", node) for key, node in entry.walk())
        for name, child in children.items():
            yield name, child
            yield from ((f"{name}.{key}".replace(".[", "["), o) for key, o in child.walk())

    def _at(self, node: dict[str, Any]) -> "SchemaNode":
        return SchemaNode(node, self.definitions)

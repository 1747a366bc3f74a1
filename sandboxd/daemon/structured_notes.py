"""Gets sandboxd's notes to a model whose host shows `structuredContent` and drops the text."""

from sandboxd.call.connection import Json

KEY = "sandboxd_notes"
_SCHEMA = {"type": "array", "items": {"type": "string"}}
# With one of these at its root, a schema may refuse the key wherever it is declared.
_OPAQUE = {
    *("$ref", "$dynamicRef", "allOf", "anyOf", "oneOf", "not", "if", "const", "enum"),
    *("propertyNames", "patternProperties", "maxProperties", "dependentSchemas", "dependencies"),
}


def with_notes(body: Json, notes: list[str]) -> Json:
    if notes and isinstance(structured := body.get("structuredContent"), dict):
        rest = {key: value for key, value in structured.items() if key != KEY}
        return body | {"structuredContent": {KEY: notes, **rest}}  # first, in case it is cut
    return body


def allowing_notes(tool: Json) -> Json:
    """Hosts check `structuredContent` against the tool's `outputSchema`."""
    schema = tool.get("outputSchema")
    if not isinstance(schema, dict) or schema.get("type", "object") != "object":
        return tool
    properties = schema.get("properties", {})
    if schema.keys() & _OPAQUE or not isinstance(properties, dict):
        return {key: value for key, value in tool.items() if key != "outputSchema"}
    others = (schema.get(key, True) for key in ("additionalProperties", "unevaluatedProperties"))
    if all(one in (True, {}) for one in others):
        return tool
    return tool | {"outputSchema": schema | {"properties": properties | {KEY: _SCHEMA}}}

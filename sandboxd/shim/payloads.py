"""MCP payloads as raw JSON. They change only where the host's revision cannot carry them."""

import json
import re
from typing import Any

import pydantic_core
from mcp.shared.exceptions import MCPError
from mcp_types import INTERNAL_ERROR
from mcp_types.version import MODERN_PROTOCOL_VERSIONS

Json = dict[str, Any]

# Revisions are dates, so they compare as text.
_SINCE = {"audio": "2025-03-26", "resource_link": "2025-06-18", "elicitation": "2025-06-18"}
_SURROGATE = re.compile("[\ud800-\udfff]")


def is_modern(revision: str) -> bool:
    return revision in MODERN_PROTOCOL_VERSIONS


def has(revision: str, feature: object) -> bool:
    return revision >= _SINCE.get(str(feature), "")


def load(data: bytes) -> Json:
    """Parses a server's JSON. It replaces lone surrogates, on which the SDK would disconnect."""
    try:
        if b"\\ud" in data:
            data = _SURROGATE.sub(
                "\ufffd", json.dumps(json.loads(data), ensure_ascii=False)
            ).encode()
        return dict(pydantic_core.from_json(data or b"{}"))
    except (ValueError, RecursionError) as error:
        raise MCPError(
            INTERNAL_ERROR, f"the server's message cannot be passed on: {error}"
        ) from None


def error_object(message: str) -> Json:
    return {"code": INTERNAL_ERROR, "message": message}


def failure(error: Exception) -> Json:
    """Hosts show a model the text of a result, and often not that of an error."""
    return {"content": [{"type": "text", "text": f"sandboxd: {error}"}], "isError": True}


def tool_for(revision: str, tool: Json) -> Json:
    schema = tool.get("outputSchema")
    if not is_modern(revision) and isinstance(schema, dict) and schema.get("type") != "object":
        del tool["outputSchema"]
    return tool


def result_for(revision: str, result: Json) -> Json:
    if is_modern(revision):
        return result
    if isinstance(content := result.get("content"), list):
        result["content"] = [_block_for(revision, block) for block in content]
    if not isinstance(result.get("structuredContent", {}), dict):
        text = json.dumps(result.pop("structuredContent"))
        result["content"] = result.get("content") or [{"type": "text", "text": text}]
    if isinstance(messages := result.get("messages"), list):
        for message in messages:
            if isinstance(message, dict) and "content" in message:
                message["content"] = _block_for(revision, message["content"])
    return result


def _block_for(revision: str, block: Any) -> Any:
    if not isinstance(block, dict) or has(revision, block.get("type")):
        return block
    rest = {key: value for key, value in block.items() if key != "data"}
    return {"type": "text", "text": json.dumps(rest, ensure_ascii=False)}

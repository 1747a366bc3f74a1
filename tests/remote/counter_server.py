"""An MCP server that counts its calls, and complains of any path that it is given."""

import json
import sys

count = 0
for line in sys.stdin:
    request = json.loads(line)
    match request.get("method"):
        case "initialize":
            result = {"protocolVersion": "2025-11-25", "capabilities": {"tools": {}}}
            result["serverInfo"] = {"name": "counter", "version": "1"}
        case "tools/list":
            result = {"tools": [{"name": "count", "inputSchema": {"type": "object"}}]}
        case "tools/call":
            count += 1
            path = request["params"].get("arguments", {}).get("path")
            said = f"No such file or directory: '{path}'" if path else str(count)
            result = {"content": [{"type": "text", "text": said}], "isError": bool(path)}
        case _:
            result = None
    if "id" in request:
        body = {"result": result} if result else {"error": {"code": -32601, "message": "unknown"}}
        print(json.dumps({"jsonrpc": "2.0", "id": request["id"], **body}), flush=True)

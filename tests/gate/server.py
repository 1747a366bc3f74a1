"""An MCP server that offers what its first argument, a JSON object, says. Every tool is the same:
it writes its argument `path`, if it has one, and returns its server's name and its request."""

import json
import sys
from pathlib import Path

offer = json.loads(sys.argv[1])


def call(params):
    try:
        if path := params.get("arguments", {}).get("path"):
            Path(path).write_text("written")
    except OSError as error:
        return {"content": [{"type": "text", "text": str(error)}], "isError": True}
    return {"content": [{"type": "text", "text": f"{offer['name']} {json.dumps(params)}"}]}


def answer(method, params):
    match method:
        case "initialize":
            return {
                "protocolVersion": params["protocolVersion"],
                "capabilities": {"tools": {}, "prompts": {}, "resources": {}},
                "serverInfo": {"name": offer["name"], "version": "1"},
                "instructions": offer.get("instructions", ""),
            }
        case "tools/call":
            return call(params)
        case "prompts/get":
            return {"messages": []}
        case "resources/read":
            return {"contents": [{"uri": params["uri"], "text": "content"}]}
        case "resources/templates/list":
            return {"resourceTemplates": []}
    kind = method.removesuffix("/list")
    return {kind: offer.get(kind, [])}


for line in sys.stdin:
    request = json.loads(line)
    if "id" in request:
        result = answer(request["method"], request.get("params", {}))
        print(json.dumps({"jsonrpc": "2.0", "id": request["id"], "result": result}), flush=True)

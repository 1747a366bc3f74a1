"""An MCP server that starts in milliseconds and misbehaves on request.

Each argument is a flag, or NAME=VALUE. A tool runs the Python in its argument `code`, with this
module's globals, and returns the value of its last line.
"""

import json
import os
import queue
import sys
import threading
import time

OPTIONS = dict(word.partition("=")[::2] for word in sys.argv[1:])
ID, BORN = os.urandom(8).hex(), time.time()
MODERN = "modern" in OPTIONS
TOOLS = OPTIONS.get("tools", "eval").split(",")
memory, cancelled, client = {}, [], {}
answers = queue.Queue()
writing = threading.Lock()


def read(path):
    try:
        with open(path) as file:
            return file.read()
    except OSError as error:
        return error.strerror


def write(path, text):
    with open(path, "w") as file:
        file.write(text)


def raw(text):
    with writing:
        sys.stdout.write(text)
        sys.stdout.flush()


def send(**message):
    raw(json.dumps({"jsonrpc": "2.0", **message}) + "\n")


def ask(method, params):
    send(id="question", method=method, params=params)
    return answers.get()


class Reply(dict):
    """A whole `result` or `error`, in place of a value."""


def call(request):
    *statements, last = request["params"].get("arguments", {}).get("code", "ID").splitlines()
    names = globals() | {"request": request, "params": request["params"]}
    try:
        exec("\n".join(statements), names)
        value = eval(last, names)
    except OSError as error:
        return {"result": {"content": [{"type": "text", "text": error.strerror}], "isError": True}}
    if isinstance(value, Reply):
        return value
    return {"result": {"content": [{"type": "text", "text": json.dumps(value)}]}}


def page(key, entries, params):
    if "endless" in OPTIONS:
        return {key: [], "nextCursor": "again"}
    if "blank" in OPTIONS:  # the cursor of the second page, or else what ends the only page
        is_second = params.get("cursor") == "" and OPTIONS["blank"] == "second"
        return {key: entries[2:]} if is_second else {key: entries[:2], "nextCursor": ""}
    at = int(params.get("cursor", 0))
    return {key: entries[at : at + 2]} | ({"nextCursor": str(at + 2)} if entries[at + 2 :] else {})


def tool(name):
    definition = {"name": name, "inputSchema": {"type": "object"}, "x-unknown": [1, 2**70]}
    hints = {"annotations": {"readOnlyHint": True}} if name.startswith("look") else {}
    return definition | hints | {"description": DESCRIPTION}


def answer(request):
    method, params = request["method"], request.get("params", {})
    scheme = OPTIONS.get("scheme", "note")
    opening = {
        "capabilities": {"tools": {}, "prompts": {}, "resources": {}}
        | json.loads(OPTIONS.get("declares", "{}")),
        "instructions": OPTIONS.get("instructions", ""),
    }
    if MODERN and "io.modelcontextprotocol/protocolVersion" not in params.get("_meta", {}):
        return {"error": {"code": -32022, "message": "only 2026-07-28"}}
    match method:
        case "initialize":
            client.update(params)
            result = opening | {"protocolVersion": OPTIONS.get("speaks", params["protocolVersion"])}
            result["serverInfo"] = {"name": "fixture", "version": "1.2"}
        case "server/discover" if MODERN:
            result = opening | {"supportedVersions": ["2026-07-28"]}
        case "subscriptions/listen":
            memory.setdefault("listening", []).append(params["notifications"])
            return None
        case "tools/call":
            return call(request)
        case "tools/list":
            result = page("tools", list(map(tool, TOOLS)), params)
        case "prompts/list":
            result = {"prompts": [{"name": "greet"}]}
        case "resources/list":
            names = ["one", *(sorted(os.listdir("/state")) if os.path.isdir("/state") else [])]
            result = page(
                "resources", [{"uri": f"{scheme}://{n}", "name": n} for n in names], params
            )
        case "resources/templates/list":
            result = {"resourceTemplates": [{"uriTemplate": f"any://{scheme}/{{id}}", "name": "t"}]}
        case "resources/read":
            result = {"contents": [{"uri": params["uri"], "text": scheme}]}
        case "logging/setLevel":
            memory["level"], result = params["level"], {}
        case "resources/subscribe":
            result = {}
        case "prompts/get":
            content = {"type": "text", "text": f"{params['name']} {params['arguments']['who']}"}
            result = {"messages": [{"role": "user", "content": content}]}
        case "completion/complete":
            result = {"completion": {"values": [params["ref"].get("name", scheme)]}}
        case _:
            return {"error": {"code": -32601, "message": "Method not found"}}
    return {"result": result}


def handle(request):
    if reply := answer(request):
        send(id=request["id"], **reply)


AT_START = read(OPTIONS.get("load", ""))
DESCRIPTION = read(OPTIONS["describe"]) if "describe" in OPTIONS else "Runs code."
exec(OPTIONS.get("first", ""))
for message in map(json.loads, sys.stdin):
    if "method" not in message:
        answers.put(message)
    elif "id" in message:
        threading.Thread(target=handle, args=[message], daemon=True).start()
    elif message["method"] == "notifications/cancelled":
        cancelled.append(message["params"]["requestId"])
exec(OPTIONS.get("last", ""))

"""A stdio server with the tools, prompts and resources that the conformance suite asks for."""

import json
import sys


def send(**message):
    print(json.dumps({"jsonrpc": "2.0", **message}), flush=True)


def text(value):
    return {"type": "text", "text": str(value)}


def embedded(uri):
    return {"type": "resource", "resource": {"uri": uri, "mimeType": "text/plain", "text": "Hi."}}


def ask(method, **params):
    send(id="question", method=method, params=params)
    answers = (m for m in map(json.loads, sys.stdin) if m.get("id") == "question")
    return [text(next(answers)["result"])]


def form(**fields):
    schema = {"type": "object", "properties": fields}
    return ask("elicitation/create", message="Fill this in.", requestedSchema=schema)


def log(_):
    for step in ("started", "working", "done"):
        send(method="notifications/message", params={"level": "info", "data": step})
    return [text("logged")]


def progress(params):
    token = params["_meta"]["progressToken"]
    for done in (0, 50, 100):
        news = {"progressToken": token, "progress": done, "total": 100}
        send(method="notifications/progress", params=news)
    return [text("done")]


DATA = "AAAA"
IMAGE = {"type": "image", "data": DATA, "mimeType": "image/png"}
STRING = {"type": "string"}
CHOICE = STRING | {"enum": ["a", "b"]}
TITLED = [{"const": "a", "title": "A"}, {"const": "b", "title": "B"}]
TOOLS = {
    "test_simple_text": lambda _: [text("Hello.")],
    "test_image_content": lambda _: [IMAGE],
    "test_audio_content": lambda _: [{"type": "audio", "data": DATA, "mimeType": "audio/wav"}],
    "test_embedded_resource": lambda _: [embedded("test://embedded-resource")],
    "test_multiple_content_types": lambda _: [text("Three."), IMAGE, embedded("test://mixed")],
    "test_error_handling": lambda _: [text("It failed.")],
    "test_tool_with_logging": log,
    "test_tool_with_progress": progress,
    "test_sampling": lambda params: ask(
        "sampling/createMessage",
        messages=[{"role": "user", "content": text(params["arguments"]["prompt"])}],
        maxTokens=100,
    ),
    "test_elicitation": lambda _: form(username=STRING, email=STRING),
    "test_elicitation_sep1034_defaults": lambda _: form(
        name=STRING | {"default": "John Doe"},
        age={"type": "integer", "default": 30},
        score={"type": "number", "default": 95.5},
        status=STRING | {"enum": ["active", "inactive", "pending"], "default": "active"},
        verified={"type": "boolean", "default": True},
    ),
    "test_elicitation_sep1330_enums": lambda _: form(
        untitledSingle=CHOICE,
        titledSingle=STRING | {"oneOf": TITLED},
        legacyEnum=CHOICE | {"enumNames": ["A", "B"]},
        untitledMulti={"type": "array", "items": CHOICE},
        titledMulti={"type": "array", "items": {"anyOf": TITLED}},
    ),
}
PROMPTS = {
    "test_simple_prompt": lambda _: [text("Hello.")],
    "test_prompt_with_arguments": lambda arguments: [text(arguments)],
    "test_prompt_with_embedded_resource": lambda arguments: [embedded(arguments["resourceUri"])],
    "test_prompt_with_image": lambda _: [IMAGE, text("Look.")],
}
RESOURCES = ("test://static-text", "test://static-binary", "test://watched-resource")
CAPABILITIES = {"resources": {"subscribe": True}} | {
    name: {} for name in ("tools", "prompts", "logging", "completions")
}


def listed(names, **more):
    return [{"name": name, "description": "For the suite.", **more} for name in names]


def answer(method, params):
    name, uri = params.get("name"), params.get("uri")
    match method:
        case "initialize":
            return {"protocolVersion": params["protocolVersion"], "capabilities": CAPABILITIES}
        case "tools/list":
            return {"tools": listed(TOOLS, inputSchema={"type": "object"})}
        case "tools/call":
            return {"content": TOOLS[name](params), "isError": name == "test_error_handling"}
        case "prompts/list":
            return {"prompts": listed(PROMPTS)}
        case "prompts/get":
            blocks = PROMPTS[name](params.get("arguments"))
            return {"messages": [{"role": "user", "content": block} for block in blocks]}
        case "resources/list":
            return {"resources": [one | {"uri": one["name"]} for one in listed(RESOURCES)]}
        case "resources/templates/list":
            return {"resourceTemplates": listed(["data"], uriTemplate="test://template/{id}/data")}
        case "resources/read":
            body = {"blob": DATA} if uri.endswith("binary") else {"text": f"Data of {uri}"}
            return {"contents": [{"uri": uri, "mimeType": "text/plain", **body}]}
        case "completion/complete":
            return {"completion": {"values": ["one"]}}
    return {}


for message in map(json.loads, sys.stdin):
    if "id" in message:
        send(id=message["id"], result=answer(message["method"], message.get("params", {})))

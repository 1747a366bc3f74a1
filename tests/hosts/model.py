"""A scripted model behind the APIs of Anthropic, OpenAI and Google, which keeps what it is sent."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

DONE = "The script has ended."


class Model:
    """`script(model)` yields (tool, arguments) and is sent each result, as the host words it."""

    def __init__(self, script):
        self.tools = {}  # as last offered: each one's definition by its name
        self.requests = []
        self.error = None
        self.finished = False
        self._script, self._calls = script(self), 0
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.model = self
        self.url = f"http://127.0.0.1:{self._server.server_port}"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=[0.05], daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()

    def tool(self, ending):
        """The definition of the one tool whose name ends so, whatever prefix the host adds."""
        found = [one for name, one in self.tools.items() if name.endswith(ending)]
        assert len(found) == 1, (ending, list(self.tools))
        return found[0]

    def turn(self, tools, result):
        """The next call's id, tool and arguments, or None to end the conversation."""
        if not tools or self.finished or self.error:  # hosts also ask for titles and the like
            return None
        self.tools = tools
        try:
            name, arguments = self._script.send(result if self._calls else None)
            self._calls += 1
            return f"call_{self._calls}", self.tool(name), arguments
        except StopIteration:
            self.finished = True
        except BaseException as error:
            self.error = error
        return None


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        model, path = self.server.model, self.path.partition("?")[0]
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        model.requests.append(request)
        apis = {"/messages": _anthropic, "/responses": _openai, ":streamGenerateContent": _google}
        if api := next((api for ending, api in apis.items() if path.endswith(ending)), None):
            return self._send("text/event-stream", "".join(map(_event, api(model, request))))
        return self._send("application/json", '{"input_tokens": 1, "totalTokens": 1}')

    def _send(self, kind, body):
        self.send_response(200)
        self.send_header("Content-Type", kind)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body.encode())

    def log_message(self, *_):
        pass


def _event(data):
    name = f"event: {data['type']}\n" if "type" in data else ""
    return f"{name}data: {json.dumps(data)}\n\n"


def _text(content):
    if isinstance(content, list):
        return "\n".join(block.get("text", "") for block in content)
    return content


def _anthropic(model, request):
    contents = [one["content"] for one in request["messages"] if isinstance(one["content"], list)]
    results = [_text(b["content"]) for c in contents for b in c if b["type"] == "tool_result"]
    tools = {tool["name"]: tool for tool in request.get("tools", ())}
    block, delta = {"type": "text", "text": ""}, {"type": "text_delta", "text": DONE}
    if call := model.turn(tools, results and results[-1]):
        block = {"type": "tool_use", "id": call[0], "name": call[1]["name"], "input": {}}
        delta = {"type": "input_json_delta", "partial_json": json.dumps(call[2])}
    usage = {"input_tokens": 1, "output_tokens": 1}
    message = {"id": f"msg_{len(model.requests)}", "type": "message", "role": "assistant"}
    message |= {"model": request["model"], "content": [], "usage": usage}
    yield {"type": "message_start", "message": message}
    yield {"type": "content_block_start", "index": 0, "content_block": block}
    yield {"type": "content_block_delta", "index": 0, "delta": delta}
    yield {"type": "content_block_stop", "index": 0}
    stop = {"stop_reason": "tool_use" if call else "end_turn"}
    yield {"type": "message_delta", "delta": stop, "usage": usage}
    yield {"type": "message_stop"}


def _openai(model, request):
    results = [_text(i["output"]) for i in request["input"] if i["type"] == "function_call_output"]
    tools = {}
    for one in request.get("tools", ()):
        for tool in one.get("tools", [one]):
            group = {"namespace": one["name"]} if tool is not one else {}
            tools["__".join([*group.values(), tool.get("name", tool["type"])])] = tool | group
    content = [{"type": "output_text", "text": DONE}]
    item = {"type": "message", "role": "assistant", "content": content}
    if call := model.turn(tools, results and results[-1]):
        item = {"type": "function_call", "call_id": call[0], "arguments": json.dumps(call[2])}
        item |= {key: call[1][key] for key in ("name", "namespace") if key in call[1]}
    response = {"id": f"resp_{len(model.requests)}"}
    yield {"type": "response.created", "response": response}
    yield {"type": "response.output_item.done", "item": item}
    yield {"type": "response.completed", "response": response}


def _google(model, request):
    parts = [part for one in request["contents"] for part in one["parts"]]
    results = [
        "\n".join(map(str, part["functionResponse"]["response"].values()))
        for part in parts
        if "functionResponse" in part
    ]
    groups = (one.get("functionDeclarations", ()) for one in request.get("tools", ()))
    tools = {tool["name"]: tool for group in groups for tool in group}
    part = {"text": DONE}
    if call := model.turn(tools, results and results[-1]):
        part = {"functionCall": {"name": call[1]["name"], "args": call[2]}}
    yield {"candidates": [{"content": {"role": "model", "parts": [part]}, "finishReason": "STOP"}]}

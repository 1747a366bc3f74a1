"""Remote servers for the tests: real programs, and a mock whose every byte a test can choose."""

import itertools
import json
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

from tests.support.mocks import HttpMock

HERE = Path(__file__).parent
_names = itertools.count()


@contextmanager
def serving(*command, **options):
    """Runs a program whose first line is its URL."""
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, **options) as process:
        try:
            url = process.stdout.readline().strip()
            assert url, "the server did not start"
            yield url
        finally:
            process.kill()


def python_server(*args):
    return serving(sys.executable, HERE / "sdk_server.py", *args)


def configure(daemon, url, keys="", rest=""):
    """Adds a server under a name that has no pins yet. Its tools keep their names."""
    name = f"remote{next(_names)}"
    daemon.configure(f'{rest}\n[servers.{name}]\nurl = "{url}"\nprefix = ""\n{keys}')
    return name


def said(result):
    return "\n".join(block["text"] for block in result.to_json()["content"])


def reply_to(message, text="done"):
    result = {"content": [{"type": "text", "text": text}]}
    return json.dumps({"jsonrpc": "2.0", "id": message["id"], "result": result}).encode()


class McpMock(HttpMock):
    """Streamable HTTP with sessions. `on_call(exchange, message)` answers the tool `act`."""

    JSON = (("Content-Type", "application/json"),)
    EVENTS = (("Content-Type", "text/event-stream"),)

    def __init__(self, **options):
        super().__init__({"/mcp": self._serve_mcp}, **options)
        self.tools = [{"name": "act", "inputSchema": {"type": "object"}}]
        self.sessions, self.calls = set(), []
        self.on_call = lambda exchange, message: exchange.reply(reply_to(message), 200, self.JSON)
        self.on_get = lambda exchange: exchange.reply(status=405)
        self.refuse = lambda exchange: False
        self.forgotten = (b"", 404)

    def fallback(self, exchange):
        exchange.reply(status=404)

    def mcp(self, host=None):
        return self.url(host, "/mcp")

    def _serve_mcp(self, exchange):
        if self.refuse(exchange):
            return None
        session = exchange.headers["Mcp-Session-Id"]
        message = json.loads(exchange.body or "{}")
        if (method := message.get("method")) == "initialize":
            self.sessions.add(session := f"s{len(self.requests)}")
            result = {"protocolVersion": "2025-11-25", "capabilities": {"tools": {}}}
        elif session not in self.sessions:
            return exchange.reply(*self.forgotten)
        elif exchange.command == "GET":
            return self.on_get(exchange)
        elif exchange.command == "DELETE":
            self.sessions.remove(session)
            return exchange.reply()
        elif "id" not in message:
            return exchange.reply(status=202)
        elif method == "tools/list":
            result = {"tools": self.tools}
        else:
            self.calls.append(message)
            return self.on_call(exchange, message)
        body = json.dumps({"jsonrpc": "2.0", "id": message["id"], "result": result}).encode()
        return exchange.reply(body, 200, [*self.JSON, ("Mcp-Session-Id", session)])

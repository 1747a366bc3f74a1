"""An MCP host that talks raw JSON to the real shim, so a test sees exactly what is on the wire."""

import itertools
import json
import re
import subprocess
import tempfile
import threading
from concurrent.futures import Future
from contextlib import contextmanager, suppress

import psutil

from tests.support import wait_until
from tests.support.daemon import BIN

MODERN = "2026-07-28"
LEGACY = "2025-11-25"
REVISIONS = ("2024-11-05", "2025-03-26", "2025-06-18", LEGACY, MODERN)
TIMEOUT = 120

_SPEC = "io.modelcontextprotocol/"
_INFO = {"name": "test-host", "version": "1"}


class RpcError(Exception):
    def __init__(self, error):
        super().__init__(error)
        self.code, self.message, self.data = error["code"], error["message"], error.get("data")


def whole_text(result):
    return "\n".join(block["text"] for block in result["content"] if block["type"] == "text")


def text(result):
    """Without the lines that frame every success of a built-in tool."""
    return re.sub(r"\A\[exit code 0\]\n|(?<=\n)\[usage: .*\]\Z", "", whole_text(result))


def report(result):
    return result["_meta"]["sandboxd/report"]


class Host:
    """Runs `sandboxd mcp ARGS`. Threads may share it.

    `on_elicit(params)` and `on_sample(params)` give the answers to questions, and each declares
    its capability. `command` takes the shim's place, to call a server directly.
    """

    def __init__(
        self,
        daemon,
        *args,
        revision=LEGACY,
        on_elicit=None,
        on_sample=None,
        on_roots=None,
        capabilities=None,
        command=None,
        env=None,
        cwd=None,
    ):
        self.revision = revision
        self.notifications = []
        self.questions = []
        self._answerers = {"elicitation/create": on_elicit, "sampling/createMessage": on_sample}
        self._answerers["roots/list"] = on_roots
        implied = {"elicitation": on_elicit, "sampling": on_sample, "roots": on_roots}
        self.capabilities = {name: {} for name, given in implied.items() if given}
        self.capabilities |= capabilities or {}
        self._ids = itertools.count(1)
        self._pending = {}
        self._writing = threading.Lock()
        self._stderr = tempfile.TemporaryFile("a+", errors="replace")  # noqa: SIM115
        self._is_shim = not command
        self.process = subprocess.Popen(
            command or [BIN / "sandboxd", "mcp", *map(str, args)],
            env=daemon.env | (env or {}),
            cwd=cwd or daemon.project,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._stderr,
        )
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()
        try:
            self.opening = self._open()
        except BaseException:
            self.kill()
            raise

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def tools(self):
        return self.request("tools/list")["tools"]

    def call(self, name, arguments=None, meta=None):
        """The result of a tool call, with questions answered in either era."""
        params = {"name": name, "arguments": arguments or {}} | ({"_meta": meta} if meta else {})
        return self.converse("tools/call", params)

    def converse(self, method, params):
        result = self.request(method, params)
        while result.get("resultType") == "input_required":
            answers = {key: self._answer(asked) for key, asked in result["inputRequests"].items()}
            again = {"inputResponses": answers, "requestState": result["requestState"]}
            result = self.request(method, params | again)
        return result

    def request(self, method, params=None):
        """One round trip. Raises RpcError."""
        return self.start(method, params).result(TIMEOUT)

    def start(self, method, params=None):
        """A Future of the result, with the request's `id`."""
        params = dict(params or {})
        if self.revision == MODERN:
            envelope = {"protocolVersion": MODERN, "clientCapabilities": self.capabilities}
            params["_meta"] = {_SPEC + k: v for k, v in envelope.items()} | params.get("_meta", {})
        future = Future()
        future.id = next(self._ids)
        self._pending[future.id] = future
        self.send({"id": future.id, "method": method, "params": params})
        return future

    def cancel(self, future):
        self.send({"method": "notifications/cancelled", "params": {"requestId": future.id}})

    def listen(self, **wanted):
        """Makes sure that list changes arrive, which from 2026-07-28 must be asked for."""
        if self.revision == MODERN:
            lists = {f"{kind}ListChanged": True for kind in ("tools", "prompts", "resources")}
            self.start("subscriptions/listen", {"notifications": lists | wanted})
            self.wait_for("notifications/subscriptions/acknowledged")

    def received(self, method):
        """The params of the notifications so far."""
        return [n.get("params", {}) for n in self.notifications if n["method"] == method]

    def wait_for(self, method):
        return wait_until(lambda: self.received(method))

    def send(self, message):
        self.send_line(json.dumps({"jsonrpc": "2.0"} | message).encode())

    def send_line(self, line):
        with self._writing:
            self.process.stdin.write(line + b"\n")
            self.process.stdin.flush()

    def stderr(self):
        self._stderr.seek(0)
        return self._stderr.read()

    def kill(self):
        self.process.kill()
        self.process.wait()

    def close(self):
        if self._stderr.closed:
            return
        with suppress(BrokenPipeError):
            self.process.stdin.close()
        try:
            self.process.wait(TIMEOUT if self._is_shim else 2)
        except subprocess.TimeoutExpired:
            self.kill()
            assert not self._is_shim, "the shim outlived its host"
        self._reader.join(TIMEOUT)
        self.process.stdout.close()
        with self._stderr:
            assert not (self._is_shim and "Traceback" in self.stderr()), self.stderr()

    def _open(self):
        if self.revision == MODERN:
            return self.request("server/discover")
        hello = {"protocolVersion": self.revision, "capabilities": self.capabilities}
        opening = self.request("initialize", hello | {"clientInfo": _INFO})
        self.send({"method": "notifications/initialized"})
        return opening

    def _read(self):
        try:
            for message in map(json.loads, self.process.stdout):
                if "method" not in message:
                    self._settle(message)
                elif "id" in message:
                    threading.Thread(target=self._reply, args=[message], daemon=True).start()
                else:
                    self.notifications.append(message)
        finally:
            for future in list(self._pending.values()):
                future.set_exception(EOFError(f"the shim ended: {self.stderr()}"))

    def _settle(self, message):
        if not (future := self._pending.pop(message["id"], None)):
            self.notifications.append({"method": "(stray reply)", "params": message})
        elif "error" in message:
            future.set_exception(RpcError(message["error"]))
        else:
            future.set_result(message["result"])

    def _answer(self, question):
        self.questions.append(question)
        if not (answerer := self._answerers.get(question["method"])):
            raise RpcError({"code": -32601, "message": "Method not found"})
        return answerer(question.get("params", {}))

    def _reply(self, question):
        try:
            body = {"result": self._answer(question)}
        except RpcError as error:
            body = {"error": error.args[0]}
        with suppress(ValueError, BrokenPipeError):
            self.send({"id": question["id"]} | body)


def shared_shims(daemon):
    """The processes behind `sandboxd mcp` for this daemon, which are nobody's children."""
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            is_shim = "sandboxd.shim.shared" in process.cmdline()
            if is_shim and process.environ().get("SANDBOXD_HOME") == str(daemon.sandboxd_home):
                found.append(process)
    return found


@contextmanager
def http_shim(daemon, *args):
    """Runs `sandboxd mcp --http 0 ARGS`, and gives its URL."""
    with tempfile.TemporaryFile("a+") as log:

        def said():
            log.seek(0)
            return log.read()

        command = [BIN / "sandboxd", "mcp", "--http", "0", *map(str, args)]
        shim = subprocess.Popen(command, env=daemon.env, cwd=daemon.project, stderr=log)
        try:
            wait_until(lambda: "/mcp\n" in said() or shim.poll() is not None)
            assert shim.poll() is None, said()
            yield re.search(r"http://\S+", said())[0]
            assert "Traceback" not in said(), said()
        finally:
            shim.terminate()
            shim.wait(TIMEOUT)

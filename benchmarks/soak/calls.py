"""The soak's config and kinds of call. Each call has a word of its own, and one right reply."""

import json
import random
import threading
import time
from collections import Counter
from contextlib import suppress
from typing import NamedTuple

from tests.servers.fixtures import server
from tests.support import mcp_host
from tests.support.mocks import HttpMock


class Reply(NamedTuple):
    outcome: str
    text: str
    call_id: str | None = None
    notes: str = ""


class Web(HttpMock):
    """Answers each request with its path, and counts it."""

    def __init__(self, **options):
        super().__init__(**options)
        self.paths, self._counting = Counter(), threading.Lock()

    def fallback(self, exchange):
        with self._counting:
            self.paths[exchange.path[1:]] += 1
            self.requests.clear()
        exchange.reply(exchange.path.encode())


def config(web, generation):
    def tool(name, profile, script):
        command = ["bash", "-eo", "pipefail", "-c", script, "bash", "{word}"]
        return (
            f'[tools.{name}]\ncommand = {json.dumps(command)}\nprofile = "{profile}"\n'
            'arguments.word = { type = "string" }\n'
        )

    write = 'mkdir "$1"; echo "$1" >"$1/a"; mv "$1/a" "$1/b"; cat "$1/b"; rm -r "$1"'
    return f"""
[daemon]
audit_max_size = "1TiB"
[profiles.default]
limits = {{ time = "5m", output = "64KiB" }}
env.GENERATION = "{generation}"
[profiles.small]
limits.memory = "32MiB"
[profiles.traced]
backend = "landlock"
[profiles.web]
{web.allow("api.test")}
{tool("generation", "default", 'echo "$1 $GENERATION"')}
{tool("flood", "default", 'printf "$1%2000000s" end')}
{tool("hog", "small", "tail /dev/zero")}
{tool("write", "project", write)}
{tool("write_traced", "traced", write)}
{tool("fetch", "web", f'curl -sS "{web.url("api.test")}$1"')}
{tool("fetch_other", "web", f'curl -sS "{web.url("other.test")}$1"')}
{server("fresh", grants=web.allow("api.test"))}
{server("kept", keys='lifetime = "connection"')}
"""


class Caller:
    """A program with a `Client`, or an MCP host with a shim. Each method returns a call's reply
    and whether that is right."""

    def __init__(self, daemon, web, faults, has_shim):
        self._daemon, self._web, self._faults = daemon, web, faults
        self._client = daemon.client()
        self.has_shim, self._host = has_shim, None

    def generation(self, word):
        """A call has the config that was saved before it, or a later one."""
        earliest = self._faults.generation
        reply = self._call("generation", word=word)
        said, _, number = reply.text.strip().partition(" ")
        return reply, reply.outcome == "ok" and said == word and int(number) >= earliest

    def pipe(self, word):
        script = "cat >f; cat f; exit 3"
        reply = self._run(["sh", "-ec", script, word], stdin=word * 1000)
        return reply, reply[:2] == ("failed", word * 1000 + "[exit code 3]")

    def command_line(self, word):
        done = self._daemon.cli("run", "echo", word)
        text = f"{done.stdout}{done.stderr}[exit code {done.returncode}]"
        reply = Reply("failed" if done.returncode else "ok", text)
        return reply, text == f"{word}\n[exit code 0]"

    def wrong_arguments(self, word):
        reply = self._call("generation", **{word: 1})
        return reply, reply.outcome == "failed" and word in reply.text

    def flood(self, word):
        reply = self._call("flood", word=word)
        return reply, reply.outcome == "ok" and word in reply.text and "were cut" in reply.notes

    def time_out(self, word):
        reply = self._run(["sh", "-c", "sleep 600 & exec sleep 600", word], timeout=0.05)
        return reply, reply.outcome == "timeout"

    def hog(self, word):
        reply = self._call("hog", word=word)
        return reply, reply.outcome == "out_of_memory"

    def cancel(self, word):
        """At any stage, from before the daemon has seen it to after it has started."""
        arguments = {"command": f"setsid sleep 600 & exec sleep 600 # {word}"}
        seconds = random.Random(word).expovariate(20)
        if self.has_shim:
            call = self._shim().start("tools/call", {"name": "run_shell", "arguments": arguments})
            time.sleep(seconds)
            self._host.cancel(call)
            return Reply("cancelled", ""), True
        with suppress(TimeoutError):
            reply = _reply(self._client.call("run_shell", arguments, timeout=seconds))
            return reply, reply.outcome == "cancelled"
        return Reply("cancelled", ""), True

    def write(self, word):
        return self._echoes("write", f"{word}\n", word=word)

    def write_traced(self, word):
        return self._echoes("write_traced", f"{word}\n", word=word)

    def fetch(self, word):
        return self._echoes("fetch", f"/{word}", word=word)

    def refused_fetch(self, word):
        reply = self._call("fetch_other", word=word)
        is_named = "other.test" in reply.notes and word not in self._web.paths
        return reply, reply.outcome == "failed" and is_named

    def fresh_server(self, word):
        """It remembers no earlier call."""
        code = f"memory[{word!r}] = 1\nlist(memory)"
        return self._echoes("fresh_eval", json.dumps([word]), code=code)

    def kept_server(self, word):
        """Always through a shim, since a `Client` has no connection to keep it for."""
        reply = self._call_by_shim("kept_eval", {"code": repr(word)})
        return reply, _says(reply, json.dumps(word))

    def server_fetch(self, word):
        code = (
            f"import socket\nweb = socket.create_connection(('api.test', {self._web.port}))\n"
            f"web.sendall(b'GET /{word} HTTP/1.0\\r\\n\\r\\n')\n"
            "web.makefile().read().split()[-1]"
        )
        return self._echoes("fresh_eval", json.dumps(f"/{word}"), code=code)

    def close_shim(self):
        """Returns what it said on standard error."""
        if not (host := self._host):
            return ""
        self._host, said = None, host.stderr()
        host.close()
        return said

    def _shim(self):
        """A host starts it again if it has ended."""
        if self._host and self._host.process.poll() is not None:
            self.close_shim()
        self._host = self._host or mcp_host.Host(self._daemon)
        return self._host

    def _echoes(self, tool, expected, **arguments):
        reply = self._call(tool, **arguments)
        return reply, _says(reply, expected)

    def _call(self, tool, **arguments):
        if not self.has_shim:
            return _reply(self._client.call(tool, arguments))
        return self._call_by_shim(tool, arguments)

    def _call_by_shim(self, tool, arguments):
        """A request can be written to a shim that is exiting and has closed its output already."""
        call = (host := self._shim()).start("tools/call", {"name": tool, "arguments": arguments})
        for _ in range(mcp_host.TIMEOUT):
            with suppress(TimeoutError):
                return _reply(call.result(1))
            if host.process.poll() is not None:
                raise EOFError
        raise TimeoutError

    def _run(self, argv, **options):
        done = self._client.run(argv, **options)
        text = f"{(done.stdout + done.stderr).decode()}[exit code {done.exit_code}]"
        return Reply(done.report.outcome, text, done.report.call_id, " ".join(done.report.notes()))


def _says(reply, expected):
    return reply.outcome == "ok" and reply.text.partition("\0")[0] == expected


def _reply(result):
    """Its text is the blocks, parted by NUL."""
    if isinstance(result, dict):
        report = result.get("_meta", {}).get("sandboxd/report", {})
    else:
        result, report = result.raw, result.report.to_json()
    blocks = [block["text"] for block in result["content"]]
    outcome = report.get("outcome", "error" if result.get("isError") else "no report")
    return Reply(outcome, "\0".join(blocks), report.get("call_id"), json.dumps(report))


# Of 1,000 calls. The costly kinds are the rare ones, so that a full soak fits in an afternoon.
MIX = {
    Caller.generation: 400,
    Caller.pipe: 60,
    Caller.command_line: 2,
    Caller.wrong_arguments: 50,
    Caller.flood: 10,
    Caller.time_out: 30,
    Caller.hog: 3,
    Caller.cancel: 50,
    Caller.write: 20,
    Caller.write_traced: 10,
    Caller.fetch: 40,
    Caller.refused_fetch: 10,
    Caller.fresh_server: 10,
    Caller.kept_server: 300,
    Caller.server_fetch: 5,
}

"""Plays an MCP host: starts `sandboxd mcp`, and makes the calls that a model might. `make demo`.

It has a config and a daemon of its own, in a temporary directory, and reaches only this machine.
"""

import asyncio
import os
import subprocess
import sys
import tempfile
import textwrap
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

from mcp import Client, StdioServerParameters

SANDBOXD = str(Path(sys.executable).with_name("sandboxd"))

CONFIG = """\
[profiles.notes]
read    = ["~/notes"]
limits  = {{ cpu_time = "1s", memory = "128MiB" }}

[profiles.web]
network = ["api.example.com:{port}"]
resolve = {{ "api.example.com" = "127.0.0.1", "evil.example.net" = "127.0.0.1" }}

[tools.run_shell]
profile = "notes"

[tools.run_python]
profile = "web"
"""

FETCH = """\
from urllib.request import urlopen
try: print(urlopen("http://{host}:{port}/").read().decode())
except OSError as error: exit(error)"""


async def play(host, home, port):
    async def shell(title, command):
        await call(host, title, "run_shell", command=command)

    async def python(title, code):
        await call(host, title, "run_python", code=code)

    await shell("A tool call, with its usage", f"cat {home}/notes/todo.txt")
    await shell("A secret file is out of reach", f"cat {home}/.ssh/id_ed25519")
    await python("An allowed host", FETCH.format(host="api.example.com", port=port))
    await python("Any other host is refused", FETCH.format(host="evil.example.net", port=port))
    await shell("A runaway is stopped", "while :; do :; done")


async def call(host, title, tool, **arguments):
    heading(title)
    (source,) = arguments.values()
    print(textwrap.indent(source, f"  {tool}> "))
    result = await host.call_tool(tool, arguments)
    for block in result.content:
        print(textwrap.indent(block.text.rstrip(), "  | ", lambda _: True))

    report = result.meta["sandboxd/report"]
    if report["outcome"] == "sandbox_error":
        raise SystemExit(f"This host cannot build a sandbox. Run `{SANDBOXD} doctor`.")
    usage = report["usage"]
    figures = [f"{usage['wall_ms']:.0f} ms", f"{usage['cpu_ms']:.0f} ms of CPU"]
    if memory := usage.get("peak_memory_bytes"):
        figures.append(f"{memory / 2**20:.1f} MiB")
    layers = ", ".join(report["enforced"]["layers"])
    print(f"  {report['outcome']}: {', '.join(figures)}; under {layers}")


def heading(text):
    print(f"\n\033[1m{text}\033[0m" if sys.stdout.isatty() else f"\n{text}", flush=True)


@contextmanager
def web_server():
    """Stands in for both hosts."""

    class Hello(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(f"Hello from {self.headers['Host']}".encode())

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Hello) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server.server_port
        server.shutdown()


async def host(env, home, port):
    async with Client(StdioServerParameters(command=SANDBOXD, args=["mcp"], env=env)) as client:
        await play(client, home, port)


def main():
    with tempfile.TemporaryDirectory(prefix="demo-") as directory, web_server() as port:
        home, config = Path(directory), CONFIG.format(port=port)
        files = {
            "notes/todo.txt": "Water the plants.\n",
            ".ssh/id_ed25519": "a private key\n",
            ".sandboxd/sandboxd.toml": config,
        }
        for name, text in files.items():
            (home / name).parent.mkdir()
            (home / name).write_text(text)
        heading("The config")
        print(textwrap.indent(config, "  "), end="")

        path = f"{Path(SANDBOXD).parent}:{os.defpath}"
        env = {"HOME": str(home), "SANDBOXD_HOME": f"{home}/.sandboxd", "PATH": path}
        try:
            asyncio.run(host(env, home, port))
            heading("Every call is on record: sandboxd audit")
            subprocess.run([SANDBOXD, "audit"], env=env, check=True)
        finally:
            subprocess.run([SANDBOXD, "stop"], env=env, stdout=subprocess.DEVNULL)


if __name__ == "__main__":
    main()

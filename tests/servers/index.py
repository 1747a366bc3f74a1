"""A package index for npm and uv, on localhost, with packages that are built here."""

import io
import json
import tarfile
import zipfile

from tests.servers.fixtures import SCRIPT
from tests.support.mocks import HttpMock

NODE_SERVER = """#!/usr/bin/env node
const fs = require("fs");
const results = {
  initialize: () => ({ protocolVersion: "2025-11-25", capabilities: { tools: {} } }),
  "tools/list": () => ({ tools: [{ name: "eval", inputSchema: { type: "object" } }] }),
  "tools/call": ({ arguments: { code } }) => ({
    content: [{ type: "text", text: JSON.stringify(eval(code)) }],
  }),
};
require("readline").createInterface({ input: process.stdin }).on("line", (line) => {
  const { id, method, params } = JSON.parse(line);
  if (id) console.log(JSON.stringify({ jsonrpc: "2.0", id, result: results[method](params) }));
});
"""


class Index(HttpMock):
    def __init__(self):
        super().__init__()
        self._versions, self._wheels = {}, []

    def fallback(self, exchange):
        exchange.reply(b"{}", status=404)

    def publish_npm(self, version, script=NODE_SERVER, on_install="true", name="@acme/server"):
        """Its one program has another name."""
        manifest = {"name": name, "version": version, "bin": {"acme-mcp": "main.js"}}
        manifest["scripts"] = {"postinstall": on_install}
        packed = io.BytesIO()
        with tarfile.open(fileobj=packed, mode="w:gz") as tar:
            for file, text in {"package.json": json.dumps(manifest), "main.js": script}.items():
                entry = tarfile.TarInfo(f"package/{file}")
                entry.size = len(text.encode())
                tar.addfile(entry, io.BytesIO(text.encode()))
        self._offer(path := f"/server-{version}.tgz", packed.getvalue(), "application/gzip")
        self._versions[version] = manifest | {"dist": {"tarball": self.url("localhost", path)}}
        index = {
            "name": name,
            "dist-tags": {"latest": version},
            "versions": self._versions,
        }
        self._offer("/" + name.replace("/", "%2f"), json.dumps(index).encode(), "application/json")

    def publish_wheel(self, version):
        """The fixture server, as acme-server."""
        info = f"acme_server-{version}.dist-info"
        names = {"VERSION": version}
        files = {
            "acme_server.py": f"def main():\n exec({SCRIPT.read_text()!r}, {names})",
            f"{info}/METADATA": f"Metadata-Version: 2.1\nName: acme-server\nVersion: {version}\n",
            f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
            f"{info}/entry_points.txt": "[console_scripts]\nacme-server = acme_server:main\n",
        }
        files[f"{info}/RECORD"] = "".join(f"{name},,\n" for name in [*files, f"{info}/RECORD"])
        packed = io.BytesIO()
        with zipfile.ZipFile(packed, "w") as wheel:
            for name, text in files.items():
                wheel.writestr(name, text)
        name = f"acme_server-{version}-py3-none-any.whl"
        self._offer(f"/{name}", packed.getvalue(), "application/zip")
        self._wheels.append(f'<a href="/{name}">{name}</a>')
        self._offer("/simple/acme-server/", "".join(self._wheels).encode(), "text/html")

    def _offer(self, path, body, kind):
        self.routes[path] = lambda exchange: exchange.reply(body, headers={"Content-Type": kind})

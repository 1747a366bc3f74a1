"""Stands in for a remote registry. It runs in a container, and serves one image under any name.

`registry.py PORT TEXT`: the image holds the file /version with that text.
"""

import gzip
import hashlib
import io
import json
import platform
import sys
import tarfile
from http.server import BaseHTTPRequestHandler, HTTPServer

KIND = "application/vnd.docker"
BLOBS = {}


def digest(content):
    return f"sha256:{hashlib.sha256(content).hexdigest()}"


def blob(kind, content):
    BLOBS[digest(content)] = (kind, content)
    return {"mediaType": kind, "size": len(content), "digest": digest(content)}


def publish(text):
    layer = io.BytesIO()
    with tarfile.open(fileobj=layer, mode="w") as archive:
        member = tarfile.TarInfo("version")
        member.size = len(text)
        archive.addfile(member, io.BytesIO(text))
    config = {
        "os": "linux",
        "architecture": {"x86_64": "amd64", "aarch64": "arm64"}[platform.machine()],
        "rootfs": {"type": "layers", "diff_ids": [digest(layer.getvalue())]},
    }
    manifest = {
        "schemaVersion": 2,
        "mediaType": f"{KIND}.distribution.manifest.v2+json",
        "config": blob(f"{KIND}.container.image.v1+json", json.dumps(config).encode()),
        "layers": [blob(f"{KIND}.image.rootfs.diff.tar.gzip", gzip.compress(layer.getvalue()))],
    }
    BLOBS["latest"] = BLOBS[blob(manifest["mediaType"], json.dumps(manifest).encode())["digest"]]
    BLOBS[""] = ("application/json", b"{}")


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        kind, content = BLOBS.get(self.path.rpartition("/")[2], ("text/plain", b""))
        self.send_response(200 if content else 404)
        self.send_header("Content-Type", kind)
        self.send_header("Content-Length", len(content))
        self.send_header("Docker-Content-Digest", digest(content))
        self.end_headers()
        self.wfile.write(content if self.command == "GET" else b"")

    do_HEAD = do_GET


publish(sys.argv[2].encode())
server = HTTPServer(("127.0.0.1", int(sys.argv[1])), Handler)
print(server.server_port, flush=True)
server.serve_forever()

"""One small package, `greet`, as each kind of registry serves it."""

import base64
import hashlib
import io
import json
import tarfile
import zipfile
from pathlib import Path
from urllib.parse import urlsplit

from tests.support import mocks

WHEEL = "greet-1.0-py3-none-any.whl"
DEBIANS_MAVEN_REPOSITORY = Path("/usr/share/maven-repo")


class Registry(mocks.HttpMock):
    def __init__(self):
        super().__init__()
        self.base = self.url(path="")
        self.files = _python() | _npm(self.base) | _cargo(self.base) | _go()

    def fallback(self, exchange):
        path = urlsplit(exchange.path).path
        artifact = DEBIANS_MAVEN_REPOSITORY / path.removeprefix("/maven/")
        if path.startswith("/maven/") and artifact.is_file():
            exchange.reply(artifact.read_bytes())
        elif path in self.files:
            kind = "text/html" if path.endswith("/") else "application/octet-stream"
            headers = [("Content-Type", kind), ("Cache-Control", "max-age=3600")]
            exchange.reply(self.files[path], headers=headers)
        else:
            exchange.reply(status=404)


def wheel():
    info = "greet-1.0.dist-info"
    return _zip(
        {
            "greet.py": "print('hello')\n",
            f"{info}/METADATA": "Metadata-Version: 2.1\nName: greet\nVersion: 1.0\n",
            f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
            f"{info}/RECORD": f"greet.py,,\n{info}/METADATA,,\n{info}/WHEEL,,\n{info}/RECORD,,\n",
        }
    )


def _python():
    index = f'<a href="/{WHEEL}">{WHEEL}</a>'.encode()
    return {"/simple/greet/": index, f"/{WHEEL}": wheel()}


def _npm(base):
    files = {}
    for name in ("greet", "second", "third"):
        manifest = {"name": name, "version": "1.0.0"}
        tarball = _tar(
            {
                "package/package.json": json.dumps(manifest),
                "package/index.js": "console.log('hello')",
            }
        )
        integrity = "sha512-" + base64.b64encode(hashlib.sha512(tarball).digest()).decode()
        manifest["dist"] = {
            "tarball": f"{base}/npm/{name}/-/{name}-1.0.0.tgz",
            "integrity": integrity,
        }
        listing = {"name": name, "dist-tags": {"latest": "1.0.0"}, "versions": {"1.0.0": manifest}}
        files[f"/npm/{name}"] = json.dumps(listing).encode()
        files[f"/npm/{name}/-/{name}-1.0.0.tgz"] = tarball
    return files


def _cargo(base):
    crate = _tar(
        {
            "greet-1.0.0/Cargo.toml": '[package]\nname = "greet"\nversion = "1.0.0"\n',
            "greet-1.0.0/src/lib.rs": 'pub const TEXT: &str = "hello";',
        }
    )
    entry = {"name": "greet", "vers": "1.0.0", "deps": [], "features": {}, "yanked": False}
    return {
        "/cargo/config.json": json.dumps({"dl": f"{base}/crates"}).encode(),
        "/cargo/gr/ee/greet": json.dumps(
            entry | {"cksum": hashlib.sha256(crate).hexdigest()}
        ).encode(),
        "/crates/greet/1.0.0/download": crate,
    }


def _go():
    module, at = "module example.org/greet\n", "/go/example.org/greet/@v"
    source = {"go.mod": module, "greet.go": 'package greet\nconst Text = "hello"\n'}
    return {
        f"{at}/list": b"v1.0.0\n",
        f"{at}/v1.0.0.info": b'{"Version": "v1.0.0"}',
        f"{at}/v1.0.0.mod": module.encode(),
        f"{at}/v1.0.0.zip": _zip({f"example.org/greet@v1.0.0/{n}": t for n, t in source.items()}),
    }


def _zip(files):
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        for name, text in files.items():
            archive.writestr(name, text)
    return content.getvalue()


def _tar(files):
    with tarfile.open(fileobj=(content := io.BytesIO()), mode="w:gz") as archive:
        for name, text in files.items():
            (member := tarfile.TarInfo(name)).size = len(text)
            archive.addfile(member, io.BytesIO(text.encode()))
    return content.getvalue()

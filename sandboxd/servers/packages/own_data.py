"""The logs and data that some servers keep inside their own installation, which is read-only."""

import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from sandboxd.base.errors import HostError, os_error_as
from sandboxd.sandbox.spec import Mount
from sandboxd.servers.packages.runners import PACKAGES

_REFUSED = re.compile(r"(?:Errno (?:13|30)\]|EACCES|EROFS)[^'\n]*'(/[^'\n]+)'")
_INSTALLED = re.compile(rf"^{PACKAGES}/|/(node_modules|lib/python[\d.]+)/")
# Nothing that could be taken for code or settings.
_FILE = re.compile(r"\.(log|jsonl|txt|pid|lock)$")
_DIRECTORY = re.compile(r"/\.?(logs?|data|cache|te?mp|storage|output|uploads|downloads)/?$")


def refused_in(stderr: str) -> Iterator[str]:
    """The ones that a server says it could not make. A directory ends in `/`."""
    for path in map(os.path.normpath, _REFUSED.findall(stderr)):
        if _INSTALLED.search(path) and path.isprintable():
            if _FILE.search(path):
                yield path
            elif _DIRECTORY.search(path):
                yield f"{path}/"


def mounts(package: Path, store: Path, names: Sequence[str]) -> Iterator[Mount]:
    """Puts a file or directory of `store` in the place of each. Raises HostError."""
    for name in names:
        point, kept = package / name, store / name.replace("%", "%25").replace("/", "%2F")
        if point.resolve() != package.resolve() / name:
            raise HostError(f"package_data: {name} leads through a link")
        with os_error_as(HostError, f"package_data: cannot make {name}"):
            for path in (one for one in (point, kept) if not one.exists()):
                path.parent.mkdir(parents=True, exist_ok=True)
                if name.endswith("/"):
                    path.mkdir(exist_ok=True)
                else:
                    path.touch()
        yield Mount(str(kept), f"{PACKAGES}/{name.rstrip('/')}", writable=True)

"""The program that is PID 1 in every container: images/init/init.c, compiled once."""

import hashlib
import io
import os
import secrets
import subprocess
import tarfile
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from sandboxd.base.errors import HostError
from sandboxd.base.paths import Dirs, shipped
from sandboxd.sandbox.container import images
from sandboxd.sandbox.container.engine import Engine

_SOURCE = shipped("images") / "init/init.c"
_COMPILE = ("cc", "-static", "-pthread", "-Os", "-s", "-o")


def program(dirs: Dirs) -> Path:
    """Compiles it with the machine's compiler, unless that has been done."""
    path = _path(dirs)
    if not path.exists():
        try:
            with _draft(path) as draft:
                # Only the system's compiler: the daemon's PATH may lead into a project.
                system = {"PATH": "/usr/bin:/bin", "TMPDIR": str(draft.parent)}
                command = [*_COMPILE, str(draft), str(_SOURCE)]
                subprocess.run(command, env=system, input=b"", capture_output=True, check=True)
        except (FileNotFoundError, subprocess.CalledProcessError):
            raise HostError(
                "containers need sandboxd's init program, and this host has no C compiler that "
                "links statically; run `sandboxd image build init` to compile it in a container"
            ) from None
    return path


def build(
    engine: Engine, dirs: Dirs, arguments: Mapping[str, str], progress: images.Progress
) -> Path:
    """Compiles it in the engine."""
    tag, container = "localhost/sandboxd-init", f"sandboxd-init-{secrets.token_hex(8)}"
    images.build(engine, "init", tag, arguments, progress)
    engine.create(container, {"Image": tag, "Cmd": ["/init"], "NetworkDisabled": True})
    try:
        with engine.explained("hand over the init program"):
            archive = b"".join(engine.api.get_archive(container, "/init")[0])
    finally:
        engine.remove(container)
    with engine.explained(f"remove {tag}"):
        engine.api.remove_image(tag)
    dirs.create()
    with tarfile.open(fileobj=io.BytesIO(archive)) as files, _draft(_path(dirs)) as draft:
        draft.write_bytes((files.extractfile("init") or io.BytesIO()).read())
    return _path(dirs)


def _path(dirs: Dirs) -> Path:
    version = hashlib.sha256(_SOURCE.read_bytes()).hexdigest()[:16]
    return dirs.state / f"container-init-{os.uname().machine}-{version}"


@contextmanager
def _draft(path: Path) -> Iterator[Path]:
    with tempfile.TemporaryDirectory(dir=path.parent) as directory:
        draft = Path(directory, "init")
        yield draft
        draft.chmod(0o555)
        with draft.open("rb") as file:
            os.fsync(file)
        draft.replace(path)
